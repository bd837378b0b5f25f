"""CLIP with a ResNet image tower, from open_clip's key layout. It is for zero-shot use only."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clip

NO_BLOCKS = "a ResNet has no attention blocks to tune or read: pass --method zeroshot, or choose a ViT"
NAMES = [  # ours, theirs
    *((ours, theirs) for ours, theirs, _ in clip.NAMES if ours != "text.positions"),
    ("vision.positions", "visual.attnpool.positional_embedding"),
    ("text.positions", "positional_embedding"),
    *((f"vision.attn.{x}", f"visual.attnpool.{x}_proj") for x in "qkv"),
    ("vision.attn.out", "visual.attnpool.c_proj"),
    ("vision.conv1", "vision.patches"),  # the ViTs' name for it, given above
    ("vision", "visual"),
]


class Bottleneck(nn.Module):
    """CLIP's strides by average pooling, not in a convolution."""

    def __init__(self, width_in: int, width: int, stride: int, first: bool) -> None:
        super().__init__()
        self.pool = nn.AvgPool2d(stride)
        self.conv1, self.bn1 = nn.Conv2d(width_in, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        shortcut = [nn.Conv2d(width_in, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)] if first else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        y = F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))
        return F.relu(self.bn3(self.conv3(self.pool(y))) + self.downsample(self.pool(x)))


class VisionTower(nn.Module):
    def __init__(self, width: int, depths: list[int], length: int, embed_dim: int) -> None:
        super().__init__()
        self.image_size = 32 * math.isqrt(length - 1)
        half = width // 2
        self.conv1, self.bn1 = nn.Conv2d(3, half, 3, 2, 1, bias=False), nn.BatchNorm2d(half)
        self.conv2, self.bn2 = nn.Conv2d(half, half, 3, 1, 1, bias=False), nn.BatchNorm2d(half)
        self.conv3, self.bn3 = nn.Conv2d(half, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        top = width
        for stage, depth in enumerate(depths):
            inner = width << stage
            rest = (Bottleneck(4 * inner, inner, 1, first=False) for _ in range(depth - 1))
            first, top = Bottleneck(top, inner, 2 if stage else 1, first=True), 4 * inner
            self.add_module(f"layer{stage + 1}", nn.Sequential(first, *rest))
        self.positions = nn.Parameter(torch.zeros(length, top))
        self.attn = clip.Attention(clip.Shape(top, 1, top // 64, 0, ""))
        self.attn.out = nn.Linear(top, embed_dim)

    @property
    def blocks(self) -> nn.ModuleList:
        """LoRA, the probe and the attention maps all begin by asking for these."""
        raise ValueError(NO_BLOCKS)

    def forward(self, x: Tensor) -> Tensor:
        for conv, norm in ((self.conv1, self.bn1), (self.conv2, self.bn2), (self.conv3, self.bn3)):
            x = F.relu(norm(conv(x)))
        x = F.avg_pool2d(x, 2)
        for stage in range(1, 5):
            x = self.get_submodule(f"layer{stage}")(x)
        x = x.flatten(2).mT  # (b, n - 1, w)
        x = torch.cat([x.mean(1, keepdim=True), x], 1) + self.positions
        return self.attn(x, slice(0, 1))  # the mean's token alone: (b, 1, e)


class ResNetCLIP(clip.CLIP):
    def prefix(self, images: Tensor, depth: int = 0) -> clip.Prefix:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # so that float32 is float32
            feature = self.vision(images)
        return clip.Prefix(feature, feature)

    def encode_image(self, images: Tensor | clip.Prefix, layers: bool = True) -> clip.Features:
        feature = (images if isinstance(images, clip.Prefix) else self.prefix(images)).layers
        return clip.Features(feature[:, 0], feature)


def load(path: str | Path, activation: str | None, merges: Path) -> clip.CLIP:
    file = clip.find_weights(path)
    state = clip.rename(clip.read_weights(file), NAMES)
    text = clip.read_options(file.parent, open_clip=True)[1] | (
        {"hidden_act": activation} if activation else {}
    )

    def build() -> clip.CLIP:
        stages = [{key.split(".")[2] for key in state if f".layer{i}." in key} for i in range(1, 5)]
        keys = ("vision.conv3.weight", "vision.positions", "text.positions", "text.words.weight")
        width, tokens, context, words = (len(state[key]) for key in keys)
        embed_dim = len(state["text.projection.weight"])
        return ResNetCLIP(
            VisionTower(width, list(map(len, stages)), tokens, embed_dim),
            clip.TextTower(clip.read_shape(state, "text", text), context, words, embed_dim),
            clip.Tokenizer(merges),
        )

    return clip.assemble(build, state, file)
