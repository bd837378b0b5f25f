import json

import pytest

import train
from conftest import argv, make_images, refusal
from helpers import edit_code, interrupt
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


@pytest.fixture
def killed(job, monkeypatch, at_step):
    """After two of its three steps."""
    monkeypatch.setattr(checkpoint, "EVERY", -1)
    at_step(3, interrupt)
    return lambda **changes: refusal(train.main, argv(job | changes))


@pytest.mark.parametrize("change", ["settings", "images", "code"])
def test_another_fit_does_not_continue_from_it_or_delete_it(
    job, killed, monkeypatch, at_step, capsys, change
):
    killed()
    state = (file := job["save"].with_name(".adapter.progress")).read_bytes()
    if change == "images":
        make_images(job["data"], {"red": 1}, seed=5)
    if change == "code":
        edit_code(monkeypatch)
    command = argv(job | ({"dropout": 0.5} if change == "settings" else {}))
    train.main(command)
    assert at_step.count == 3 + 3 and f"has other {change}" in capsys.readouterr().err
    assert file.read_bytes() == state
    train.main([*command, "--overwrite", "--accept-changes"])
    accepted = json.loads((job["save"] / adapter.CARD).read_text())["training"].get("accepted")
    assert (at_step.count, bool(accepted)) == ((9, False) if change == "settings" else (7, True))


def test_a_fit_goes_on_with_moved_images_and_in_its_own_precision(
    job, killed, tmp_path, monkeypatch, at_step
):
    killed(precision="bfloat16")
    job["data"] = job["data"].rename(tmp_path / "moved")
    assert "would emulate" in refusal(train.main, argv(job))
    monkeypatch.setattr("harness.hardware.has_bfloat16", lambda: True)
    train.main(argv(job))
    assert at_step.count == 3 + 1


def test_a_merge_that_is_cut_short_is_finished_by_the_same_command(job, monkeypatch, at_step):
    command = [*argv(job), "--merge"]
    with monkeypatch.context() as patch:
        patch.setattr("backbones.export.save_tokenizer", lambda *_: interrupt())
        assert refusal(train.main, command) == "130"
    assert "pass --overwrite" in refusal(train.main, [*command, "--seed=1"])
    train.main(command)
    assert at_step.count == 3 and (job["save"] / "merged/merges.txt").is_file()
    assert "pass --overwrite" in refusal(train.main, command)
