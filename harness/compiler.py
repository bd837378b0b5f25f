"""torch.compile for a function that takes its own gradients."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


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
