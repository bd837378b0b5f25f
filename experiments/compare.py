"""A Markdown table of runs, finished or not.

    python -m experiments.compare runs/lora runs/vtt runs/lstm
    python -m experiments.compare runs/* --table latex --baseline lora    # in the paper's shape
    python -m experiments.compare runs/beta/* --plot beta.pdf             # accuracy against a swept number

Each run is paired with the first above it that saw the same episodes: the difference is taken episode by
episode, which cancels how hard each one is.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from experiments import figures, grid, paper, sweeps
from experiments.grid import estimate
from experiments.grid import markdown as text
from harness import cli, results
from harness.origin import in_words
from plumbing import console
from plumbing.console import say


class Run(results.Stored):
    def __init__(self, folder: Path) -> None:
        if not (folder / "settings.json").is_file() or not results.record_files(folder):
            raise FileNotFoundError(f"{folder} is no run's folder, or has no finished episode")
        super().__init__(folder)
        if not self.records:
            raise FileNotFoundError(f"{folder} has no finished episode")
        if not all(isinstance(self.summary.get(key, {}), dict) for key in ("data", "config")):
            raise ValueError(f"{folder / 'summary.json'} is damaged: run its command again to rewrite it")
        if lacking := {"method", "shots", "data", "model"} - self.settings.keys():
            raise ValueError(f"{folder / 'settings.json'} is damaged: it has no {min(lacking)}")
        if changes := self.mixture():
            raise ValueError(f"{folder} holds results from {in_words(changes)}")
        self.whole_origin = replace(self.origin, images=self.images)
        self.has_accepted = any(str(one.get("changes")).startswith("other") for one in self.accepted)
        self.accuracies = [record["accuracy"] for record in self.records.values()]

    def source(self, key: str) -> str:
        """The name of its data or model."""
        return Path(self.sources.get(key) or self.settings[key][:8]).absolute().name

    def differences(self, other: "Run") -> list[float]:
        """Ours minus theirs on the episodes that both ran; none unless those had the very same images."""
        pairs = [(record, other.records[i]) for i, record in self.records.items() if i in other.records]
        same = all(a.get(key) == b.get(key) for a, b in pairs for key in ("classes", "support", "query"))
        same &= self.format != other.format or self.settings["data"] == other.settings["data"]
        same &= "images" not in self.whole_origin.changes(other.whole_origin)
        return [a["accuracy"] - b["accuracy"] for a, b in pairs] if same else []


def table(folders: Sequence[Path]) -> str:
    runs, rows = list(map(Run, folders)), []
    distinct = grid.distinctions(runs)
    precisions = {run.origin.precision for run in runs}
    for i, run in enumerate(runs):
        paired = ""
        for other in runs[:i]:
            if differences := run.differences(other):
                paired = f"{estimate(differences, '+')} against {text(other.folder)}, on {len(differences)}"
                break
        if i and not paired:
            paired = "refused: different episodes"
            say(f"{run.folder} is not paired: no run above has its images, seed, ways, shots and queries")
        precision = {"precision": run.origin.precision or "unknown"} if len(precisions) > 1 else {}
        shown = distinct[run] | precision
        method = ", ".join([run.settings["method"], *(f"{key} {x}" for key, x in shown.items())])
        method += ", with an accepted change" * run.has_accepted
        cells = run.folder, method, run.settings["shots"], len(run.records)
        theirs = paper.figure(run.settings, run.summary)
        rows.append([*map(text, cells), estimate(run.accuracies), paired, theirs])
    header = ["Run", "Method", "Shots", "Episodes", "Accuracy, %", "Paired difference", "The paper's"]
    return console.table(header, rows)


def find_runs(given: Iterable[Path]) -> list[Path]:
    """A folder that is no run stands for the runs in it, as runs/table2 does."""
    folders = []
    for path in given:
        inside = [x.parent for x in sorted(path.rglob("settings.json")) if results.record_files(x.parent)]
        if not inside and path.exists():
            say(f"left out, with no finished episode: {path}")
        folders += [path] if path in inside or not path.exists() else inside
    if not folders:
        raise FileNotFoundError("found no run's folder with a finished episode")
    return folders


def main(argv: Sequence[str] | None = None) -> None:
    add = (parser := cli.new_parser(__doc__)).add_argument
    add("folders", nargs="+", type=cli.path, metavar="DIR")
    add("--table", choices=["markdown", "latex"], help="methods by data sets, the best in bold")
    add("--baseline", help="a method or a folder: the table gets each row's paired gain over it")
    add("--plot", type=cli.path, metavar="FILE", help="draw accuracy against each number that the runs sweep")
    args = parser.parse_args(argv)
    with cli.plain_errors("interrupted"):
        folders = find_runs(map(Path, args.folders))
        runs = list(map(Run, folders))
        if args.plot:
            figure = figures.new(7.5, 3.2, args.plot)
            figures.save(figure, sweeps.draw(figure, runs), args.plot, say)
        in_grid = args.table or args.baseline
        cli.answer(grid.table(runs, args.table, args.baseline) if in_grid else table(folders))


if __name__ == "__main__":
    main()
