"""The installed commands."""

import sys
from importlib import import_module
from pathlib import Path


def launch(script: str) -> None:
    # As `python train.py` does, put this project's modules first, ahead of any other package named `clip`.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import_module(script).main()


def train() -> None:
    launch("train")


def predict() -> None:
    launch("predict")
