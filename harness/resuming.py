"""Which folder a run goes into, and whether what is stored there came from the same origin."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property
from glob import escape
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import backbones
import episodes
from harness import results
from harness.datasets import Dataset, images
from harness.origin import ACCEPTABLE, Contents, Origin, in_words, resumed
from harness.results import Stored
from harness.survey import digest
from plumbing.console import say

if TYPE_CHECKING:
    from train import Config

SOURCES = ("data", "data_root", "model", "class_list", "per_class")  # stored for a replay, and not compared


class Changed(ValueError):
    """A folder holds results of another origin."""

    def __init__(self, message: str, changes: dict[str, str]) -> None:
        super().__init__(message)
        self.changes = changes


class Claim:
    """What a command would compute, to hold against what is stored."""

    def __init__(self, config: "Config", dataset: Dataset, origin: Origin) -> None:
        self.config = config
        self.dataset = dataset
        self.origin = origin
        self.contents = Contents(dataset.root)

    def episode(self, index: int) -> episodes.Episode:
        config = self.config
        return self.dataset.episode(config.ways, config.shots, config.queries, config.seed, index)

    @cached_property
    def in_format_1(self) -> dict[str, list[str]]:
        """What stood there for this data and model. The data's hash took in each class's first image."""
        data = hashlib.sha256(json.dumps(self.dataset.classes).encode())
        for first in self.dataset.paths(paths[0] for paths in self.dataset.classes.values()):
            data.update(images.load(first, 8).tobytes() if images.split(first)[1] else first.read_bytes())
        return {"data": [data.hexdigest()], "model": backbones.fingerprints(self.config.model)}

    def changes(self, stored: Stored, thorough: bool = True) -> dict[str, str]:
        """Unless `thorough`, the images are read only if all else is the same."""
        theirs = stored.origin
        if stored.format == 1:
            same = [key for key, hashes in self.in_format_1.items() if theirs.settings.get(key) in hashes]
            theirs = replace(theirs, settings=theirs.settings | {x: self.origin.settings[x] for x in same})
        here = resumed(self.origin, theirs, self.config.precision)
        found = here.changes(theirs)
        if "settings" in found or (found and not thorough):
            return found
        here = replace(here, images=self.contents(stored.images))
        return here.changes(replace(theirs, images=stored.images))

    def default_folder(self) -> Path:
        """The one under runs/ that has this origin, or else a new one. It is named for reading."""
        config = self.config
        data, model = (Path(path).absolute().name[:40] for path in (config.data, config.model))
        name = f"{data}-{model}-{self.origin.settings['method']}-{config.ways}way-{config.shots}shot"
        name = re.sub(r"[^\w.-]+", "_", name)
        runs, near = [], None
        for folder in sorted(Path("runs").glob(f"{escape(name)}-*"), key=lambda x: -x.stat().st_mtime):
            with suppress(results.NoRun):
                runs.append(Stored(folder))
        for stored in sorted(runs, key=lambda x: x.origin.precision != self.origin.precision):
            if not (changes := self.changes(stored, thorough=False)):
                return stored.folder
            if "settings" not in changes and not near and results.record_files(stored.folder):
                near = f"this run gets a folder of its own, since {stored.folder} has {in_words(changes)}"
                if changes.keys() <= ACCEPTABLE:
                    near += f". If that changes no result, pass --out {stored.folder} --accept-changes"
        if near:
            say(near)
        name += "-" + digest(json.dumps(self.origin.stamp()))[:8]
        folders = (Path("runs", name + f"-{n}" * (n > 1)) for n in count(1))
        return next(folder for folder in folders if not results.record_files(folder))

    def settle(self, folder: Path, leads: bool) -> Stored:
        """`folder` as a run of this origin: new, resumed or accepted. Only a worker that `leads` writes."""
        accepted = []
        if results.is_used(folder) or not leads:
            stored = Stored(folder)
            changes = self.changes(stored)
            if stored.records or not changes or not leads:  # else there is nothing to mix with
                self.origin = resumed(self.origin, stored.origin, self.config.precision)
                changes = stored.mixture() | changes
                if not changes and stored.format == results.FORMAT:
                    return stored
                if changes and not (self.config.accept_changes and leads and changes.keys() <= ACCEPTABLE):
                    raise self.refusal(folder, changes)
                accepted = [*stored.accepted, self.acceptance(stored, changes)]
        sources = {key: getattr(self.config, key) for key in SOURCES}
        results.write_header(folder, self.origin, sources, accepted)
        return Stored(folder)

    def acceptance(self, stored: Stored, changes: dict[str, str]) -> dict[str, object]:
        """From now on, the stored episodes count as this origin's. A run in format 1 is taken over so too."""
        used: dict[str, str] = {}
        for index, record in stored.records.items():
            episode = self.episode(index)
            if results.images_of(record) not in ([], episode.support + episode.query):
                raise ValueError(
                    f"episode {index} in {stored.folder} is another run's, or asks about a copy of a support "
                    "image: move its line away"
                )
            used |= self.contents(results.images_of(record))
        words = in_words(changes) or "begun in format 1, which recorded neither code nor images"
        say(f"going on in {stored.folder}, and recording this: {words}")
        return {
            "date": str(date.today()),
            "changes": words,
            "episodes": sorted(stored.records),
            "images": used,
        }

    def refusal(self, folder: Path, changes: dict[str, str]) -> Changed:
        message = f"{folder} holds results from {in_words(changes)}. Choose another --out"
        if changes.keys() <= ACCEPTABLE:
            message += ", or if that changes no result, pass --accept-changes"
        if "data differs" in changes.get("settings", "") and (folder / results.STOPPED).is_file():
            stopped = (folder / results.STOPPED).read_text("utf-8", "replace")
            message += f". Removing an image changes the episodes, and this run stopped with: {stopped}"
        return Changed(message, changes)
