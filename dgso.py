"""Dynamic Gradient Supervised Optimization (Eq. 16-20): let a second loss help only while it agrees.

g_final, cosines = project(g_ce, g_comb)    # lists with one gradient per tuned tensor
if rule.observe(cosines.mean()): ...        # from now on, train on L_ce alone
"""

import math
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor


def direction(g: Tensor, dim: int | None = None) -> Tensor:
    """g / |g|, as a whole or along `dim`, and zero for zero."""
    tiny, dims = torch.finfo(g.dtype).tiny, () if dim is None else dim
    # A solved support set leaves gradients whose squares underflow, so scale them up first.
    g = g / g.abs().amax(dims, keepdim=True).clamp_min(tiny)
    return g / g.norm(dim=dim, keepdim=True).clamp_min(tiny)


def project_rows(ce: Tensor, comb: Tensor) -> tuple[Tensor, Tensor]:
    """`project` for gradients of one size, as the rows of a (tensors, values) matrix."""
    along = direction(ce, 1)
    cosines = (along * direction(comb, 1)).sum(1)  # Eq. 16
    # Eq. 17, since |G_comb| C is G_comb's length along G_ce. The clamp chooses between its two cases.
    final = comb - (along * comb).sum(1, keepdim=True).clamp(max=0) * along
    # A zero gradient conflicts with nothing. Every LoRA A has one at the first step, when B is zero.
    return final, torch.where(ce.any(1) & comb.any(1), cosines, 1.0)


def project(g_ce: Sequence[Tensor], g_comb: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Tensor by tensor, G_comb without the part that opposes G_ce; and the cosines between the two."""
    kinds = [(g.numel(), g.dtype) for _, g in zip(g_ce, g_comb, strict=True)]
    g_final, cosines = list(g_comb), list(g_comb)
    for kind in dict.fromkeys(kinds):  # all of a tower's LoRA tensors are of one kind, so they go at once
        members = [i for i, other in enumerate(kinds) if other == kind]
        ce, comb = (torch.stack([g[i].flatten() for i in members]) for g in (g_ce, g_comb))
        for i, row, cosine in zip(members, *project_rows(ce, comb), strict=True):
            g_final[i], cosines[i] = row.view_as(g_comb[i]), cosine
    return g_final, torch.stack(cosines)


class StopRule:
    """Stops for good once C, the step's mean cosine, is negative on average over a window of steps."""

    def __init__(self, window: int = 50) -> None:
        self.queue: deque[float] = deque(maxlen=window)  # Eq. 18, as far back as Eq. 19 reads it
        self.window, self.stopped, self.unread = window, False, list[Tensor]()

    def update(self, c: float) -> bool:
        if not self.stopped and math.isfinite(c):  # a step that overflowed in float16 says nothing
            self.queue.append(c)
            self.stopped = sum(self.queue) / len(self.queue) < 0  # Eq. 19, 20
        return self.stopped

    def observe(self, c: Tensor) -> bool:
        """`update`, without waiting for a GPU at every step. No cosine is below -1, so values can stay
        unread until that worst case would stop the rule. It still stops at the very same step."""
        self.unread.append(c)
        if sum([*self.queue, *[-1.001] * len(self.unread)][-self.window :]) < 0:
            for value in torch.stack(self.unread).tolist():
                self.update(value)
            self.unread.clear()
        return self.stopped
