import pytest

import train
from conftest import argv, make_images, refusal
from helpers import interrupt
from own_images import adapter, checkpoint


@pytest.mark.parametrize("kill, precision", [(3, "float32"), (20, "float32"), (20, "float16")])
def test_a_killed_fit_continues_to_the_same_adapter(job, tmp_path, monkeypatch, at_step, kill, precision):
    """Before and after the stop rule has acted."""
    job |= {"steps": 25, "window": 3, "beta": 300.0, "precision": precision}
    used, fit = [], train.fit
    monkeypatch.setattr(train, "fit", lambda *args, **options: used.append(fit(*args, **options)))
    monkeypatch.setattr(checkpoint, "EVERY", -1)
    at_step(kill, interrupt)
    assert refusal(train.main, argv(job)) == "130"
    train.main(argv(job))
    assert at_step.count == 26 or (precision == "float16" and at_step.count < 32)  # with the overflows
    assert not list(tmp_path.glob(".*"))
    train.main(argv(job | {"save": tmp_path / "whole"}))
    assert (job["save"] / adapter.WEIGHTS).read_bytes() == (tmp_path / "whole" / adapter.WEIGHTS).read_bytes()
    assert precision == "float16" or 3 < used[-1] < 20  # the whole fit's stop lies between the two kills


@pytest.mark.parametrize("change", ["flag", "image"])
def test_another_fit_does_not_continue_from_it(job, monkeypatch, at_step, change):
    monkeypatch.setattr(checkpoint, "EVERY", -1)
    at_step(3, interrupt)
    refusal(train.main, argv(job))
    if change == "image":
        make_images(job["data"], {"red": 1}, seed=5)
    train.main(argv(job | ({"dropout": 0.5} if change == "flag" else {})))
    assert at_step.count == 3 + 3
