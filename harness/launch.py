"""The installed commands."""

import sys
from pathlib import Path


def train() -> None:
    # As `python train.py` does, put this project's modules first, ahead of any other package named `clip`.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from train import main

    main()
