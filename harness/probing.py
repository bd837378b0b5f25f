"""probe.py on a backbone: its parts from pixels, and the classifier of --method probe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import probe
from clip import CLIP

PAGE = 512  # images whose parts share one allocation, so that they do not fragment the heap


@torch.no_grad()
def encode(model: CLIP, pixels: Tensor) -> Tensor:
    """The parts of the top two thirds of the vision blocks."""
    vision, patches, tokens = model.vision, [], []
    lowest = len(vision.blocks) // 3
    count = (model.image_size // vision.patches.stride[0]) ** 2  # a class token stands before the patches
    x = vision.embed(pixels)
    for i, block in enumerate(vision.blocks):
        x = block(x)
        if i >= lowest:
            patches.append(x[:, -count:])
            tokens.append(vision.pool(x))
    return probe.parts(patches, tokens)


def parts_shape(model: CLIP) -> tuple[int, int]:
    """Of one image's parts: (p, d)."""
    depth = len(model.vision.blocks)
    return 3 * (depth - depth // 3), max(model.vision.shape.width, model.embed_dim)


def paged_parts(model: CLIP) -> Callable[[CLIP, Tensor], Tensor]:
    """`encode` for a `train.Learner`, which keeps each image's parts for the whole run."""
    shape = parts_shape(model)
    free: list[Tensor] = []

    def features(model: CLIP, pixels: Tensor) -> Tensor:
        parts = encode(model, pixels)
        if len(parts) > 1:  # a batch is not kept
            return parts
        if not free:
            free.extend(parts.new_empty(PAGE, 1, *shape))
        return free.pop().copy_(parts)

    return features


def classify(learner: Any, auxiliary: nn.Module | None, support: Any, queries: Tensor) -> Tensor:
    x = learner.encode_queries(support.paths)
    return probe.scores(probe.fit(x, support.image_labels, learner.encode_text().final), queries)
