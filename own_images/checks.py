"""Someone's own class folders, for a classifier that is kept: checked whole before the model loads."""

import os
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from PIL.Image import Image
from torch import Tensor

from episodes import read_folders
from harness import datasets
from harness.cli import answer
from harness.datasets import Dataset, copies, folders
from plumbing.console import StatusLine, say
from train import Config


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


def training_set(config: Config) -> Dataset:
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
    if not (root := Path(os.path.expanduser(folder))).is_dir():
        raise FileNotFoundError(f"--val {folder} is no folder")
    if benchmark := datasets.identify(str(root.absolute())):
        read = datasets.read_benchmark(benchmark, root)
    else:
        read = read_folders(root)
        folders.note_other_files(root)
    found = {unicodedata.normalize("NFC", name): paths for name, paths in read.items() if paths}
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


def note_copies(dataset: Dataset, groups: Tensor) -> None:
    paths, labels = dataset.labelled()
    repeated = [(i, first) for i, first in enumerate(groups.tolist()) if first != i]
    if repeated:
        i, first = repeated[0]
        answer(f"{len(repeated):,} image(s) look like copies of others, such as {paths[i]} of {paths[first]}")
    for i, first in [(i, first) for i, first in repeated if labels[i] != labels[first]][:5]:
        answer(f"warning: {paths[first]} and {paths[i]} look like one photo in two classes")


def without_copies(
    val: Dataset, thumbnails: list[Tensor], training: list[Tensor], labels: list[int]
) -> tuple[Dataset, str]:
    """The images to score, and what to call them. `labels` are those of `training`."""
    new, val_labels = [], val.labelled()[1]
    for label in range(len(val.classes)):  # a mirrored image may well belong to another class
        ours = [x for x, its in zip(thumbnails, val_labels, strict=True) if its == label]
        known = [x for x, its in zip(training, labels, strict=True) if its == label]
        new += [index < 0 for index in copies.first_copies(ours, known)]
    if not all(new):
        example = val.labelled()[0][new.index(False)]
        say(
            f"{new.count(False):,} of --val's images are training images or copies, such as {example}: "
            + ("they are left out" if any(new) else "none is held out")
        )
    return (keep(val, new), "held-out") if any(new) else (val, "training copies'")
