"""From `--data` to classes, their images and the words for them."""

import hashlib
import json
import random
import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

import episodes
from episodes import SUFFIXES, entries, read_folders
from harness.datasets import folders, layouts
from harness.datasets.layouts import Benchmark
from harness.datasets.meta_dataset import MEMBERS
from harness.datasets.tables import read_class_list, read_names
from plumbing.console import say
from plumbing.download import DownloadError, download
from plumbing.files import filled, unpack
from plumbing.hub import HubFile

MAX_CLASSES = 1000  # in one classifier
DEMO = Path(__file__).with_name("demo")
# fmt: off
EUROSAT_ZIP = HubFile("torchgeo/eurosat", "c877bcd43f099cd0196738f714544e355477f3fd", "EuroSAT.zip",
                      94_280_567, "8ebea626349354c5328b142b96d0430e647051f26efc2dc974c843f25ecf70bd",
                      "dataset")
# fmt: on
EUROSAT_URL = "https://zenodo.org/records/7711810/files"  # the second source
EUROSAT_ZIPS = {"EuroSAT_RGB.zip": (94_658_721, "md5:f46e308c4d50d4bf32fedad2d3d62f3b")}
ISIC_URL = "https://isic-archive.s3.amazonaws.com/challenges/2018"
ISIC_ZIPS = {
    "ISIC2018_Task3_Training_GroundTruth.zip": (36_681, "md5:8302427e4ce0c107559531b9f444abe9"),
    "ISIC2018_Task3_Training_Input.zip": (
        2_771_732_744,
        "sha256:4151b6de5e31eb21586732d2dc0df047737501d5f5333cb52b071ad704364cc0",
    ),
}


def fetch_archives(url: str, pins: dict[str, tuple[int, str]], folder: Path) -> None:
    """Archives that the user put beside `folder` are used, and kept."""
    archives = [folder.parent / name for name in pins]
    fetched = [download(f"{url}/{x.name}", x, *pins[x.name]) for x in archives if not x.is_file()]
    unpack(archives, folder)
    for archive in fetched:
        archive.unlink(missing_ok=True)


def fetch_eurosat(folder: Path) -> None:
    try:
        unpack([EUROSAT_ZIP.fetch()], folder)
    except DownloadError as error:
        say(f"{error}; trying EuroSAT's second source")
        fetch_archives(EUROSAT_URL, EUROSAT_ZIPS, folder)


def fetch_isic(folder: Path) -> None:
    say("ISIC 2018 is licensed CC BY-NC 4.0: for non-commercial use, with credit")
    fetch_archives(ISIC_URL, ISIC_ZIPS, folder)


BENCHMARKS = {
    "eurosat": Benchmark(
        layouts.eurosat,
        "class folders such as AnnualCrop",
        "EuroSAT_RGB.zip from https://zenodo.org/records/7711810",
        10,
        fetch_eurosat,
        layouts.EUROSAT,
    ),
    "cropdisease": Benchmark(
        layouts.cropdisease,
        "class folders such as Apple___healthy",
        "https://www.kaggle.com/datasets/saroz014/plant-disease (it needs a login)",
        38,
    ),
    "isic": Benchmark(
        layouts.isic,
        " or ".join(layouts.ISIC_LABELS[:2]),
        "the 2018 task 3 training images and ground truth from https://challenge.isic-archive.com/data",
        7,
        fetch_isic,
        layouts.ISIC,
    ),
    "chestx": Benchmark(
        layouts.chestx,
        " or ".join(layouts.CHESTX_LABELS[:2]),
        "the images and the CSV from https://nihcc.app.box.com/v/ChestXray-NIHCC",
        7,
    ),
}
NAMES = [*BENCHMARKS, *MEMBERS, "demo"]


@dataclass(frozen=True)
class Dataset(episodes.Dataset):
    """With what a command needs: drawing from it, checking it and describing it."""

    benchmark: str | None = field(default=None, compare=False)

    @property
    def size(self) -> int:
        return sum(map(len, self.classes.values()))

    def check_prompts(self, template: str, tokenize: Callable[[list[str]], Tensor]) -> None:
        check_prompts(dict(zip(self.classes, self.prompts(template, self.classes), strict=True)), tokenize)

    def labelled(self) -> tuple[list[Path], list[int]]:
        """Every image, and the index of its class."""
        labels = [label for label, paths in enumerate(self.classes.values()) for _ in paths]
        return [self.root / path for paths in self.classes.values() for path in paths], labels

    def only(self, kept: Collection[str]) -> "Dataset":
        classes = {name: paths for name, paths in self.classes.items() if name in kept}
        return replace(self, classes=classes, names={name: self.names[name] for name in classes})

    def draw(self, count: int, seed: int) -> "Dataset":
        """At most `count` images of each class. A smaller draw is part of a larger one."""
        classes = {}
        for name, paths in self.classes.items():
            order = random.Random(f"{seed}/{name}").sample(range(len(paths)), len(paths))
            classes[name] = [paths[i] for i in sorted(order[:count])]
        return replace(self, classes=classes)

    def for_episodes(self, ways: int, images: int) -> "Dataset":
        """Without the classes that have fewer than `images` images."""
        kept = {name: paths for name, paths in self.classes.items() if len(paths) >= images}
        if small := [f"{name} ({len(paths)})" for name, paths in self.classes.items() if name not in kept]:
            say(f"left out, with fewer than the {images} images that an episode takes: {', '.join(small)}")
        if len(kept) < ways:
            raise ValueError(
                f"an episode needs {ways} classes of {images} images, but {self.root} has {len(kept)}"
                f"{': ' if kept else ''}{', '.join(kept)}. Check that --data holds one subfolder "
                "per class, or lower --ways, --shots or --queries"
            )
        if stray := loose_images(self):
            say(f"left out, in no class folder: {len(stray):,} image(s), such as {self.root / stray[0]}")
        usable = self.only(kept)
        say(f"data: {usable.size:,} images of {len(kept)} classes in {self.root}")
        return usable

    def fingerprint(self) -> str:
        """A hash of the listing, from which the episodes follow."""
        return hashlib.sha256(json.dumps(self.classes).encode()).hexdigest()

    def describe(self) -> dict[str, Any]:
        return {"benchmark": self.benchmark, "classes": len(self.classes), "images": self.size}


def check_prompts(prompts: dict[str, str], tokenize: Callable[[list[str]], Tensor]) -> None:
    """Before any training: every class's prompt fits the model, and no two read the same to it."""
    seen: dict[tuple[int, ...], str] = {}
    for name, ids in zip(prompts, tokenize(list(prompts.values())).tolist(), strict=True):
        if (twin := seen.setdefault(tuple(ids), name)) != name:
            raise ValueError(
                f"the classes {twin} and {name} have the same prompt, {prompts[name]!r}: "
                "give them different words (in training, with --names)"
            )


def loose_images(dataset: Dataset) -> list[str]:
    """The images that lie beside a plain folder's class folders."""
    files = [] if dataset.benchmark else [entry.name for entry in entries(dataset.root) if entry.is_file()]
    return [name for name in files if name.lower().endswith(SUFFIXES)]


def readable(folder: str) -> str:
    """Tomato___Late_blight reads "Tomato Late blight", and AnnualCrop "Annual Crop"."""
    text = unicodedata.normalize("NFC", folder).replace("_", " ")
    return " ".join(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", text).split()) or folder


def identify(data: str) -> str | None:
    """Which benchmark set `data` names or is the folder of, if any."""
    if data in MEMBERS and not Path(data).is_dir():
        return data
    if data in BENCHMARKS or data == "demo":
        return data if data in BENCHMARKS else None
    if not (folder := Path(data)).is_dir():
        raise FileNotFoundError(f"--data {data} is no folder, nor one of {', '.join(NAMES)}")
    return layouts.recognise(folder)


def read_benchmark(name: str, folder: Path) -> layouts.Classes:
    benchmark = BENCHMARKS.get(name) or MEMBERS[name]
    advice = f"Get {benchmark.source} and unpack it into {folder.absolute()}, or change --data-root."
    if benchmark.fetch and not filled(folder):
        try:
            benchmark.fetch(folder.resolve())
        except DownloadError as error:
            raise DownloadError(f"{error}\n{advice}") from None
        except OSError:
            if not filled(folder):  # else another process was quicker, and a folder only appears whole
                raise
    if not (classes := folder.is_dir() and benchmark.read(folder)):
        raise FileNotFoundError(
            f"no {name} here: looked for {benchmark.looks_for} in {folder} and below.\n{advice}"
        )
    say(f"read as {name}: {len(classes)} of its {benchmark.classes} classes")
    return classes


def load(
    data: str, data_root: str = "data", names: str | None = None, class_list: str | None = None
) -> Dataset:
    # A folder here that is called `dtd` is just a folder, unless here is --data-root.
    benchmark = data if data in MEMBERS and Path(data_root).resolve() == Path.cwd() else identify(data)
    if data == benchmark and Path(data).is_dir() and Path(data_root).resolve() != Path.cwd():
        say(f"--data {data} is the set in {Path(data_root, data)}; for the folder here, pass ./{data}")
    bundled = data == "demo" and not (Path(data).is_dir() and any(read_folders(Path(data)).values()))
    root = DEMO if bundled else Path(data_root, data) if data == benchmark else Path(data)
    classes = read_benchmark(benchmark, root) if benchmark else read_folders(root)
    if not classes:
        raise ValueError(
            f"{root} has no class folders: put each class's images in a subfolder named after it"
        )
    if not benchmark:
        classes = classes if class_list else folders.without_splits(root, classes)
        folders.note_other_files(root)
    for name, paths in classes.items():
        if re.search(r"[\ud800-\udfff]", name):  # how Python spells bytes that it could not decode
            raise ValueError(f"the name of the folder {name!a} in {root} is not UTF-8: rename it")
        if heic := [path for path in paths if path.lower().endswith((".heic", ".heif"))]:
            raise ValueError(f"{root / heic[0]} is a HEIC file, which cannot be read: convert these to JPEG")
    known = (MEMBERS | BENCHMARKS).get(benchmark or "")
    given = (known.names if known else {}) | (read_names(Path(names), list(classes)) if names else {})
    words = {name: given.get(name) or readable(known.words(name) if known else name) for name in classes}
    dataset = Dataset(root, classes, words, benchmark)
    dataset = dataset.only(read_class_list(Path(class_list), list(classes))) if class_list else dataset
    if not benchmark:
        folders.note_codes([name for name, paths in dataset.classes.items() if paths and name not in given])
    return dataset


def named_by(config: Any) -> Dataset:
    dataset = load(config.data, config.data_root, config.names, config.class_list)
    return dataset.draw(config.per_class, config.seed) if config.per_class else dataset
