"""All of a user's images as the support of one fit."""

import random
from collections.abc import Iterator, Sequence

import torch
from PIL.Image import Image
from torch import Tensor

import episodes
import train
from clip import Prefix


def endless(items: Sequence[int], rng: random.Random) -> Iterator[int]:
    while True:
        yield from rng.sample(items, len(items))


class EvenSupport(train.Support):
    """Every class gives as many of the batches' views, however many images it has."""

    def order(self) -> Tensor:
        config = self.learner.config
        rows = [(self.labels == label).nonzero().flatten().tolist() for label in self.labels.unique()]
        if len(set(map(len, rows))) == 1:
            return super().order()
        views = [endless(of_class, self.rng) for of_class in rows]
        classes = endless(range(len(rows)), self.rng)
        size = min(config.batch_size, len(self.labels))
        return torch.tensor([[next(views[next(classes)]) for _ in range(size)] for _ in range(config.steps)])


class StreamedSupport(EvenSupport):
    """Makes each batch's views anew, for a set too large to hold: an image's take 3 MB on a ViT-B/16."""

    def view(self, row: int, seed: int) -> Image:
        image, view = divmod(row, episodes.VIEWS)
        rng = random.Random(f"{seed}/{image}")  # so an image has the same five views every time
        picture = self.learner.load_image(self.paths[image], self.learner.model.image_size)
        return episodes.views(picture, rng)[view]

    def batches(self, skip: int = 0) -> Iterator[tuple[Prefix, Tensor]]:
        seed = self.rng.getrandbits(62)
        for rows in self.order()[skip:].tolist():
            yield self.through_frozen_blocks([self.view(row, seed) for row in rows]), self.labels[rows]
