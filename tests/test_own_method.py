"""What a researcher needs to check an episode, and to run a method of their own."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import predict
import train
from conftest import argv, refusal
from experiments import episode, maple
from harness import results
from test_speed import graphs as graphs


def test_records_say_whether_the_fit_worked(flags, tmp_path):
    for steps, lr, unfit in ((1, 1e-9, 3), (40, 1e-2, 0)):
        changes = {"steps": steps, "lr": lr, "method": "lora", "out": str(out := tmp_path / str(steps))}
        assert train.run(train.configure(**flags | changes))["unfit_episodes"] == unfit
        for record in results.read_records(out).values():
            paths = [Path(flags["data"], path) for path in record["support"]]
            untuned = predict.Classifier.zero_shot(record["classes"], flags["model"]).predict(*paths)
            right = sum(one.path.parent.name in one.probabilities for one in untuned)
            assert record["support_accuracy"] == pytest.approx(100 * right / 6 if unfit else 100)
            assert "curves" not in record


def test_a_replay_gives_the_recorded_curves_and_leaves_the_run_alone(flags, tmp_path):
    data, out = shutil.copytree(flags["data"], tmp_path / "data"), Path(flags["out"])
    (tmp_path / "names.csv").write_text("red,crimson\n")
    train.main([*argv(flags | {"data": data, "beta": 3, "names": tmp_path / "names.csv"}), "--curves"])
    before = {file: file.read_bytes() for file in out.iterdir()}
    moved = data.rename(tmp_path / "moved")
    episode.main(argv({"out": out, "index": 2, "data": moved, "device": "cpu"}))
    curves = results.read_records(out)[2]["curves"]
    assert json.loads((out / "episode-2.json").read_text()).items() >= curves.items()
    assert {key: len(x) for key, x in curves.items()} == dict.fromkeys(
        ["loss_ce", "loss_vtt", "c", "share_projected"], 4
    )
    assert "beta is 3.0 there" in refusal(episode.main, argv({"out": out, "data": moved, "beta": 5}))
    assert before == {file: file.read_bytes() for file in before}


class Named(torch.nn.Module):
    def forward(self, image_layers, text_layers, labels=None):
        return 0 * image_layers.sum() + labels.sum()


class Third(torch.nn.Module):
    def forward(self, image, text, y):
        return 0 * image.sum() + y.sum()


class Optional(torch.nn.Module):
    def forward(self, image, text, weight=30):
        return 0 * image.sum() + weight


@pytest.mark.parametrize("loss, compile", [(Named, False), (Third, False), (Optional, False), (Third, True)])
def test_a_loss_gets_the_labels_if_it_asks(flags, graphs, loss, compile):
    config = train.configure(
        **flags | {"batch_size": 30, "episodes": 1, "lora_blocks": 1}, curves=True, compile=compile
    )
    train.run(config, train.Method("mine", train.LoRALearner, lambda *_: loss()))
    assert results.read_records(Path(config.out))[0]["curves"]["loss_vtt"] == [10 * (0 + 1 + 2)] * 4


def test_a_method_is_saved_if_an_adapter_can_hold_it(flags, tmp_path):
    config, called = train.configure(**flags), []
    train.save(
        config,
        tmp_path / "a",
        method=train.Method("mine", train.LoRALearner, lambda *_: called.append(1) or Third()),
    )
    assert called and json.loads((tmp_path / "a/vtt.json").read_text())["training"]["method"] == "mine"
    for method in (maple.METHODS["maple"], train.Method("other", train.LoRALearner, None, print)):
        with pytest.raises(ValueError, match="cannot be saved"):
            train.save(config, tmp_path / "b", method=method)
