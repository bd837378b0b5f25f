"""probe.py on a backbone: its parts from pixels, and the learner and classifier of --method probe."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import probe
from clip import CLIP
from harness.learner import Learner

NO_BLOCKS = "the probe reads a ViT's blocks, and a ResNet has none: pass --method zeroshot, or choose a ViT"
PAGE = 512  # images whose parts share one allocation, so that they do not fragment the heap


@torch.no_grad()
def encode(model: CLIP, pixels: Tensor) -> Tensor:
    """The parts of the top two thirds of the vision blocks."""
    vision, patches, tokens = model.vision, [], []
    count = (model.image_size // vision.patches.stride[0]) ** 2  # a class token stands before the patches
    x = vision.embed(pixels)
    for i, block in enumerate(vision.blocks):
        x = block(x)
        if i >= len(vision.blocks) // 3:
            patches.append(x[:, -count:])
            tokens.append(vision.pool(x))
    return probe.parts(patches, tokens)


class ProbeLearner(Learner):
    """Tunes nothing. An image's feature is its parts, (p, d), and is computed once per run."""

    def __init__(self, model: CLIP, config: Any) -> None:
        if not len(model.vision.blocks):
            raise ValueError(NO_BLOCKS)
        super().__init__(model, config)
        self.free_rows: list[Tensor] = []

    def encode_files(self, paths: Sequence[Path]) -> Tensor:
        pixels = self.pixels([self.image_loader(path) for path in paths])
        with self.autocast():
            return encode(self.model, pixels)

    def encode_once(self, path: Path) -> Tensor:
        parts = self.encode_files([path])
        self.free_rows = self.free_rows or list(parts.new_empty(PAGE, *parts.shape))
        return self.free_rows.pop().copy_(parts)


def classify(learner: Learner, auxiliary: nn.Module | None, support: Any, queries: Tensor) -> Tensor:
    x = learner.encode_queries(support.paths)
    return probe.scores(probe.fit(x, support.image_labels, learner.encode_text().final), queries)
