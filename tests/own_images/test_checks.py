import re

import pytest
from PIL import Image

import predict
import train
from conftest import argv, make_images, refusal


@pytest.mark.parametrize(
    "counts, extra, message",
    [
        ({"red": 2}, None, "2 to 1,000 classes, one subfolder each, but"),
        ({"red": 2, "blue": 0}, None, "has 1: red"),
        ({".": 2}, None, "has no class folders"),
        ({"red": 1, "blue": 1, ".": 1}, None, "0.png is in no class folder"),
        ({"train/red": 1, "train/blue": 1, "val/red": 1, "samples": 1}, None, "train, val in "),
        ({"red": 1, "blue": 1}, "red/broken.jpg", "red/broken.jpg"),
        ({"red": 1, "blue": 1}, "red/IMG_1.HEIC", "convert these to JPEG"),
    ],
)
def test_a_bad_folder_is_refused_before_the_model_loads(job, tmp_path, monkeypatch, counts, extra, message):
    data = make_images(tmp_path / "bad", counts)
    if extra:
        (data / extra).write_text("no image")
    monkeypatch.delattr("backbones.load")
    assert message in refusal(train.main, argv(job | {"data": data})) and not job["save"].exists()


@pytest.mark.parametrize("name, message", [("Blue", "the same prompt"), ("very " * 80, "77 tokens")])
def test_bad_prompts_are_refused_before_training(job, tmp_path, monkeypatch, name, message):
    (tmp_path / "names.csv").write_text(f"red,{name}\n")
    monkeypatch.setattr("train.fit", None)
    assert message in refusal(train.main, argv(job | {"names": tmp_path / "names.csv"}))


def test_a_class_list_applies_to_val_too(job, tmp_path, capsys):
    (tmp_path / "list.txt").write_text("red\nblue\n")
    train.main(argv(job | {"class_list": tmp_path / "list.txt", "val": job["data"]}))
    out = capsys.readouterr().out
    assert "green" not in out and "held-out" not in out and "of 5 images" in out
    assert "5 of --val's images are training images" in out


def test_copies_in_val_are_not_scored_and_a_lost_class_is_named(job, tmp_path, capsys):
    val = make_images(tmp_path / "val", {"red": 2}, seed=1)
    Image.open(job["data"] / "red/0.png").save(val / "red/again.bmp")
    train.main(argv(job | {"val": val, "steps": 1, "lr": 1e-9}))
    out = capsys.readouterr().out
    assert "of 2 images" in out and "1 of --val's images" in out and "again.bmp" in out
    found = predict.Classifier.load(job["save"]).predict(job["data"])
    lost = {"blue", "green", "red"} - {
        x.path.parent.name for x in found if x.path.parent.name in x.probabilities
    }
    assert lost and set(re.findall(r"(\w+) \(0 of", out.splitlines()[-2])) == lost
