"""Label images with a saved classifier, or zero-shot.

    python predict.py --adapter my_adapter --images new_images --out labels.csv
    python predict.py --adapter my_adapter --val labelled_folders
    python predict.py --classes forest river "parking lot" --images a.jpg b.jpg --top 2

An unreadable image is named and the rest are labelled; the exit status is then 1.
"""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from PIL.Image import Image
from torch import Tensor

import backbones
import episodes
import train
from clip import ACTIVATIONS, CLIP
from harness import cli, datasets, hardware, probing, settings
from harness.datasets import folders
from own_images import adapter, checks, groups, kept_probe, report, seen
from own_images.inputs import find_images, read, unpack
from own_images.kept_probe import Kept
from own_images.spreadsheet import COLUMNS, keep_earlier, write_rows
from own_images.store import Store
from plumbing.console import StatusLine, say


class Prediction(NamedTuple):
    path: Any  # a Path, or None for a picture given in memory
    probabilities: dict[str, float]  # the likeliest first; empty if the image could not be read
    error: str | None = None
    unfamiliar: bool = False  # only a probe says so: unlike all of the images that it was fitted on


class Classifier:
    folder: Path | None = None  # that it was loaded from

    def __init__(
        self, model: CLIP, prompts: dict[str, str], precision: str = "float32", probe: Kept | None = None
    ) -> None:
        """`prompts` maps each label to its whole prompt. With no `probe`, it classifies by Eq. 1."""
        datasets.check_prompts(prompts, model.tokenize)
        self.model = model
        self.labels = list(prompts)
        self.probe = probe
        precision = hardware.find_precision(model.device, precision)
        self.learner = train.Learner(model, train.Config(precision=precision))
        if not probe:
            self.learner.reset(list(prompts.values()))

    @classmethod
    def load(
        cls, folder: str | Path, model: str | None = None, device: str = "auto", precision: str = "float32"
    ) -> Self:
        """From train.py --save. `model` says where the backbone is, if it has moved."""
        folder, where = Path(os.path.expanduser(folder)), hardware.find_device(device)
        if (folder / adapter.PROBE_CARD).is_file():
            backbone, card, kept = kept_probe.load(folder, model, where)
        else:
            (backbone, card), kept = adapter.load(folder, model), None
        loaded = cls(backbone.to(where), dict(zip(card.classes, card.prompts, strict=True)), precision, kept)
        loaded.folder = folder
        return loaded

    @classmethod
    def zero_shot(
        cls,
        classes: Sequence[str],
        model: str = train.Config.model,
        template: str = train.Config.template,
        device: str = "auto",
        activation: str | None = None,
        precision: str = "float32",
    ) -> Self:
        """From the classes' names alone."""
        settings.check_template(template)
        if isinstance(classes, str):
            raise ValueError(f"classes must be a list of names, not the one string {classes!r}")
        if not 2 <= len(classes) <= datasets.MAX_CLASSES:
            raise ValueError(f"--classes takes 2 to {datasets.MAX_CLASSES:,} names, with spaces between them")
        if len(set(classes)) < len(classes) or not all(map(str.strip, classes)):
            raise ValueError("--classes has a name that is empty, or stands twice")
        prompts = {name: template.replace("{}", datasets.readable(name)) for name in classes}
        where = hardware.find_device(device)
        return cls(backbones.load(model, activation).to(where), prompts, precision)

    @torch.no_grad()
    def judge(self, images: Sequence[Image]) -> tuple[Tensor, list[bool]]:
        """For images from `episodes.load_image`: their logits (images, classes), and which are unfamiliar."""
        model = self.model
        pixels = self.learner.pixels(images)
        with self.learner.autocast():
            x = probing.encode(model, pixels) if self.probe else model.encode_image(pixels, False).final
        if self.probe:
            return train.finite(self.probe.logits(x)), self.probe.unfamiliar(x).tolist()
        return train.finite(train.logits(x, self.learner.encode_text().final)), [False] * len(x)

    def logits(self, images: Sequence[Image]) -> Tensor:
        return self.judge(images)[0]

    def label(self, images: Sequence[Image], top: int) -> Iterator[Prediction]:
        logits, unfamiliar = self.judge(images)
        for row, flag in zip(logits.softmax(1).tolist(), unfamiliar, strict=True):
            ranked = sorted(zip(self.labels, row, strict=True), key=lambda pair: -pair[1])
            yield Prediction(None, dict(ranked[:top]), None, flag)

    def predict(self, *paths: Any, top: int = 1, batch_size: int = 32) -> Iterator[Prediction]:
        """A prediction for each image, in order. One batch is held at a time.

        `paths` are files, folders, PIL images, RGB arrays of bytes, or lists of those.
        """
        if min(top, batch_size) < 1:
            raise ValueError("top and batch_size must be at least 1")
        loaded = (read(source, self.model.image_size) for source in unpack(paths, set()))
        while batch := list(islice(loaded, batch_size)):
            labelled = self.label([image for _, image in batch if isinstance(image, Image)], top)
            for path, image in batch:
                failed = isinstance(image, str)
                yield Prediction(path, {}, str(image)) if failed else next(labelled)._replace(path=path)

    def score(self, folder: str | Path, batch_size: int = 32) -> dict[str, Any]:
        """Print the report on class folders, and return its figures."""
        dataset = checks.held_out_set(str(folder), {label: label for label in self.labels})
        decoded = Store(checks.USUAL_SIZE)
        thumbnails = checks.check_images(dataset, decoded)
        trained_on = self.folder and seen.read(self.folder)
        known = [False] * dataset.size
        if trained_on:
            known = trained_on.recognises(thumbnails, dataset.labelled()[1], groups.likely_subjects(dataset))
        elif self.folder:
            say(f"{self.folder} cannot tell its training images from new ones: save it again for that")
        dataset, found, kind = checks.without_known(dataset, thumbnails, known, "validation")
        if self.model.image_size != decoded.size:
            decoded = Store(self.model.image_size)
        paths, logits = dataset.labelled()[0], []
        with StatusLine() as status:
            for i in range(0, len(paths), batch_size):
                status.show(f"{i:,}/{len(paths):,} images")
                logits.append(self.logits(list(map(decoded, paths[i : i + batch_size]))).cpu())
        return report.show(kind, dataset, torch.cat(logits), groups=found)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--adapter", type=cli.path, metavar="DIR", help="a folder made by train.py --save")
    source.add_argument("--classes", nargs="+", metavar="NAME", help="label zero-shot with these")
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--images", type=cli.path, nargs="+", metavar="PATH", help="files and folders to label")
    task.add_argument("--val", type=cli.path, metavar="FOLDER", help="class folders to score it on")
    add = parser.add_argument
    add("--out", type=cli.path, metavar="FILE.csv", help="default: standard output")
    add("--top", type=cli.count, default=1, metavar="K", help="rows per image, likeliest first (default: 1)")
    add("--model", type=cli.path, help="the backbone (default: the adapter's own, or clip)")
    add("--template", help=f"with --classes, the prompt (default: {train.Config.template})")
    add("--activation", choices=ACTIVATIONS, help="with --classes, for weights with no config beside them")
    add("--batch-size", type=cli.count, default=32, help="default: 32")
    add("--device", default="auto", help="cpu, cuda, cuda:1, ...")
    add("--precision", choices=hardware.PRECISIONS, default="float32", help="default: float32")
    args = parser.parse_args(argv)
    if args.adapter is not None and (args.template or args.activation):
        parser.error("an adapter brings its own template and activation")
    if args.val and args.out:
        parser.error("--val prints a report; --out is for the labels of --images")
    if args.out and args.out.lower().endswith((*episodes.SUFFIXES, ".json", ".safetensors")):
        parser.error(f"--out is the CSV to write, and {args.out} is not named like one")
    return args


def load(args: argparse.Namespace) -> Classifier:
    if args.adapter is not None:
        classifier = Classifier.load(args.adapter, args.model, args.device, args.precision)
    else:
        model = args.model or train.Config.model
        template = args.template or train.Config.template
        options = args.device, args.activation, args.precision
        classifier = Classifier.zero_shot(args.classes, model, template, *options)
    say(f"labelling on {hardware.describe(classifier.model.device, args.precision)}")
    return classifier


def label(args: argparse.Namespace) -> None:
    failed = unfamiliar = 0
    with write_rows(args.out) as write, StatusLine() as status:
        if not any(map(Path.exists, files := find_images(args.images))):
            raise FileNotFoundError(f"--images {files[0]} is no file or folder")
        for folder in filter(Path.is_dir, map(Path, args.images)):
            folders.note_other_files(folder)
        classifier = load(args)
        is_probe = classifier.probe is not None
        write(*COLUMNS[: 3 + is_probe])
        for done, one in enumerate(classifier.predict(*files, top=args.top, batch_size=args.batch_size), 1):
            flag = [int(one.unfamiliar)] if is_probe else []
            for name, probability in one.probabilities.items():
                write(str(one.path), name, round(probability, 6), *flag)
            unfamiliar += sum(flag)
            if one.error:
                failed += 1
                status.note(one.error)
            if args.out or not sys.stdout.isatty():  # rows on a terminal are their own progress
                status.show(f"{done:,}/{len(files):,} images", keep=done == len(files))
        if failed == len(files):  # raised in here, so that an earlier CSV stays
            raise ValueError(f"no image could be read, so {args.out or 'the output'} is not written")
        if failed and (earlier := keep_earlier(args.out)):
            status.note(f"some images failed, so the earlier {args.out} is kept as {earlier}")
    counted = f"{unfamiliar:,} of {len(files) - failed:,} images are unfamiliar: unlike all training images"
    if failed:
        lost = f"error: {failed:,} of {len(files):,} images could not be read; the rest are labelled"
        sys.exit(lost + f", and {counted}" * is_probe)
    if is_probe:
        say(counted)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    with cli.plain_errors("interrupted"):
        if args.images:
            label(args)
        elif Path(args.val).is_dir():
            load(args).score(args.val, args.batch_size)
        else:
            raise FileNotFoundError(f"--val {args.val} is no folder")


if __name__ == "__main__":
    main()
