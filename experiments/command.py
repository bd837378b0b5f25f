"""What the experiments' commands share: train.py's flags plus their own, and loading what those name."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import train
from clip import CLIP
from harness import cli, datasets, hardware
from harness.runner import load_model
from harness.team import join

C = TypeVar("C", bound=train.Config)


@contextmanager
def command(kind: type[C], description: str, argv: Sequence[str] | None, **defaults: Any) -> Iterator[C]:
    """Yield the flags as a `kind`, with train.py's presets, plain errors and sharing under torchrun."""
    with cli.plain_errors(), join():
        flags = defaults | cli.parse(kind, list(train.PRESETS), description, argv, defaults)
        yield kind(**train.recipe(**flags))


def load(config: train.Config) -> tuple[datasets.Dataset, CLIP]:
    """The data and the model, for a figure that needs no run."""
    device = hardware.find_device(config.device)
    dataset = datasets.named_by(config)
    return dataset, load_model(config, dataset, device)
