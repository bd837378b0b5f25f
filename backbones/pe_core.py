"""Meta's PE-Core, from open_clip's key layout, on clip.py's blocks.

Its text tower is CLIP's. Its vision tower also turns q and k by each patch's place (2-D RoPE), and pools by
attention as SigLIP 2 does.
"""

import math
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clip
from backbones.siglip2 import AttentionPool

NAMES = [  # ours, theirs
    ("vision", "visual.trunk"),
    ("patches", "patch_embed.proj"),
    ("class_token", "cls_token"),
    ("positions", "pos_embed"),
    ("pre_norm", "norm_pre"),
    ("vision.projection", "vision.head"),
    ("attn.out", "attn.proj"),
    ("head.probe", "attn_pool.latent"),
    ("head.attn.out", "attn_pool.proj"),
    *((f"head.attn.{x}", f"attn_pool.{x}") for x in "qkv"),
    ("head", "attn_pool"),
    *((ours, theirs) for ours, theirs, _ in clip.NAMES),
]
POOL_HEADS = 8


class RotaryAttention(clip.Attention):
    cos: Tensor
    sin: Tensor

    def __init__(self, shape: clip.Shape, side: int) -> None:
        super().__init__(shape)
        # A head's first half turns with the column and its second with the row. The class token stays put.
        count = shape.width // shape.heads // 4
        with torch.device("cpu"):  # no checkpoint holds these, so they cannot start on the meta device
            frequencies, places = 10000 ** (-torch.arange(count) / count), torch.arange(side * side)[:, None]
        angles = torch.cat([(places % side + 1) * frequencies, (places // side + 1) * frequencies], 1)
        angles = F.pad(angles, (0, 0, 1, 0))  # (n, d / 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: Tensor) -> Tensor:
        a, b = x[..., 0::2], x[..., 1::2]  # adjacent channels pair up
        return (
            torch.stack([a * self.cos - b * self.sin, a * self.sin + b * self.cos], -1).flatten(-2).type_as(x)
        )

    def forward(self, x: Tensor, only: slice = slice(None)) -> Tensor:
        q, k, v = self.split(x)
        return self.attend(self.rotate(q)[:, :, only], self.rotate(k), v)


class VisionTower(clip.VisionTower):
    def __init__(self, shape: clip.Shape, length: int, patch: int, embed_dim: int) -> None:
        super().__init__(shape, length, patch, embed_dim)
        for block in self.blocks:
            block.attn = RotaryAttention(shape, math.isqrt(length - 1))
        self.head = AttentionPool(replace(shape, heads=POOL_HEADS))
        self.projection = nn.Linear(shape.width, embed_dim)

    def pool(self, x: Tensor) -> Tensor:
        return self.projection(self.head(self.norm(x)))


class PECore(clip.CLIP):
    mean = std = (0.5, 0.5, 0.5)


def load(path: str | Path, activation: str | None, merges: Path) -> clip.CLIP:
    file, weights = clip.find_weights(path), dict[str, Tensor]()
    for key, tensor in clip.read_weights(file).items():
        if fused := next((name for name in ("qkv", "kv") if f".{name}." in key), None):
            parts = zip(fused, tensor.chunk(len(fused)), strict=True)
            weights |= {key.replace(f".{fused}.", f".{x}."): part for x, part in parts}
        else:
            batched = key.endswith(("cls_token", "pos_embed"))
            weights[key.removeprefix("text.")] = tensor.squeeze() if batched else tensor
    state = clip.rename(weights, NAMES)
    given = {"hidden_act": activation or "gelu"}
    vision, text = (options | given for options in clip.read_options(file.parent, open_clip=True))

    def build() -> clip.CLIP:
        tokens, patch, context, words, embed_dim = clip.read_sizes(state)
        return PECore(
            VisionTower(clip.read_shape(state, "vision", vision), tokens, patch, embed_dim),
            clip.TextTower(clip.read_shape(state, "text", text), context, words, embed_dim),
            clip.Tokenizer(merges),
        )

    return clip.assemble(build, state, file)
