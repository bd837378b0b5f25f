import json
import shutil
from pathlib import Path

import pytest
import torch

import train
from conftest import argv, refusal
from experiments import episode
from harness import results
from harness.steps import History
from helpers import numbers, tuned


def test_the_episodes_curves_by_hand():
    cosines = torch.tensor([[1, 1], [0.5, -0.1], [-0.6, -0.2]])
    history = History(None)
    history.steps = [train.Step(torch.ones(()), torch.zeros(()), row) for row in cosines]
    history.steps.append(train.Step(torch.ones(())))
    found = episode.with_window(history.curves(), window=2)
    assert found["c"] == pytest.approx([1, 0.2, -0.4])
    assert found["c_windowed"] == pytest.approx([1, 0.6, -0.1])
    assert found["share_projected"] == [0, 0.5, 1]
    assert (len(found["loss_ce"]), len(found["loss_vtt"])) == (4, 3)


def test_the_episode_plot_stops_where_its_mean_turns_negative(flags):
    flags |= {"window": 2, "steps": 25, "beta": 1000.0}
    episode.main(argv(flags | {"index": 1}))
    found, record = numbers(flags["out"], "episode"), tuned(flags, 1)[0]
    assert found["stop_step"] == record["stop_step"] == len(found["c"]) and len(found["loss_ce"]) == 25
    assert found["c_windowed"][-1] < 0 <= min(found["c_windowed"][:-1])


def test_a_replay_gives_the_recorded_curves_and_leaves_the_run_alone(flags, tmp_path):
    data, out = shutil.copytree(flags["data"], tmp_path / "data"), Path(flags["out"])
    (tmp_path / "names.csv").write_text("red,crimson\n")
    train.main([*argv(flags | {"data": data, "beta": 3, "names": tmp_path / "names.csv"}), "--curves"])
    curves = results.read_records(out)[2]["curves"]
    (file := out / "episodes.jsonl").write_text(
        file.read_text().replace('"curves"', '"hidden"')
    )  # so it trains
    before = {file: file.read_bytes() for file in out.iterdir()}
    moved = data.rename(tmp_path / "moved")
    episode.main(argv({"out": out, "index": 2, "data": moved, "device": "cpu"}))
    assert json.loads((out / "episode-2.json").read_text()).items() >= curves.items()
    assert {key: len(x) for key, x in curves.items()} == dict.fromkeys(
        ["loss_ce", "loss_vtt", "c", "share_projected"], 4
    )
    assert "beta is 3.0 there" in refusal(episode.main, argv({"out": out, "data": moved, "beta": 5}))
    assert before == {file: file.read_bytes() for file in before}
