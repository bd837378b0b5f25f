"""Calls from someone's own program."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import predict
import train
from conftest import ROOT


def test_settings_are_read_as_flags_are(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    given = {"rank": np.int64(4), "lr": "2e-4", "steps": 1e3, "beta": torch.tensor(2.5), "dgso": np.False_}
    found = train.configure(**given, out=Path("~/runs"), alpha=8)
    plain = train.Config(rank=4, lr=2e-4, steps=1000, beta=2.5, dgso=False, out=f"{tmp_path}/runs", alpha=8)
    assert repr(found) == repr(plain) and "alpha=8," in repr(found)  # an 8.0 would rename a stored run


@pytest.mark.parametrize("name, value", [("steps", 2.5), ("lr", "fast"), ("dgso", "no"), ("lr", [1, 2])])
def test_a_setting_of_the_wrong_type_is_named(name, value):
    with pytest.raises(ValueError, match=f"--{name} must be of type"):
        train.configure(**{name: value})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_leaves_the_callers_state_alone_and_expands_a_tilde(flags, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("HOME", str(tmp_path))
    config, before = train.configure(**flags | {"episodes": 1}), torch.get_rng_state()
    with mode():
        train.run(config)
        train.save(config, "~/adapter")
        assert not torch.is_grad_enabled()
    assert predict.Classifier.load("~/adapter").labels and (tmp_path / "adapter").is_dir()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("method", ["lora", "probe"])
def test_predict_takes_pictures_arrays_and_lists(flags, tmp_path, method):
    train.save(train.configure(**flags | {"method": method}), folder := tmp_path / "saved")
    classifier, file = predict.Classifier.load(folder), Path(flags["data"], "red/0.png")
    exif = Image.Exif()
    exif[274] = 6  # to be turned clockwise
    Image.open(file).rotate(90).save(tmp_path / "turned.png", exif=exif)
    turned, array = Image.open(tmp_path / "turned.png"), np.array(Image.open(file))
    found = list(classifier.predict([file, turned], array, np.stack([array] * 2), top=6, batch_size=2))
    assert [one.path for one in found] == [file, None, None, None, None] and turned.getexif()[274] == 6
    assert all(one.probabilities == pytest.approx(found[0].probabilities, abs=1e-4) for one in found)
    for wrong in (array / 255, array.transpose(2, 0, 1), torch.tensor(array), b"x", 3):
        with pytest.raises((ValueError, TypeError), match="uint8 of shape|takes paths"):
            next(classifier.predict(wrong))
    with pytest.raises(ValueError, match="is a saved classifier"):
        predict.Classifier.zero_shot(["a", "b"], str(folder))


def test_the_frames_of_one_open_file_are_each_labelled(tiny_clip, tmp_path):
    frames = [Image.new("RGB", (9, 9), colour) for colour in ("red", "blue")]
    frames[0].save(tmp_path / "x.gif", save_all=True, append_images=frames[1:])
    classifier = predict.Classifier.zero_shot(["a", "b"], tiny_clip)
    found = list(classifier.predict(ImageSequence.Iterator(Image.open(tmp_path / "x.gif"))))
    assert found == list(classifier.predict(frames)) and found[0] != found[1]


def test_one_string_is_no_list_of_classes(tiny_clip):
    with pytest.raises(ValueError, match="list of names"):
        predict.Classifier.zero_shot("cat,dog", tiny_clip)


def test_another_module_named_clip_is_named():
    script = "import sys, types; sys.modules['clip'] = types.ModuleType('clip'); import train"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "another module named clip was imported first" in done.stderr.splitlines()[-1]
