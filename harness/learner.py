"""The base of every learner: from files and prompts to features, with whatever is frozen computed once."""

import random
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor, nn

import episodes
from clip import CLIP, Features, Prefix
from harness import hardware
from harness.datasets.images import Loader


class Support(NamedTuple):
    views: Prefix  # five an image, through the blocks that the learner leaves alone
    labels: Tensor  # (views,)

    def take(self, rows: Tensor) -> "Support":
        return Support(Prefix(*(x[rows] for x in self.views)), self.labels[rows])


class StreamedSupport:
    """A support set too large to hold, at 3 MB an image on a ViT-B/16. Each batch is made from the files."""

    def __init__(self, learner: "Learner", paths: Sequence[Path], labels: Sequence[int], seed: int) -> None:
        self.learner, self.paths, self.seed = learner, paths, seed
        self.labels = torch.tensor(labels, device=learner.model.device).repeat_interleave(episodes.VIEWS)

    @torch.no_grad()
    def take(self, rows: Tensor) -> Support:
        learner, views = self.learner, []
        for image, view in (divmod(row, episodes.VIEWS) for row in rows.tolist()):
            rng = random.Random(f"{self.seed}/{image}")  # so an image has the same five views every time
            views.append(episodes.views(learner.image_loader(self.paths[image]), rng)[view])
        with learner.autocast():
            return Support(
                learner.model.prefix(learner.pixels(views), learner.frozen_blocks), self.labels[rows]
            )


class SupportSet:
    """An episode's support images. It also serves as their `Support`, which is made only if it is used."""

    def __init__(self, learner: "Learner", paths: list[Path], labels: list[int], rng: random.Random) -> None:
        self.paths = paths
        self.image_labels = torch.tensor(labels, device=learner.model.device)  # one per path
        self.make = lambda: learner.support(paths, labels, rng)
        if learner.parameters():  # before any tuning
            self.made = self.make()

    @cached_property
    def made(self) -> Support:
        return self.make()

    def __getattr__(self, name: str) -> Any:  # views, labels and take
        return getattr(object.__getattribute__(self, "made"), name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.made)

    def __getitem__(self, index: int) -> Any:
        return self.made[index]


class Learner:
    """Owns what is tuned, and gives image and text features. This base tunes nothing: it is zero-shot."""

    frozen_blocks = 0  # the lowest vision blocks, which run once per view and not once per step

    def __init__(self, model: CLIP, config: Any) -> None:
        self.model = model
        self.config = config
        self.image_loader: Any = Loader(model.image_size)
        self.auxiliaries: dict[str, nn.Module] = {}  # by method, under --compile
        # One at a time, so that a cached feature does not depend on the episode that first needed it.
        self.frozen_text = cache(
            torch.no_grad()(lambda prompt: model.encode_text(model.tokenize([prompt])).layers)
        )
        self.frozen_image = cache(self.encode_once)

    def autocast(self) -> torch.autocast:
        return hardware.autocast(self.model.device, self.config.precision)

    def parameters(self) -> list[nn.Parameter]:
        return []

    def tuned(self) -> list[nn.Parameter]:
        return [p for p in self.parameters() if p.requires_grad]

    def optimizer(self) -> torch.optim.Optimizer:
        config = self.config
        fused = self.model.device.type in ("cpu", "cuda")
        return torch.optim.AdamW(self.parameters(), config.lr, weight_decay=config.weight_decay, fused=fused)

    def reset(self, prompts: list[str]) -> None:
        """Begin an episode with these classes."""
        self.class_prompts, self.class_ids = prompts, self.model.tokenize(prompts)
        self.class_layers = torch.cat([self.frozen_text(prompt) for prompt in prompts])  # (ways, l, e)

    def encode_text(self) -> Features:
        """The classes' features. A learner that changes the text tower computes them here instead."""
        return Features(self.class_layers[:, -1], self.class_layers)

    def encode_image(self, images: Tensor | Prefix, layers: bool) -> Features:
        return self.model.encode_image(images, layers)

    def pixels(self, images: Sequence[Image]) -> Tensor:
        return episodes.to_tensor(images, self.model.mean, self.model.std, self.model.device)

    @torch.no_grad()
    def support(self, paths: Sequence[Path], labels: Sequence[int], rng: random.Random) -> Support:
        parts = []
        for path in paths:
            views = episodes.views(self.image_loader(path), rng)
            with self.autocast():
                parts.append(self.model.prefix(self.pixels(views), self.frozen_blocks))
        views_labels = torch.tensor(labels, device=self.model.device).repeat_interleave(episodes.VIEWS)
        return Support(Prefix(*map(torch.cat, zip(*parts, strict=True))), views_labels)

    @torch.no_grad()
    def encode_files(self, paths: Sequence[Path]) -> Tensor:
        images = self.pixels([self.image_loader(path) for path in paths])
        with self.autocast():
            return self.encode_image(images, layers=False).final.float()

    def encode_once(self, path: Path) -> Tensor:
        return self.encode_files([path])

    def encode_queries(self, paths: Sequence[Path]) -> Tensor:
        if not self.parameters():  # nothing changes, so once per image serves the whole run
            return torch.cat([self.frozen_image(path) for path in paths])
        size = self.config.batch_size
        return torch.cat([self.encode_files(paths[i : i + size]) for i in range(0, len(paths), size)])
