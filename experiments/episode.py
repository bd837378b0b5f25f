"""One episode's training, step by step: both losses, the cosine C, and where L_VtT stopped.

    python -m experiments.episode --data eurosat --shots 1 --index 0 --out runs/episode

It takes train.py's flags.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

import train
from experiments import figures
from experiments.command import command, load
from harness import cli
from harness.cli import flag
from harness.progress import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Config(train.Config):
    index: int = flag(0, "which of the run's episodes", least=0)


def curves(steps: list[train.Step], window: int) -> dict[str, list[float]]:
    """A value a step, from step 1. All but loss_ce end with L_VtT."""
    cosines = [step.cosines for step in steps if step.cosines is not None]
    c = [float(x.mean()) for x in cosines]
    return {
        "loss_ce": [float(step.loss_ce) for step in steps],
        "loss_vtt": [float(step.loss_vtt) for step in steps if step.loss_vtt is not None],
        "c": c,
        "c_windowed": [fmean(c[max(0, end - window) : end]) for end in range(1, len(c) + 1)],  # Eq. 19
        "share_projected": [float((x < 0).float().mean()) for x in cosines],
    }


def draw(figure: "Figure", numbers: dict[str, Any]) -> None:
    losses, cosines, shares = panels = figure.subplots(3, sharex=True, height_ratios=[3, 3, 2])
    for axes, key, label, colour in (
        (losses, "loss_ce", "L_ce", figures.BLUE),
        (losses, "loss_vtt", "L_VtT", figures.ORANGE),
        (cosines, "c", "C", "#9ecae1"),
        (cosines, "c_windowed", f"its mean over {numbers['window']} steps", figures.BLUE),
        (shares, "share_projected", None, figures.BLUE),
    ):
        axes.plot(range(1, len(numbers[key]) + 1), numbers[key], color=colour, linewidth=1.2, label=label)
    cosines.axhline(0, color=figures.GREY, linewidth=0.5)
    if stop := numbers["stop_step"]:
        for axes in panels:
            label = f"L_VtT stops: step {stop}" if axes is losses else None
            axes.axvline(stop, linestyle="--", color=figures.GREY, label=label)
    losses.set(ylabel="loss")
    cosines.set(ylabel="cosine of G_ce and G_comb")
    shares.set(ylabel="share of tensors\nprojected", xlabel="step", ylim=(-0.05, 1.05))
    for axes in (losses, cosines):
        axes.legend(frameon=False, fontsize="small")


def main(argv: Sequence[str] | None = None) -> None:
    with command(Config, __doc__, argv) as config:
        if config.method == "zeroshot":
            raise ValueError("--method zeroshot takes no steps to plot")
        figure, method, steps = figures.new(6.4, 6), train.METHODS[config.method], list[train.Step]()
        dataset, model = load(config)
        dataset = dataset.for_episodes(config.ways, config.shots + config.queries)
        with Progress(1, config.steps, [], model.device) as progress:

            def watch(step: train.Step) -> None:
                steps.append(step)
                progress.step(step.number)

            record = train.run_episode(method, method.learner(model, config), dataset, config.index, watch)
        numbers = {key: record[key] for key in ("episode", "classes", "accuracy", "stop_step")}
        numbers |= {"window": config.window, **curves(steps, config.window)}
        draw(figure, numbers)
        figure.suptitle(f"{figures.title(config, config.method)}: episode {config.index}")
        cli.answer(f"accuracy {record['accuracy']:.2f}%; L_VtT stopped at step: {record['stop_step']}")
        figures.save(figure, numbers, config.out or "runs/figures", "episode")


if __name__ == "__main__":
    main()
