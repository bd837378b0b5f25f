import json
from pathlib import Path

import numpy as np
import pytest
import torch

import train
from harness import settings
from helpers import refused


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"ways": 1}, "--ways must be at least 2"),
        ({"episodes": 0}, "--episodes must be at least 1"),
        ({"steps": 10**12}, "--steps must be at most 1,000,000"),
        ({"rank": 10**9}, "--rank must be at most 4,096"),
        ({"window": 10**20}, "--window must be at most"),
        ({"episodes": 10**12}, "--episodes must be at most"),
        ({"lr": 1e300}, "--lr must be at most"),
        ({"lr": 0}, "--lr must be above 0"),
        ({"lr": "nan"}, "--lr cannot be nan"),
        ({"dropout": 1}, "--dropout must be below 1"),
        ({"template": "a photo"}, "--template needs one {}"),
        ({"data": "eurosta"}, "nor one of eurosat"),
        ({"data": "~nobody-at-all"}, "is no folder"),
        ({"data": ""}, "--data cannot be ''"),
        ({"model": "clpi"}, "nor one of clip"),
        ({"device": "gpu"}, "--device gpu cannot be used"),
        ({"device": "cuda:99"}, "--device cuda:99 cannot be used"),
        ({"names": "absent.csv"}, "absent.csv"),
        ({"ways": 7}, "needs 7 classes of 6 images"),
        ({"shots": 5}, "needs 3 classes of 9 images"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(flags, monkeypatch, changes, message):
    monkeypatch.delattr("backbones.load")
    assert message in refused(flags, **changes)


def test_switches_parse(monkeypatch):
    seen = []
    monkeypatch.setattr(train, "run", lambda c: seen.append(c) or {"accuracy": 0, "ci95": None})
    train.main(["--no-fusion", "--no-dgso", "--no-stop", "--steps", "250", "--preset", "quick"])
    assert seen == [train.configure("quick", fusion=False, dgso=False, stop=False, steps=250)]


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


def test_the_fast_recipe_grows_with_the_support_unless_steps_are_given(flags, tmp_path):
    one_shot = {"steps": 60, "batch_size": 10, "lr": 4e-4, "fusion_lr": 1e-3, "window": 25}
    assert vars(settings.grown(train.configure("fast"), 5)).items() >= one_shot.items()
    assert [settings.grown(train.configure("fast"), images).steps for images in (2, 20, 25)] == [60, 120, 134]
    assert (
        settings.grown(train.configure("fast", steps=60), 25).steps
        == settings.grown(train.configure(steps=60), 25).steps
        == 60
    )
    config = train.configure(**flags | {"ways": 5, "shots": 4, "episodes": 1}, grow_steps=True)
    assert train.run(config)["config"]["steps"] == 4 * 2
    train.save(config, tmp_path / "a")
    assert json.loads((tmp_path / "a/vtt.json").read_text())["training"]["steps"] == 12  # of 48 images
