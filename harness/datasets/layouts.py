"""The four benchmark sets, in their official and common Kaggle layouts.

Each reader takes the folder that the set was unpacked into, and gives {class: image paths relative to
that folder}, or nothing if the set is not there.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from episodes import entries, list_images, read_folders
from harness.datasets.tables import read_columns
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
CHESTX_OTHERS = [
    *("No Finding", "Consolidation", "Edema", "Emphysema", "Fibrosis", "Hernia", "Pleural_Thickening"),
    "Pneumonia",
]
# Label files, the preferred one first.
ISIC_LABELS = ["ISIC2018_Task3_Training_GroundTruth.csv", "HAM10000_metadata.csv", "HAM10000_metadata"]
CHESTX_LABELS = ["Data_Entry_2017_v2020.csv", "Data_Entry_2017.csv", "sample_labels.csv"]
# Siblings of the wanted folder that repeat its class names.
SKIPPED = re.compile(
    r"allbands|_ms$|grayscale|segment(ed|ations)|^test|^val|with_augmentation", re.IGNORECASE
)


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


def walk(root: Path) -> Iterator[Path]:
    """`root` and the folders up to four levels down, the shallowest first."""
    level = [root]
    for _ in range(5):
        yield from level
        level = [folder / name for folder in level for name in subfolders(folder) if not SKIPPED.search(name)]


def below(root: Path, folder: Path) -> str:
    """What goes before a path in `folder` to make it relative to `root`."""
    return "".join(f"{part}/" for part in folder.relative_to(root).parts)


def class_folders(root: Path, is_class: Callable[[str], object]) -> Classes:
    """The classes of the shallowest folder that holds several."""
    for folder in walk(root):
        if len(list(filter(is_class, subfolders(folder)))) > 1:
            prefix = below(root, folder)
            say(f"class folders: {folder}")
            return {
                c: [prefix + p for p in paths] for c, paths in read_folders(folder).items() if is_class(c)
            }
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
    if file.name.startswith("HAM10000"):
        for line, (image, code) in read_columns(file, ["image_id", "dx"]):
            if code.upper() not in ISIC:
                raise ValueError(f"{file}, line {line}: the diagnosis {code!r} is none of {', '.join(ISIC)}")
            yield image, code.upper()
        return
    for line, (image, *cells) in read_columns(file, ["image", *ISIC]):
        try:
            marks = [float(cell.replace(",", ".")) for cell in cells]
        except ValueError:
            marks = []
        if (marks.count(1), marks.count(0)) != (1, len(ISIC) - 1):
            raise ValueError(
                f"{file}, line {line}: expected a 1 for one diagnosis and 0 for the rest, got {cells}"
            )
        yield image, list(ISIC)[marks.index(1)]


def isic(root: Path) -> Classes:
    file = label_file(root, ISIC_LABELS)
    return match_images(root, file, ISIC, isic_rows(file)) if file else {}


def chestx_rows(file: Path) -> Iterator[tuple[str, str]]:
    known = {name.lower(): name for name in CHESTX + CHESTX_OTHERS}
    for line, (image, cell) in read_columns(file, ["Image Index", "Finding Labels"]):
        findings = [known.get(" ".join(finding.lower().split()), "") for finding in cell.split("|")]
        if not all(findings):
            raise ValueError(f"{file}, line {line}: {cell!r} is not a list of ChestX-ray14's findings")
        if len(findings) == 1 and findings[0] in CHESTX:  # the benchmark's rule
            yield image, findings[0]


def chestx(root: Path) -> Classes:
    file = label_file(root, CHESTX_LABELS)
    return match_images(root, file, CHESTX, chestx_rows(file)) if file else {}


def recognise(folder: Path) -> str | None:
    """The benchmark set that `folder` itself is, if any, so that a path gives what the set's name would."""
    if any(
        (folder / sub / file).is_file() for sub in ("", Path(ISIC_LABELS[0]).stem) for file in ISIC_LABELS
    ):
        return "isic"
    if any((folder / file).is_file() for file in CHESTX_LABELS):
        return "chestx"
    tops = (folder / top for top in ("", "2750", "EuroSAT_RGB", "EuroSAT"))
    return "eurosat" if any(top.is_dir() and subfolders(top) == list(EUROSAT) for top in tops) else None
