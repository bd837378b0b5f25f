"""Low-rank adaptation of any module's linear layers: W x becomes W x + scale * B A dropout(x).

inject(model, ["blocks.0.attn.q", "blocks.0.attn.v"])
optimizer = torch.optim.AdamW(parameters(model))
reset(model)    # start again from the base model
merge(model)    # or fold what was learnt into plain linear layers
"""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int, alpha: float, dropout: float) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.scale = alpha / math.sqrt(rank)  # as in the authors' release; the LoRA paper has alpha / rank
        self.dropout = nn.Dropout(dropout)
        self.A = nn.Parameter(base.weight.new_empty(rank, base.in_features, dtype=torch.float32))
        self.B = nn.Parameter(base.weight.new_empty(base.out_features, rank, dtype=torch.float32))
        self.train(base.training)
        self.reset()

    def reset(self) -> None:
        bound = 1 / math.sqrt(self.base.in_features)
        nn.init.uniform_(self.A, -bound, bound)
        nn.init.zeros_(self.B)  # so a fresh adapter changes nothing

    def forward(self, x: Tensor) -> Tensor:
        low = self.scale * F.linear(self.dropout(x), self.A)  # (..., rank): B A is never multiplied out
        return self.base(x) + F.linear(low, self.B)


def inject(
    model: nn.Module, names: Iterable[str], rank: int = 16, alpha: float = 8.0, dropout: float = 0.25
) -> None:
    """Wrap the named linear layers in place."""
    layers = {name: model.get_submodule(name) for name in names}
    for name, layer in layers.items():
        if not isinstance(layer, nn.Linear):
            raise TypeError(f"{name} is a {type(layer).__name__}, not a linear layer")
        model.set_submodule(name, LoRA(layer, rank, alpha, dropout))


def adapters(model: nn.Module) -> dict[str, LoRA]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoRA)}


def parameters(model: nn.Module) -> list[nn.Parameter]:
    return [tensor for adapter in adapters(model).values() for tensor in (adapter.A, adapter.B)]


def reset(model: nn.Module) -> None:
    for adapter in adapters(model).values():
        adapter.reset()


@torch.no_grad()
def merge(model: nn.Module) -> None:
    """Add each update to its base weight, and put the plain layer back."""
    for name, adapter in adapters(model).items():
        adapter.base.weight += adapter.scale * adapter.B @ adapter.A
        model.set_submodule(name, adapter.base)
