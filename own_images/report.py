"""How good a classifier is: its accuracy, recall, confusions and confident misses on labelled images."""

import math
from collections import Counter
from contextvars import ContextVar
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from harness import cli
from harness.datasets import Dataset

CONFIDENT = 0.8  # the probability of another class from which a file's label is worth a look
GOOD = 80  # percent: a classifier that is right less often cannot judge labels
LISTED = 5
KEPT = ContextVar[list[str]]("kept")  # the lines of the report that is saved with a classifier


def answer(line: str) -> None:
    cli.answer(line)
    KEPT.get([]).append(line)


def wilson(share: float, count: float) -> tuple[float, float]:
    """The 95% interval of a share, both in percent. Unlike 1.96 standard errors, it holds near 100% too."""
    z, right = 1.96, share / 100 * count
    half = z * math.sqrt(right * (count - right) / count + z**2 / 4)
    return 100 * (right + z**2 / 2 - half) / (count + z**2), 100 * (right + z**2 / 2 + half) / (count + z**2)


def hits(dataset: Dataset, logits: Tensor) -> Tensor:
    return logits.argmax(1) == torch.tensor(dataset.labelled()[1])


def accuracy(dataset: Dataset, logits: Tensor) -> float:
    return 100 * int(hits(dataset, logits).sum()) / dataset.size


def recall(dataset: Dataset, logits: Tensor) -> dict[str, float]:
    """In percent, for each class that has images."""
    by_class = hits(dataset, logits).split([len(paths) for paths in dataset.classes.values()])
    pairs = zip(dataset.classes, by_class, strict=True)
    return {name: 100 * int(x.sum()) / len(x) for name, x in pairs if len(x)}


def warn_of_lost_classes(kind: str, dataset: Dataset, logits: Tensor) -> None:
    shares = recall(dataset, logits)
    if lost := [f"{name} (0 of {len(dataset.classes[name]):,})" for name in shares if not shares[name]]:
        answer(f"warning: none of these classes' {kind} images was labelled correctly: {', '.join(lost)}")


def show_misses(dataset: Dataset, logits: Tensor, can_judge: bool) -> list[str]:
    """Returns all of the missed files."""
    names = list(dataset.classes)
    probabilities, predicted = logits.softmax(1).amax(1), logits.argmax(1)
    rows = zip(*dataset.labelled(), predicted.tolist(), probabilities.tolist(), strict=True)
    missed = [(path, names[label], names[x], p) for path, label, x, p in rows if x != label]
    if missed:
        answer("most confused:")
    for (label, taken), count in Counter(row[1:3] for row in missed).most_common(LISTED):
        answer(f"  {label} taken for {taken}: {count:,} of {len(dataset.classes[label]):,}")
    if confident := sorted((row for row in missed if row[3] >= CONFIDENT), key=lambda row: -row[3]):
        answer("the most confident misses" + ", whose labels may be wrong" * can_judge + ":")
    for path, label, taken, _ in confident[:LISTED]:
        answer(f"  {path}: {label}, taken for {taken}")
    return [str(row[0]) for row in missed]


def show(
    kind: str,
    dataset: Dataset,
    logits: Tensor,
    untuned: Tensor | None = None,
    change: str = "",
    groups: Tensor | None = None,
    inflation: float = 1,
) -> dict[str, Any]:
    """Print the report, the most important first. With `untuned`, each figure is a (before, after) pair.

    Each of the images' `groups` counts as one draw. `inflation` is a factor on the variance.
    """

    def percents(values: tuple[float, ...]) -> str:
        return " -> ".join(f"{value:.2f}%" for value in values)

    columns = [logits] if untuned is None else [untuned, logits]
    overall = tuple(accuracy(dataset, column) for column in columns)
    shares = [recall(dataset, column) for column in columns]
    recalls = {name: tuple(share[name] for share in shares) for name in shares[0]}
    count = dataset.size if groups is None else len(groups.unique())
    low, high = interval = wilson(overall[-1], count / inflation)
    balanced = fmean(shares[-1].values())
    answer(f"{kind} accuracy: {percents(overall)} of {dataset.size:,} images{change}")
    answer(f"95% interval: {low:.1f}% to {high:.1f}%; mean recall of the classes: {balanced:.2f}%")
    answer(f"they are {count:,} group(s), and each counts as one subject")
    answer(f"{kind} recall:")
    for name, values in recalls.items():
        answer(f"  {name}: {percents(values)} of {len(dataset.classes[name]):,}")
    warn_of_lost_classes(kind, dataset, logits)
    missed = show_misses(dataset, logits, min(overall[-1], balanced) >= GOOD)
    return {"accuracy": overall, "recall": recalls, "interval": interval, "missed": missed, "groups": count}
