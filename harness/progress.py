"""The progress of a run or a fit."""

import shlex
import time
from collections import deque
from dataclasses import fields
from typing import Any

import torch

from harness.team import TEAM
from plumbing.console import StatusLine, duration, say

LOOKUP = 0.002  # an episode whose features are all known, as a share of one that encodes all of its images


def trial_command(config: Any) -> str:
    """One episode of the fast preset on this run's data and model, no larger than the usual one."""
    words = ["python", "train.py"]
    for item in fields(config):
        value = getattr(config, item.name)
        smaller = item.name in ("ways", "shots", "queries") and value < item.default
        source = item.name in ("data", "data_root", "class_list", "names", "model", "activation", "device")
        if smaller or (source and value != item.default) or (item.name, value) == ("method", "lora"):
            flag = "--" + item.name.replace("_", "-")
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return shlex.join([*words, "--preset", "fast", "--episodes", "1"])


class Progress(StatusLine):
    """Steps and episodes done, the running mean and the time left. `total` is None for a single fit."""

    def __init__(self, total: int | None, config: Any, accuracies: list[float], device: torch.device) -> None:
        super().__init__()
        self.total, self.steps, self.accuracies = total or 1, config.steps, accuracies
        self.in_episodes = total is not None
        self.shorter = trial_command(config) if self.in_episodes else "--preset fast, or --method probe"
        self.stored = len(accuracies)  # by an earlier process
        self.share_encoded = 0.0  # untuned: the share of the images that an episode reads, and keeps
        self.ends = deque([time.monotonic()], maxlen=5)  # of this process's latest episodes
        self.first_step: tuple[int, float] | None = None  # its number, and when it ended
        self.forecast_due = device.type == "cpu"
        if TEAM.get().size > 1:
            say(f"{TEAM.get().size} workers share the episodes; the progress shown is worker 0's")

    def step(self, step: int) -> None:
        if step == 1 or not self.first_step:  # time from here: the views can take as long as many steps
            self.first_step = step, time.monotonic()
            return
        timed = step - self.first_step[0]
        seconds = (time.monotonic() - self.first_step[1]) / timed
        if self.forecast_due and timed == 2:
            self.forecast(seconds, step)
        place = f"episode {len(self.accuracies) + 1}/{self.total}, " * self.in_episodes
        outlook = self.outlook(self.pace() or seconds * self.steps, step / self.steps)
        last = step == self.steps and not self.in_episodes
        self.show(f"{place}step {step}/{self.steps}{outlook}", keep=last)

    def forecast(self, seconds: float, step: int) -> None:
        self.forecast_due = False
        left = seconds * (self.steps * (self.total - len(self.accuracies)) - step)
        self.note(f"a step takes {seconds:.1f} s on this CPU, so training needs {duration(left)} more")
        if left > 3600:
            self.note(f"use a GPU, or for less work: {self.shorter}")

    def episode(self, accuracy: float) -> None:
        self.accuracies.append(accuracy)
        self.ends.append(time.monotonic())
        place = f"episode {len(self.accuracies)}/{self.total}: {accuracy:.2f}%"
        self.show(place + self.outlook(self.pace()), keep=True)

    def pace(self) -> float:
        """Seconds per episode, or 0 before the first has ended."""
        return (self.ends[-1] - self.ends[0]) / max(1, len(self.ends) - 1)

    def outlook(self, pace: float, fraction: float = 0) -> str:
        mean = f" | mean {sum(self.accuracies) / len(self.accuracies):.2f}%" if self.accuracies else ""
        left = self.total - len(self.accuracies) - fraction  # episodes
        if share := self.share_encoded:  # each episode meets fewer new images than the one before
            done, timed = len(self.accuracies) - self.stored, len(self.ends) - 1
            left = work(share, done, left) / work(share, done - timed, timed) * timed
        return f"{mean} | {duration(pace * left)} left"


def work(share: float, first: int, count: float) -> float:
    """Of `count` untuned episodes from number `first`. In episode i, (1 - share)^i of the images are new."""
    return ((1 - share) ** first - (1 - share) ** (first + count)) / share + LOOKUP * count
