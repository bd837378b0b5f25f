"""Figure 8b: the cosine between query images and their class's text, before and after tuning.

    python -m experiments.alignment --data eurosat --shots 1 --episodes 20 --out runs/alignment

It takes train.py's flags, and runs zeroshot, lora and vtt in turn, as far as --method. Each is a run of
experiments.lost_layers, in a folder of that name under --out.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments import figures, lost_layers
from experiments.command import command
from experiments.lost_layers import Config
from harness import cli
from harness.results import interval

ORDER = ["zeroshot", "lora", "vtt"]
BARS = {"own_cosine": ("its own class", figures.BLUE), "other_cosine": ("the other classes", figures.ORANGE)}


def main(argv: Sequence[str] | None = None) -> None:
    with command(Config, __doc__, argv) as config:
        figure, numbers = figures.new(5.5, 3.6, config.plot), dict[str, Any]()
        for method in ORDER[: ORDER.index(config.method) + 1]:
            out = config.out and str(Path(config.out, method))
            records = lost_layers.run(replace(config, method=method, out=out))[1]
            found = numbers[method] = {}
            for key in BARS:
                values = [record[key] for record in records]
                found |= {key: fmean(values), f"{key}_ci95": interval(values)}
            cli.answer(f"{method}: own class {found['own_cosine']:.4f}, others {found['other_cosine']:.4f}")

        axes = figure.subplots()
        for shift, (key, (label, colour)) in zip((-0.2, 0.2), BARS.items(), strict=True):
            means, errors = ([one[name] or 0 for one in numbers.values()] for name in (key, f"{key}_ci95"))
            axes.bar(
                [i + shift for i in range(len(means))], means, 0.38, yerr=errors, color=colour, label=label
            )
        axes.set_xticks(range(len(numbers)), list(numbers))
        axes.set(
            ylabel="a query's cosine with the text",
            title=figures.title(config, episodes=len(records)),
        )
        figure.legend(frameon=False, loc="outside lower center", ncols=2)
        file = config.plot or Path(config.out or "runs/figures", "alignment.png")
        figures.save(figure, {"episodes": len(records), **numbers}, file)


if __name__ == "__main__":
    main()
