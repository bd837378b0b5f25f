"""--compile: the step as one graph, and the auxiliary module that the graph is tied to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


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
            g_final, *values = graph(*args)
        except exc.TorchDynamoException as error:
            reason = f"the step cannot be compiled here, so drop --compile: {error!s:.500}"
            raise ValueError(reason) from error
        return g_final, *(x if x is None else x.clone() for x in values)  # these outlive the step

    return call


def reuse(auxiliary: nn.Module, learner: Any, name: str) -> nn.Module:
    """`auxiliary` on the device. A compiled graph is tied to one module's memory, so that one is refilled."""
    if not learner.config.compile:
        return auxiliary.to(learner.model.device)
    kept = learner.auxiliaries.setdefault(name, auxiliary.to(learner.model.device))
    kept.load_state_dict(auxiliary.state_dict())
    return kept
