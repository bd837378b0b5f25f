import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import train
from conftest import COLOURS, argv, make_images, refusal
from experiments import compare, episode, lost_layers
from harness import results
from helpers import edit_code, files_in

pytestmark = pytest.mark.usefixtures("elsewhere")


class Scaled(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, image_layers, text_layers):
        return self.factor + 0 * image_layers.sum()


def test_each_value_of_a_sweep_gets_its_own_folder_and_finds_it_again(flags, capsys):
    def sweep(episodes):
        config = train.configure(**flags | {"out": None, "episodes": episodes}, curves=True)
        methods = [train.Method("mine", train.LoRALearner, lambda *_, t=t: Scaled(t)) for t in (0.5, 2.0)]
        return [Path(train.run(config, method)["folder"]) for method in methods]

    folders = sweep(1)
    assert "t is 0.5 there and 2.0 here" in capsys.readouterr().err
    assert sweep(2) == folders and "of its own" not in capsys.readouterr().err
    losses = [[x["curves"]["loss_vtt"][0] for x in results.read_records(one).values()] for one in folders]
    assert losses == [[0.5, 0.5], [2, 2]]


@pytest.fixture(params=["code", "images"])
def changed(request, flags, monkeypatch):
    """A finished run in ./out, and a change since. Gives the words that must name the change."""
    flags["data"] = shutil.copytree(flags["data"], "data")
    train.main(argv(flags))
    if request.param == "code":
        edit_code(monkeypatch)
        return "VtT: forward differs"
    make_images(Path("data"), dict.fromkeys(COLOURS, 8), seed=1)
    return ".png has changed"


@pytest.mark.parametrize("episodes", [3, 4])
def test_with_out_a_change_stops_the_run_and_nothing_is_touched(flags, changed, episodes):
    before = files_in(flags["out"])
    message = refusal(train.main, argv(flags | {"episodes": episodes}))
    assert "--accept-changes" in message and ("other code" in message or changed in message)
    assert files_in(flags["out"]) == before
    compare.main([flags["out"]])


def test_a_harmless_change_is_accepted_once_and_recorded(flags, changed):
    assert "beta is 7.0 there" in refusal(train.main, [*argv(flags | {"beta": 1}), "--accept-changes"])
    train.main([*argv(flags | {"episodes": 4}), "--accept-changes"])
    summary = train.run(train.configure(**flags | {"episodes": 5}))
    (accepted,) = json.loads(Path(flags["out"], "settings.json").read_text())["accepted"]
    assert accepted["episodes"] == [0, 1, 2] and summary["accepted"] == [accepted["changes"]]
    assert "with an accepted change" in compare.table([Path(flags["out"])])
    assert summary["episodes"] == len(compare.Run(Path(flags["out"])).records) == 5


def test_changed_images_get_a_new_default_folder_and_an_unused_one_does_not_count(flags):
    data = shutil.copytree(flags["data"], Path("data"))
    config = train.configure(**flags | {"out": None, "data": data, "episodes": 1})
    first = train.run(config)["folder"]
    record = results.read_records(Path(first))[0]
    make_images(data, {min(set(COLOURS) - set(record["classes"])): 8}, seed=1)
    assert train.run(config)["folder"] == first
    original = (file := data / record["query"][-1]).read_bytes()
    shutil.copy(data / record["support"][0], file)
    second = train.run(config)["folder"]
    assert second != first and not compare.Run(Path(first)).differences(compare.Run(Path(second)))
    file.write_bytes(original)
    assert train.run(config)["folder"] == first


def test_a_finished_run_is_drawn_whatever_the_code_is_now(flags, monkeypatch, capsys):
    flags |= {"method": "vtt"}
    lost_layers.main(argv(flags))
    table = capsys.readouterr().out
    edit_code(monkeypatch)
    lost_layers.main(argv(flags))
    out, err = capsys.readouterr()
    assert out == table and "from other code" in err
    assert "other code" in refusal(lost_layers.main, argv(flags | {"episodes": 4}))
    episode.main(argv({"out": flags["out"], "device": "cpu"}))
    assert "the run recorded" in capsys.readouterr().out


class Logging(torch.nn.Module):
    def __init__(self, log, options):
        super().__init__()
        self.log = log
        self.options = options

    def forward(self, image_layers, text_layers):
        self.log["loss"].append(len(image_layers))
        return self.options.get("t", 1) + 0 * image_layers.sum()


def test_what_a_run_fills_is_a_log_and_what_the_program_fills_is_not(flags):
    log, options = defaultdict(list), {}
    method = train.Method("mine", train.LoRALearner, lambda *_: Logging(log, options))
    for count in (1, 2):
        train.run(train.configure(**flags | {"episodes": count}), method)
    assert len(log["loss"]) == 2 * 4
    options["t"] = 2
    with pytest.raises(ValueError, match="other code"):
        train.run(train.configure(**flags), method)
