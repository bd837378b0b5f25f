"""A run's folder: settings.json, a line an episode in episodes*.jsonl, and summary.json."""

import json
import math
import platform
import re
import statistics
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from harness.hardware import PRECISIONS
from harness.origin import Origin, shortened
from plumbing.files import write_json

FORMAT = 2  # of the folder as a whole
STOPPED = "stopped.txt"
Record = dict[str, Any]


class NoRun(ValueError):
    pass


def record_files(folder: Path) -> list[Path]:
    return sorted(x for x in folder.glob("episodes*.jsonl") if re.fullmatch(r"episodes(-[1-9]\d*)?", x.stem))


def is_used(folder: Path) -> bool:
    return bool(record_files(folder)) or any((folder / x).exists() for x in ("settings.json", "summary.json"))


def images_of(record: Record) -> list[str]:
    return [*record.get("support", []), *record.get("query", [])]


def hashes_of(record: Record) -> dict[str, str]:
    if "origin" not in record:  # as in format 1
        return {}
    return dict(zip(images_of(record), record["origin"]["images"].split(), strict=True))


def parse_record(line: bytes) -> Record:
    record = json.loads(line)
    record |= {"episode": int(record["episode"]), "accuracy": float(record["accuracy"])}
    shares = record["accuracy"], record.get("support_accuracy", 0)
    if record["episode"] < 0 or not all(0 <= x <= 100 for x in shares):
        raise ValueError
    hashes_of(record)
    return record


def read_records(folder: Path) -> dict[int, Record]:
    """The finished episodes, by index. A line counts once its line break is written."""
    records, places = dict[int, Record](), dict[int, str]()
    for file in record_files(folder):
        worker = int(file.stem.partition("-")[2] or 0)  # worker r has no episode below r
        for number, line in enumerate(file.read_bytes().split(b"\n")[:-1], 1):
            if not line.strip():
                continue
            place = f"{file}, line {number},"
            try:
                record = parse_record(line)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
                raise ValueError(f"{place} is damaged: delete that line to redo it") from None
            if (index := record["episode"]) < worker:
                raise ValueError(f"{file} was not written by this run: move it away")
            first = records.setdefault(index, record)
            places.setdefault(index, place)
            if any(first.get(key) != record.get(key) for key in ("support", "query", "accuracy", "origin")):
                raise ValueError(
                    f"{places[index]} and {place} differ on episode {index}: move one of them away"
                )
    return records


def write_header(folder: Path, origin: Origin, sources: dict[str, Any], accepted: list[Any]) -> None:
    header = {
        "format": FORMAT,
        "settings": origin.settings,
        "precision": origin.precision,
        "sources": sources,
    }
    write_json(folder / "settings.json", header | {"code": origin.code, "accepted": accepted})


class Stored:
    """What a folder holds, whatever the code and the images are now."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):  # it is missing until the end, or damaged
            self.summary = dict(json.loads((folder / "summary.json").read_bytes()))
        try:
            header = json.loads((folder / "settings.json").read_bytes())
            self.format = int(header["format"])
            self.settings = dict(header["settings"])
            self.sources = dict(header.get("sources") or self.summary.get("config", {}))
            self.accepted = [dict(one) for one in header.get("accepted", [])]
            self.excused = {index for one in self.accepted for index in one["episodes"]}
            self.accepted_images = {path: x for one in self.accepted for path, x in one["images"].items()}
            code = dict(header.get("code") or {}) or None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
            raise NoRun(f"{folder} is in use, but has no run's settings.json: choose another --out") from None
        if self.format > FORMAT:
            raise ValueError(
                f"{folder} is in format {self.format}, and this version reads up to {FORMAT}: upgrade"
            )
        named = (x.get("precision") for x in (header, self.sources, self.summary))  # format 1: the last two
        self.origin = Origin(self.settings, next((x for x in named if x in PRECISIONS[1:]), None), code)

    @cached_property
    def records(self) -> dict[int, Record]:
        return read_records(self.folder)

    @cached_property
    def images(self) -> dict[str, str]:
        """A hash of each image that an episode used."""
        own = (record for index, record in self.records.items() if index not in self.excused)
        return self.accepted_images | {path: x for record in own for path, x in hashes_of(record).items()}

    def mixture(self) -> dict[str, str]:
        """As `Origin.changes`, for episodes that were put here from a run of another origin."""
        found: dict[str, list[str]] = {}
        stamp = self.origin.stamp()
        seen = dict(self.accepted_images)
        for index, record in self.records.items():
            if index in self.excused or (self.format == 1 and "origin" not in record):
                continue
            theirs = record.get("origin", stamp | {"code": None})
            parts = [part for part in stamp if theirs.get(part) != stamp[part]]
            parts += ["images"] * any(seen.setdefault(path, x) != x for path, x in hashes_of(record).items())
            for part in parts:
                found.setdefault(part, []).append(f"episode {index} differs from the rest of the run")
        return {part: shortened(items, 1) for part, items in found.items()}


def read_settings(folder: Path) -> dict[str, Any]:
    return Stored(folder).settings


@cache
def student(freedom: int) -> float:
    """The 97.5th percentile of t. With t = sqrt(freedom) tan(angle), the density is a power of the cosine."""
    edges = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(freedom)), 20_001)  # no mass lies beyond
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def interval(values: list[float]) -> float | None:
    """Half the width of the mean's 95% interval, by Student's t. One value has none."""
    if len(values) < 2:
        return None
    return student(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))


def figures(records: dict[int, Record], wanted: range) -> dict[str, Any]:
    """The summary's."""
    found = [records[index] for index in wanted if index in records]
    values = [record["accuracy"] for record in found]
    fits = [record["support_accuracy"] for record in found if "support_accuracy" in record]
    return {
        "accuracy": statistics.fmean(values) if values else None,
        "ci95": interval(values),
        "episodes": len(values),
        "missing": [index for index in wanted if index not in records],
        "unfit_episodes": sum(x < 100 for x in fits) if fits else None,
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("torch", "triton", "numpy", "pillow", "safetensors"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def headline(summary: dict[str, Any]) -> str:
    if summary["accuracy"] is None:
        line = "no episode has ended"
    elif summary["ci95"] is None:
        line = "accuracy {accuracy:.2f}% (1 episode, so no interval)".format(**summary)
    else:
        line = "accuracy {accuracy:.2f} +- {ci95:.2f}% (95% interval, {episodes} episodes)".format(**summary)
    if missing := summary.get("missing"):
        shown = ", ".join(map(str, missing[:10])) + ", ..." * (len(missing) > 10)
        line += f"; {len(missing):,} missing: {shown}"
    return line
