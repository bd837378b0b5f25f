"""Finding copies of an image: resized, saved again, mirrored, turned, or in other brightness or contrast."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from episodes import Episode

OVERALL = 0.2  # how far two copies' coarse thumbnails may differ, as a share of the contrast
ANYWHERE = 20  # and any one pixel's brightness, of 255: photos from a fixed camera differ only locally
CANDIDATES = 4  # the most similar images that are looked at closely


def thumbnail(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image.resize((48, 48), Image.Resampling.BILINEAR))).permute(2, 0, 1)


def coarse(x: Tensor) -> Tensor:
    """(3, 144): the brightness pattern, in the image's mean colour. JPEG keeps little more colour."""
    x = F.avg_pool2d(x, 4).flatten(1)
    brightness = x.new_tensor([[0.299, 0.587, 0.114]]) @ x
    return brightness - brightness.mean() + x.mean(1, keepdim=True)


def patterns(thumbnails: Sequence[Tensor]) -> Tensor:
    """(n, 8, 144): for each turn, a unit vector that brightness and contrast do not change."""
    brightness = torch.stack([coarse(x.float())[0] for x in thumbnails])
    square = F.normalize(brightness - brightness.mean(1, keepdim=True)).view(-1, 12, 12)
    return torch.stack(turns(square), 1).flatten(2)


def turns(x: Tensor) -> list[Tensor]:
    return [one.rot90(quarters, (1, 2)) for one in (x, x.flip(2)) for quarters in range(4)]


def alike(x: Tensor, y: Tensor) -> bool:
    ours, theirs = coarse(x), coarse(y)
    contrast = (ours - ours.mean(1, keepdim=True)).norm()
    overall = (ours - theirs).norm() <= OVERALL * contrast + 0.1
    return bool(overall and (x - y).mean(0).abs().max() <= ANYWHERE)


def is_copy(x: Tensor, y: Tensor) -> bool:
    """As they are, or once the one with less contrast is given the other's brightness and contrast."""
    x, y = x.float(), y.float()
    if alike(x, y):
        return True
    unclipped = (torch.minimum(x, y) > 8) & (torch.maximum(x, y) < 247)
    if unclipped.sum() < 100:
        return False
    weak, strong = sorted((x, y), key=lambda one: float(one[unclipped].std()))
    gain = strong[unclipped].std() / weak[unclipped].std()
    matched = (gain * (weak - weak[unclipped].mean()) + strong[unclipped].mean()).clamp(0, 255)
    same_detail = (matched - strong).mean(0).std() <= OVERALL * strong.mean(0).std()
    return bool(gain < 3 and same_detail) and alike(strong, matched)


def closest(ours: Tensor, theirs: Tensor, earlier: bool = False) -> list[list[tuple[float, int, int]]]:
    """For each of our patterns, the most similar: (similarity, index, turn). With `earlier`, lower ones."""
    similarity, turn = (ours @ theirs[:, 0].T).max(1)
    values, index = (similarity.tril(-1) if earlier else similarity).topk(min(CANDIDATES, len(theirs)))
    rows = zip(values.tolist(), index.tolist(), turn.gather(1, index).tolist(), strict=True)
    return [[one for one in zip(*row, strict=True) if one[0] > 0.9] for row in rows]


def first_copy(image: Tensor, among: Sequence[Tensor], close: Iterable[tuple[float, int, int]]) -> int:
    best = sorted(close, reverse=True)[:CANDIDATES]
    return next((j for _, j, turn in best if is_copy(turns(image)[turn], among[j])), -1)


def are_copies(thumbnails: Sequence[Tensor], among: Sequence[Tensor]) -> list[bool]:
    if not thumbnails or not among:
        return [False] * len(thumbnails)
    same, theirs = {x.numpy().tobytes() for x in among}, patterns(among)  # a flat colour has no pattern
    close = [row for part in patterns(thumbnails).split(256) for row in closest(part, theirs)]
    pairs = zip(thumbnails, close, strict=True)
    return [x.numpy().tobytes() in same or first_copy(x, among, row) >= 0 for x, row in pairs]


def screened(drawn: Episode, classes: Mapping[str, list[str]], small: Callable[[str], Tensor]) -> Episode:
    """Each query that is a copy of a support image gives way to another image of its class."""

    def distinct(paths: list[str], shown: list[str]) -> list[str]:
        with suppress(ValueError):  # a broken image stops the episode that needs it
            found = are_copies(list(map(small, paths)), list(map(small, shown)))
            return [path for path, is_one in zip(paths, found, strict=True) if not is_one]
        return paths

    shots, queries = (len(paths) // len(drawn.classes) for paths in (drawn.support, drawn.query))
    query = []
    for label, name in enumerate(drawn.classes):
        shown, asked = drawn.support[label * shots :][:shots], drawn.query[label * queries :][:queries]
        if len(kept := distinct(asked, shown)) < queries:
            rest = [x for x in classes[name] if x not in shown + asked]
            random.Random(drawn.seed).shuffle(rest)
            kept += islice((x for x in rest if distinct([x], shown)), queries - len(kept))
        if len(kept) < queries:
            raise ValueError(f"too many of {name}'s images are copies of one another: lower --queries")
        query += kept
    return replace(drawn, query=query)
