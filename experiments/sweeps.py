"""Figure 6: accuracy against each number that some runs sweep, averaged over their data sets."""

from collections.abc import Sequence
from typing import Any

from experiments import figures, grid

SYMBOLS = {"beta": "β", "window": "λ"}


def curves(runs: Sequence[Any]) -> dict[str, dict[str, list[Any]]]:
    """For each swept number and each line: (value, mean, half of the 95% interval), over all of the sets."""
    distinct = grid.distinctions(runs)
    sets = list(grid.grouped(runs, grid.data_set))
    numbers = [key for one in distinct.values() for key, x in one.items() if type(x) in (int, float)]
    found: dict[str, dict[str, list[Any]]] = {}
    for key in dict.fromkeys(numbers):
        lines: dict[str, dict[Any, dict[str, list[float]]]] = {}
        for run in (run for run in runs if key in distinct[run]):
            rest = {name: x for name, x in distinct[run].items() if name != key}
            line = lines.setdefault(f"{grid.title(run, rest)}, {run.settings['shots']}-shot", {})
            line.setdefault(distinct[run][key], {}).setdefault(grid.data_set(run), run.accuracies)
        for name, line in lines.items():
            means = {
                x: grid.with_average([cells.get(one, []) for one in sets])[-1] for x, cells in line.items()
            }
            if len(points := sorted((x, *mean) for x, mean in means.items() if mean)) > 1:
                found.setdefault(key, {})[name] = points
    if not found:
        raise ValueError(
            "--plot needs runs that differ in one number, with two values or more on every data set"
        )
    return found


def draw(figure: Any, runs: Sequence[Any]) -> dict[str, Any]:
    found = curves(runs)
    panels = figure.subplots(1, len(found), squeeze=False)[0]
    for axes, (key, lines) in zip(panels, found.items(), strict=True):
        for i, (name, points) in enumerate(lines.items()):
            x, means, halves = zip(*points, strict=True)
            colour = figures.COLOURS[i % len(figures.COLOURS)]
            style = {"marker": "o", "markersize": 4, "capsize": 2, "color": colour}
            axes.errorbar(x, means, [half or 0 for half in halves], label=name, **style)
        axes.set(xlabel=SYMBOLS.get(key, key), ylabel="accuracy, %")
        axes.legend(frameon=False, fontsize="small")
    sets = list(grid.grouped(runs, grid.data_set))
    figure.suptitle(f"{', '.join(sets)}: mean with 95% intervals")
    return {"sets": sets, "sweeps": found}
