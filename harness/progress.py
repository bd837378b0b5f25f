"""What a run tells the user while it works. All of it goes to standard error."""

import shutil
import sys
import time
from collections import deque
from typing import Any, Self

import torch

from episodes import VIEWS
from harness.team import TEAM


def say(text: str, end: str = "\n") -> None:
    if TEAM.get().rank == 0:
        print(text, end=end, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def cpu_forecast(config: Any, episodes: int, images: int) -> str:
    """How long train.py's `config` takes on this CPU. It needs no model, so no download delays it."""
    x, weight, times = torch.ones(1024, 768), torch.ones(768, 3072), []
    for _ in range(3):
        start = time.perf_counter()
        torch.mm(x, weight)
        times.append(time.perf_counter() - start)
    # An image's pass through a ViT-B/16 is 35.1 GFLOP of such products; the rest adds about a third.
    one_pass = min(times) * 35.1e9 / (2 * 1024 * 768 * 3072) * 4 / 3
    passes = episodes * config.ways * config.queries
    if config.method == "zeroshot":
        passes = min(passes, images)
    else:
        views, tuned = config.ways * config.shots * VIEWS, min(config.lora_blocks or 12, 12) / 12
        a_view = tuned * (3 if config.method == "vtt" else 2)  # forward, and one backward a gradient
        passes += episodes * (views * (1 - tuned) + config.steps * min(config.batch_size, views) * a_view)
    forecast = (
        f"on this CPU, {episodes} episode(s) with a ViT-B/16 take roughly {duration(passes * one_pass)}"
    )
    slow = config.method != "zeroshot" and config.lora_blocks is None
    return forecast + ("; use a GPU, or --preset quick for a trial that takes minutes" if slow else "")


class StatusLine:
    """A line that a terminal rewrites in place. A log gets the kept ones, and one more every 20 seconds."""

    def __init__(self) -> None:
        self.shown, self.open = time.monotonic(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.open:
            say("")

    def note(self, text: str) -> None:
        """A line that stays, below the one being rewritten."""
        say("\n" * self.open + text)
        self.open = False

    def show(self, text: str, keep: bool = False) -> None:
        if sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            say(f"\r{text[:width]:{width}}", end="")
            self.open = True
        elif keep or time.monotonic() - self.shown > 20:
            self.shown = time.monotonic()
            say(text)


class Progress(StatusLine):
    """Episodes done, the running mean and the time left, at the pace of the last few episodes."""

    def __init__(self, total: int, steps: int, accuracies: list[float]) -> None:
        super().__init__()
        self.total, self.steps, self.accuracies = total, steps, accuracies
        self.ends = deque([time.monotonic()], maxlen=5)  # of this process's latest episodes
        self.first_step = 0.0
        if TEAM.get().size > 1:
            say(f"{TEAM.get().size} workers share the episodes; the progress shown is worker 0's")

    def step(self, step: int) -> None:
        if step == 1:  # time from here: preparing the views can take as long as many steps
            self.first_step = time.monotonic()
            return
        pace = self.pace() or (time.monotonic() - self.first_step) / (step - 1) * self.steps
        place = f"episode {len(self.accuracies) + 1}/{self.total}, step {step}/{self.steps}"
        self.show(place + self.outlook(pace, step / self.steps))

    def episode(self, accuracy: float) -> None:
        self.accuracies.append(accuracy)
        self.ends.append(time.monotonic())
        place = f"episode {len(self.accuracies)}/{self.total}: {accuracy:.2f}%"
        self.show(place + self.outlook(self.pace()), keep=True)

    def pace(self) -> float:
        """Seconds an episode, or 0 before the first has ended."""
        return (self.ends[-1] - self.ends[0]) / max(1, len(self.ends) - 1)

    def outlook(self, pace: float, fraction: float = 0) -> str:
        mean = f" | mean {sum(self.accuracies) / len(self.accuracies):.2f}%" if self.accuracies else ""
        if not self.first_step:  # untuned episodes reuse features, so early ones foretell nothing
            return mean
        return f"{mean} | {duration(pace * (self.total - len(self.accuracies) - fraction))} left"
