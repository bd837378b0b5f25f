"""What a saved classifier keeps to recognise its training images: a few bytes of hashes, and no picture."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor

import clip
from harness.datasets import copies

FILE = "seen.safetensors"
BITS, NEAR = 256, 12  # a copy's bits differ in at most so many places
# Each bit is the sign of a random projection. NumPy never changes this generator's numbers.
DIRECTIONS = torch.from_numpy(np.random.RandomState(0).randn(24 * 24, BITS)).float()


def number(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:7])


def signs(thumbnails: Sequence[Tensor]) -> Tensor:
    """(n, BITS) values of 1 or -1, which brightness and contrast do not change."""
    grey = torch.stack([F.avg_pool2d(x.float(), 2).mean(0).flatten() for x in thumbnails])
    return torch.where((grey - grey.mean(1, keepdim=True)) @ DIRECTIONS > 0, 1.0, -1.0)


class Seen(NamedTuple):
    """A row for each training image."""

    labels: Tensor
    exact: Tensor  # a hash of its thumbnail
    subjects: Tensor  # a hash of its subject's name
    bits: Tensor  # (n, BITS / 8)
    reach: Tensor  # the bits in which a copy may differ: fewer than any other photo of its class does

    def recognises(
        self, thumbnails: Sequence[Tensor], labels: list[int], names: list[list[str]]
    ) -> list[bool]:
        known = torch.from_numpy(np.unpackbits(self.bits.numpy(), 1)).float() * 2 - 1
        exact, subjects = set(self.exact.tolist()), set(self.subjects.tolist()) - {number(b"")}
        found = []
        for x, label, likely in zip(thumbnails, labels, names, strict=True):
            rows = self.labels == label  # a mirrored image may well belong to another class
            near = (BITS - signs(copies.turns(x)) @ known[rows].T) / 2 <= self.reach[rows]
            is_met = any(number(name.encode(errors="replace")) in subjects for name in likely)
            found.append(is_met or number(x.numpy().tobytes()) in exact or bool(near.any()))
        return found


def describe(thumbnails: Sequence[Tensor], labels: list[int], names: Sequence[str], copied: Tensor) -> Seen:
    x, classes, reach = signs(thumbnails), torch.tensor(labels), []
    for rows in torch.arange(len(x)).split(256):
        others = (classes[rows, None] == classes) & (copied[rows, None] != copied)
        nearest = torch.where(others, (BITS - x[rows] @ x.T) / 2, BITS).amin(1)
        reach.append(((nearest - 1) // 2).clamp(max=NEAR).short())
    exact = [number(one.numpy().tobytes()) for one in thumbnails]
    subjects = [number(name.encode(errors="replace")) for name in names]
    bits = torch.from_numpy(np.packbits((x > 0).numpy(), 1))
    return Seen(classes, torch.tensor(exact), torch.tensor(subjects), bits, torch.cat(reach))


def write(folder: Path, seen: Seen) -> None:
    (folder / FILE).write_bytes(save(seen._asdict()))


def read(folder: Path) -> Seen | None:
    """None for a classifier that was saved without."""
    if not (folder / FILE).is_file():
        return None
    stored = {key: x.clone() for key, x in clip.read_weights(folder / FILE).items()}
    if stored.keys() != set(Seen._fields):
        raise ValueError(f"{folder / FILE} is damaged")
    return Seen(**stored)
