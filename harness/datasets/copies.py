"""Finding copies of an image, even after it was resized or saved again."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

OVERALL = 0.2  # how far two copies' coarse thumbnails may differ, as a share of the contrast
ANYWHERE = 20  # and any one pixel's brightness, of 255: photos from a fixed camera differ only locally


def thumbnail(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image.resize((48, 48), Image.Resampling.BILINEAR))).permute(2, 0, 1)


def coarse(thumbnails: Sequence[Tensor]) -> Tensor:
    """(images, 3, 144): the brightness pattern, in the image's mean colour. JPEG keeps little more colour."""
    x = torch.stack([F.avg_pool2d(x.double(), 4) for x in thumbnails]).flatten(2)
    brightness = x.new_tensor([[0.299, 0.587, 0.114]]) @ x
    return brightness - brightness.mean(2, keepdim=True) + x.mean(2, keepdim=True)


def first_copies(thumbnails: Sequence[Tensor], among: Sequence[Tensor]) -> list[int]:
    """For each thumbnail, the index of its first copy in `among`, or -1."""
    others, found = coarse(among).flatten(1), []
    brightness = torch.stack([x.sum(0, dtype=torch.int16) for x in among]).flatten(1)
    for start in range(0, len(thumbnails), 1024):
        x = coarse(chunk := thumbnails[start : start + 1024])
        contrast = (x - x.mean(2, keepdim=True)).flatten(1).norm(dim=1, keepdim=True)
        for image, close in zip(
            chunk, torch.cdist(x.flatten(1), others) <= OVERALL * contrast + 1e-3, strict=True
        ):
            candidates = close.nonzero()[:, 0]
            worst = (brightness[candidates] - image.sum(0, dtype=torch.int16).flatten()).abs().amax(1) / 3
            found.append(min(candidates[worst <= ANYWHERE].tolist(), default=-1))
    return found


def groups(thumbnails: Sequence[Tensor]) -> Tensor:
    """A number for each image, which its copies share."""
    first = first_copies(thumbnails, thumbnails)
    for i, earlier in enumerate(first):  # a copy of a copy
        first[i] = first[earlier]
    return torch.tensor(first)
