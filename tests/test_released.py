"""Programs written against each release, and files that it stored. tests/released/ holds both."""

import json
import random
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import backbones
import episodes
import train
from conftest import ROOT
from harness.saved import adapter

RELEASED = ROOT / "tests/released"


@pytest.mark.parametrize("commit", ["02835d6", "4eeaf80"])
def test_a_released_program_gives_what_the_command_gives(flags, tmp_path, commit):
    expected = train.run(train.configure(**flags | {"out": tmp_path / "plain"}))["accuracy"]
    del flags["precision"]
    assert runpy.run_path(RELEASED / f"program_{commit}.py")["main"](flags) == expected


@pytest.mark.parametrize("commit", ["02835d6", "4eeaf80"])
def test_every_released_name_is_still_there(commit):
    for module, names in json.loads((RELEASED / f"names_{commit}.json").read_text()).items():
        assert not [name for name in names.split() if not hasattr(__import__(module), name)]


def test_a_learner_may_load_images_with_a_plain_function(flags):
    class Mine(train.LoRALearner):
        def __init__(self, model, config):
            super().__init__(model, config)
            self.image_loader = lambda path: episodes.load_image(path, 32)

    assert train.run(train.configure(**flags), train.Method("mine", Mine))["episodes"] == 3


def test_overrides_and_a_supports_identity_hold(flags):
    class Plain(train.Learner):
        def optimizer(self):
            return torch.optim.SGD(self.parameters())

    class Mine(train.LoRALearner, Plain):
        pass

    class Whole(train.SupportSet):
        def take(self, rows):
            return "all"

    learner = Mine(backbones.load(flags["model"]), train.configure(**flags))
    a, b = (Whole(learner, [Path(flags["data"], "red/0.png")], [0], random.Random(0)) for _ in range(2))
    assert type(learner.optimizer()) is torch.optim.SGD and a.take(None) == "all" and len({a, b}) == 2


def test_a_fit_that_4eeaf80_left_at_step_4_goes_on(tiny_clip, tmp_path, monkeypatch, capsys):
    """The model goes by a name, so that the fit's identity holds no path."""
    stored = json.loads((RELEASED / "progress/fit.json").read_text())
    monkeypatch.setitem(backbones.MODELS, "tiny", backbones.MODELS["clip"])
    monkeypatch.setattr(backbones, "fetch", lambda *_: Path(tiny_clip, "model.safetensors"))
    shutil.copy(RELEASED / "progress/progress.safetensors", tmp_path / ".adapter.progress")
    monkeypatch.chdir(RELEASED / "progress")
    train.save(train.configure(data="images", **stored), tmp_path / "adapter")
    assert "continuing after step 4" in capsys.readouterr().err
    ours, theirs = (load_file(x / adapter.WEIGHTS) for x in (tmp_path / "adapter", RELEASED / "progress"))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
