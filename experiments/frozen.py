"""Zero-shot, the nearest class mean and the probe on the same episodes, with each image encoded once.

    python -m experiments.frozen --data eurosat --out runs/frozen

It takes train.py's flags, and runs 1 and 5 shots. Then it checks a saved probe's estimate of its accuracy.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import episodes
import probe
import train
from clip import CLIP
from experiments import compare, grid
from experiments.command import command, load
from harness import cli, probing
from harness.datasets import Dataset
from harness.runner import new_learner
from own_images import kept_probe, report
from plumbing.console import table


def zero_shot(learner: train.Learner, auxiliary: Any, support: Any, queries: Tensor) -> Tensor:
    return probe.prior(queries, F.normalize(learner.encode_text().final))


def nearest_mean(learner: train.Learner, auxiliary: Any, support: Any, queries: Tensor) -> Tensor:
    """By cosine, on the final feature, which is the last part."""
    sums = F.one_hot(support.image_labels).T.float() @ learner.encode_queries(support.paths)[:, -1]
    return train.logits(queries[:, -1], sums)


CLASSIFIERS: dict[str, Any] = {"zeroshot": zero_shot, "nearest-mean": nearest_mean, "probe": probing.classify}


class Sharing:
    """Builds probe learners that share one cache of encoded images."""

    def __call__(self, model: CLIP, config: train.Config) -> train.Learner:
        learner = train.find_method("probe").learner(model, config)
        learner.frozen_image = vars(self).setdefault("frozen_image", learner.frozen_image)
        return learner

    def __getstate__(self) -> None:
        """The cache is no part of a run's origin."""


def coverage(learner: train.Learner, dataset: Dataset, draws: int = 200) -> str:
    """Fit on 5 images of every class, as --save does, and hold out up to 30 more."""
    learner.reset(dataset.prompts(learner.config.template, dataset.classes))
    text, rows = learner.encode_text().final.cpu(), []
    queries = min(30, min(map(len, dataset.classes.values())) - 5)
    for index in range(draws):
        one = episodes.sample(dataset.classes, len(text), 5, queries, learner.config.seed, index)
        order = torch.tensor(list(map(list(dataset.classes).index, one.classes)))
        x, unseen = (learner.encode_queries(dataset.paths(paths)).cpu() for paths in (one.support, one.query))
        labels, groups = order[one.support_labels], torch.arange(len(x))
        kept, scores, _ = kept_probe.fit(x, labels, text, groups, index)
        estimate = train.accuracy(scores, labels)
        truth = train.accuracy(kept.logits(unseen), order[one.query_labels])
        low, high = report.wilson(estimate, len(x) / kept_probe.INFLATION)
        rows.append([estimate, truth, high - low, 100 * (low <= truth <= high + 1e-9)])
    header = ["Draws", "Estimate, %", "Held out, %", "Interval's width", "It holds that figure, %"]
    return table(header, [[draws, *(f"{fmean(column):.1f}" for column in zip(*rows, strict=True))]])


def main(argv: Sequence[str] | None = None) -> None:
    with command(train.Config, __doc__, argv, method="probe") as config:
        config, dataset, model = load(config)
        shared = train.Method("probe", Sharing())
        learner = new_learner(shared, model, config)
        runs = []
        paths = dataset.for_episodes(config.ways, 1 + config.queries).labelled()[0]
        start = time.perf_counter()
        for path in paths:
            learner.frozen_image(path)
        cli.answer(f"encoding {len(paths):,} images took {time.perf_counter() - start:.0f} s")
        for shots in (1, 5):
            for name, classifier in CLASSIFIERS.items():
                out = config.out and str(Path(config.out, f"{name}-{shots}shot"))
                method = replace(shared, name=name, classifier=classifier)
                summary = train.run(replace(config, shots=shots, out=out), method)
                runs.append(compare.Run(Path(summary["folder"])))
            seconds = sum(record["seconds"] for record in runs[-1].records.values())
            cli.answer(f"the probe's {shots}-shot episodes took {seconds:.0f} s more")
        cli.answer(grid.table(runs, "markdown"))
        cli.answer(coverage(learner, dataset.for_episodes(config.ways, 5 + config.queries)))


if __name__ == "__main__":
    main()
