"""Dynamic Gradient Supervised Optimization (Eq. 16-20): let a second loss help only while it agrees.

    g_final, cosines = project(g_ce, g_comb)    # lists with one gradient per tuned tensor
    if rule.update(float(cosines.mean())): ...  # from now on, train on L_ce alone

`project_tensor` and `StopRule.update` are the paper's equations in plain form. Training calls `project` and
`StopRule.observe`, which are faster. `project` also holds for gradients so small that their norm underflows.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from torch import Tensor


def project_tensor(g_ce: Tensor, g_comb: Tensor) -> tuple[Tensor, Tensor]:
    """For one tensor: G_comb without the part that opposes G_ce, and the cosine between the two."""
    lengths = g_ce.norm() * g_comb.norm()
    if lengths == 0:  # no conflict, so the cosine counts as 1. So it is for each LoRA A while B is zero
        return g_comb, g_comb.new_ones(())
    cosine = (g_ce * g_comb).sum() / lengths  # Eq. 16
    if cosine >= 0:
        return g_comb, cosine  # Eq. 17, no conflict
    return g_comb - g_comb.norm() / g_ce.norm() * cosine * g_ce, cosine  # Eq. 17, conflict


class StopRule:
    """Stops for good once C, the step's mean cosine, is negative on average over up to `window` steps."""

    def __init__(self, window: int = 50) -> None:
        self.window = window  # lambda
        self.queue: deque[float] = deque(maxlen=window)  # Eq. 18, as far back as Eq. 19 reads it
        self.stopped = False
        self.unread: list[Tensor] = []

    def update(self, c: float) -> bool:
        if not self.stopped and math.isfinite(c):  # a step that overflowed in float16 says nothing
            self.queue.append(c)  # Eq. 18
            mean = sum(self.queue) / len(self.queue)  # Eq. 19, whose own window holds lambda + 1 values
            self.stopped = mean < 0  # Eq. 20
        return self.stopped

    def observe(self, c: Tensor) -> bool:
        """`update` for a C on a GPU, where reading it stalls. C is read only when the rule could stop."""
        self.unread.append(c)
        lowest = -1 - 1e-3  # that a cosine can be, with room for rounding
        worst_case = [*self.queue] + [lowest] * len(self.unread)  # as if every unread C were -1
        if sum(worst_case[-self.window :]) < 0:
            for value in torch.stack(self.unread).tolist():
                self.update(value)
            self.unread.clear()
        return self.stopped


# ---- Eq. 16 and 17 for many tensors at once, with no `if` that would stall a GPU ----


def direction(g: Tensor) -> Tensor:
    """g / |g| for each row, and zero for zero."""
    tiny = torch.finfo(g.dtype).tiny
    # A solved support set leaves gradients whose squares underflow, so scale them up first.
    g = g / g.abs().amax(1, keepdim=True).clamp_min(tiny)
    return g / g.norm(dim=1, keepdim=True).clamp_min(tiny)


def project_rows(ce: Tensor, comb: Tensor) -> tuple[Tensor, Tensor]:
    """`project_tensor` for each row of two (tensors, values) matrices."""
    along = direction(ce)
    cosines = (along * direction(comb)).sum(1)
    opposed = (along * comb).sum(1, keepdim=True).clamp(max=0)  # |G_comb| C where C < 0, and otherwise 0
    return comb - opposed * along, torch.where(ce.any(1) & comb.any(1), cosines, 1.0)


def project(g_ce: Sequence[Tensor], g_comb: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """`project_tensor` for each pair of gradients: a list of G_final, and a vector of cosines."""
    groups = defaultdict(list)  # tensors of one size, as a tower's LoRA tensors are, make one matrix
    for i, (_, g) in enumerate(zip(g_ce, g_comb, strict=True)):
        groups[g.numel(), g.dtype].append(i)
    g_final, cosines = {}, {}
    for members in groups.values():
        ce = torch.stack([g_ce[i].flatten() for i in members])
        comb = torch.stack([g_comb[i].flatten() for i in members])
        for i, row, cosine in zip(members, *project_rows(ce, comb), strict=True):
            g_final[i] = row.view_as(g_comb[i])
            cosines[i] = cosine
    return [g_final[i] for i in range(len(g_comb))], torch.stack([cosines[i] for i in range(len(g_comb))])
