"""Plain class folders that may not be what they seem. What is sure is refused, and the rest gets a note."""

import re
from collections import Counter
from pathlib import Path

from episodes import SUFFIXES, list_files
from harness.datasets.layouts import Classes
from plumbing.console import say

SPLIT = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?")
FILLERS = {"set", "data", "dataset", "image", "images", "img", "imgs", "class", "label", "category"}
NO_PICTURES = (".txt", ".csv", ".json", ".xml", ".yaml", ".md", ".ini", ".db")


def words(name: str) -> list[str]:
    """In lower case, without numbers, and without words that say nothing of the contents."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return [word for word in re.findall(r"[^\W\d_]+", spaced) if word not in FILLERS]


def split_stem(name: str) -> tuple[str, ...] | None:
    """What stands beside the word for a split, such as "seg" in seg_train. None if there is no such word."""
    rest = tuple(word for word in words(name) if not SPLIT.fullmatch(word))
    return rest if len(rest) < len(words(name)) else None


def without_splits(root: Path, classes: Classes) -> Classes:
    inner = {name: {path.split("/")[-2] for path in paths} - {name} for name, paths in classes.items()}
    nested = {name: folders for name, folders in inner.items() if len(folders) > 1}
    remedy = "If they are classes after all, name all classes in a --class-list file"

    named = [name for name in classes if SPLIT.fullmatch(name.lower())]
    alone = not any(paths for name, paths in classes.items() if name not in named)
    splits = named if len(named) > 1 or alone else []
    for stem in set(map(split_stem, nested)) - {None}:  # seg_train and seg_test, but not train_station
        alike = [name for name in classes if split_stem(name) == stem]
        if len({word for name in alike for word in words(name) if SPLIT.fullmatch(word)}) > 1:
            splits = splits or alike
    if splits:
        listed = ", ".join(splits)
        raise ValueError(f"{root} holds splits ({listed}), not classes: pass one of them as --data. {remedy}")

    for name in [name for name, folders in nested.items() if len(folders & classes.keys()) > 1]:
        if split_stem(name) == ():
            say(f"left out: {name}, a split with class folders of its own, which --val can take. {remedy}")
            classes = {other: paths for other, paths in classes.items() if other != name}
        else:
            say(f"warning: {name} is read as a class, but holds class folders: is it a copy of the data?")
    counts = Counter(folder for folders in nested.values() for folder in folders)
    if shared := [name for name, folders in nested.items() if all(counts[x] > 1 for x in folders)]:
        listed = ", ".join(shared[:5])
        say(f"note: {listed} have the same subfolders. If they are splits, not classes, pass one as --data")
    return classes


def note_codes(names: list[str]) -> None:
    """Such as 7, class_2 and n01440764."""
    if codes := [name for name in names if not any(len(x.encode()) > 1 for x in words(name))]:
        say(f"note: {', '.join(codes[:3])} mean nothing to the text encoder: give them words with --names")


def note_other_files(folder: Path) -> None:
    if others := [path for path in list_files(folder) if not path.lower().endswith(SUFFIXES + NO_PICTURES)]:
        example = folder / others[0]
        say(f"left out: {len(others):,} file(s) of other kinds, such as {example}; convert pictures to PNG")
