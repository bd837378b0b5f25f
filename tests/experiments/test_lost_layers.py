import random
import sys
from pathlib import Path
from statistics import fmean

import pytest

import episodes
import train
from conftest import argv, refusal
from experiments import lost_layers, maple, text_layers
from harness import results
from harness.datasets import DEMO
from helpers import numbers, their_features, tuned


def swept(classes, query, whole, skipped):
    """A record with one text block, from which images are right with that block and without it."""
    names = [name for name in classes for _ in range(len(query) // len(classes))]
    accuracy, without = (100 * fmean(path in right for path in query) for right in (whole, skipped))
    return {
        "classes": classes,
        "query": query,
        "predictions": [name if path in whole else "other" for name, path in zip(names, query, strict=True)],
        "right_without_layer": ["".join(str(int(path in skipped)) for path in query)],
        "accuracy": accuracy,
        "without_layer": [without],
        "with_emphasis": [without],
    }


def test_the_sweep_equals_deleting_each_block_in_transformers(flags, tiny_model, monkeypatch):
    encode, read = train.Learner.encode_files, []
    monkeypatch.setattr(
        train.Learner, "encode_files", lambda self, paths: read.extend(paths) or encode(self, paths)
    )
    flags |= {"model": tiny_model, "episodes": 2, "data": str(DEMO)}
    lost_layers.main(argv(flags))
    found, records = numbers(flags["out"], "lost_layers"), results.read_records(Path(flags["out"])).values()

    def accuracy(skip):
        scored = (their_features(tiny_model, record, flags["data"], skip) for record in records)
        return fmean(100 * (cosines.argmax(1) == labels).float().mean() for cosines, labels in scored)

    full, *skipped = map(accuracy, range(len(found["without_layer"]) + 1))
    assert [found["full"], *found["without_layer"]] == pytest.approx([full, *skipped])
    assert set(skipped) != {full} and len(read) == len(set(read))
    for record in records:
        for skip, right in enumerate(record["right_without_layer"], 1):
            cosines, labels = their_features(tiny_model, record, flags["data"], skip)
            assert list(map(int, right)) == (cosines.argmax(1) == labels).tolist()
    assert (found["images"], len(found["without_layer_sample_ci95"])) == (len(read), len(skipped))


def test_paired_intervals_by_hand():
    rows = [(50, [52, 40]), (70, [74, 60]), (90, [96, 80])]
    records = [{"accuracy": a, "without_layer": x, "with_emphasis": x[::-1]} for a, x in rows]
    found = lost_layers.summarise(records)
    assert (found["full"], found["without_layer"], found["with_emphasis"]) == (70, [74, 60], [60, 74])
    assert found["best_layer_picked_after_the_fact"] == 1
    assert found["without_layer_paired_ci95"] == pytest.approx([4.303 * 2 / 3**0.5, 0], rel=1e-3)


@pytest.mark.parametrize("repeats", [2, 800])
def test_repeating_the_same_images_does_not_narrow_their_interval(repeats):
    # Class a gains 1 and 0, a standard error of 1/2, and is half of the queries. Class b gains 1 and 1.
    record = swept(["a", "b"], ["a1", "a2", "b1", "b2"], {"a2"}, {"a1", "a2", "b1", "b2"})
    found = lost_layers.summarise([record] * repeats)
    assert (found["images"], found["without_layer_paired_ci95"]) == (4, [0])
    assert found["without_layer_sample_ci95"] == pytest.approx(
        [4.303 * 25], rel=1e-3
    )  # t, with two degrees of freedom


@pytest.mark.parametrize(("size", "count"), [(20, 100), (200, 30)])
def test_the_sample_interval_covers_the_true_gain_95_times_in_100(size, count):
    """Skipping turns a wrong answer right in a share of each class's images: 0, 0.1, ..., 0.5."""
    rng, covered = random.Random(0), []
    classes = {name: [f"{name}{i}" for i in range(size)] for name in "abcdef"}
    for trial in range(300):
        helped = {x for i, paths in enumerate(classes.values()) for x in paths if rng.random() < i / 10}
        drawn = (episodes.sample(classes, 3, 1, 10, trial, index) for index in range(count))
        found = lost_layers.summarise([swept(one.classes, one.query, (), helped) for one in drawn])
        covered.append(abs(found["without_layer"][0] - 25) <= found["without_layer_sample_ci95"][0])
    assert 0.92 <= fmean(covered) <= 0.995


def test_a_sweep_stored_without_its_right_answers_extends_and_draws_no_band(flags):
    lost_layers.main(argv(flags | {"episodes": 2}))
    before, file = numbers(flags["out"], "lost_layers"), Path(flags["out"], "episodes.jsonl")
    file.write_text(file.read_text().replace("right_without_layer", "unknown"))
    lost_layers.main(argv(flags | {"episodes": 3}))
    after = numbers(flags["out"], "lost_layers")
    assert (after["episodes"], before.keys() - after.keys()) == (3, {"images", "without_layer_sample_ci95"})


@pytest.mark.parametrize("tune", ["vision", "both"])
def test_the_sweep_after_tuning_leaves_the_episodes_as_they_are(flags, tune):
    flags |= {"method": "vtt", "tune": tune, "data": str(DEMO)}
    records = lost_layers.run(text_layers.Config(**flags))[1]
    assert records[2].items() > tuned(flags, 2)[0].items()
    assert records[2]["with_emphasis"][-1] == records[2]["accuracy"]  # the last layer is t itself


def test_a_removed_block_scores_as_the_sweep_said(flags, tmp_path, capsys):
    lost_layers.main(argv(flags := flags | {"data": str(DEMO)}))
    lost_layers.main(argv(flags | {"remove": 1, "out": tmp_path / "removed"}))
    expected = numbers(flags["out"], "lost_layers")["without_layer"][0]
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"accuracy {expected:.2f} +- ")


def test_bad_blocks_and_a_missing_matplotlib_are_named(flags, monkeypatch):
    assert "are 1 to 2" in refusal(lost_layers.main, argv(flags | {"remove": 3}))
    assert "are 1 to 2" in refusal(maple.main, argv(flags | {"emphasize": 3}))
    assert "pass one" in refusal(lost_layers.main, argv(flags | {"remove": 1, "emphasize": 1}))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delattr("backbones.load")
    assert "[plots]" in refusal(lost_layers.main, argv(flags))
