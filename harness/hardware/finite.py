"""Values that overflow or diverge."""

import math

import torch
from torch import Tensor

LOSS_SCALE = 2.0**12  # float16's first. At PyTorch's own 2^16, CLIP's gradients can overflow.
CHECK_EVERY = 25  # steps, since reading a loss stalls a GPU


def finite(values: Tensor, what: str = "the scores") -> Tensor:
    if not values.isfinite().all():
        raise FloatingPointError(f"{what} are not finite; check the weights, or if tuning, lower --lr")
    return values


def check_finite(losses: list[Tensor], last: int | None = None) -> None:
    """`losses` are those of the steps up to number `last`."""
    first = (last or len(losses)) - len(losses) + 1
    for step, loss in enumerate(torch.stack(losses).tolist(), first):
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the loss is not finite ({loss}) at step {step}; lower --lr or --fusion-lr"
            )


def overflowed(scaler: torch.amp.GradScaler, scale: Tensor) -> bool:
    """Whether `scaler` has just skipped an update that was computed at `scale`, and halved its own."""
    if not scaler.is_enabled() or scaler.get_scale() >= float(scale):
        return False
    if scaler.get_scale() < 2**-12:
        raise FloatingPointError(
            "the gradients are not finite in float16 at any scale; lower --lr, or pass --precision float32"
        )
    return True
