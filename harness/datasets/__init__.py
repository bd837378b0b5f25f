"""From `--data` to classes, their images and the words for them."""

import random
import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

import episodes
from episodes import SUFFIXES, entries, read_folders
from harness.datasets import copies, folders, images, layouts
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


# fmt: off
BENCHMARKS = {
    "eurosat": Benchmark(layouts.eurosat, "class folders such as AnnualCrop",
                         "EuroSAT_RGB.zip from https://zenodo.org/records/7711810", 10,
                         fetch_eurosat, layouts.EUROSAT),
    "cropdisease": Benchmark(layouts.cropdisease, "class folders such as Apple___healthy",
                             "https://www.kaggle.com/datasets/saroz014/plant-disease (it needs a login)", 38),
    "isic": Benchmark(partial(layouts.by_table, "isic"), "a table like " + layouts.ISIC_LABELS[0],
                      "the 2018 task 3 training images and ground truth from "
                      "https://challenge.isic-archive.com/data", 7, fetch_isic, layouts.ISIC),
    "chestx": Benchmark(partial(layouts.by_table, "chestx"), "a table like " + layouts.CHESTX_LABELS[0],
                        "the images and the CSV from https://nihcc.app.box.com/v/ChestXray-NIHCC", 7),
}
# fmt: on
NAMES = [*BENCHMARKS, *MEMBERS, "demo"]


@dataclass(frozen=True)
class Dataset(episodes.Dataset):
    """With what a command needs: drawing from it, and episodes without copies."""

    benchmark: str | None = field(default=None, compare=False)

    @property
    def size(self) -> int:
        return sum(map(len, self.classes.values()))

    @cached_property
    def thumbnail(self) -> Callable[[str], Tensor]:
        return lru_cache(20_000)(lambda path: copies.thumbnail(images.load(self.root / path, 96)))

    def episode(self, ways: int, shots: int, queries: int, seed: int, index: int) -> episodes.Episode:
        drawn = super().episode(ways, shots, queries, seed, index)
        has_protocol = self.benchmark or self.root == DEMO
        return drawn if has_protocol else copies.screened(drawn, self.classes, self.thumbnail)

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


def overruled(root: Path, classes: layouts.Classes) -> list[str]:
    """The top folders of a table's images, unless they are numbered parts or the table's own classes."""
    tops = {(x.partition("/")[0], name) for name, paths in classes.items() for x in paths if "/" in x}
    names = sorted({top for top, _ in tops}) or [x for x, paths in read_folders(root).items() if paths]
    agree = len(tops) == len(names) == len({name for _, name in tops})
    return [] if agree or len({tuple(folders.words(x.lower())) for x in names}) < 2 else names


def find_root(data: str, data_root: str) -> tuple[Path, str | None]:
    """The set's folder, and its name if it is a benchmark."""
    # A folder here that is called `dtd` is just a folder, unless here is --data-root.
    benchmark = data if data in MEMBERS and Path(data_root).resolve() == Path.cwd() else identify(data)
    root = Path(data_root, data) if data == benchmark else Path(data)
    here = data in (*BENCHMARKS, "demo") and Path(data).is_dir() and any(read_folders(Path(data)).values())
    if here and root.resolve() != Path(data).resolve():
        raise ValueError(f"--data {data} may be the folder here: pass ./{data}, or rename it to get {root}")
    return DEMO if data == "demo" and not here else root, benchmark


def load(
    data: str, data_root: str = "data", names: str | None = None, class_list: str | None = None
) -> Dataset:
    root, benchmark = find_root(data, data_root)
    classes = read_benchmark(benchmark, root) if benchmark else read_folders(root)
    if benchmark in layouts.TABLES and data != benchmark and (tops := overruled(root, classes)):
        if not class_list:
            raise ValueError(
                f"both {layouts.table_of(benchmark, root)} and the folders {', '.join(tops[:5])} may be "
                f"meant. Add --class-list FILE, and list in it the folders, or else {', '.join(classes)}"
            )
        if read_class_list(Path(class_list), [*classes, *tops]) <= set(tops):
            benchmark, classes = None, read_folders(root)
    if not classes:
        raise ValueError(f"{root} has no class folders: put each class's images in a subfolder")
    classes = folders.without_masks(root, classes)
    classes = classes if class_list or benchmark in layouts.TABLES else folders.without_splits(root, classes)
    if not benchmark:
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
    return dataset.only(read_class_list(Path(class_list), list(classes))) if class_list else dataset


def named_by(config: Any) -> Dataset:
    dataset = load(config.data, config.data_root, config.names, config.class_list)
    shown = dataset.prompts(config.template, [name for name, paths in dataset.classes.items() if paths])
    more = f" and {len(shown) - 10:,} more" * (len(shown) > 10)
    say(f"prompts (--names FILE changes the words): {', '.join(map(repr, shown[:10]))}{more}")
    return dataset.draw(config.per_class, config.seed) if config.per_class else dataset
