"""Table 2's claim: LoRA against VtT on the same episodes. Any other variant can run beside them, as an arm.

    python -m experiments.pairs --model clip-b32 --out runs/pairs    # 12 pairs on 1-shot EuroSAT; it resumes
    python -m experiments.pairs --stored --out runs/pairs            # only the table and the plot
    python -m experiments.pairs --preset fast --arms lora,vtt,constant --first 12 --out runs/arms

It takes train.py's flags. --out holds an ordinary run for each arm, and the arms take turns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import probe
import train
from clip import CLIP
from experiments import ablations, compare, figures, frozen, paper, text_layers
from experiments.command import command, plain
from experiments.grid import estimate, markdown
from harness import cli, hardware, probing, results
from harness.team import TEAM
from plumbing.console import table
from train import flag

PROTOCOL = {"data": "eurosat", "shots": 1, "queries": 100, "episodes": 12, "curves": True}
ROWS = {  # the run, and its field
    "Zero-shot": ("frozen", "zeroshot"),
    "Probe, frozen tower": ("frozen", "accuracy"),
    "LoRA": ("lora", "accuracy"),
    "LoRA + VtT": ("vtt", "accuracy"),
    "Probe on LoRA's tower": ("lora", "probe"),
    "Probe on VtT's tower": ("vtt", "probe"),
    "Probe + text, LoRA's tower": ("lora", "probe_and_text"),
    "Probe + text, VtT's tower": ("vtt", "probe_and_text"),
}


@dataclass(frozen=True)
class Config(figures.Config):
    arms: str | None = flag(None, "out of ARMS and the ablations, with commas (default: frozen,lora,vtt)")
    first: int = flag(0, "the index of the first episode", least=0)
    stored: bool = flag(False, "run nothing: report the pairs that --out holds")


class Watched(train.LoRALearner):
    """Tunes as LoRALearner does. Its one pass over the queries also keeps the probe's parts."""

    def __init__(self, model: CLIP, config: train.Config) -> None:
        super().__init__(model, config)
        self.features = self.keep_parts

    def reset(self, prompts: list[str]) -> None:
        super().reset(prompts)
        self.parts: list[Tensor] = []  # of the images encoded in this episode, in batches
        self.found: dict[str, Any] = {}

    def keep_parts(self, model: CLIP, pixels: Tensor) -> Tensor:
        self.parts.append(probing.encode(model, pixels))
        return self.parts[-1][:, -1, : model.embed_dim]  # the final feature, at length 1


def classify(learner: Any, module: Any, support: Any, queries: Tensor) -> Tensor:
    learner.support = support
    if hasattr(module, "absorbed"):
        A_prime = ablations.class_absorbed(learner, module, support)
        others = ~torch.eye(len(A_prime), dtype=torch.bool, device=A_prime.device)
        learner.found["absorbed_cosine"] = float((A_prime @ A_prime.T)[others].mean())
    return train.nearest_text(learner, module, support, queries)


def measure(learner: Any, queries: Tensor, labels: Tensor) -> dict[str, Any]:
    text = learner.encode_text().final
    learner.encode_queries(learner.support.paths)
    x = torch.cat(learner.parts)  # the queries, then the support
    fitted = probe.fit(x[len(queries) :], learner.support.image_labels, text)
    both = [probe.scores(fitted, x), probe.prior(x, fitted.text)]
    # Equal weight: each of the two has the same spread over the classes, on the support images.
    scaled = [one / one[len(queries) :].std(1).mean() for one in both]
    scores = {"probe": both[0], "probe_and_text": scaled[0] + scaled[1]}
    probes = {name: train.accuracy(one[: len(queries)], labels) for name, one in scores.items()}
    return learner.found | probes | text_layers.measure(learner, queries, labels)


def measure_zero_shot(learner: Any, queries: Tensor, labels: Tensor) -> dict[str, Any]:
    return {"zeroshot": train.accuracy(frozen.zero_shot(learner, None, None, queries), labels)}


ARMS = {
    "frozen": replace(train.find_method("probe"), measure=measure_zero_shot),
    "lora": train.METHODS["lora"],
    "vtt": train.METHODS["vtt"],
}


def find_arm(name: str, config: train.Config) -> tuple[train.Config, train.Method]:
    """With our measures, if it tunes LoRA and classifies by Eq. 1. They change no result."""
    if name in ARMS:
        method = ARMS[name]
    elif name in ablations.SWITCHES | ablations.PARTS:
        ((config, method),) = ablations.runs(name, config)
    else:
        known = ", ".join(ARMS | ablations.SWITCHES | ablations.PARTS)
        raise ValueError(f"--arms takes names out of {known}; not {name!r}")
    if method == train.Method(method.name, train.LoRALearner, method.auxiliary):
        method = replace(method, learner=Watched, classifier=classify, measure=measure)
    return config, method


def run(config: train.Config, folder: Path, names: list[str], first: int) -> None:
    device = hardware.find_device(config.device)
    precision = hardware.find_precision(device, config.precision)
    begun = [results.Stored(x) for x in sorted(folder.glob("*/")) if results.record_files(x)]
    if begun and (kept := begun[0].origin.precision):  # so that all arms of an episode share it
        if config.precision not in ("auto", kept):
            raise ValueError(f"{folder} is in {kept}: drop --precision, or choose another --out")
        hardware.check_kept(device, precision := kept, config.precision, str(folder))
    arms = {name: find_arm(name, replace(config, precision=precision)) for name in names}
    workers = TEAM.get().size
    done = min(len(results.read_records(folder / name)) for name in names) // workers * workers
    for count in [*range(done + workers, config.episodes, workers), config.episodes]:
        for name, (settings, method) in arms.items():
            train.run(replace(settings, episodes=count, out=str(folder / name)), method, first=first)


def title(arm: str) -> str:
    return next((row for row, place in ROWS.items() if place == (arm, "accuracy")), arm)


def summarise(runs: dict[str, compare.Run]) -> dict[str, Any]:
    """A list for each row, over the episodes that all arms have. Gains are over LoRA, or the first arm."""
    baseline = "lora" if "lora" in runs else next(iter(runs))
    paired = sorted(set.intersection(*(set(run.records) for run in runs.values())))
    if not paired or not all(run.differences(runs[baseline]) for run in runs.values()):
        raise ValueError(f"the arms in {runs[baseline].folder.parent} share no episode")

    def values(arm: str, key: str) -> list[Any]:
        return [runs[arm].records[index].get(key) for index in paired]

    rows = {row: place for row, place in ROWS.items() if place[0] in runs}
    rows |= {title(arm): (arm, "accuracy") for arm in runs}
    numbers = {row: values(*place) for row, place in rows.items() if None not in values(*place)}
    for arm in (arm for arm in runs if arm not in (baseline, "frozen")):
        pairs = zip(numbers[title(arm)], numbers[title(baseline)], strict=True)
        numbers[f"{title(arm).removeprefix('LoRA + ')} minus {title(baseline)}"] = [x - y for x, y in pairs]
    more = {key: values("vtt", key) for key in ("stop_step", "absorbed_cosine") if "vtt" in runs}
    return {"episodes": paired, **numbers, **more}


def report(numbers: dict[str, Any], run: compare.Run) -> str:
    """`run` is the baseline's."""
    theirs = paper.lora_and_vtt(run.settings, run.summary)
    names = [name for name in numbers if name not in ("episodes", "stop_step", "absorbed_cosine")]
    names.sort(key=lambda name: name.endswith("'s tower"))  # the probes on tuned towers go last
    rows = [[markdown(x), estimate(numbers[x], "+" * (" minus " in x)), theirs.get(x, "")] for x in names]
    count = len(numbers["episodes"])
    header = [f"{markdown(run.source('model'))}, {count} pair{'s' * (count != 1)}", "Accuracy, %"]
    text = table([*header, "The paper's, on ViT-B/16"], rows)
    if "stop_step" in numbers:
        text += f"\n\nL_VtT stopped at: {', '.join(str(step or 'never') for step in numbers['stop_step'])}"
        text += f"\nmean cosine between different classes' A': {fmean(numbers['absorbed_cosine']):.3f}"
    return text


def draw(figure: Any, numbers: dict[str, Any], runs: dict[str, compare.Run]) -> None:
    arms = [arm for arm in runs if arm != "frozen"] or ["frozen"]
    shown = "vtt" if "vtt" in runs else arms[-1]
    pairs, cosines = figure.subplots(1, 2, width_ratios=[2, 3])
    for i, index in enumerate(numbers["episodes"]):
        accuracies = {title(arm): numbers[title(arm)][i] for arm in arms}
        colour = figures.BLUE if accuracies[title(shown)] > accuracies[title(arms[0])] else figures.ORANGE
        pairs.plot(list(accuracies), list(accuracies.values()), marker="o", markersize=4, color=colour)
        cosines.plot(runs[shown].records[index].get("curves", {}).get("c", []), color=colour, linewidth=0.6)
    pairs.set(ylabel="accuracy, %", xlim=(-0.3, len(arms) - 0.7))
    cosines.set(xlabel="step", ylabel="C, until L_VtT stops")
    cosines.axhline(0, color=figures.GREY, linewidth=0.5)
    sources = ", ".join(map(runs[shown].source, ("data", "model")))
    figure.suptitle(f"{sources}: a line per episode, blue if {title(shown)} gains")


def main(argv: Sequence[str] | None = None) -> None:
    with command(Config, __doc__, argv, out="runs/pairs", **PROTOCOL) as config:
        figure, folder = figures.new(7.5, 3.4, config.plot), Path(str(config.out))
        names = list(dict.fromkeys((config.arms or "").replace(",", " ").split()))
        if config.stored and not names:
            found = [x.name for x in sorted(folder.glob("*/")) if results.record_files(x)]
            names = sorted(found, key=lambda name: name not in ARMS)
        names = names or ["frozen", "lora", "vtt"]
        if not config.stored:
            run(plain(config), folder, names, config.first)
        runs = {name: compare.Run(folder / name) for name in names}
        numbers = summarise(runs)
        cli.answer(report(numbers, runs.get("lora", runs[names[0]])))
        draw(figure, numbers, runs)
        figures.save(figure, numbers, config.plot or folder / "pairs.png")


if __name__ == "__main__":
    main()
