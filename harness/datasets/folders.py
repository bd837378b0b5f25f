"""The checks that every set passes, named or not: its classes are classes, and its images are photos."""

import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice
from pathlib import Path

import numpy as np
from PIL import Image

from episodes import SUFFIXES, list_files
from harness.datasets.layouts import Classes
from plumbing.console import say

SPLIT = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?")
NO_PICTURES = (".txt", ".csv", ".json", ".xml", ".yaml", ".md", ".ini", ".db")


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def inner_folders(name: str, paths: list[str]) -> set[str]:
    """The folders that divide a class's images, or else the one that holds them all."""
    found = [x.split("/") for x in {path.rpartition("/")[0] for path in paths} if name in x.split("/")]
    start = len(os.path.commonprefix(found)) if len(found) > 1 else -1
    return {part for parts in found for part in parts[start:]} - {name}


def without_splits(root: Path, classes: Classes) -> Classes:
    """Top folders that may as well be splits are refused. A sure split beside the classes is left out."""
    inner = {name: found for name, paths in classes.items() if (found := inner_folders(name, paths))}
    doubtful = {name for name in inner if len(inner[name] & classes.keys()) > 1}
    if sure := sorted(name for name in doubtful if SPLIT.fullmatch(name.lower())):
        say(f"left out: {', '.join(sure)}, with class folders of its own, which --val can take")
        return without_splits(root, {name: paths for name, paths in classes.items() if name not in sure})
    for (a, ours), (b, theirs) in combinations(inner.items(), 2):
        if len(ours | theirs) > 1 and 2 * len(ours & theirs) > min(len(ours), len(theirs)):
            doubtful |= {a, b}
    # Where no folders are shared, only names show splits: seg_train beside seg_test, or a divided train.
    named = [(name, x, set(words(name)) - {x}) for name in classes for x in words(name) if SPLIT.fullmatch(x)]
    doubtful |= {a for a, x, rest in named for _, y, theirs in named if x != y and rest == theirs}
    doubtful |= {name for name in inner if SPLIT.fullmatch(name.lower()) and len(inner[name]) > 1}
    if doubtful:
        raise ValueError(
            f"{', '.join(sorted(doubtful)[:5])} in {root} may be splits or classes. Pass one split, as in "
            f"--data {shlex.quote(str(root / max(doubtful)))}, or list the classes in a --class-list FILE"
        )
    return classes


def is_flat(file: Path) -> bool:
    """A few values fill it, as they fill a mask."""
    try:
        with Image.open(file) as image:
            pixels = np.asarray(image.resize((32, 32), Image.Resampling.NEAREST)).reshape(1024, -1)
    except Exception:  # the episode that needs it says why
        return False
    return bool(np.sort(np.unique(pixels, axis=0, return_counts=True)[1])[-8:].sum() > 0.9 * 1024)


def masks_among(root: Path, paths: list[str], markers: Sequence[str] = ()) -> Iterator[str]:
    """A mask is flat, and is named like a photo of its class but for one word: 7_mask.png, masks/7.png."""
    shapes = set(re.sub(r"\d+", "", "\0".join(paths).lower()).split("\0"))
    counts = Counter(word for shape in shapes for word in set(words(shape)))
    markers = markers or [word for word, count in counts.most_common(20) if count < len(shapes)]

    def keys(path: str, word: str = "") -> list[str]:
        stem = path.rpartition("/")[2].rpartition(".")[0].lower()
        stem = re.sub(rf"[\W_]*{word}([\W_]*\d+$)?[\W_]*", "", stem) if word else stem
        return list(filter(None, [re.sub(r"[\W_]", "", stem), "/".join(re.findall(r"\d+", path))]))

    index = defaultdict(list)
    for path in paths if markers else []:
        for key in keys(path):
            index[key].append(path)

    def photo(path: str, word: str) -> str | None:
        return next((x for key in keys(path, word) for x in index[key] if word not in words(x.lower())), None)

    for word in markers:
        marked = (x for x in paths if word in x.lower() and word in words(x.lower()))
        first = {x: partner for x in islice(marked, 5) if (partner := photo(x, word))}
        if any(is_flat(root / x) and not is_flat(root / partner) for x, partner in first.items()):
            yield from (x for x in chain(first, marked) if photo(x, word) and is_flat(root / x))


def without_masks(root: Path, classes: Classes) -> Classes:
    masks = {path for paths in classes.values() for path in masks_among(root, paths)}
    # A folder beside the classes that is named for them may hold any class's masks.
    for name in (name for name in classes if re.search("(?i)mask|segm|annot|label", name)):
        others = [x for other in classes if other != name for x in classes[other]]
        masks |= {x for x in masks_among(root, others + classes[name], words(name)) if x.startswith(name)}
    if masks:
        say(f"left out: {len(masks):,} mask(s) of other images, such as {root / min(masks)}")
    return {name: [x for x in paths if x not in masks] for name, paths in classes.items()}


def note_other_files(folder: Path) -> None:
    if others := [path for path in list_files(folder) if not path.lower().endswith(SUFFIXES + NO_PICTURES)]:
        example = folder / others[0]
        say(f"left out: {len(others):,} file(s) of other kinds, such as {example}; convert pictures to PNG")
