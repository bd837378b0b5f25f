"""Around a fit on someone's own images: what is checked before it, and what is reported after."""

import random
import unicodedata
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from backbones import export
from episodes import VIEWS
from harness import adapter, datasets, hardware
from harness.cli import answer
from harness.datasets import Dataset, images
from harness.learner import Learner, StreamedSupport, Support
from harness.progress import Progress
from harness.runner import load_model
from harness.team import TEAM
from plumbing.progress import StatusLine, say

HELD = 300  # images whose views are kept in memory; more are streamed
Scores = Callable[[list[Path]], Tensor]


def check_images(dataset: Dataset) -> None:
    """Decode everything now, rather than meet a damaged file after the model has loaded."""
    if stray := datasets.loose_images(dataset):
        raise ValueError(
            f"{dataset.root / stray[0]} is in no class folder: move such images into one, or away"
        )
    errors, paths = [], dataset.labelled()[0]
    with StatusLine() as status:
        for done, path in enumerate(paths):
            status.show(f"checking images: {done:,}/{len(paths):,}")
            try:
                images.load(path, 1)
            except ValueError as error:
                errors.append(str(error))
    if errors:
        raise ValueError("\n".join(errors[:20] + [f"and {len(errors) - 20} more"] * (len(errors) > 20)))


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
    check_images(dataset)
    for name, paths in dataset.classes.items():
        answer(f"{name}: {len(paths):,} image(s), {dataset.prompt(name, config.template)!r}")
    if (seen := config.steps * config.batch_size) < VIEWS * dataset.size:
        say(f"{config.steps} steps see only {seen:,} of the {VIEWS * dataset.size:,} views: raise --steps")
    return dataset


def held_out_set(folder: str, training: Dataset, listed: bool) -> Dataset:
    """With the training set's classes, in their order. Others are an error, unless a list left them out."""
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"--val {folder} is no folder")
    dataset = datasets.load(str(Path(folder).absolute()))
    found = {unicodedata.normalize("NFC", name): paths for name, paths in dataset.classes.items() if paths}
    classes = {name: found.pop(unicodedata.normalize("NFC", name), []) for name in training.classes}
    if found and not listed:
        raise ValueError(f"--val {folder} has classes that --data lacks: {', '.join(found)}")
    if not (dataset := replace(dataset, classes=classes, names=training.names)).size:
        raise ValueError(f"--val {folder} has no images in class folders")
    check_images(dataset)
    ours, theirs = ({path.resolve() for path in each.labelled()[0]} for each in (training, dataset))
    if shared := len(ours & theirs):
        say(f"{shared:,} of --val's images are training images too, so they are not held out")
    return dataset


def save_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Take `train.save`'s arguments out of the command's flags. Empty without --save."""
    options: dict[str, Any] = {
        name: flags.pop(name) for name in ("save", "val", "merge", "overwrite") if name in flags
    }
    if "save" not in options:
        if options:
            raise ValueError(f"--{next(iter(options))} needs --save")
        return {}
    if "" in options.values():
        raise ValueError("--save and --val cannot be ''")
    if unused := [f"--{name}" for name in ("ways", "shots", "queries", "episodes", "out") if name in flags]:
        say(f"--save fits on all of the images, so it ignores {', '.join(unused)}")
    return {"folder": options.pop("save"), **options}


class Job:
    """All of `train.save` but the training. Whatever can be refused is, before the model loads."""

    def __init__(self, config: Any, folder: Path, val: str | None, merge: bool, overwrite: bool) -> None:
        if config.method == "zeroshot":
            raise ValueError("--method zeroshot tunes nothing to save: use predict.py --classes")
        if TEAM.get().size > 1:
            raise ValueError("--save is one fit on one device: run it without torchrun")
        if merge and config.model == "pe-core":
            raise ValueError(export.NO_LAYOUT)
        self.config, self.folder, self.merge, self.overwrite = config, folder, merge, overwrite
        adapter.check_target(folder, config.model, overwrite)
        device = hardware.find_device(config.device)
        scan = hardware.find_scan(device, config.scan)
        self.dataset = training_set(config)
        self.held_out = held_out_set(val, self.dataset, bool(config.class_list)) if val else None
        self.prompts = self.dataset.prompts(config.template, self.dataset.classes)
        where = hardware.describe(device, config.precision)
        say(f"{config.method} with {config.model} on {where}; scan backend: {scan}; adapter: {folder}")
        self.model = load_model(config, self.dataset, device)
        if merge:
            export.their_config(self.model)  # refuses a model that transformers has no class for
        self.status = Progress(None, config.steps, [], device)

    def support(self, learner: Learner, rng: random.Random) -> Support | StreamedSupport:
        paths, labels = self.dataset.labelled()
        if len(paths) > HELD:
            return StreamedSupport(learner, paths, labels, rng.getrandbits(62))
        self.status.show(f"preparing {VIEWS * len(paths):,} views", keep=True)
        return learner.support(paths, labels, rng)

    @torch.no_grad()
    def hits(self, dataset: Dataset, scores: Scores) -> list[int]:
        """How many of each class's images `scores` gets right."""
        right, (paths, labels), size = [0] * len(dataset.classes), dataset.labelled(), self.config.batch_size
        for i in range(0, len(paths), size):
            self.status.show(f"classifying {dataset.root.name}: {i:,}/{len(paths):,}")
            if not (found := scores(paths[i : i + size])).isfinite().all():
                raise FloatingPointError("the scores are not finite; check the weights, or lower --lr")
            for label, predicted in zip(labels[i : i + size], found.argmax(1).tolist(), strict=True):
                right[label] += label == predicted
        return right

    def before(self, scores: Scores) -> None:
        self.untuned = self.hits(self.held_out, scores) if self.held_out else []

    def finish(self, scores: Scores) -> dict[str, Any]:
        """Write the adapter, and report. A model whose scores are not finite is never written."""
        accuracy = 100 * sum(self.hits(self.dataset, scores)) / self.dataset.size
        tuned = self.hits(self.held_out, scores) if self.held_out else []
        adapter.check_target(self.folder, self.config.model, self.overwrite)  # time has passed
        adapter.write(self.folder, self.model, self.config, self.dataset.names, self.merge)
        self.status.note(f"wrote {self.folder}")
        report = report_held_out(self.held_out, self.untuned, tuned) if self.held_out else {}
        answer(f"accuracy on the training images: {accuracy:.2f}% of {self.dataset.size:,}")
        return report | {"train_accuracy": accuracy}


def report_held_out(dataset: Dataset, before: list[int], after: list[int]) -> dict[str, Any]:
    recall = {
        name: (100 * old / len(paths), 100 * new / len(paths))
        for (name, paths), old, new in zip(dataset.classes.items(), before, after, strict=True)
        if paths
    }
    accuracy = 100 * sum(before) / dataset.size, 100 * sum(after) / dataset.size
    answer("held-out recall, before -> after tuning:")
    for name, (old, new) in recall.items():
        answer(f"  {name}: {old:.2f}% -> {new:.2f}% of {len(dataset.classes[name]):,}")
    answer(f"held-out accuracy: {accuracy[0]:.2f}% -> {accuracy[1]:.2f}% of {dataset.size:,} images")
    return {"val_accuracy": accuracy, "val_recall": recall}
