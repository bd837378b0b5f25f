"""A fit that survives a kill: its state is saved every minute, and the same command continues from it."""

import json
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from dgso import StopRule
from plumbing.console import say
from plumbing.files import atomic
from train import Step

EVERY = 60  # seconds


class Checkpoint:
    """`identity` stands for all that the fit depends on. A file with another one is not used.

    The file has the parameters, buffers, optimizer and generator as tensors, and the scaler and each step's
    L_ce, L_VtT and C as notes. The schedule and the stop rule are rebuilt from those steps.
    """

    def __init__(self, file: Path, identity: str, auxiliary: nn.Module | None, stop: bool) -> None:
        self.file, self.identity, self.stop = file, identity, stop
        self.live = {f"buffer.{key}": x for key, x in auxiliary.named_buffers()} if auxiliary else {}
        self.history: list[Any] = []

    def read(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        damage = (OSError, SafetensorError, KeyError, TypeError, ValueError)
        with suppress(*damage), safe_open(self.file, "pt") as stored:
            if stored.metadata()["identity"] == self.identity:
                tensors = {key: stored.get_tensor(key).clone() for key in stored.keys()}  # noqa: SIM118
                return tensors, json.loads(stored.metadata()["notes"])
        return None

    def resume(
        self, parameters: list[Tensor], optimizer: Any, schedule: Any, scaler: Any, rule: StopRule
    ) -> int:
        """For `train.fit`: bring its parts up to date. Returns the steps done."""
        self.optimizer, self.scaler, self.saved = optimizer, scaler, time.monotonic()
        self.live |= {f"parameter.{i}": p for i, p in enumerate(parameters)}
        device = parameters[0].device
        on_gpu = device.type == "cuda"
        self.generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        if not (stored := self.read()):
            return 0

        tensors, notes = stored
        for key, x in self.live.items():
            x.data.copy_(tensors[key])
        state: dict[int, dict[str, Tensor]] = {}
        for key in (key for key in tensors if key.startswith("optimizer.")):
            _, i, name = key.split(".", 2)
            state.setdefault(int(i), {})[name] = tensors[key]
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self.generator.set_state(tensors["generator"])
        scaler.load_state_dict(notes["scaler"])
        self.history = notes["history"]
        with warnings.catch_warnings(action="ignore"):  # that the schedule moves and the optimizer does not
            for _, _, c in self.history:
                schedule.step()
                if self.stop and c is not None:
                    rule.update(c)
        say(f"continuing after step {len(self.history)}; to start again, delete {self.file}")
        return len(self.history)

    def add(self, step: Step) -> None:
        self.history.append([x if x is None else x.mean() for x in step])
        if time.monotonic() - self.saved > EVERY:
            self.write()
            self.saved = time.monotonic()

    def write(self) -> None:
        tensors = self.live | {"generator": self.generator.get_state()}
        for i, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{i}.{name}": x for name, x in state.items() if torch.is_tensor(x)}
        tensors = {key: x.detach().cpu().contiguous().clone() for key, x in tensors.items()}
        self.history = [[x if x is None else float(x) for x in row] for row in self.history]
        notes = {"history": self.history, "scaler": self.scaler.state_dict()}
        try:
            with atomic(self.file) as partial:
                partial.write_bytes(save(tensors, {"identity": self.identity, "notes": json.dumps(notes)}))
        except OSError as error:
            say(f"could not save the fit's progress, and going on without: {error}")
