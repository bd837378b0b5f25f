"""Someone's own class folders, for a classifier that is kept: checked whole before the model loads."""

import unicodedata
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from episodes import read_folders
from harness import datasets
from harness.datasets import Dataset, copies
from plumbing.console import StatusLine, say


def check_images(dataset: Dataset, load: Callable[[Path], Image]) -> list[Tensor]:
    """Decode everything now, rather than meet a damaged file later. Returns the thumbnails."""
    if stray := datasets.loose_images(dataset):
        raise ValueError(
            f"{dataset.root / stray[0]} is in no class folder: move such images into one, or away"
        )
    errors, thumbnails, paths = [], [], dataset.labelled()[0]
    with StatusLine() as status:
        for done, path in enumerate(paths):
            status.show(f"checking images: {done:,}/{len(paths):,}")
            try:
                thumbnails.append(copies.thumbnail(load(path)))
            except ValueError as error:
                errors.append(str(error))
    if errors:
        raise ValueError("\n".join(errors[:20] + [f"and {len(errors) - 20} more"] * (len(errors) > 20)))
    return thumbnails


def training_set(config: Any) -> Dataset:
    dataset = datasets.named_by(config)
    if not dataset.size:
        raise ValueError(f"found no images in the subfolders of {dataset.root}")
    if empty := [name for name, paths in dataset.classes.items() if not paths]:
        say(f"left out, with no images: {', '.join(empty)}")
    dataset = dataset.only([name for name in dataset.classes if name not in empty])
    if not 2 <= len(dataset.classes) <= datasets.MAX_CLASSES:
        raise ValueError(
            f"a classifier takes 2 to {datasets.MAX_CLASSES:,} classes, one subfolder each, "
            f"but {dataset.root} has {len(dataset.classes):,}: {', '.join(list(dataset.classes)[:5])}"
        )
    return dataset


def held_out_set(folder: str, names: dict[str, str], listed: bool = False) -> Dataset:
    """With the classes of `names`, in their order. Others are an error, unless a list left them out."""
    if not (root := Path(folder)).is_dir():
        raise FileNotFoundError(f"--val {folder} is no folder")
    if benchmark := datasets.identify(str(root.absolute())):
        read = datasets.read_benchmark(benchmark, root)
    found = {
        unicodedata.normalize("NFC", k): v
        for k, v in (read if benchmark else read_folders(root)).items()
        if v
    }
    classes = {name: found.pop(unicodedata.normalize("NFC", name), []) for name in names}
    if found and not listed:
        raise ValueError(f"--val {folder} has classes that the classifier's --data lacks: {', '.join(found)}")
    if not (dataset := Dataset(root, classes, names, benchmark)).size:
        raise ValueError(f"--val {folder} has no images in class folders")
    return dataset


def keep(dataset: Dataset, wanted: list[bool]) -> Dataset:
    """Only the images that `wanted` marks, in the order of `labelled`."""
    marks = iter(wanted)
    return replace(
        dataset, classes={k: [x for x in paths if next(marks)] for k, paths in dataset.classes.items()}
    )


def without_copies(val: Dataset, thumbnails: list[Tensor], training: list[Tensor]) -> tuple[Dataset, str]:
    """The images to score, and what to call them."""
    new = [index < 0 for index in copies.first_copies(thumbnails, training)]
    if not all(new):
        example = val.labelled()[0][new.index(False)]
        say(
            f"{new.count(False):,} of --val's images are training images or copies, such as {example}: "
            + ("they are left out" if any(new) else "none is held out")
        )
    return (keep(val, new), "held-out") if any(new) else (val, "training copies'")
