"""Finding copies of an image: resized, saved again, mirrored, turned, or in other brightness or contrast."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from episodes import Episode
from harness.datasets import Dataset, images
from plumbing.console import say

OVERALL = 0.2  # how far two copies' coarse thumbnails may differ, as a share of the contrast
ANYWHERE = 20  # and any one pixel's brightness, of 255: photos from a fixed camera differ only locally
CANDIDATES = 4  # the most similar images that are looked at closely
LOOKED_AT = 500  # images of a run's first episodes


def thumbnail(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image.resize((48, 48), Image.Resampling.BILINEAR))).permute(2, 0, 1)


def coarse(x: Tensor) -> Tensor:
    """(3, 144): the brightness pattern, in the image's mean colour. JPEG keeps little more colour."""
    x = F.avg_pool2d(x, 4).flatten(1)
    brightness = x.new_tensor([[0.299, 0.587, 0.114]]) @ x
    return brightness - brightness.mean() + x.mean(1, keepdim=True)


def pattern(x: Tensor) -> Tensor:
    """A unit vector that brightness and contrast do not change."""
    brightness = coarse(x.float())[0]
    return F.normalize(brightness - brightness.mean(), dim=0)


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


def first_copies(thumbnails: Sequence[Tensor], among: Sequence[Tensor], earlier: bool = False) -> list[int]:
    """For each thumbnail, the index of a copy in `among`, or -1. With `earlier`, a lower one than its own."""
    if not among:
        return [-1] * len(thumbnails)
    patterns, found = torch.stack(list(map(pattern, among))), []
    same_bytes = {x.numpy().tobytes(): j for j, x in reversed(list(enumerate(among)))}  # as of a flat colour
    for i, image in enumerate(thumbnails):
        turned, count = turns(image), i if earlier else len(among)
        similarity, turn = (torch.stack(list(map(pattern, turned))) @ patterns[:count].T).max(0)
        closest = [j for j in similarity.topk(min(CANDIDATES, count)).indices.tolist() if similarity[j] > 0.9]
        same = same_bytes.get(image.numpy().tobytes(), count)
        copies = (j for j in closest if is_copy(turned[turn[j]], among[j]))
        found.append(same if same < count else next(copies, -1))
    return found


def groups(thumbnails: Sequence[Tensor]) -> Tensor:
    """A number for each image, which its copies share: the index of the first of them."""
    first = first_copies(thumbnails, thumbnails, earlier=True)
    for i, earlier in enumerate(first):
        first[i] = i if earlier < 0 else first[earlier]
    return torch.tensor(first)


def note_in_episodes(dataset: Dataset, drawn: Iterable[Episode]) -> None:
    thumbnails, seen = dict[str, Tensor](), []
    for episode in islice(drawn, LOOKED_AT):
        if len(thumbnails) >= LOOKED_AT:
            break
        seen.append(episode)
        for path in islice((x for x in episode.support + episode.query if x not in thumbnails), LOOKED_AT):
            with suppress(ValueError):  # a broken image stops the episode that needs it
                thumbnails[path] = thumbnail(images.load(dataset.root / path, 96))
    group = dict(zip(thumbnails, groups(list(thumbnails.values())).tolist(), strict=True))
    for episode in seen:
        shown = {group[path]: path for path in episode.support if path in group}
        if query := next((path for path in episode.query if group.get(path) in shown), None):
            pair = f"the query {query} looks like a copy of its episode's support image {shown[group[query]]}"
            return say(f"warning: {pair}. Copies inflate the accuracy: keep one of each")
