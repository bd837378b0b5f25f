"""A Markdown table of runs, finished or not.

    python -m experiments.compare runs/lora runs/vtt runs/lstm
    python -m experiments.compare runs/* --table latex    # methods by data sets, as in a paper

Each run is paired with the first above it that saw the same episodes: the difference is taken episode by
episode, which cancels how hard each one is.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from clip import read_json
from experiments import grid, paper
from experiments.grid import estimate
from experiments.grid import markdown as text
from harness import cli, results
from plumbing import console
from plumbing.console import say


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder, self.records = folder, results.read_records(folder)
        if not self.records or not (folder / "settings.json").is_file():
            raise FileNotFoundError(f"{folder} is no run's folder, or has no finished episode")
        self.settings, self.summary = results.read_settings(folder), dict[str, Any]()
        with suppress(FileNotFoundError):  # an unfinished run has none
            self.summary = read_json(folder / "summary.json")
        if not all(isinstance(self.summary.get(key, {}), dict) for key in ("data", "config")):
            raise ValueError(f"{folder / 'summary.json'} is damaged: run its command again to rewrite it")
        if lacking := {"method", "shots", "data", "model"} - self.settings.keys():
            raise ValueError(f"{folder / 'settings.json'} is damaged: it has no {min(lacking)}")

    def source(self, key: str) -> str:
        """The name of its data or model."""
        given = read_json(self.folder / "settings.json").get("sources") or self.summary.get("config", {})
        return Path(given.get(key) or self.settings[key][:8]).absolute().name

    def differences(self, other: "Run") -> list[float]:
        """Ours minus theirs on the episodes that both ran; none unless those had the very same images."""
        pairs = [(record, other.records[i]) for i, record in self.records.items() if i in other.records]
        same = all(a.get(key) == b.get(key) for a, b in pairs for key in ("classes", "support", "query"))
        same &= self.settings["data"] == other.settings["data"]
        return [a["accuracy"] - b["accuracy"] for a, b in pairs] if same else []


def table(folders: Sequence[Path]) -> str:
    runs, rows = list(map(Run, folders)), []
    for i, run in enumerate(runs):
        paired = ""
        for other in runs[:i]:
            if differences := run.differences(other):
                paired = f"{estimate(differences, '+')} against {text(other.folder)}, on {len(differences)}"
                break
        if i and not paired:
            paired = "refused: different episodes"
            say(f"{run.folder} is not paired: no run above has its data, seed, ways, shots and queries")
        accuracy = estimate([record["accuracy"] for record in run.records.values()])
        changes = [
            f"{key} {run.settings[key]}" for key in ("tune", "remove", "emphasize") if run.settings.get(key)
        ]
        method = ", ".join([run.settings["method"], *changes])
        cells = run.folder, method, run.settings["shots"], len(run.records)
        rows.append([*map(text, cells), accuracy, paired, paper.figure(run.settings, run.summary)])
    header = ["Run", "Method", "Shots", "Episodes", "Accuracy, %", "Paired difference", "The paper's"]
    return console.table(header, rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("folders", nargs="+", type=cli.path, metavar="DIR")
    parser.add_argument(
        "--table", choices=["markdown", "latex"], help="methods by data sets, the best in bold"
    )
    args = parser.parse_args(argv)
    with cli.plain_errors("interrupted"):
        folders = list(map(Path, args.folders))
        cli.answer(grid.table(list(map(Run, folders)), args.table) if args.table else table(folders))


if __name__ == "__main__":
    main()
