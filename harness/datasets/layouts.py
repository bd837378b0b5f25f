"""The four benchmark sets, in their official and common Kaggle layouts.

Each reader takes the folder that the set was unpacked into, and gives {class: image paths relative to
that folder}, or nothing if the set is not there.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from episodes import entries, list_images, read_folders
from harness.datasets.tables import find_tables, read_columns
from plumbing.console import say

Classes = dict[str, list[str]]

EUROSAT = {
    "AnnualCrop": "Annual Crop Land",
    "Forest": "Forest",
    "HerbaceousVegetation": "Herbaceous Vegetation Land",
    "Highway": "Highway or Road",
    "Industrial": "Industrial Buildings",
    "Pasture": "Pasture Land",
    "PermanentCrop": "Permanent Crop Land",
    "Residential": "Residential Buildings",
    "River": "River",
    "SeaLake": "Sea or Lake",
}
ISIC = {
    "MEL": "Melanoma",
    "NV": "Melanocytic Nevus",
    "BCC": "Basal Cell Carcinoma",
    "AKIEC": "Actinic Keratosis",
    "BKL": "Benign Keratosis",
    "DF": "Dermatofibroma",
    "VASC": "Vascular Lesion",
}
CHESTX = ["Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumothorax"]
CHESTX_OTHERS = ["No Finding", "Consolidation", "Edema", "Emphysema", "Fibrosis", "Hernia", "Pneumonia"]
CHESTX_OTHERS += ["Pleural_Thickening"]
# Of several label tables, the first of these names is taken.
ISIC_LABELS = ["ISIC2018_Task3_Training_GroundTruth.csv", "HAM10000_metadata.csv", "HAM10000_metadata"]
CHESTX_LABELS = ["Data_Entry_2017_v2020.csv", "Data_Entry_2017.csv", "sample_labels.csv"]
HAM10000, ONE_HOT, FINDINGS = ["image_id", "dx"], ["image", *ISIC], ["Image Index", "Finding Labels"]
# Siblings of the wanted folder that repeat its class names.
SKIPPED = re.compile(r"(?i)allbands|_ms$|grayscale|segment(ed|ations)|^test|^val|with_augmentation")


@dataclass(frozen=True)
class Benchmark:
    read: Callable[[Path], Classes]
    looks_for: str
    source: str
    classes: int
    fetch: Callable[[Path], None] | None = None
    names: dict[str, str] = field(default_factory=dict)
    words: Callable[[str], str] = str  # for a class not in `names`, before it is made readable


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def has_images(folder: Path) -> bool:
    return any(list_images(folder))


def walk(root: Path, levels: int = 5) -> Iterator[Path]:
    """`root` and the folders below it, the shallowest first."""
    yield from (level := [root])
    for _ in range(levels - 1):
        level = [folder / name for folder in level for name in subfolders(folder) if not SKIPPED.search(name)]
        yield from level


def below(root: Path, folder: Path) -> str:
    """What goes before a path in `folder` to make it relative to `root`."""
    return "".join(f"{part}/" for part in folder.relative_to(root).parts)


def class_folders(root: Path, is_class: Callable[[str], object]) -> Classes:
    """The classes of the shallowest folder that holds several."""
    for folder in walk(root):
        if sum(has_images(folder / name) for name in filter(is_class, subfolders(folder))) > 1:
            prefix = below(root, folder)
            say(f"class folders: {folder}")
            found = read_folders(folder).items()
            return {name: [prefix + x for x in paths] for name, paths in found if is_class(name)}
    return {}


def label_file(root: Path, names: list[str]) -> Path | None:
    return next((folder / name for name in names for folder in walk(root) if (folder / name).is_file()), None)


def match_images(root: Path, file: Path, classes: Iterable[str], rows: Iterable[tuple[str, str]]) -> Classes:
    """Find each (image id, class) row's image, in whichever folder the layout keeps it."""
    say(f"labels: {file}")
    paths: dict[str, str] = {}
    for path in list_images(root):
        paths.setdefault(PurePosixPath(path).stem.lower(), path)  # Kaggle's HAM10000 has every image twice
    labels: dict[str, str] = {}
    for image, label in rows:
        if labels.setdefault(PurePosixPath(image).stem.lower(), label) != label:
            raise ValueError(f"{file} gives {image} two different labels")
    if missing := sorted(labels.keys() - paths.keys()):
        say(f"left out: {len(missing):,} labelled images that are not in {root}, such as {missing[0]}")
    present = sorted(labels.keys() & paths.keys())
    return {name: [paths[image] for image in present if labels[image] == name] for name in classes}


def eurosat(root: Path) -> Classes:
    return class_folders(root, lambda name: name in EUROSAT)


def cropdisease(root: Path) -> Classes:
    classes = class_folders(root, re.compile(r".*__|(Apple|Corn|Grape|Potato|Tomato)_").match)
    # One Kaggle upload adds turned and flipped copies, which would leak from support to query.
    copy = re.compile(r"_(\d+deg|flip(TB|LR)|new\w+)\.\w+$")
    if copies := sum(bool(copy.search(path)) for paths in classes.values() for path in paths):
        say(f"left out: {copies:,} augmented copies of other images")
    return {name: [path for path in paths if not copy.search(path)] for name, paths in classes.items()}


def isic_rows(file: Path) -> Iterator[tuple[str, str]]:
    if file in find_tables([file.parent], HAM10000):
        for line, (image, code) in read_columns(file, HAM10000):
            if code.upper() not in ISIC:
                raise ValueError(f"{file}, line {line}: the diagnosis {code!r} is none of {', '.join(ISIC)}")
            yield image, code.upper()
        return
    for line, (image, *cells) in read_columns(file, ONE_HOT):
        try:
            marks = [float(cell.replace(",", ".")) for cell in cells]
        except ValueError:
            marks = []
        if (marks.count(1), marks.count(0)) != (1, len(ISIC) - 1):
            raise ValueError(
                f"{file}, line {line}: expected a 1 for one diagnosis and 0 for the rest, got {cells}"
            )
        yield image, list(ISIC)[marks.index(1)]


def chestx_rows(file: Path) -> Iterator[tuple[str, str]]:
    known = {name.lower(): name for name in CHESTX + CHESTX_OTHERS}
    for line, (image, cell) in read_columns(file, FINDINGS):
        findings = [known.get(" ".join(finding.lower().split()), "") for finding in cell.split("|")]
        if not all(findings):
            raise ValueError(f"{file}, line {line}: {cell!r} is not a list of ChestX-ray14's findings")
        if len(findings) == 1 and findings[0] in CHESTX:  # the benchmark's rule
            yield image, findings[0]


TABLES = {  # the headers, the usual names, the classes and the reader of each set that a table labels
    "isic": ([ONE_HOT, HAM10000], ISIC_LABELS, ISIC, isic_rows),
    "chestx": ([FINDINGS], CHESTX_LABELS, CHESTX, chestx_rows),
}


def table_of(name: str, root: Path) -> Path | None:
    headers, usual, *_ = TABLES[name]
    found = [file for columns in headers for file in find_tables(walk(root), columns)]
    known = [file for name in usual for file in found if file.name == name]
    if not known and len({file.read_bytes() for file in found}) > 1:
        raise ValueError(f"{found[0]} and {found[-1]} are both label tables: move all but one away")
    return next(iter(known + found), None) or label_file(root, usual)  # whose reader says what it lacks


def by_table(name: str, root: Path) -> Classes:
    *_, classes, rows = TABLES[name]
    return match_images(root, file, classes, rows(file)) if (file := table_of(name, root)) else {}


def recognise(folder: Path) -> str | None:
    """The benchmark set that `folder` itself is, if any, so that a path gives what the set's name would."""
    for name, (headers, *_) in TABLES.items():
        if any(any(find_tables(walk(folder, 2), columns)) for columns in headers):
            return name
    tops = (folder / top for top in ("", "2750", "EuroSAT_RGB", "EuroSAT"))
    return "eurosat" if any(top.is_dir() and subfolders(top) == list(EUROSAT) for top in tops) else None
