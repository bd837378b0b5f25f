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

from harness.released import Stepper
from plumbing.console import say
from plumbing.files import atomic

EVERY = 60  # seconds


class Checkpoint:
    """`identity` stands for all that the fit depends on. A file with another one is not used."""

    def __init__(self, file: Path, identity: str) -> None:
        self.file, self.identity = file, identity
        self.tensors: dict[str, Tensor] = {}
        self.notes: dict[str, Any] = {"history": []}
        with (
            suppress(OSError, SafetensorError, KeyError, TypeError, ValueError),
            safe_open(file, "pt") as stored,
        ):
            if stored.metadata()["identity"] == identity:
                self.tensors = {key: stored.get_tensor(key).clone() for key in stored.keys()}  # noqa: SIM118
                self.notes = json.loads(stored.metadata()["notes"])
                say(f"continuing after step {len(self.notes['history'])}; to start again, delete {file}")
        self.done = len(self.notes["history"])

    def write(self, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        tensors = {key: x.detach().cpu().contiguous().clone() for key, x in tensors.items()}
        try:
            with atomic(self.file) as partial:
                partial.write_bytes(save(tensors, {"identity": self.identity, "notes": json.dumps(notes)}))
        except OSError as error:
            say(f"could not save the fit's progress, and going on without: {error}")


class Resumable(Stepper):
    """Saved steps are answered from their history, so `fit` brings its schedule and stop rule up to date."""

    def __init__(self, checkpoint: Checkpoint, auxiliary: nn.Module | None, *args: Any) -> None:
        super().__init__(*args)
        self.checkpoint, self.number, self.saved = checkpoint, 0, time.monotonic()
        self.history: list[Any] = list(checkpoint.notes["history"])  # L_ce, L_VtT and C of each step
        self.live = {f"parameter.{i}": p for i, p in enumerate(self.parameters)}
        self.live |= {f"buffer.{key}": x for key, x in auxiliary.named_buffers()} if auxiliary else {}
        device = self.one.device
        self.generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        if checkpoint.done:
            self.restore(checkpoint.tensors)

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for key, x in self.live.items():
            x.data.copy_(tensors[key])
        state: dict[int, dict[str, Tensor]] = {}
        for key in (key for key in tensors if key.startswith("optimizer.")):
            _, i, name = key.split(".", 2)
            state.setdefault(int(i), {})[name] = tensors[key]
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.generator.set_state(tensors["generator"])
        self.scaler.load_state_dict(self.checkpoint.notes["scaler"])
        # The saved steps move the schedule and not the optimizer, which PyTorch would warn of.
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")

    def gradients(self, auxiliary: nn.Module | None, support: Any, rows: Tensor) -> tuple[Any, ...]:
        self.number += 1
        if self.number <= self.checkpoint.done:
            values = [x if x is None else self.one * x for x in self.history[self.number - 1]]
            self.losses.append(values[0])
            return [], *values
        g_final, *values = super().gradients(auxiliary, support, rows)
        self.history.append([x if x is None else x.mean() for x in values])
        return g_final, *values

    def update(self, g_final: list[Tensor]) -> None:
        if self.number <= self.checkpoint.done:
            return
        super().update(g_final)
        if time.monotonic() - self.saved > EVERY:
            state = self.optimizer.state_dict()["state"]
            moments = {
                f"optimizer.{i}.{name}": x
                for i in state
                for name, x in state[i].items()
                if torch.is_tensor(x)
            }
            self.history = [[x if x is None else float(x) for x in row] for row in self.history]
            notes = {"history": self.history, "scaler": self.scaler.state_dict()}
            self.checkpoint.write(self.live | moments | {"generator": self.generator.get_state()}, notes)
            self.saved = time.monotonic()
