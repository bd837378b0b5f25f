"""Dynamic Gradient Supervised Optimization (Eq. 16-20): let a second loss help only while it agrees.

g_final, cosines = project(g_ce, g_comb)    # lists with one gradient per tuned tensor
if rule.update(cosines.mean().item()): ...  # from now on, train on L_ce alone
"""

import math
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor


def direction(g: Tensor) -> Tensor:
    """g / |g|, and zero for zero."""
    tiny = torch.finfo(g.dtype).tiny
    g = g / g.abs().max().clamp_min(tiny)  # a solved support set leaves gradients whose squares underflow
    return g / g.norm().clamp_min(tiny)


def project(g_ce: Sequence[Tensor], g_comb: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Tensor by tensor, G_comb without the part that opposes G_ce; and the cosines between the two."""
    g_final, cosines = [], []
    for ce, comb in zip(g_ce, g_comb, strict=True):
        along = direction(ce)
        cosine = (along * direction(comb)).sum()  # Eq. 16
        # A zero gradient conflicts with nothing. Every LoRA A has one at the first step, when B is zero.
        cosines.append(torch.where(ce.any() & comb.any(), cosine, 1.0))
        # Eq. 17, since |G_comb| C is G_comb's length along G_ce. The clamp chooses between its two cases.
        g_final.append(comb - (along * comb).sum().clamp(max=0) * along)
    return g_final, torch.stack(cosines)


class StopRule:
    """Stops for good once C, the step's mean cosine, is negative on average over a window of steps."""

    def __init__(self, window: int = 50) -> None:
        self.queue: deque[float] = deque(maxlen=window)  # Eq. 18, as far back as Eq. 19 reads it
        self.stopped = False

    def update(self, c: float) -> bool:
        if not self.stopped and math.isfinite(c):  # a step that overflowed in float16 says nothing
            self.queue.append(c)
            self.stopped = sum(self.queue) / len(self.queue) < 0  # Eq. 19, 20
        return self.stopped
