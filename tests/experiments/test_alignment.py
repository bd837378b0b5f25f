from pathlib import Path

import pytest

from conftest import argv
from experiments import alignment
from harness import results
from helpers import numbers, their_features


def test_alignment_before_tuning_matches_transformers_and_tuning_widens_the_gap(flags):
    alignment.main(argv(flags | {"episodes": 1, "steps": 20}))
    found, record = (
        numbers(flags["out"], "alignment"),
        results.read_records(Path(flags["out"], "zeroshot"))[0],
    )
    cosines, labels = their_features(flags["model"], record, flags["data"])
    own = cosines[range(12), labels]
    expected = own.mean().item(), (cosines.sum() - own.sum()).item() / 24
    assert (found["zeroshot"]["own_cosine"], found["zeroshot"]["other_cosine"]) == pytest.approx(
        expected, abs=1e-5
    )
    before, *after = (found[m]["own_cosine"] - found[m]["other_cosine"] for m in alignment.ORDER)
    assert min(after) > before
