"""The base of every learner: from files and prompts to features, with whatever is frozen computed once."""

import inspect
import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial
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
    """Views of the support images, or a batch of them."""

    views: Prefix  # five per image, through the blocks that the learner leaves alone
    labels: Tensor  # (views,)

    @staticmethod
    def from_files(learner: "Learner", paths: list[Path], labels: list[int], rng: random.Random) -> Any:
        return SupportSet(learner, paths, labels, rng)

    def take(self, rows: Tensor) -> "Support":
        return Support(Prefix(*(x[rows] for x in self.views)), self.labels[rows])


class SupportSet(Support):
    """An episode's `Support`, which also knows its files. With nothing to tune, views are made if used."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "SupportSet":
        return tuple.__new__(cls, (None, None))  # `made` stands in for the tuple's contents

    def __init__(self, learner: "Learner", paths: list[Path], labels: list[int], rng: random.Random) -> None:
        self.paths = paths
        self.image_labels = torch.tensor(labels, device=learner.model.device)  # one per path
        self.make = partial(learner.support, paths, labels, rng)
        if learner.parameters():  # before any tuning
            self.made = self.make()

    @cached_property
    def made(self) -> Support:
        return self.make()

    __eq__, __ne__, __hash__, __repr__ = object.__eq__, object.__ne__, object.__hash__, object.__repr__

    def __getattribute__(self, name: str) -> Any:
        added = getattr(type(self), name, None) is not getattr(Support, name, None)  # here or in a subclass
        ours = added or name.startswith("__") or name in vars(self) or name == "make"
        return super().__getattribute__(name) if ours else getattr(self.made, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.made)

    def __getitem__(self, index: Any) -> Any:
        return self.made[index]


class StreamedSupport:
    """Takes the place of a `Support` too large to hold, at 3 MB per image on a ViT-B/16."""

    def __init__(self, learner: "Learner", paths: Sequence[Path], labels: Sequence[int], seed: int) -> None:
        self.learner, self.paths, self.seed = learner, paths, seed
        self.labels = torch.tensor(labels, device=learner.model.device).repeat_interleave(episodes.VIEWS)

    @torch.no_grad()
    def take(self, rows: Tensor) -> Support:
        learner, views = self.learner, []
        for image, view in (divmod(row, episodes.VIEWS) for row in rows.tolist()):
            rng = random.Random(f"{self.seed}/{image}")  # so an image has the same five views every time
            views.append(episodes.views(learner.image_loader(self.paths[image]), rng)[view])
        with autocast(learner):
            prefix = learner.model.prefix(learner.pixels(views), learner.frozen_blocks)
        return Support(prefix, self.labels[rows])


class Step(NamedTuple):
    """What `train.fit` reports after each update."""

    number: int  # from 1
    loss_ce: Tensor
    loss_vtt: Tensor | None
    cosines: Tensor | None  # Eq. 16, one per tuned tensor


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
        self.frozen_image = cache(partial(call, self, "encode_once", Tensor))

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
            with autocast(self):
                parts.append(self.model.prefix(self.pixels(views), self.frozen_blocks))
        views_labels = torch.tensor(labels, device=self.model.device).repeat_interleave(episodes.VIEWS)
        return Support(Prefix(*map(torch.cat, zip(*parts, strict=True))), views_labels)

    @torch.no_grad()
    def encode_files(self, paths: Sequence[Path]) -> Tensor:
        images = self.pixels([self.image_loader(path) for path in paths])
        with autocast(self):
            return self.encode_image(images, layers=False).final.float()

    def encode_once(self, path: Path) -> Tensor:
        return self.encode_files([path])

    def encode_queries(self, paths: Sequence[Path]) -> Tensor:
        if not self.parameters():  # nothing changes, so once per image serves the whole run
            return torch.cat([self.frozen_image(path) for path in paths])
        size = self.config.batch_size
        return torch.cat([self.encode_files(paths[i : i + size]) for i in range(0, len(paths), size)])


# ---- Calling a researcher's own parts ----


def call(learner: Learner, name: str, kind: Any, *args: Any) -> Any:
    """The learner's method `name`, which gives a `kind`. If it uses that name for something else, ours."""
    own: Any = getattr(learner, name, None)
    is_function = callable(own) and not isinstance(own, (nn.Module, torch.autocast))
    if is_function and len(required(own)) == len(args):
        found = own(*args)
        if isinstance(found, kind):
            return found
    return getattr(Learner, name)(learner, *args)


def required(function: Any) -> list[str]:
    asked = inspect.signature(function).parameters.values()
    return [x.name for x in asked if x.default is x.empty and x.kind == x.POSITIONAL_OR_KEYWORD]


def tuned_tensors(learner: Learner) -> list[nn.Parameter]:
    return list(call(learner, "tuned", (list, tuple)))


def autocast(learner: Learner) -> AbstractContextManager[Any]:
    return call(learner, "autocast", AbstractContextManager)


def call_auxiliary(auxiliary: nn.Module, image: Tensor, text: Tensor, labels: Tensor) -> Tensor:
    """A loss gets the labels if it asks for them: by that name, or as a third argument with no default."""
    forward = getattr(auxiliary, "forward", auxiliary)
    if "labels" in inspect.signature(forward).parameters:
        return auxiliary(image, text, labels=labels)
    return auxiliary(image, text, labels) if len(required(forward)) == 3 else auxiliary(image, text)
