import csv
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import predict
import train
from conftest import argv, make_images, refusal
from harness.datasets import DEMO
from own_images import kept_probe, report


def test_folds_are_stratified_and_keep_copies_together():
    labels, groups = [0] * 5 + [1] * 7 + [2] * 2, [*range(10), 5, 6, 12, 12]
    folds = kept_probe.deal_folds(labels, groups, seed=0).tolist()
    assert sorted(folds[:5]) == sorted(folds[5:10]) == [0, 1, 2, 3, 4]
    assert folds[10:] == [folds[5], folds[6], -1, -1]


def test_a_saved_probe_reports_labels_and_flags(probe_job, tmp_path, capsys):
    (probe_job["data"] / "red/7.png").rename(wrong := probe_job["data"] / "blue/wrong.png")
    shutil.copy(wrong, wrong.with_name("wrong copy.png"))  # in another fold, it would vouch for its original
    make_images(probe_job["data"], {"yellow": 1})
    train.main(argv(probe_job))
    out = capsys.readouterr().out
    assert f"  {wrong}: blue, taken for red\n" in out and "  blue taken for red: 2 of 10\n" in out
    assert (
        "-> 80.00% of 10\n" in out and "-> 92.00% of 25 images, zero" in out and "not scored: yellow" in out
    )

    shutil.rmtree(probe_job["data"] / "yellow")  # an image with no neighbour widens what counts as familiar
    train.main([*argv(probe_job), "--overwrite"])
    capsys.readouterr()
    shutil.rmtree(probe_job["data"])
    folder, new = (
        probe_job["save"].rename(tmp_path / "moved"),
        make_images(tmp_path / "new", {"green": 3}, seed=1),
    )
    Image.open(next((DEMO / "bag").iterdir())).save(new / "other.png")
    predict.main(argv({"adapter": folder, "images": new}))
    out, err = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(out)))
    assert [row["label"] for row in rows[:3]] == ["green"] * 3
    assert [row["unfamiliar"] for row in rows] == list("0001")
    assert err.splitlines()[-1].startswith("1 of 4 images are unfamiliar")
    assert {file.suffix for file in folder.iterdir()} == {".json", ".safetensors", ".txt"}


def test_a_large_class_keeps_its_recall_beside_small_ones(probe_job, tmp_path):
    data = make_images(tmp_path / "uneven", {"red": 200, "green": 2, "blue": 1})
    config = train.configure(data=data, model=probe_job["model"], method="probe")
    assert train.save(config, probe_job["save"])["cv_recall"]["red"][1] > 95


def test_copies_are_held_out_together_and_reported(probe_job, tmp_path, capsys):
    """The classes cannot be learnt, so only a photo's copies could tell its label."""
    rng = np.random.default_rng(0)
    for i in range(24):
        photo = Image.fromarray(rng.integers(30, 200, (4, 4, 3), np.uint8)).resize((64, 64))
        (folder := tmp_path / "export" / ["cat", "dog", "fox"][i % 3]).mkdir(parents=True, exist_ok=True)
        for factor in (0.85, 1, 1.15):
            ImageEnhance.Brightness(photo).enhance(factor).save(folder / f"{i}-{factor}.jpg", quality=90)
    ImageOps.mirror(photo).save(tmp_path / "export/cat/astray.png")
    config = train.configure(
        data=tmp_path / "export", model=probe_job["model"], method="probe", ways=3, episodes=1
    )
    figures, out = train.save(config, probe_job["save"]), capsys.readouterr().out
    assert figures["cv_accuracy"][1] < 60 and "49 image(s) look like copies" in out
    assert figures["cv_interval"] == pytest.approx(report.wilson(figures["cv_accuracy"][1], 24 / 2.25))
    assert re.search(r"astray.png and \S*fox/23\S* look like one photo in two classes", out)


def test_one_image_per_class_gives_no_estimate(probe_job, tmp_path, capsys):
    train.main(argv(probe_job | {"data": make_images(tmp_path / "one", {"red": 1, "blue": 1})}))
    assert "no estimate" in (out := capsys.readouterr().out) and "accuracy:" not in out
    assert [
        *next(predict.Classifier.load(probe_job["save"]).predict(probe_job["data"] / "red")).probabilities
    ] == ["red"]


def test_what_a_probe_cannot_do_is_refused(probe_job, monkeypatch):
    train.main(argv(probe_job))
    labelling, card = (
        argv({"adapter": probe_job["save"], "images": probe_job["data"]}),
        probe_job["save"] / "probe.json",
    )
    stored = json.loads(card.read_text())
    for change, message in [({"format": 2}, "is in format 2"), ({"classes": {"a": "a"}}, "does not fit")]:
        card.write_text(json.dumps(stored | change))
        assert message in refusal(predict.main, labelling)
    monkeypatch.delattr("backbones.load")
    assert "pass --overwrite" in refusal(train.main, argv(probe_job))
    assert "no weights to --merge" in refusal(train.main, [*argv(probe_job), "--merge"])
    assert "a ResNet has no" in refusal(train.main, argv(probe_job | {"model": "clip-rn50"}))
    monkeypatch.setattr(kept_probe, "MAX_IMAGES", 23)
    monkeypatch.delattr("episodes.load_image")
    assert "at most 23 images" in refusal(train.main, [*argv(probe_job), "--overwrite"])
