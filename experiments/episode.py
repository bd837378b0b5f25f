"""One episode's training, step by step: both losses, the cosine C, and where L_VtT stopped.

    python -m experiments.episode --data eurosat --shots 1 --index 0 --out runs/episode
    python -m experiments.episode --out runs/my_run --index 7    # replay an episode of that run

It takes train.py's flags. If --out is a run's folder, the settings are that run's, and the run is only read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch

import train
from experiments import figures
from experiments.command import command, load, plain, run_alone
from harness import cli, origin, results
from harness.datasets import Dataset
from harness.resuming import SOURCES, Claim
from harness.settings import checked
from train import flag

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Config(figures.Config):
    index: int = flag(0, "which of the run's episodes", least=0)


def stored_config(folder: Path, given: dict[str, Any]) -> Config:
    """The run's settings, under the flags that were given. Those can say where its data and model are now."""
    stored = results.Stored(folder)
    flags = {key: x for key, x in stored.settings.items() if key not in ("data", "model", "names")}
    flags["precision"] = stored.origin.precision
    flags = {key: x for key, x in flags.items() if x is not None}
    flags["method"] = str(flags.get("method")).removesuffix("+measures")  # a sweep's run trains alike
    flags |= {key: x for key, x in stored.sources.items() if key in SOURCES}
    if flags.get("method") not in (*train.METHODS, "probe"):
        raise ValueError(
            f"{folder} is a run of {flags.get('method')}, and only train.py's methods can be replayed"
        )
    if not {"data", "model"} <= flags.keys() | given.keys():
        raise ValueError(f"{folder} does not say where its data and model are: pass --data and --model")
    if unknown := flags.keys() - {item.name for item in fields(Config)}:
        raise ValueError(
            f"{folder} has the setting {min(unknown)}, which train.py lacks, so it cannot be replayed"
        )
    return checked(Config(**flags | {key: x for key, x in given.items() if key != "preset"}))


def check_replay(folder: Path, config: Config, dataset: Dataset, device: torch.device) -> Dataset:
    """The run's data with the run's words for its classes, once all but the code is seen to be the same."""
    stored = results.Stored(folder)
    if not config.names:
        dataset = replace(dataset, names=stored.settings.get("names", {}))
    method = replace(train.METHODS[config.method], name=stored.settings["method"])
    if method.name.removesuffix("+measures") != config.method:
        raise ValueError(f"{folder} is a run of {method.name}, not of {config.method}")
    here = origin.of_command(plain(config), method, dataset, device)
    claim = Claim(config, dataset, replace(here, code=None))
    if changes := claim.changes(stored):
        raise claim.refusal(folder, changes)
    return dataset


def with_window(found: dict[str, list[float]], window: int) -> dict[str, list[float]]:
    c = found["c"]
    windowed = [fmean(c[max(0, end - window) : end]) for end in range(1, len(c) + 1)]  # Eq. 19
    return found | {"c_windowed": windowed}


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
        folder = Path(config.out or "runs/figures")
        if replay := (folder / "settings.json").is_file():
            config = stored_config(folder, cli.parse(Config, list(train.PRESETS), __doc__, argv))
        if config.method in ("zeroshot", "probe"):
            raise ValueError(f"--method {config.method} takes no steps to plot")
        figure = figures.new(6.4, 6, config.plot)
        method = train.METHODS[config.method]
        config, dataset, model = load(config)
        dataset = dataset.for_episodes(config.ways, config.shots + config.queries)
        dataset = check_replay(folder, config, dataset, model.device) if replay else dataset
        stored = results.read_records(folder).get(config.index, {}) if replay else {}
        record = stored if "curves" in stored else run_alone(method, model, config, dataset, config.index)
        numbers = {key: record[key] for key in ("episode", "classes", "accuracy", "stop_step")}
        numbers |= {"window": config.window, **with_window(record["curves"], config.window)}
        draw(figure, numbers)
        figure.suptitle(f"{figures.title(config, config.method)}: episode {config.index}")
        cli.answer(f"accuracy {record['accuracy']:.2f}%; L_VtT stopped at step: {record['stop_step']}")
        if stored and stored is not record:
            cli.answer(f"the run recorded {stored['accuracy']:.2f}%, and the step {stored.get('stop_step')}")
        name = f"episode-{config.index}.png" if replay else "episode.png"
        figures.save(figure, numbers, config.plot or folder / name)


if __name__ == "__main__":
    main()
