"""Label images with a saved adapter, or zero-shot.

    python predict.py --adapter my_adapter --images new_images --out labels.csv
    python predict.py --model siglip2 --classes forest river "parking lot" --images a.jpg b.jpg --top 2

An unreadable image is named and the rest are labelled; the exit status is then 1.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from os.path import expanduser
from pathlib import Path
from typing import NamedTuple, Self

import torch
from PIL.Image import Image
from torch import Tensor

import backbones
import episodes
import train
from clip import ACTIVATIONS, CLIP
from harness import adapter, cli, datasets, hardware
from harness.datasets import tables
from plumbing.progress import StatusLine


class Prediction(NamedTuple):
    path: Path
    probabilities: dict[str, float]  # the likeliest first; empty if the image could not be read
    error: str | None = None


def find_images(paths: Iterable[str | Path]) -> list[Path]:
    """Files as they are given, and each folder's images at any depth."""
    found = []
    for path in map(Path, paths):
        if not (inside := [path / x for x in episodes.list_images(path)] if path.is_dir() else [path]):
            raise FileNotFoundError(f"found no images in {path}")
        found += inside
    return list(dict.fromkeys(found))


class Classifier:
    @torch.no_grad()
    def __init__(self, model: CLIP, prompts: dict[str, str], precision: str = "auto") -> None:
        """`prompts` maps each label to its whole prompt."""
        datasets.check_prompts(prompts, model.tokenize)
        self.model = model
        self.labels = list(prompts)
        self.precision = hardware.find_precision(model.device, precision)
        self.text = torch.cat(
            [model.encode_text(model.tokenize([p]), layers=False).final for p in prompts.values()]
        )

    @classmethod
    def load(
        cls, folder: str | Path, model: str | None = None, device: str = "auto", precision: str = "auto"
    ) -> Self:
        """From train.py --save. `model` says where the backbone is, if it has moved."""
        where = hardware.find_device(device)
        tuned, card = adapter.load(Path(folder), model)
        return cls(tuned.to(where), dict(zip(card.classes, card.prompts, strict=True)), precision)

    @classmethod
    def zero_shot(
        cls,
        classes: Sequence[str],
        model: str = train.Config.model,
        template: str = train.Config.template,
        device: str = "auto",
        activation: str | None = None,
        precision: str = "auto",
    ) -> Self:
        train.Config(template=template)  # checks it
        if not 2 <= len(classes) <= datasets.MAX_CLASSES:
            raise ValueError(f"--classes takes 2 to {datasets.MAX_CLASSES:,} names, with spaces between them")
        if len(set(classes)) < len(classes) or not all(map(str.strip, classes)):
            raise ValueError("--classes has a name that is empty, or stands twice")
        prompts = {name: template.replace("{}", datasets.readable(name)) for name in classes}
        where = hardware.find_device(device)
        return cls(backbones.load(model, activation).to(where), prompts, precision)

    @torch.no_grad()
    def logits(self, images: Sequence[Image]) -> Tensor:
        """Eq. 1, for images from `episodes.load_image`: (images, classes)."""
        pixels = episodes.to_tensor(images, self.model.mean, self.model.std, self.model.device)
        with hardware.autocast(self.model.device, self.precision):
            features = self.model.encode_image(pixels, layers=False).final
        if not (scores := train.logits(features, self.text)).isfinite().all():
            raise FloatingPointError("the scores are not finite; check the weights")
        return scores

    def predict(self, *paths: str | Path, top: int = 1, batch_size: int = 32) -> Iterator[Prediction]:
        """For files and folders, in order. One batch is in memory at a time."""
        if min(top, batch_size) < 1:
            raise ValueError("top and batch_size must be at least 1")
        files = iter(find_images(paths))
        while batch := list(islice(files, batch_size)):
            images, errors = {}, {}
            for path in batch:
                try:
                    images[path] = episodes.load_image(path, self.model.image_size)
                except ValueError as error:
                    errors[path] = str(error)
            rows = iter(self.logits(list(images.values())).softmax(1).tolist() if images else [])
            for path in batch:
                pairs = zip(self.labels, next(rows), strict=True) if path in images else ()
                yield Prediction(path, dict(sorted(pairs, key=lambda pair: -pair[1])[:top]), errors.get(path))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--adapter", type=expanduser, metavar="DIR", help="a folder made by train.py --save")
    source.add_argument("--classes", nargs="+", metavar="NAME", help="label zero-shot with these")
    add = parser.add_argument
    add("--images", type=expanduser, nargs="+", required=True, metavar="PATH", help="files and folders")
    add("--out", type=expanduser, metavar="FILE.csv", help="default: standard output")
    add("--top", type=cli.count, default=1, metavar="K", help="rows per image, likeliest first (default: 1)")
    add("--model", type=expanduser, help="the backbone (default: the adapter's own, or clip)")
    add("--template", help=f"with --classes, the prompt (default: {train.Config.template})")
    add("--activation", choices=ACTIVATIONS, help="with --classes, for weights with no config beside them")
    add("--batch-size", type=cli.count, default=32, help="default: 32")
    add("--device", default="auto", help="cpu, cuda, cuda:1, ...")
    add("--precision", choices=hardware.PRECISIONS, default="auto", help="as for train.py (default: auto)")
    args = parser.parse_args(argv)
    if args.adapter is not None and (args.template or args.activation):
        parser.error("an adapter brings its own template and activation")
    if args.out and args.out.lower().endswith((*episodes.SUFFIXES, ".json", ".safetensors")):
        parser.error(f"--out is the CSV to write, and {args.out} is not named like one")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args, failed = parse(argv), 0
    with cli.plain_errors("interrupted"), tables.write_rows(args.out) as write, StatusLine() as status:
        if not any(map(Path.exists, files := find_images(args.images))):
            raise FileNotFoundError(f"--images {files[0]} is no file or folder")
        if args.adapter is not None:
            classifier = Classifier.load(args.adapter, args.model, args.device, args.precision)
        else:
            model, template = args.model or train.Config.model, args.template or train.Config.template
            classifier = Classifier.zero_shot(
                args.classes, model, template, args.device, args.activation, args.precision
            )
        status.note(f"labelling on {hardware.describe(classifier.model.device, args.precision)}")
        write("path", "label", "probability")
        for done, one in enumerate(classifier.predict(*files, top=args.top, batch_size=args.batch_size), 1):
            for label, probability in one.probabilities.items():
                write(str(one.path), label, round(probability, 6))
            if one.error:
                failed += 1
                status.note(one.error)
            if args.out or not sys.stdout.isatty():  # rows on a terminal are their own progress
                status.show(f"{done:,}/{len(files):,} images", keep=done == len(files))
    if failed:
        sys.exit(f"error: {failed:,} of {len(files):,} images could not be read; the rest are labelled")


if __name__ == "__main__":
    main()
