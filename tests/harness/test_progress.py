import time

import pytest
import torch

import episodes
import train
from harness import progress
from helpers import CPU


def test_time_left_ignores_episodes_of_an_earlier_process(monkeypatch, capsys):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    status = progress.Progress(10, train.Config(steps=4), accuracies=[40.0, 50.0], device=torch.device("cpu"))
    monkeypatch.setattr(time, "monotonic", lambda: 50)
    status.step(1)
    monkeypatch.setattr(time, "monotonic", lambda: 60)
    status.step(2)
    status.episode(90.0)
    assert capsys.readouterr().err.splitlines() == [
        "episode 3/10, step 2/4 | mean 45.00% | 5 min left",
        "episode 3/10: 90.00% | mean 60.00% | 7 min left",
    ]


def test_the_trial_of_a_baseline_is_the_baseline():
    command = progress.trial_command(train.Config(method="lora"))
    assert command == "python train.py --method lora --preset fast --episodes 1"


@pytest.mark.parametrize(
    "total, forecast",
    [
        (None, ["49 min more"]),
        (800, ["28 days more", "python train.py --shots 1 --data 'my leaves' --preset fast --episodes 1"]),
    ],
)
def test_the_forecast_is_measured_and_said_once(monkeypatch, capsys, total, forecast):
    status = progress.Progress(total, train.Config(data="my leaves", shots=1, queries=500, out="x"), [], CPU)
    for step in [1, 2, 3, 4, 1, 2, 3]:
        monkeypatch.setattr(time, "monotonic", lambda step=step: 500 + 12 * step)
        status.step(step)
    said = [line for line in capsys.readouterr().err.splitlines() if "CPU" in line or "GPU" in line]
    assert said[0].startswith("a step takes 12.0 s on this CPU")
    assert all(line.endswith(end) for line, end in zip(said, forecast, strict=True))


def test_the_time_left_of_an_untuned_run_counts_the_images_not_yet_seen(monkeypatch, capsys):
    """An image takes a second, so all of 800 episodes take about 2,000, though the first takes 75."""
    seen, classes = set(), {str(name): [(name, i) for i in range(200)] for name in range(10)}
    monkeypatch.setattr(time, "monotonic", lambda: len(seen))
    status = progress.Progress(800, train.Config(), [], CPU)
    status.share_encoded = 75 / 2000
    for index in range(10):
        seen.update(episodes.sample(classes, 5, 1, 15, 0, index).query)
        status.episode(50)
    minutes = int(capsys.readouterr().err.split()[-3])
    assert minutes == pytest.approx((2000 - len(seen)) / 60, rel=0.2)
