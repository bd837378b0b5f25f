"""Groups: images of one subject, which must not stand on both sides of an estimate.

A subfolder within a class, a lesion or a patient in a label table, and a set of copies are each a group.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from episodes import SUFFIXES
from harness.datasets import Dataset, copies, images, layouts
from harness.datasets.tables import find_tables, read_rows
from plumbing.console import StatusLine

SUBJECTS = ["lesion_id", "lesion id", "subject_id", "subject id", "patient_id", "patient id"]  # the last wins
NAMES_IMAGE = re.compile(r"(?i)^(ima?ge?|photo|picture|file|path|name)[ _]?(id|index|name|path|file)?$")
LEAF = 512  # images that are all compared with each other
TREES = 6


def subfolders(dataset: Dataset) -> list[str]:
    """Each image's first subfolder within its class. One around all of a class's images is only a wrapper."""
    parts = {name: [path.split("/")[:-1] for path in paths] for name, paths in dataset.classes.items()}
    shared = {name: len(os.path.commonprefix(found)) for name, found in parts.items()}
    divided = [shared[name] for name, found in parts.items() if any(x[shared[name] :] for x in found)]
    names = []
    for name, found in parts.items():
        if not any(x[shared[name] :] for x in found):  # beside classes with several subjects, it has one
            shared[name] = min(shared[name], max(divided, default=shared[name]))
        names += ["".join(x[shared[name] :][:1]) for x in found]
    return names


def stem(path: str) -> str:
    path = path.replace("\\", "/").lower()
    return path.rpartition(".")[0] if path.endswith(SUFFIXES) else path


def images_in_table(file: Path, column: str) -> Iterator[tuple[str, str]]:
    """(image, subject) for each row whose `column` is filled, once for each column that names images."""
    rows = (row for _, row in read_rows(file, [column]))
    header = next((row for row in rows if column in map(str.lower, row)), None)  # past any title
    if header is None:
        return
    place = [cell.lower() for cell in header].index(column)
    naming = [i for i, cell in enumerate(header) if NAMES_IMAGE.search(cell)]
    for row in rows:
        if len(row) > place and row[place]:
            yield from ((row[i], row[place]) for i in naming if i < len(row))


def listed_subjects(roots: Sequence[Path]) -> dict[str, str]:
    """From the tables in and beside these folders. Images are named with their class's folder, or without."""
    folders = [x for root in roots for x in (root.resolve().parent, *layouts.walk(root, 3))]
    found: dict[str, str] = {}
    for column in SUBJECTS:
        for file in find_tables(dict.fromkeys(folders), [column]):
            for path, subject in images_in_table(file, column):
                end = stem(path).split("/")[-2:]
                found[end[-1]] = found["/".join(end)] = subject
    return found


def subjects(dataset: Dataset, *more: Path) -> list[str]:
    """A name for each image's subject, in the order of `labelled`. It is empty where none is known.

    `more` are other folders whose tables may list these images.
    """
    paths = [path for paths in dataset.classes.values() for path in paths]
    listed = listed_subjects([*more, dataset.root])
    by_table = dataset.benchmark in layouts.TABLES  # whose folders are only the parts of a download
    folders = [""] * len(paths) if by_table else subfolders(dataset)
    boxed = (str(file) * part.startswith("xywh") for file, part in map(images.split, map(Path, paths)))
    ends = (stem(path).split("/")[-2:] for path in paths)
    named = (listed.get("/".join(end)) or listed.get(end[-1], "") for end in ends)
    return [name or folder or file for name, folder, file in zip(named, folders, boxed, strict=True)]


def likely_subjects(val: Dataset, *more: Path) -> list[list[str]]:
    """For each image, what to look up among a training set's subjects: its own, and its folders."""
    folders = (path.split("/")[1:-1] for paths in val.classes.values() for path in paths)
    return [[name, *parts] for name, parts in zip(subjects(val, *more), folders, strict=True)]


def leaves(x: Tensor, rows: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """`rows`, halved along random directions until they are few. Close rows of `x` mostly stay together."""
    if len(rows) <= LEAF:
        yield rows.sort().values
        return
    first, second = x[rows[torch.randperm(len(rows), generator=generator)[:2]]]
    for half in rows[(x[rows] @ (first - second)).argsort(stable=True)].chunk(2):
        yield from leaves(x, half, generator)


def of_copies(thumbnails: Sequence[Tensor]) -> Tensor:
    """A number for each image, which its copies share: the index of the first of them."""
    count, generator = len(thumbnails), torch.Generator().manual_seed(0)
    found: list[set[tuple[float, int, int]]] = [set() for _ in thumbnails]
    with StatusLine() as status:
        patterns = copies.patterns(thumbnails)
        unturned = patterns.mean(1)  # the same for every turn of an image
        for tree in range(TREES if count > LEAF else 1):
            status.show(f"comparing {count:,} images: pass {tree + 1}")
            for rows in leaves(unturned, torch.arange(count), generator):
                index = rows.tolist()
                for i, close in zip(index, copies.closest(patterns[rows], patterns[rows], True), strict=True):
                    found[i].update((round(similarity, 5), index[j], turn) for similarity, j, turn in close)
        same: dict[bytes, int] = {}  # as of a flat colour, which has no pattern
        first = [same.setdefault(x.numpy().tobytes(), i) for i, x in enumerate(thumbnails)]
        for i, image in enumerate(thumbnails):
            status.show(f"comparing images closely: {i:,}/{count:,}")
            copy = first[i] if first[i] < i else copies.first_copy(image, thumbnails, found[i])
            first[i] = i if copy < 0 else first[copy]
    return torch.tensor(first)


def joined(copied: Tensor, names: Sequence[str]) -> Tensor:
    """One number for all images that copies or a subject's name connect: the index of the first of them."""
    first = copied.tolist()

    def find(i: int) -> int:
        while first[i] != i:
            first[i] = first[first[i]]
            i = first[i]
        return i

    met: dict[str, int] = {}
    for i, name in enumerate(names):
        if name:
            low, high = sorted((find(i), find(met.setdefault(name, i))))
            first[high] = low
    return torch.tensor([find(i) for i in range(len(first))])
