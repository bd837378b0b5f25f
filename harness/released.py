"""What exists only so that programs written against an earlier release keep working. train.py exports it."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

import dgso
import episodes
from harness.hardware import autocast, half_type
from harness.hardware.compiling import compiled
from harness.hardware.finite import CHECK_EVERY, LOSS_SCALE, check_finite
from harness.hardware.layers import keep_freed_memory, swap_in_fast_layers
from harness.learner import Learner, Step, StreamedSupport, SupportSet, tuned_tensors

__all__ = ["Stepper", "StreamedSupport", "SupportSet", "autocast", "compute_in", "scaled_grad"]


def compute_in(half: torch.dtype | None, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, half) if half else nullcontext()


def scaled_grad(scale: Tensor | float) -> Callable[..., list[Any]]:
    def grad(loss: Tensor, tensors: Sequence[Tensor], retain_graph: bool = False) -> list[Any]:
        found = torch.autograd.grad(scale * loss, tensors, retain_graph=retain_graph, allow_unused=True)
        return [g if g is None else g.contiguous() for g in found]

    return grad


def unless_mixed_in(method: Callable[[Any], Any]) -> Any:
    """For a method of LoRALearner that restates Learner's: `class Mine(LoRALearner, Other)` gets Other's."""

    @wraps(method)
    def chosen(self: Any) -> Any:
        owners = [vars(kind).get(method.__name__) for kind in type(self).__mro__ if kind is not Learner]
        later = owners[owners.index(chosen) + 1 :] if chosen in owners else []
        return next(filter(None, later), method)(self)

    return chosen


class Stepper:
    """A step of `train.fit`, as an object to subclass."""

    def __init__(
        self, gradients: Callable[..., Any], learner: Learner, optimizer: torch.optim.Optimizer
    ) -> None:
        self.learner = learner
        self.optimizer = optimizer
        updated = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self.parameters = list(dict.fromkeys([*tuned_tensors(learner), *updated]))
        device = learner.model.device
        self.half = half_type(device, learner.config.precision)
        self.scaler = torch.amp.GradScaler(device.type, LOSS_SCALE, enabled=self.half == torch.float16)
        self.one = torch.ones((), device=device)
        self.compute = compiled(gradients, device) if learner.config.compile else gradients
        self.losses: list[Any] = []

    def gradients(self, auxiliary: nn.Module | None, support: Any, rows: Tensor) -> tuple[Any, ...]:
        batch, scale = support.take(rows), self.scaler.scale(self.one)
        found = self.compute(self.learner, auxiliary, batch, self.parameters, self.half, scale)
        _, loss_ce, loss_vtt, _ = found
        self.losses.append(loss_ce if loss_vtt is None else loss_ce + loss_vtt)
        if len(self.losses) % CHECK_EVERY == 0 or len(self.losses) == self.learner.config.steps:
            check_finite(self.losses)
        return tuple(found)

    def update(self, g_final: list[Tensor]) -> None:
        for parameter, gradient in zip(self.parameters, g_final, strict=True):
            parameter.grad = gradient
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


def fit_with_stepper(
    stepper: Stepper,
    schedule: torch.optim.lr_scheduler.LRScheduler,
    learner: Learner,
    auxiliary: nn.Module | None,
    support: Any,
    rng: random.Random,
    on_step: Callable[[Step], None] | None,
) -> int | None:
    """`train.fit`'s loop for a caller who passes `new_stepper`."""
    config, model, stop_step = learner.config, learner.model, None
    rule = dgso.StopRule(config.window)
    batches = episodes.batches(len(support.labels), config.batch_size, config.steps, rng)
    keep_freed_memory(model.device)
    with swap_in_fast_layers(model.train(), config):
        for number, rows in enumerate(batches.to(model.device), 1):
            g_final, loss_ce, loss_vtt, cosines = stepper.gradients(auxiliary, support, rows)
            stepper.update(g_final)
            schedule.step()
            if config.stop and cosines is not None and rule.observe(cosines.mean()):
                auxiliary, stop_step = None, number
            if on_step:
                on_step(Step(number, loss_ce, loss_vtt, cosines))
    model.eval()
    return stop_step
