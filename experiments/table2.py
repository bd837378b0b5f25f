"""Table 2: LoRA and VtT at 1 and 5 shots, on each of the four data sets that is in --data-root.

    python -m experiments.table2                         # it resumes; with no set there, it takes EuroSAT
    python -m experiments.table2 --data isic --shots 1   # one cell
    python -m experiments.table2 --table latex > table2.tex

It takes train.py's flags.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import train
from experiments import compare, grid
from harness import cli, hardware, settings
from harness.team import join
from plumbing.console import say
from plumbing.files import filled
from train import flag


@dataclass(frozen=True)
class Config(train.Config):
    table: str = flag("markdown", "the table's format", choices=("markdown", "latex"))
    baseline: str = flag("lora", "the method that each paired gain is over")


def main(argv: Sequence[str] | None = None) -> None:
    shown = {
        "data": "each set that is there",
        "shots": "1 and 5",
        "method": "lora and vtt",
        "out": "runs/table2",
    }
    flags = cli.parse(Config, list(train.PRESETS), __doc__, argv, shown)
    hardware.keep_freed_memory()
    with cli.plain_errors(), join():
        style, baseline = flags.pop("table", Config.table), flags.pop("baseline", Config.baseline)
        root, out = settings.as_path(flags.get("data_root", Config.data_root)), flags.pop("out", shown["out"])
        present = [name for name in grid.SETS if filled(Path(root, name))] or ["eurosat"]
        if "data" not in flags and (absent := [name for name in grid.SETS if name not in present]):
            say(f"left out, since they are not in {root}: {', '.join(absent)}")
        sets = [flags.pop("data")] if "data" in flags else present
        counts = [flags.pop("shots")] if "shots" in flags else [1, 5]
        methods = dict.fromkeys([baseline, "lora", flags.pop("method", "vtt")])
        folders = {}
        for data, shots, method in product(sets, counts, methods):
            folder = Path(out, f"{Path(data).absolute().name}-{shots}shot", method)
            folders[folder] = train.configure(data=data, shots=shots, method=method, out=folder, **flags)
        summaries = [train.run(config) for config in folders.values()]
        written = [Path(summary["folder"]) for summary in summaries]
        cells = [written[i : i + len(methods)] for i in range(0, len(written), len(methods))]
        beside_the_paper = "\n\n".join(map(compare.table, cells))
        (say if style == "latex" else cli.answer)(beside_the_paper + "\n")
        cli.answer(grid.table(list(map(compare.Run, written)), style, baseline if len(methods) > 1 else None))


if __name__ == "__main__":
    main()
