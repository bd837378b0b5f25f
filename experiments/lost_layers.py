"""Table 8 and Figure 1: accuracy with each text block skipped or emphasised, against the full encoder.

    python -m experiments.lost_layers --data eurosat --per-class 200      # zero-shot: a cell of Table 8
    python -m experiments.lost_layers --data eurosat --method vtt         # after tuning with all blocks
    python -m experiments.lost_layers --data eurosat --method lora --shots 1 --remove 4    # Tables 1 and 9

It takes train.py's flags, and resumes as train.py does.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import train
from experiments import compare, figures, paper, text_layers
from experiments.command import command
from experiments.grid import estimate, markdown
from experiments.text_layers import altered, measured
from harness import cli, results
from harness.origin import in_words
from harness.results import interval, student
from harness.resuming import Changed
from plumbing.console import say, table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Config(text_layers.Config):
    plot: str | None = train.flag(None, figures.PLOT)


def run(config: text_layers.Config) -> tuple[Path, list[results.Record]]:
    try:
        folder = Path(train.run(config, measured(altered(train.METHODS[config.method])))["folder"])
    except Changed as error:  # a finished run is drawn whatever the code is now
        stored = compare.Run(folder := Path(str(config.out)))
        if error.changes.keys() != {"code"} or not stored.records.keys() >= set(range(config.episodes)):
            raise
        say(f"drawing the results stored in {folder}, which are from {in_words(error.changes)}")
    records = results.read_records(folder)
    for index in range(config.episodes):
        if (
            lacking := {"without_layer", "with_emphasis", "own_cosine", "other_cosine", "query"}
            - records[index].keys()
        ):
            raise ValueError(f"episode {index} in {folder} has no {min(lacking)}: delete its line to redo it")
    return folder, [records[index] for index in range(config.episodes)]


def image_interval(records: list[results.Record], index: int) -> float:
    """The 95% interval of a block's gain over the choice of images, which more episodes do not remove.

    All of an image's appearances count as one draw from its class: a stratified, clustered standard error.
    """
    gains: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))  # by class, then image
    for record in records:
        each = len(record["query"]) // len(record["classes"])
        for i, right in enumerate(record["right_without_layer"][index]):
            name = record["classes"][i // each]
            gains[name][record["query"][i]].append(int(right) - (record["predictions"][i] == name))
    variance = 0.0
    freedom = sum(len(images) - 1 for images in gains.values())
    for images in (list(one.values()) for one in gains.values()):
        mean = sum(map(sum, images)) / sum(map(len, images))
        variance += sum((sum(x) - len(x) * mean) ** 2 for x in images) * len(images) / max(1, len(images) - 1)
    queries = sum(len(record["query"]) for record in records)
    return 100 * student(max(1, freedom)) * math.sqrt(variance) / queries


def best_block(means: list[float]) -> int:
    """Counted from 1. A tie goes to the earlier block."""
    rounded = [round(x, 9) for x in means]  # equal counts of right queries can differ in the last bit
    return rounded.index(max(rounded)) + 1


def summarise(records: list[results.Record]) -> dict[str, Any]:
    full = [record["accuracy"] for record in records]
    numbers: dict[str, Any] = {
        "episodes": len(full),
        "full": fmean(full),
        "full_ci95": interval(full),
    }
    for key in ("without_layer", "with_emphasis"):
        blocks = list(zip(*(record[key] for record in records), strict=True))
        gains = [[x - y for x, y in zip(block, full, strict=True)] for block in blocks]
        numbers |= {key: list(map(fmean, blocks)), f"{key}_paired_ci95": list(map(interval, gains))}
    if len(records) > 1 and all("right_without_layer" in record for record in records):
        numbers["images"] = len({path for record in records for path in record["query"]})
        numbers["without_layer_sample_ci95"] = [
            math.hypot(paired, image_interval(records, index))
            for index, paired in enumerate(numbers["without_layer_paired_ci95"])
        ]
    return numbers | {"best_layer_picked_after_the_fact": best_block(numbers["without_layer"])}


def report(run: compare.Run, records: list[results.Record], numbers: dict[str, Any]) -> str:
    """Each block's accuracy, then the best of them as Table 8 has it."""
    changes = {"Masked": "without_layer", "Emphasize": "with_emphasis"}
    full = [record["accuracy"] for record in records]
    by_block, best = [], [["Full", "", estimate(full), ""]]
    for name, key in changes.items():
        by_block.append([name, *(f"{x:.1f}" for x in numbers[key])])
        block = best_block(numbers[key])
        values = [record[key][block - 1] for record in records]
        gains = [x - y for x, y in zip(values, full, strict=True)]
        best.append([name, str(block), estimate(values), estimate(gains, "+")])
    theirs = [*paper.full_and_masked(run.settings, run.summary), "", "", ""]
    rows = [[*row, figure] for row, figure in zip(best, theirs, strict=False)]

    images, count = run.summary["data"]["images"], run.summary["config"].get("per_class")
    drawn = f", a seeded draw of {count:,} per class" if count else ""
    notes = [
        f"{markdown(run.source('model'))} on {images:,} images of {markdown(run.source('data'))}{drawn}; "
        f"{len(records):,} episode(s), with 95% intervals over them.",
        "Masked and Emphasize are the best of all blocks on these same images, as in the paper.",
    ]
    if band := numbers.get("without_layer_sample_ci95"):
        half = band[numbers["best_layer_picked_after_the_fact"] - 1]
        notes.append(f"Counting the choice of images too, the interval of Masked's gain is ± {half:.2f}.")
    each = table(["Block", *range(1, len(by_block[0]))], by_block)
    summary = table(["Text encoder", "Block", "Accuracy, %", "Gain", "The paper's Table 8"], rows)
    return "\n\n".join([each, summary, "\n".join(notes)])


def draw(axes: "Axes", numbers: dict[str, Any]) -> None:
    values, best = numbers["without_layer"], numbers["best_layer_picked_after_the_fact"]
    blocks, errors = range(1, len(values) + 1), [x or 0 for x in numbers["without_layer_paired_ci95"]]
    axes.axhline(
        numbers["full"], linestyle="--", color=figures.GREY, label=f"all blocks: {numbers['full']:.1f}"
    )
    if band := numbers.get("without_layer_sample_ci95"):
        low, high = ([x + sign * y for x, y in zip(values, band, strict=True)] for sign in (-1, 1))
        label = f"95% over episodes and the {numbers['images']:,} images"
        axes.fill_between(blocks, low, high, color=figures.BLUE, alpha=0.15, linewidth=0, label=label)
    label = "one skipped; bars: paired 95% over episodes" if numbers["episodes"] > 1 else "one skipped"
    axes.errorbar(
        blocks, values, errors, marker="o", markersize=4, color=figures.BLUE, capsize=2, label=label
    )
    label = "one emphasised (Eq. 4)"
    axes.plot(blocks, numbers["with_emphasis"], marker="s", markersize=3, color=figures.GREEN, label=label)
    label = f"best, picked after the fact: {values[best - 1]:.1f}"
    axes.plot(best, values[best - 1], "*", markersize=13, color=figures.ORANGE, label=label, zorder=3)
    axes.set(xticks=blocks, xlabel="text block", ylabel="accuracy, %")
    axes.legend(frameon=False, fontsize="small")


def main(argv: Sequence[str] | None = None) -> None:
    with command(Config, __doc__, argv, method="zeroshot") as config:
        if config.remove or config.emphasize:  # one row of Table 1 or 9: there is no full encoder to plot
            summary = train.run(config, altered(train.METHODS[config.method]))
            return cli.answer(results.headline(summary))
        figure = figures.new(6.4, 3.6, config.plot)
        folder, records = run(config)
        numbers = summarise(records) | {"method": config.method}
        draw(axes := figure.subplots(), numbers)
        axes.set_title(figures.title(config, config.method, len(records)))
        cli.answer(report(compare.Run(folder), records, numbers))
        figures.save(figure, numbers, config.plot or folder / "lost_layers.png")


if __name__ == "__main__":
    main()
