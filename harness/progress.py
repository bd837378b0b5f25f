"""The progress of a run or a fit."""

import time
from collections import deque

import torch

from harness.team import TEAM
from plumbing.console import StatusLine, duration, say


class Progress(StatusLine):
    """Steps and episodes done, the running mean and the time left. `total` is None for a single fit."""

    def __init__(self, total: int | None, steps: int, accuracies: list[float], device: torch.device) -> None:
        super().__init__()
        self.total, self.steps, self.accuracies = total or 1, steps, accuracies
        self.in_episodes = total is not None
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
        advice = "; use a GPU, or --preset quick for a trial that takes minutes" * (left > 3600)
        self.note(
            f"a step takes {seconds:.1f} s on this CPU, so training needs {duration(left)} more{advice}"
        )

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
