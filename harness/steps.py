"""The steps of one fit: shown as progress, kept for their curves, and watched for a loss that diverges."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clip import CLIP
from harness.progress import Progress

CHECK_EVERY = 25  # steps, since reading a loss stalls a GPU


class History:
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.steps: list[Any] = []  # each a `train.Step`

    def add(self, number: int, step: Any) -> None:
        """For `train.fit`'s on_step."""
        self.steps.append(step)
        self.progress.step(number)
        if number % CHECK_EVERY and number < self.progress.steps:
            return
        losses = [x.loss_ce + (0 if x.loss_vtt is None else x.loss_vtt) for x in self.steps[-CHECK_EVERY:]]
        for at, loss in enumerate(torch.stack(losses).tolist(), number - len(losses) + 1):
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss is not finite at step {at}; lower --lr or --fusion-lr")

    def curves(self) -> dict[str, list[float]]:
        """One value per step. All but loss_ce end with L_VtT."""
        cosines = [step.cosines for step in self.steps if step.cosines is not None]
        return {
            "loss_ce": [float(step.loss_ce) for step in self.steps],
            "loss_vtt": [float(step.loss_vtt) for step in self.steps if step.loss_vtt is not None],
            "c": [float(x.mean()) for x in cosines],
            "share_projected": [float((x < 0).float().mean()) for x in cosines],
        }


class Moment(NamedTuple):
    """What `train.run` gives its `on_step` after each update."""

    episode: int
    number: int  # of the step, from 1
    learner: Any
    accuracy: Callable[[], float]  # classifies the episode's queries now
    loss_ce: Tensor
    loss_vtt: Tensor | None
    cosines: Tensor | None


@contextmanager
def aside(model: CLIP) -> Iterator[None]:
    """Inside, a model in training can be evaluated. The fit then goes on as if it had not been."""
    device = model.device
    gpus = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(gpus, device_type=device.type), torch.no_grad():
        model.eval()
        yield
        model.train()
