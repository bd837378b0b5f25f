"""Someone's own class folders, for a classifier that is kept: checked whole before the model loads."""

import os
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor

from episodes import read_folders
from harness import datasets
from harness.datasets import Dataset, copies, folders
from own_images import groups
from own_images.report import answer
from plumbing.console import StatusLine, say
from train import Config

USUAL_SIZE = 224  # images are checked at this size; for a model of another, they are decoded again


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
    benchmark = datasets.identify(str(root.absolute()))
    if benchmark and any(paths for name, paths in read_folders(root).items() if name in names):
        benchmark = None  # the classifier's own classes are there as folders
    if benchmark:
        read = datasets.read_benchmark(benchmark, root)
    else:
        read = read_folders(root)
        folders.note_other_files(root)
    read = folders.without_masks(root, read)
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


def note_copies(dataset: Dataset, copied: Tensor) -> None:
    paths, labels = dataset.labelled()
    repeated = [(i, first) for i, first in enumerate(copied.tolist()) if first != i]
    if repeated:
        i, first = repeated[0]
        answer(f"{len(repeated):,} image(s) look like copies of others, such as {paths[i]} of {paths[first]}")
    for i, first in [(i, first) for i, first in repeated if labels[i] != labels[first]][:5]:
        answer(f"warning: {paths[first]} and {paths[i]} look like one photo in two classes")


def are_known(val: Dataset, thumbnails: list[Tensor], training: Dataset, theirs: list[Tensor]) -> list[bool]:
    """Which of `val`'s images are copies of training images, or show one of their subjects."""
    copied, val_labels, labels = [], val.labelled()[1], training.labelled()[1]
    for label in range(len(val.classes)):  # a mirrored image may well belong to another class
        ours = [x for x, its in zip(thumbnails, val_labels, strict=True) if its == label]
        copied += copies.are_copies(ours, [x for x, its in zip(theirs, labels, strict=True) if its == label])
    met = set(groups.subjects(training)) - {""}
    likely = groups.likely_subjects(val, training.root)
    return [copy or not met.isdisjoint(names) for copy, names in zip(copied, likely, strict=True)]


def without_known(
    val: Dataset, thumbnails: list[Tensor], known: list[bool], kind: str
) -> tuple[Dataset, Tensor, str]:
    """The images to score, their groups, and what to call them."""
    found = groups.joined(groups.of_copies(thumbnails), groups.subjects(val))
    if any(known):
        example = val.labelled()[0][known.index(True)]
        answer(
            f"{sum(known):,} of --val's images are training images, copies of them or of the same subject, "
            f"such as {example}: " + ("none is held out" if all(known) else "they are left out")
        )
    new = [not x for x in known]
    return (keep(val, new), found[torch.tensor(new)], kind) if any(new) else (val, found, "training images'")
