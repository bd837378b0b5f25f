"""All of a user's images as the support of one fit."""

import random
from collections.abc import Iterator

from PIL.Image import Image
from torch import Tensor

import episodes
import train
from clip import Prefix


class StreamedSupport(train.Support):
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
