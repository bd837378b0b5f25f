"""Finding copies of an image, even after it was resized or saved again."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

CLOSE = 0.1  # of a thumbnail's own contrast


def thumbnail(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image.convert("L").resize((16, 16), Image.Resampling.BOX))).flatten()


def first_copies(thumbnails: Sequence[Tensor], among: Sequence[Tensor]) -> Tensor:
    """For each thumbnail, the index of its first copy in `among`, or -1."""
    others, found = torch.stack(list(among)).double(), []
    for x in torch.stack(list(thumbnails)).double().split(1024):
        contrast = (x - x.mean(1, keepdim=True)).norm(dim=1, keepdim=True)
        same = torch.cdist(x, others) <= CLOSE * contrast
        found.append(torch.where(same.any(1), same.byte().argmax(1), -1))
    return torch.cat(found)


def groups(thumbnails: Sequence[Tensor]) -> Tensor:
    """A number for each image, which its copies share."""
    first = first_copies(thumbnails, thumbnails).tolist()
    for i, earlier in enumerate(first):  # a copy of a copy
        first[i] = first[earlier]
    return torch.tensor(first)
