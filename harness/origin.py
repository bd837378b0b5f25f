"""What a result came from, and the one comparison that guards every reuse of it."""

import hashlib
import json
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import torch

import backbones
from harness import hardware
from harness.datasets import Dataset, images
from harness.hardware.speed import FastFit
from harness.survey import digest, survey

# A resumed run is free to change these. What the paths lead to is compared instead, as is the precision.
NOT_SETTINGS = {"episodes", "out", "device", "precision", "scan", "compile", "curves", "shard", "plot"}
NOT_SETTINGS |= {
    "accept_changes",
    "grow_steps",
    "data",
    "data_root",
    "names",
    "class_list",
    "per_class",
    "model",
}
ADDED = {"tune": "vision"}  # a run that was stored without one of these settings had this value
ACCEPTABLE = {"code", "images"}  # the changes that a user may know to be harmless


@dataclass(frozen=True)
class Origin:
    """A part that is None, or an image that is absent, is not known, and is not compared."""

    settings: dict[str, Any]  # with hashes of the weights and of the list of images
    precision: str | None = None
    code: dict[str, Any] | None = None
    images: dict[str, str] = field(default_factory=dict)  # path: a hash of the contents

    def changes(self, stored: "Origin") -> dict[str, str]:
        """For each part that differs from `stored`'s, what to tell the user."""
        found = {"settings": differences(ADDED | stored.settings, ADDED | self.settings)}
        if self.precision and stored.precision:
            found["precision"] = differences({"precision": stored.precision}, {"precision": self.precision})
        if self.code and stored.code:
            found["code"] = differences(stored.code, self.code, of_code=True)
            if stored.code.get("Python") != (python := self.code.get("Python")):  # so all of it differs
                found["code"] = [f"Python is {stored.code.get('Python')} there and {python} here"]
        edited = (path for path, was in stored.images.items() if self.images.get(path, was) != was)
        found["images"] = [f"{path} has changed" for path in edited]
        return {part: shortened(items) for part, items in found.items() if items}

    def stamp(self) -> dict[str, Any]:
        """The short form that each record carries. 8 and 8.0 are one setting."""
        settings = json.loads(json.dumps(ADDED | self.settings), parse_int=float)
        code = json.loads(json.dumps(self.code), parse_int=float)
        return {
            "settings": digest(json.dumps(settings, sort_keys=True)),
            "precision": self.precision,
            "code": digest(json.dumps(code, sort_keys=True)),
        }


def differences(there: dict[str, Any], here: dict[str, Any], of_code: bool = False) -> list[str]:
    """Those with values to show come first. Hashes and lists are no help to read."""
    shown, others = [], []
    for key in (key for key in here | there if there.get(key) != here.get(key)):
        values = there.get(key), here.get(key)
        are_numbers = all(isinstance(x, int | float) for x in values)
        is_hash = not are_numbers if of_code else key in ("data", "names", "model")
        if is_hash:
            others.append(f"{key} differs")
        else:
            shown.append(f"{key} is {values[0]!r} there and {values[1]!r} here")
    return shown + others


def shortened(items: list[str], most: int = 4) -> str:
    return "; ".join(items[:most]) + f"; and {len(items) - most:,} more" * (len(items) > most)


def in_words(changes: dict[str, str]) -> str:
    return ". ".join(f"other {part}: {words}" for part, words in changes.items())


def settings_of(config: Any) -> dict[str, Any] | None:
    """Of a `train.Config`, or of a program's own flags. Of anything else, None."""
    if isinstance(config, Namespace):
        return {
            key: x
            for key, x in vars(config).items()
            if key not in ("episodes", "shard", "out", "accept_changes")
        }
    if not is_dataclass(config) or not hasattr(config, "accept_changes"):
        return None
    return {x.name: getattr(config, x.name) for x in fields(config) if x.name not in NOT_SETTINGS}


def of_command(config: Any, method: Any, dataset: Dataset, device: torch.device, **code: Any) -> Origin:
    """What this command would compute now. `code` names the functions and classes that run the method."""
    settings = (settings_of(config) or {}) | {"method": method.name, "names": dataset.names}
    listing = hashlib.sha256(json.dumps(dataset.classes).encode()).hexdigest()  # the episodes follow from it
    settings |= {"data": listing, "model": backbones.fingerprint(config.model)}
    code |= {part: value for part, value in vars(method).items() if part != "name"}
    code |= {"backbone": backbones.loader_of(config.model), "images": images.load, "speed": FastFit}
    precision = hardware.find_precision(device, config.precision)
    return Origin(json.loads(json.dumps(settings)), precision, survey(settings_of, **code))


def resumed(here: Origin, stored: Origin, asked: str) -> Origin:
    """--precision auto is settled once: a stored run or fit keeps its own."""
    return replace(here, precision=stored.precision) if asked == "auto" and stored.precision else here


class Contents:
    """Hashes of a data set's images. A file is read again only if it has been written to."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.known: dict[tuple[Any, ...], str] = {}

    def of(self, path: str) -> str:
        file, part = images.split(self.root / path)
        try:
            status = file.stat()
            if (key := (path, status.st_size, status.st_ctime_ns, status.st_mtime_ns)) not in self.known:
                is_row = part.startswith("row")  # of an array of up to 250 MB
                data = images.load(self.root / path, 28).tobytes() if is_row else file.read_bytes()
                self.known[key] = digest(data)[:8]
        except OSError:
            return "unread"  # the episode that needs it says why
        return self.known[key]

    def __call__(self, paths: Iterable[str]) -> dict[str, str]:
        return {path: self.of(path) for path in paths}
