"""A fit that survives a kill: its state is saved every minute, and the same command continues from it."""

import json
import time
import warnings
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn

from dgso import StopRule
from harness.origin import ACCEPTABLE, Origin, in_words, resumed
from plumbing.console import say
from plumbing.files import atomic
from train import Config, Step

EVERY = 60  # seconds
FORMAT = 2


def files_for(folder: Path) -> list[Path]:
    """The states of fits into `folder`, the latest first."""
    prefix = f".{folder.name}.progress"
    found = [x for x in folder.parent.glob(".*") if x.name.rstrip("-0123456789") == prefix]
    return sorted(found, key=lambda file: -file.stat().st_mtime)


def read_notes(file: Path) -> dict[str, Any]:
    with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError), safe_open(file, "pt") as stored:
        notes = json.loads(stored.metadata()["notes"]) | {"identity": stored.metadata().get("identity")}
        if notes.get("format", 1) <= FORMAT:
            return notes | {"origin": Origin(**notes["origin"]) if "origin" in notes else None}
    return {}


class Checkpoint:
    """A fit of another origin is not continued, and its file is left alone.

    The file has the parameters, buffers, optimizer and generator as tensors, and as notes the origin, the
    scaler and each step's L_ce, L_VtT and C. The schedule and the stop rule are rebuilt from those steps.
    """

    def __init__(self, folder: Path, origin: Origin, config: Config) -> None:
        self.origin = origin
        self.config = config
        self.notes: dict[str, Any] = {"history": [], "accepted": []}
        self.others = {file: read_notes(file) for file in files_for(folder)}
        names = (folder.with_name(f".{folder.name}.progress" + f"-{n}" * (n > 1)) for n in count(1))
        self.file = next(file for file in names if file not in self.others)
        stored = {file: notes["origin"] for file, notes in self.others.items() if notes.get("origin")}
        changes = {file: resumed(origin, x, config.precision).changes(x) for file, x in stored.items()}
        if not changes:
            return
        file = min(changes, key=lambda file: (not changes[file].keys() <= ACCEPTABLE, len(changes[file])))
        words, acceptable = in_words(changes[file]), changes[file].keys() <= ACCEPTABLE
        if words and not (acceptable and config.accept_changes):
            advice = ". If that changes no result, pass --accept-changes" * acceptable
            return say(f"starting again, since the unfinished fit in {file} has {words}{advice}")
        self.file, self.notes = file, self.others[file]
        self.origin = resumed(origin, stored[file], config.precision)
        self.notes["accepted"] += [words] * bool(words)

    def adopt(self, identity: str) -> None:
        """Continue a file in format 1, which has this one hash in its origin's place."""
        for file, notes in self.others.items():
            if notes.get("identity") == identity and not self.done:
                self.file, self.notes = file, self.notes | notes

    @property
    def done(self) -> int:
        return len(self.notes["history"])

    def resume(
        self,
        auxiliary: nn.Module | None,
        parameters: list[Tensor],
        optimizer: Any,
        schedule: Any,
        scaler: Any,
        rule: StopRule,
    ) -> int:
        """For `train.fit`: bring its parts up to date. Returns the steps done."""
        self.optimizer, self.scaler, self.saved = optimizer, scaler, time.monotonic()
        self.live = {f"buffer.{key}": x for key, x in auxiliary.named_buffers()} if auxiliary else {}
        self.live |= {f"parameter.{i}": p for i, p in enumerate(parameters)}
        device = parameters[0].device
        on_gpu = device.type == "cuda"
        self.generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        if not self.done:
            return 0

        tensors = {key: x.clone() for key, x in load_file(self.file).items()}
        if any(key not in tensors or tensors[key].shape != x.shape for key, x in self.live.items()):
            raise ValueError(f"{self.file} holds other tensors than this fit has: delete it to start again")
        for key, x in self.live.items():
            x.data.copy_(tensors[key])
        state: dict[int, dict[str, Tensor]] = {}
        for key in (key for key in tensors if key.startswith("optimizer.")):
            _, i, name = key.split(".", 2)
            state.setdefault(int(i), {})[name] = tensors[key]
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self.generator.set_state(tensors["generator"])
        scaler.load_state_dict(self.notes["scaler"])
        with warnings.catch_warnings(action="ignore"):  # that the schedule moves and the optimizer does not
            for _, _, c in self.notes["history"]:
                schedule.step()
                if self.config.stop and c is not None:
                    rule.update(c)
        say(f"continuing after step {self.done}; to start again, delete {self.file}")
        return self.done

    def add(self, step: Step) -> None:
        self.notes["history"].append([x if x is None else x.mean() for x in step])
        if time.monotonic() - self.saved > EVERY:
            self.write()
            self.saved = time.monotonic()

    def write(self) -> None:
        tensors = self.live | {"generator": self.generator.get_state()}
        for i, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{i}.{name}": x for name, x in state.items() if torch.is_tensor(x)}
        tensors = {key: x.detach().cpu().contiguous().clone() for key, x in tensors.items()}
        self.notes["history"] = [[x if x is None else float(x) for x in row] for row in self.notes["history"]]
        notes = {"format": FORMAT, "origin": asdict(self.origin), "scaler": self.scaler.state_dict()}
        notes |= {key: self.notes[key] for key in ("history", "accepted")}
        try:
            with atomic(self.file, rescue=False) as partial:
                partial.write_bytes(save(tensors, {"notes": json.dumps(notes)}))
        except OSError as error:
            say(f"could not save the fit's progress, and going on without: {error}")
