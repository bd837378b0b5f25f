import re
from pathlib import Path

import pytest
import scipy.stats
import torch

import predict
import train
from conftest import argv, make_images
from harness import datasets
from own_images import report


def test_the_report_comes_in_order_and_agrees_with_predict(job, tmp_path, capsys):
    val = make_images(tmp_path / "val", {"red": 3, "blue": 5}, seed=1)
    train.main(argv(job | {"val": val, "steps": 30}))
    lines = capsys.readouterr().out.splitlines()
    untuned = predict.Classifier.zero_shot(["blue", "green", "red"], job["model"], device="cpu")
    before, after = (
        {c: 100 * sum(c in one.probabilities for one in model.predict(val / c)) for c in ("blue", "red")}
        for model in (untuned, predict.Classifier.load(job["save"], device="cpu"))
    )
    assert [line for line in lines if not line.startswith(("95% interval", "they are"))] == [
        "blue: 4 image(s), 'a photo of a blue.'",
        "green: 2 image(s), 'a photo of a green.'",
        "red: 1 image(s), 'a photo of a red.'",
        f"held-out accuracy: {sum(before.values()) / 8:.2f}% -> {sum(after.values()) / 8:.2f}% of 8 images"
        ", before -> after tuning",
        "held-out recall:",
        f"  blue: {before['blue'] / 5:.2f}% -> {after['blue'] / 5:.2f}% of 5",
        f"  red: {before['red'] / 3:.2f}% -> {after['red'] / 3:.2f}% of 3",
        "accuracy on the training images: 100.00% of 7",
    ]
    assert sum(after.values()) > sum(before.values())


@pytest.mark.parametrize("right, count", [(0, 5), (43, 50), (25, 25)])
def test_the_interval_matches_scipy(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert report.wilson(100 * right / count, count) == pytest.approx([100 * x for x in expected], abs=0.01)


@pytest.mark.parametrize("method", ["probe", "lora"])
def test_scoring_later_gives_the_fits_own_report(probe_job, tmp_path, capsys, method):
    val = make_images(tmp_path / "val", {"red": 4, "blue": 3}, seed=1)
    (val / "red/3.png").rename(val / "blue/odd.png")
    config = train.configure(
        data=str(probe_job["data"]), model=probe_job["model"], method=method, steps=30, lr=0.01
    )
    fitted = train.save(config, probe_job["save"], val=str(val))
    capsys.readouterr()
    predict.main(argv({"adapter": probe_job["save"], "val": val}))
    assert capsys.readouterr().out.splitlines() == [
        "validation accuracy: 85.71% of 7 images",
        "95% interval: 48.7% to 97.4%; mean recall of the classes: 87.50%",
        "they are 7 group(s), and each counts as one subject",
        "validation recall:",
        "  blue: 75.00% of 4",
        "  red: 100.00% of 3",
        "most confused:",
        "  blue taken for red: 1 of 4",
        "the most confident misses, whose labels may be wrong:",
        f"  {val}/blue/odd.png: blue, taken for red",
    ]
    assert fitted["val_accuracy"][1] == pytest.approx(600 / 7) and fitted["val_missed"] == [
        f"{val}/blue/odd.png"
    ]


def test_only_a_few_confident_misses_are_listed(capsys):
    dataset = datasets.Dataset(Path(), {"a": list("0123456789"), "b": ["x"]}, {})
    logits = torch.tensor([[0, x] for x in (0.1, 0.2, 0.3, 2, 3, 4, 5, 6, 7, 8, 9)])
    assert len(report.show("held-out", dataset, logits)["missed"]) == 10
    out = capsys.readouterr().out
    assert re.findall(r"(\d): a, taken", out) == list("98765") and "correctly: a (0 of 10)" in out
    assert "labels may be wrong" not in out  # it is too poor to judge them
