"""`train.fit`, made faster from outside: by other layers, or under --compile by one graph for the step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from harness.hardware.layers import swap_in_fast_layers


def compiled(gradients: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """One graph for the forward and both backward passes, replayed on a GPU as a CUDA graph.

    PyTorch keeps the graphs with the function's code, so only a run's first episode pays for them.
    """
    from torch._dynamo import config, exc  # a slow import

    mode = "reduce-overhead" if device.type == "cuda" else None
    graph = config.patch(trace_autograd_ops=True)(torch.compile(gradients, fullgraph=True, mode=mode))

    def call(*args: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()  # the last step's outputs may now be overwritten
        try:
            g_final, step = graph(*args)
        except exc.TorchDynamoException as error:
            reason = f"the step cannot be compiled here, so drop --compile: {error!s:.500}"
            raise ValueError(reason) from error
        return g_final, step._make(x if x is None else x.clone() for x in step)  # these outlive the step

    return call


class FastFit:
    """Called as `train.fit` is. One of these serves all of a run's episodes."""

    def __init__(self, fit: Callable[..., int | None], gradients: Callable[..., Any]) -> None:
        self.fit = fit
        self.gradients = gradients
        self.kept: nn.Module | None = None

    def __call__(self, learner: Any, auxiliary: nn.Module | None, support: Any, **options: Any) -> int | None:
        device = learner.model.device
        if not learner.config.compile:
            with swap_in_fast_layers(learner.model, learner.half):
                return self.fit(learner, auxiliary, support, **options)

        options["compute"] = compiled(self.gradients, device)
        if auxiliary is None:
            return self.fit(learner, None, support, **options)
        # A graph is tied to one module's memory, so the first episode's module stands in for each new one.
        self.kept = auxiliary if self.kept is None else self.kept
        self.kept.load_state_dict(auxiliary.state_dict())
        stop_step = self.fit(learner, self.kept, support, **options)
        auxiliary.load_state_dict(self.kept.state_dict())
        return stop_step
