"""A run's folder: settings.json, a line an episode in episodes*.jsonl, and summary.json."""

import hashlib
import json
import math
import os
import platform
import re
import statistics
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.team import ALONE, Team
from plumbing.console import say
from plumbing.files import write_json

FORMAT = 1  # of the folder as a whole
# A resumed run is free to change these.
NOT_SETTINGS = (
    "episodes",
    "data_root",
    "out",
    "device",
    "precision",
    "scan",
    "compile",
    "class_list",  # this and the next show in the data's fingerprint
    "per_class",
    "curves",
)
# Stored for a replay, and not compared.
SOURCES = ("data", "data_root", "model", "class_list", "per_class", "precision")
STOPPED = "stopped.txt"
# Later settings are stored only when they differ from these, so that older runs match and keep their name.
ADDED = {"tune": "vision"}
SHARED = "every node needs the same data and model, and an --out on a disk that all share"
Record = dict[str, Any]


def default_folder(config: dict[str, Any], settings: dict[str, Any]) -> Path:
    """Named for reading, plus a hash of all the settings so that no two runs meet."""
    data, model = (Path(config[key]).absolute().name[:40] for key in ("data", "model"))
    name = f"{data}-{model}-{config['method']}-{config['ways']}way-{config['shots']}shot"
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return Path("runs", re.sub(r"[^\w.-]+", "_", f"{name}-{digest[:8]}"))


def record_files(folder: Path) -> list[Path]:
    return sorted(x for x in folder.glob("episodes*.jsonl") if re.fullmatch(r"episodes(-[1-9]\d*)?", x.stem))


def parse_record(line: bytes) -> Record:
    record = json.loads(line)
    record |= {"episode": int(record["episode"]), "accuracy": float(record["accuracy"])}
    if (
        record["episode"] < 0
        or not 0 <= record["accuracy"] <= 100
        or not 0 <= record.get("support_accuracy", 0) <= 100
    ):
        raise ValueError
    return record


def read_records(folder: Path) -> dict[int, Record]:
    """The finished episodes, by index. A line counts once its line break is written."""
    records, sources = dict[int, Record](), dict[int, Path]()
    for file in record_files(folder):
        worker = int(file.stem.partition("-")[2] or 0)  # worker r has no episode below r
        for number, line in enumerate(file.read_bytes().split(b"\n")[:-1], 1):
            if not line.strip():
                continue
            try:
                record = parse_record(line)
            except (ValueError, KeyError, TypeError, OverflowError):
                raise ValueError(f"{file}, line {number}, is damaged: delete that line to redo it") from None
            if (index := record["episode"]) < worker:
                raise ValueError(f"{file} was not written by this run: move it away")
            if sources.setdefault(index, file) != file and records[index]["accuracy"] != record["accuracy"]:
                raise ValueError(
                    f"{sources[index]} and {file} differ on episode {index}: move one of them away"
                )
            records[index] = record
    return records


def read_settings(folder: Path) -> dict[str, Any]:
    try:
        stored = json.loads((folder / "settings.json").read_bytes())
        version, settings = int(stored["format"]), dict(stored["settings"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        raise ValueError(
            f"{folder} is in use, but has no run's settings.json: choose another --out"
        ) from None
    if version > FORMAT:
        raise ValueError(f"{folder} is in format {version}, and this version reads up to {FORMAT}: upgrade")
    return settings


def check_settings(folder: Path, settings: dict[str, Any]) -> None:
    theirs, settings = ADDED | read_settings(folder), ADDED | settings
    differences = [
        f"{key} differs"  # hashes and lists are no help to read
        if key in ("data", "names", "model")
        else f"{key} is {theirs.get(key)!r} there and {settings.get(key)!r} here"
        for key in settings | theirs
        if theirs.get(key) != settings.get(key)
    ]
    if differences:
        message = f"{folder} holds a run with other settings: {'; '.join(differences)}. Choose another --out"
        if "data differs" in differences and (folder / STOPPED).is_file():
            stopped = (folder / STOPPED).read_text("utf-8", "replace")
            message += f". Removing an image changes the episodes, and this run stopped with: {stopped}"
        raise ValueError(message)


def student(freedom: int) -> float:
    """The 97.5th percentile of t. With t = sqrt(freedom) tan(angle), the density is a power of the cosine."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def interval(values: list[float]) -> float | None:
    """Half the width of the mean's 95% interval, by Student's t. One value has none."""
    if len(values) < 2:
        return None
    return student(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("torch", "triton", "numpy", "pillow", "safetensors"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def headline(summary: dict[str, Any]) -> str:
    if summary["ci95"] is None:
        return "accuracy {accuracy:.2f}% (1 episode, so no interval)".format(**summary)
    return "accuracy {accuracy:.2f} +- {ci95:.2f}% (95% interval, {episodes} episodes)".format(**summary)


def locate(config: dict[str, Any], identity: dict[str, Any]) -> tuple[dict[str, Any], Path]:
    """A run's settings, and its folder."""
    settings = {key: value for key, value in config.items() if key not in NOT_SETTINGS} | identity
    settings = {key: value for key, value in settings.items() if (key, value) not in ADDED.items()}
    return settings, Path(config["out"]) if config["out"] else default_folder(config, settings)


class Results:
    """The run that `config` asks for, new or resumed. `identity` replaces its paths by what they lead to.

    Each worker of a team owns every so-many-th episode, skips those in any file, and appends to its own.
    """

    def __init__(
        self,
        config: dict[str, Any],
        identity: dict[str, Any],
        team: Team = ALONE,
        first: int = 0,
        **sources: Any,
    ) -> None:
        settings, folder = locate(config, identity)
        self.config, self.settings, self.wanted = config, settings, range(first, first + config["episodes"])
        self.folder, self.team, self.share = (
            folder,
            team,
            [i for i in self.wanted if i % team.size == team.rank],
        )
        self.file = folder / (f"episodes-{team.rank}.jsonl" if team.rank else "episodes.jsonl")
        self.records = read_records(folder)
        self.ran = team.size > 1 and not self.records.keys() >= set(self.wanted)
        if team.rank > 0 and not (folder / "settings.json").exists():
            raise ValueError(f"worker {team.rank} does not see worker 0's run in {folder}: {SHARED}")
        if self.records or team.rank > 0:
            check_settings(folder, settings)
        else:  # nothing to mix with, so a run that failed at once can be retried with other settings
            if (folder / "settings.json").exists() or (folder / "summary.json").exists():
                read_settings(folder)  # refuses to overwrite another program's files
            sources = {key: config[key] for key in SOURCES if key in config} | sources
            write_json(folder / "settings.json", {"format": FORMAT, "settings": settings, "sources": sources})
        for stray in sorted(set(folder.glob("episodes*.jsonl")) - set(record_files(folder))):
            say(f"{stray} is no part of the run, and is not read")
        if self.file.exists() and not (lines := self.file.read_bytes()).endswith(b"\n"):
            os.truncate(self.file, lines.rfind(b"\n") + 1)  # cut off a line torn by a kill

    def pending(self) -> list[int]:
        return [index for index in self.share if index not in self.records]

    def accuracies(self, indices: Iterable[int] | None = None) -> list[float]:
        indices = self.wanted if indices is None else indices
        return [self.records[index]["accuracy"] for index in indices if index in self.records]

    def append(self, record: Record) -> None:
        check_settings(self.folder, self.settings)  # another run may have taken the folder while it was empty
        with self.file.open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        self.records[record["episode"]], self.ran = record, True
        (self.folder / STOPPED).unlink(missing_ok=True)

    def say_if_stored(self) -> None:
        if self.records.keys() >= set(self.wanted):
            when = datetime.fromtimestamp(max(file.stat().st_mtime for file in record_files(self.folder)))
            say(
                f"nothing is left to run: these are stored results, from {when:%Y-%m-%d %H:%M}. To start "
                f"again, as after a change to the code, delete {self.folder} or pass another --out"
            )

    def summarise(self, device: torch.device, scan: str, precision: str, **more: Any) -> dict[str, Any]:
        if self.team.size > 1:
            self.team.wait()
            self.records = read_records(self.folder)
            if missing := len(self.wanted) - len(self.accuracies()):
                raise ValueError(
                    f"{missing} of the other workers' episodes are not in {self.folder}: {SHARED}"
                )
        values, file = self.accuracies(), self.folder / "summary.json"
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
        machine = {"versions": versions(), "device": name, "scan_backend": scan, "precision": precision}
        if not self.ran:  # looking at a finished run elsewhere does not change where it ran
            with suppress(OSError, ValueError, KeyError, TypeError):
                stored = {"precision": None} | json.loads(file.read_bytes())  # which a summary may lack
                machine = {key: stored[key] for key in machine}
        figures = {"accuracy": statistics.fmean(values), "ci95": interval(values), "episodes": len(values)}
        records = [self.records[i] for i in self.wanted]
        fits = [record["support_accuracy"] for record in records if "support_accuracy" in record]
        figures["unfit_episodes"] = sum(x < 100 for x in fits) if fits else None
        if unfit := figures["unfit_episodes"]:
            say(f"{unfit} of {len(fits)} episodes misclassify a support image, so more --steps may help")
        summary = {"format": FORMAT, **figures, "config": self.config, **machine, **more}
        if self.team.rank == 0:
            write_json(file, summary)
        return summary | {"folder": str(self.folder)}
