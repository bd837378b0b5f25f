"""What the experiments' commands share: train.py's flags plus their own, and loading what those name."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import train
from clip import CLIP
from harness import cli, datasets, hardware, settings
from harness.datasets import Dataset
from harness.hardware.speed import FastFit
from harness.progress import Progress
from harness.runner import load_model, new_learner
from harness.steps import History
from harness.team import join

C = TypeVar("C", bound=train.Config)


@contextmanager
def command(kind: type[C], description: str, argv: Sequence[str] | None, **defaults: Any) -> Iterator[C]:
    """Yield the flags as a `kind`, with train.py's presets, plain errors and sharing under torchrun."""
    hardware.keep_freed_memory()
    with cli.plain_errors(), join():
        flags = defaults | cli.parse(kind, list(train.PRESETS), description, argv, defaults)
        yield settings.checked(kind(**train.recipe(**flags)))


def load(config: C) -> tuple[C, datasets.Dataset, CLIP]:
    """For a figure that needs no run: `config` with its precision settled, the data and the model."""
    device = hardware.find_device(config.device)
    dataset = datasets.named_by(config)
    config = settings.grown(config, config.ways * config.shots)
    return hardware.settled(config, device), dataset, load_model(config, dataset, device)


def run_alone(method: train.Method, model: CLIP, config: train.Config, data: Dataset, index: int) -> Any:
    """One episode that is not stored. Its record has the curves."""
    with Progress(None, config, [], model.device) as progress:
        history = History(progress)
        fit = partial(FastFit(train.fit, train.gradients), on_step=history.add)
        record = train.run_episode(method, new_learner(method, model, config), data, index, fit)
    return record | {"curves": history.curves()}


def plain(config: train.Config) -> train.Config:
    """Without a command's own flags, which are no settings of its runs."""
    return train.Config(**{item.name: getattr(config, item.name) for item in fields(train.Config)})
