"""What surrounds a training step: mixed precision, loss scaling, compiling and the check for divergence."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from harness import hardware
from harness.hardware import layers
from harness.learner import Learner

T = TypeVar("T")


def compute_in(half: torch.dtype | None, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, half) if half else nullcontext()


def scaled_grad(scale: Tensor | float) -> Callable[..., list[Any]]:
    """float16 needs its losses scaled. Done to both alike, that changes no cosine and no projection."""

    def grad(loss: Tensor, tensors: Sequence[Tensor], retain_graph: bool = False) -> list[Any]:
        found = torch.autograd.grad(scale * loss, tensors, retain_graph=retain_graph, allow_unused=True)
        return [g if g is None else g.contiguous() for g in found]  # as a fused optimizer needs them

    return grad


def call_auxiliary(auxiliary: nn.Module, image: Tensor, text: Tensor, labels: Tensor) -> Tensor:
    """A loss gets the labels if it asks for them: by that name, or as a third argument with no default."""
    asked = inspect.signature(getattr(auxiliary, "forward", auxiliary)).parameters
    if "labels" in asked:
        return auxiliary(image, text, labels=labels)
    required = [x for x in asked.values() if x.default is x.empty and x.kind == x.POSITIONAL_OR_KEYWORD]
    return auxiliary(image, text, labels) if len(required) == 3 else auxiliary(image, text)


def compiled(function: Callable[..., T], device: torch.device) -> Callable[..., T]:
    """One graph for the forward and both backward passes, replayed on a GPU as a CUDA graph.

    PyTorch keeps the graphs with the function's code, so only a run's first episode pays for them.
    """
    from torch._dynamo import config, exc  # a slow import

    graph = torch.compile(function, fullgraph=True, mode="reduce-overhead" if device.type == "cuda" else None)
    tracing = config.patch(trace_autograd_ops=True)(graph)

    def call(*args: Any) -> T:
        torch.compiler.cudagraph_mark_step_begin()  # the last step's outputs may now be overwritten
        try:
            return tracing(*args)
        except exc.TorchDynamoException as error:
            raise ValueError(
                f"the step cannot be compiled here, so drop --compile: {error!s:.500}"
            ) from error

    return call


def reuse(auxiliary: nn.Module, learner: Learner, name: str) -> nn.Module:
    """`auxiliary` on the device. A compiled graph is tied to one module's memory, so that one is refilled."""
    if not learner.config.compile:
        return auxiliary.to(learner.model.device)
    kept = learner.auxiliaries.setdefault(name, auxiliary.to(learner.model.device))
    kept.load_state_dict(auxiliary.state_dict())
    return kept


def check_finite(losses: list[Tensor]) -> None:
    for step, loss in enumerate(torch.stack(losses).tolist(), 1):
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the loss is not finite ({loss}) at step {step}; lower --lr or --fusion-lr"
            )


class Stepper:
    """Calls `train.gradients` and the optimizer as this device and the flags require."""

    def __init__(
        self, gradients: Callable[..., Any], learner: Learner, optimizer: torch.optim.Optimizer
    ) -> None:
        self.learner = learner
        self.optimizer = optimizer
        updated = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self.parameters = list(dict.fromkeys([*learner.tuned(), *updated]))
        device = learner.model.device
        self.half = hardware.half_type(device, learner.config.precision)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.half == torch.float16)
        self.one = torch.ones((), device=device)
        self.compute = compiled(gradients, device) if learner.config.compile else gradients
        self.losses: list[Any] = []
        if device.type == "cpu" and not learner.config.compile:
            layers.speed_up(learner.model)

    def gradients(self, auxiliary: nn.Module | None, support: Any, rows: Tensor) -> tuple[Any, ...]:
        batch = support.take(rows)
        scale = self.scaler.scale(self.one)
        g_final, *values = self.compute(self.learner, auxiliary, batch, self.parameters, self.half, scale)
        # Copies, since a CUDA graph overwrites its outputs.
        loss_ce, loss_vtt, cosines = (x if x is None else x.clone() for x in values)
        self.losses.append(loss_ce if loss_vtt is None else loss_ce + loss_vtt)
        if len(self.losses) % 25 == 0 or len(self.losses) == self.learner.config.steps:
            check_finite(self.losses)  # not every step, since reading a loss stalls a GPU
        return g_final, loss_ce, loss_vtt, cosines

    def update(self, g_final: list[Tensor]) -> None:
        for parameter, gradient in zip(self.parameters, g_final, strict=True):
            parameter.grad = gradient
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
