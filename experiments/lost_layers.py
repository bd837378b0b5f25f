"""Figure 1: accuracy with each text block skipped, against the full text encoder.

    python -m experiments.lost_layers --data eurosat --out runs/sweep     # zero-shot
    python -m experiments.lost_layers --data eurosat --method vtt         # after tuning with all blocks
    python -m experiments.lost_layers --data eurosat --method lora --shots 1 --remove 4    # Tables 1 and 9

It takes train.py's flags, and resumes as train.py does.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import train
from experiments import figures
from experiments.command import command
from experiments.text_layers import Config, altered, measured
from harness import cli, results

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def run(config: Config) -> tuple[Path, list[results.Record]]:
    summary = train.run(config, measured(altered(train.METHODS[config.method], config)))
    records = results.read_records(folder := Path(summary["folder"]))
    return folder, [records[index] for index in range(config.episodes)]


def summarise(records: list[results.Record]) -> dict[str, Any]:
    full = [record["accuracy"] for record in records]
    numbers: dict[str, Any] = {
        "episodes": len(full),
        "full": fmean(full),
        "full_ci95": results.interval(full),
    }
    for key in ("without_layer", "with_emphasis"):
        blocks = list(zip(*(record[key] for record in records), strict=True))
        gains = [[x - y for x, y in zip(block, full, strict=True)] for block in blocks]
        numbers |= {key: list(map(fmean, blocks)), f"{key}_paired_ci95": list(map(results.interval, gains))}
    best = numbers["without_layer"].index(max(numbers["without_layer"])) + 1
    return numbers | {"best_layer_picked_after_the_fact": best}


def draw(axes: "Axes", numbers: dict[str, Any]) -> None:
    values, best = numbers["without_layer"], numbers["best_layer_picked_after_the_fact"]
    blocks, errors = range(1, len(values) + 1), [x or 0 for x in numbers["without_layer_paired_ci95"]]
    axes.axhline(
        numbers["full"], linestyle="--", color=figures.GREY, label=f"all blocks: {numbers['full']:.1f}"
    )
    label = "one skipped; bars: paired 95% interval" if numbers["episodes"] > 1 else "one skipped"
    axes.errorbar(
        blocks, values, errors, marker="o", markersize=4, color=figures.BLUE, capsize=2, label=label
    )
    label = f"best, picked after the fact: {values[best - 1]:.1f}"
    axes.plot(best, values[best - 1], "*", markersize=13, color=figures.ORANGE, label=label, zorder=3)
    axes.set(xticks=blocks, xlabel="text block skipped", ylabel="accuracy, %")
    axes.legend(frameon=False, fontsize="small")


def main(argv: Sequence[str] | None = None) -> None:
    with command(Config, __doc__, argv, method="zeroshot") as config:
        if config.remove or config.emphasize:  # one row of Table 1 or 9: there is no full encoder to plot
            summary = train.run(config, altered(train.METHODS[config.method], config))
            return cli.answer(results.headline(summary))
        figure = figures.new(6.4, 3.6)
        folder, records = run(config)
        numbers = summarise(records) | {"method": config.method}
        draw(axes := figure.subplots(), numbers)
        axes.set_title(figures.title(config, config.method, len(records)))
        skipped = ", ".join(f"{value:.1f}" for value in numbers["without_layer"])
        cli.answer(f"all blocks: {numbers['full']:.2f}%; without block 1, 2, ...: {skipped}")
        figures.save(figure, numbers, folder, "lost_layers")


if __name__ == "__main__":
    main()
