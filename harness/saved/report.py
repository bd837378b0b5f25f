"""How good a classifier is: its misses, confusions, recall and accuracy on labelled images."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from harness.cli import answer
from harness.datasets import Dataset


def wilson(right: float, count: int) -> tuple[float, float]:
    """The 95% interval of a share, in percent. Unlike 1.96 standard errors, it holds near 100% too."""
    z = 1.96
    half = z * math.sqrt(right * (count - right) / count + z**2 / 4)
    return 100 * (right + z**2 / 2 - half) / (count + z**2), 100 * (right + z**2 / 2 + half) / (count + z**2)


def recall(dataset: Dataset, predicted: Sequence[int]) -> dict[str, float]:
    """In percent, for each class that has images."""
    right = Counter(x for x, label in zip(predicted, dataset.labelled()[1], strict=True) if x == label)
    return {
        name: 100 * right[i] / len(paths) for i, (name, paths) in enumerate(dataset.classes.items()) if paths
    }


def accuracy(dataset: Dataset, predicted: Sequence[int]) -> float:
    return (
        100
        * sum(x == label for x, label in zip(predicted, dataset.labelled()[1], strict=True))
        / dataset.size
    )


def warn_of_lost_classes(dataset: Dataset, predicted: Sequence[int]) -> None:
    if lost := [name for name, share in recall(dataset, predicted).items() if not share]:
        answer(f"warning: no image of these classes is ever labelled correctly: {', '.join(lost)}")


def show(
    kind: str,
    dataset: Dataset,
    predicted: Sequence[int],
    untuned: Sequence[int] | None = None,
    change: str = "",
    distinct: int | None = None,
) -> dict[str, Any]:
    """Print the report, the most important last. With `untuned`, each figure is a (before, after) pair.

    `distinct` is the number of images when copies count as one.
    """
    names, columns = list(dataset.classes), [predicted] if untuned is None else [untuned, predicted]
    rows = zip(*dataset.labelled(), predicted, strict=True)
    missed = [(path, names[label], names[x]) for path, label, x in rows if x != label]
    if missed:
        answer("missed files, whose labels are worth checking:")
        for path, label, taken in missed:
            answer(f"  {path}: {label}, taken for {taken}")
        answer("most confused:")
        for (label, taken), count in Counter(row[1:] for row in missed).most_common(5):
            answer(f"  {label} taken for {taken}: {count:,} of {len(dataset.classes[label]):,}")

    def percents(values: Sequence[float]) -> str:
        return " -> ".join(f"{value:.2f}%" for value in values)

    shares = [recall(dataset, column) for column in columns]
    recalls = {name: tuple(share[name] for share in shares) for name in shares[0]}
    overall = tuple(accuracy(dataset, column) for column in columns)
    answer(f"{kind} recall{change}:")
    for name, values in recalls.items():
        answer(f"  {name}: {percents(values)} of {len(dataset.classes[name]):,}")
    answer(f"{kind} accuracy: {percents(overall)} of {dataset.size:,} images")
    count = distinct or dataset.size
    low, high = interval = wilson(overall[-1] / 100 * count, count)
    balanced = fmean(shares[-1].values())
    answer(f"95% interval: {low:.1f}% to {high:.1f}%; mean recall of the classes: {balanced:.2f}%")
    warn_of_lost_classes(dataset, predicted)
    return {
        "accuracy": overall,
        "recall": recalls,
        "interval": interval,
        "missed": [str(x[0]) for x in missed],
    }
