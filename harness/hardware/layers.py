"""Faster forms of a model's layers, swapped in from outside during a fit. In float32 no value changes."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clip import ACTIVATIONS, CLIP, MLP, Attention
from lora import LoRA


def bulk_dropout(layer: nn.Dropout, x: Tensor) -> Tensor:
    """PyTorch's CPU dropout draws and tests one value at a time. This draws the bits in bulk."""
    if not (layer.training and 0 < layer.p < 1):
        return nn.Dropout.forward(layer, x)
    if torch.is_autocast_enabled("cpu"):  # four values from each 64-bit word
        words = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        keep = words.view(torch.int16)[: x.numel()].view(x.shape) >= int(layer.p * 2**16) - 2**15
    else:  # PyTorch's own mask, which takes 53 bits of a word for each value
        words = torch.empty_like(x, dtype=torch.int64).random_()
        keep = words.bitwise_and_(2**53 - 1) < math.ceil((1 - layer.p) * 2**53)
    kept_share = torch.tensor(1 - layer.p, dtype=torch.promote_types(x.dtype, torch.float32))
    return (x * keep.view(torch.uint8)).mul_(1 / kept_share)


def plain_attention(attn: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On a CPU in bfloat16, two products have a much faster backward pass than the fused kernel."""
    if q.dtype != torch.bfloat16:
        return Attention.attend(attn, q, k, v)
    scores = (q * q.shape[-1] ** -0.5) @ k.mT  # (b, heads, n, n)
    if attn.causal:
        scores = scores + scores.new_full(scores.shape[2:], -math.inf).triu(1)
    return attn.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def joined_linear(
    layers: list[nn.Linear], kept: dict[Any, Any], x: Tensor, factors: tuple[float, float] = (1, 1)
) -> Tensor:
    """The frozen layers' outputs, side by side. Autocast would cast their weights again in every call.

    `factors` are folded into the weights and into the biases.
    """
    half = torch.get_autocast_dtype(x.device.type)
    weights: list[Tensor] = [layer.weight for layer in layers]
    biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
    state = half, *((id(one), one._version) for one in weights + biases)  # which an edit or a copy changes
    if state not in kept:
        kept.clear()
        with torch.inference_mode(False):
            bias = (factors[1] * torch.cat(biases)).to(half) if biases else None
            kept[state] = (factors[0] * torch.cat(weights)).to(half), bias
    return F.linear(x, *kept[state])


def cast_once_linear(layer: nn.Linear, kept: dict[Any, Any], input: Tensor) -> Tensor:
    if not torch.is_autocast_enabled(input.device.type):
        return nn.Linear.forward(layer, input)
    return joined_linear([layer], kept, input)


def folded_mlp(mlp: MLP, first: dict[Any, Any], second: dict[Any, Any], x: Tensor) -> Tensor:
    """QuickGELU is silu(1.702 x) / 1.702. Both factors go into the weights, which saves two large passes."""
    if not torch.is_autocast_enabled(x.device.type):
        return MLP.forward(mlp, x)
    hidden = joined_linear([mlp.fc1], first, x, (1.702, 1.702))
    return joined_linear([mlp.fc2], second, F.silu(hidden), (1 / 1.702, 1))


def joined_qkv(attn: Attention, kept: dict[Any, Any], x: Tensor) -> list[Tensor]:
    """`Attention.split` with one cast of x, one product for the three bases, and two for their LoRAs."""
    if not torch.is_autocast_enabled(x.device.type):
        return Attention.split(attn, x)
    layers: list[Any] = [attn.q, attn.k, attn.v]
    rows = x.flatten(0, 1).to(torch.get_autocast_dtype(x.device.type))  # (b n, w)
    bases = [getattr(layer, "base", layer) for layer in layers]
    qkv = joined_linear(bases, kept, rows).unflatten(1, (3, -1)).transpose(0, 1)  # (3, b n, w)
    if isinstance(first := layers[0], LoRA):
        A = torch.cat([layer.A for layer in layers]).view(3, *first.A.shape)
        B = torch.cat([layer.B for layer in layers]).view(3, *first.B.shape)
        low = first.dropout(rows.expand(3, -1, -1)) @ A.mT  # each of the three has its own mask
        qkv = torch.baddbmm(qkv, low, B.mT, alpha=first.scale)
    # Apart first and transposed afterwards, so that the backward pass joins their gradients in one copy.
    return [one.transpose(1, 2) for one in qkv.view(3, *x.shape[:2], attn.heads, -1).unbind()]


def is_frozen_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not any(p.requires_grad for p in layer.parameters())


def is_plain(layer: nn.Module) -> bool:
    """A frozen layer, or a LoRA on one, which no outside code watches."""
    for part in layer.modules():
        hooks = (part._forward_hooks, part._forward_pre_hooks, part._backward_hooks, part._backward_pre_hooks)
        plain = type(part) in (LoRA, nn.Dropout) or (is_frozen_linear(part) and part.bias is not None)
        if any(hooks) or not plain or "forward" in vars(part):
            return False
    return True


def can_fold(mlp: MLP) -> bool:
    frozen = all(is_frozen_linear(layer) and is_plain(layer) for layer in (mlp.fc1, mlp.fc2))
    return frozen and mlp.activation is ACTIVATIONS["quick_gelu"]


def can_join(attn: Attention) -> bool:
    """q, k and v are plain and alike."""
    layers: list[Any] = [attn.q, attn.k, attn.v]
    if not all(map(is_plain, layers)):
        return False
    return len({(x.A.shape, x.scale, x.dropout.p) if type(x) is LoRA else None for x in layers}) == 1


@contextmanager
def swap_in_fast_layers(model: CLIP, half: torch.dtype | None, for_cpu: bool = True) -> Iterator[None]:
    """Inside the block, `model`'s layers compute by the functions above. Afterwards they are as before."""
    on_cpu = for_cpu and model.device.type == "cpu"
    with ExitStack() as undo:

        def swap(layer: nn.Module, method: str, function: Callable[..., Any], *args: Any) -> None:
            if method not in vars(layer):
                setattr(layer, method, partial(function, layer, *args))
                undo.callback(delattr, layer, method)

        for layer in model.modules():
            if on_cpu and isinstance(layer, LoRA) and type(layer.dropout) is nn.Dropout:
                swap(layer.dropout, "forward", bulk_dropout)
            if half and is_frozen_linear(layer):
                swap(layer, "forward", cast_once_linear, {})
            if half and type(layer) is MLP and can_fold(layer):
                swap(layer, "forward", folded_mlp, {}, {})
            if half and isinstance(layer, Attention):
                if type(layer).split is Attention.split and can_join(layer):
                    swap(layer, "split", joined_qkv, {})
                if type(layer).attend is Attention.attend and on_cpu:
                    swap(layer, "attend", plain_attention)
        yield
