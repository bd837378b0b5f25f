"""The ten members of Meta-Dataset in the paper's Table 13. Each reader is as in layouts.py, and gives every
class that it finds: --class-list picks a split.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clip import read_json
from episodes import entries, list_images, read_folders
from harness.datasets import layouts
from harness.datasets.images import read_array
from harness.datasets.layouts import Benchmark, Classes, below, class_folders, label_file, subfolders, walk
from plumbing.console import say

DRAWINGS = 2000  # of each Quickdraw class; all 50 million would not fit in a listing
# The archive numbers its classes. These descriptions of the signs are ours.
SIGNS = [
    *(f"{speed} km/h speed limit" for speed in (20, 30, 50, 60, 70, 80)),
    *("end of 80 km/h speed limit", "100 km/h speed limit", "120 km/h speed limit", "no overtaking"),
    *("no overtaking by lorries", "right of way at the next junction", "priority road", "give way", "stop"),
    *("no vehicles", "no lorries", "no entry", "general danger", "left bend", "right bend", "double bend"),
    *("uneven road", "slippery road", "road narrows on the right", "road works", "traffic lights"),
    *("pedestrians", "children crossing", "cyclists crossing", "ice or snow", "wild animals crossing"),
    *("end of all restrictions", "turn right ahead", "turn left ahead", "ahead only", "ahead or right"),
    *("ahead or left", "keep right", "keep left", "roundabout", "end of no overtaking"),
    "end of no overtaking by lorries",
]


def named_folder(root: Path, name: str) -> Path | None:
    return next((folder for folder in walk(root) if folder.name == name and layouts.has_images(folder)), None)


def omniglot(root: Path) -> Classes:
    return {
        f"{folder.name}-{name}": [
            f"{below(root, folder)}{name}/{path}" for path in list_images(folder / name)
        ]
        for folder in walk(root)
        for name in subfolders(folder)
        if re.fullmatch(r"character\d+", name) and layouts.has_images(folder / name)
    }


def gtsrb(root: Path) -> Classes:
    return class_folders(root, lambda name: name.isdecimal() and int(name) < len(SIGNS))


def dtd(root: Path) -> Classes:
    folder = named_folder(root, "images") or root
    return {c: [below(root, folder) + path for path in paths] for c, paths in read_folders(folder).items()}


def cub(root: Path) -> Classes:
    return class_folders(root, re.compile(r"\d{3}\.").match)


def quickdraw(root: Path) -> Classes:
    for folder in walk(root):
        if files := [Path(entry) for entry in entries(folder) if entry.name.endswith(".npy")]:
            counts = {file: min(len(read_array(file)), DRAWINGS) for file in files}
            prefix = below(root, folder)
            return {f.stem: [f"{prefix}{f.name}#row={i}" for i in range(n)] for f, n in counts.items()}
    return {}


def box(path: str, left: float, top: float, right: float, bottom: float) -> str | None:
    x, y = max(0, int(left)), max(0, int(top))
    width, height = int(right) - x, int(bottom) - y
    return f"{path}#xywh={x},{y},{width},{height}" if min(width, height) > 0 else None


def gather(root: Path, rows: Iterator[tuple[str, str | None]], folder: Path) -> Classes:
    """(class, path) rows as classes, without empty boxes and the images that `folder` lacks."""
    present, classes, missing = {below(root, folder) + path for path in list_images(folder)}, Classes(), 0
    for name, path in rows:
        if path and path.partition("#xywh=")[0] in present:
            classes.setdefault(name, []).append(path)
        elif path:
            missing += 1
    if missing:
        say(f"left out: {missing:,} labelled images that are not in {folder}")
    return {name: sorted(set(classes[name])) for name in sorted(classes)}


def read_lines(file: Path, pattern: str, form: str) -> Iterator[tuple[str, ...]]:
    if not (text := file.read_text(encoding="utf-8-sig", errors="replace")).strip():
        raise ValueError(f"{file} is empty: unpack it again")
    for number, line in enumerate(text.splitlines(), 1):
        if match := re.fullmatch(pattern, " ".join(line.split())):
            yield match.groups()
        elif line.strip():
            raise ValueError(f"{file}, line {number}: expected `{form}`, as in the official UTF-8 file")


def aircraft(root: Path) -> Classes:
    if not (file := label_file(root, ["images_box.txt"])):
        return {}
    lines = read_lines(file, r"(\d+) (\d+) (\d+) (\d+) (\d+)", "image xmin ymin xmax ymax")
    boxes = {image: list(map(int, corners)) for image, *corners in lines}

    def rows() -> Iterator[tuple[str, str | None]]:
        for labels in (file.with_name(f"images_variant_{split}.txt") for split in ("trainval", "test")):
            for image, variant in read_lines(labels, r"(\d+) (.+)", "image variant"):
                if image not in boxes:
                    raise ValueError(f"{file} has no box for the image {image}")
                left, top, right, bottom = boxes[image]  # inclusive, and counted from 1
                yield (
                    variant,
                    box(f"{below(root, file.parent)}images/{image}.jpg", left - 1, top - 1, right, bottom),
                )

    return gather(root, rows(), file.with_name("images"))


def annotations(file: Path) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """(class, image, annotation) from a file in COCO's format."""
    content = read_json(file)
    try:
        names = {category["id"]: category["name"] for category in content["categories"]}
        images = {image["id"]: image for image in content["images"]}
        for one in content["annotations"]:
            yield names[one["category_id"]], images[one["image_id"]], one
    except (KeyError, TypeError) as error:
        raise ValueError(f"{file} is not in COCO's format: {error!r}") from None


def fungi(root: Path) -> Classes:
    if not (train := label_file(root, ["train.json"])) or not (folder := named_folder(root, "images")):
        return {}
    found = (row for file in (train, train.with_name("val.json")) for row in annotations(file))
    prefix = below(root, folder.parent)
    return gather(root, ((name, prefix + image["file_name"]) for name, image, _ in found), folder)


def mscoco(root: Path) -> Classes:
    file, folder = label_file(root, ["instances_train2017.json"]), named_folder(root, "train2017")
    if not file or not folder:
        return {}
    prefix = below(root, folder)

    def crop(image: dict[str, Any], x: float, y: float, w: float, h: float) -> str | None:
        """Meta-Dataset's: the box enlarged 1.2 times about its centre, within the image."""
        right, bottom = min(image["width"], x + 1.1 * w), min(image["height"], y + 1.1 * h)
        return box(prefix + image["file_name"], x - 0.1 * w, y - 0.1 * h, right, bottom)

    return gather(root, ((name, crop(image, *one["bbox"])) for name, image, one in annotations(file)), folder)


VGG, BY_HAND = (
    "https://www.robots.ox.ac.uk/~vgg/data",
    "the class folders that docs/data.md shows how to make",
)
# fmt: off
MEMBERS = {
    "omniglot": Benchmark(omniglot, "folders such as Greek/character01",
                          "the two images_*.zip from https://github.com/brendenlake/omniglot", 1623,
                          words=lambda name: re.sub(r"-character0*", " character ", name)),
    "gtsrb": Benchmark(gtsrb, "class folders such as 00014",
                       "GTSRB_Final_Training_Images.zip from "
                       "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370", 43,
                       words=lambda name: f"{SIGNS[int(name)]} traffic sign"),
    "mscoco": Benchmark(mscoco, "train2017/ and instances_train2017.json",
                        "zips/train2017.zip and annotations/annotations_trainval2017.zip from "
                        "http://images.cocodataset.org", 80),
    "dtd": Benchmark(dtd, "images/ with class folders", f"{VGG}/dtd/download/dtd-r1.0.1.tar.gz", 47),
    "cub": Benchmark(cub, "class folders such as 001.Black_footed_Albatross",
                     "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz", 200,
                     words=lambda name: name[4:]),
    "quickdraw": Benchmark(quickdraw, "a .npy file a class",
                           "gs://quickdraw_dataset/full/numpy_bitmap", 345,
                           words=lambda name: re.sub(r"^full.*?numpy_bitmap(_|%2F)", "", name)),
    "aircraft": Benchmark(aircraft, "images_box.txt",
                          f"{VGG}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz", 100),
    "flowers": Benchmark(lambda root: {} if (root / "jpg").is_dir() else read_folders(root),
                         "class folders", BY_HAND, 102),
    "fungi": Benchmark(fungi, "images/, train.json and val.json",
                       "fungi_train_val.tgz and train_val_annotations.tgz from "
                       "https://labs.gbif.org/fgvcx/2018", 1394),
    "mini-imagenet": Benchmark(read_folders, "class folders", BY_HAND, 20),
}
# fmt: on
