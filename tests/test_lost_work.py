"""A fit and a run's records, when something gets in the way."""

import errno
import json
import shutil
import threading
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

import episodes
import predict
import train
from conftest import COLOURS, argv, make_images, make_transformers_clip, refusal
from harness import datasets, results
from own_images import adapter, checkpoint
from plumbing.files import locked
from test_adapter import job as job


@pytest.fixture
def at_step():
    """Call an action after that many optimizer steps. `at_step.count` holds all steps so far."""

    def register(number, action):
        actions[number] = action

    def hook(*_):
        register.count += 1
        actions.get(register.count, list)()

    actions, register.count = {}, 0
    with register_optimizer_step_post_hook(hook):
        yield register


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("kill, precision", [(3, "float32"), (20, "float32"), (20, "float16")])
def test_a_killed_fit_continues_to_the_same_adapter(job, tmp_path, monkeypatch, at_step, kill, precision):
    """Before and after the stop rule has acted."""
    job |= {"steps": 25, "window": 3, "beta": 300.0, "precision": precision}
    stops, fit = [], train.fit
    monkeypatch.setattr(train, "fit", lambda *args: stops.append(fit(*args)))
    monkeypatch.setattr(checkpoint, "EVERY", -1)
    at_step(kill, interrupt)
    assert refusal(train.main, argv(job)) == "130"
    train.main(argv(job))
    assert at_step.count == 26 or (precision == "float16" and at_step.count < 32)  # with the overflows
    assert not list(tmp_path.glob(".*"))
    train.main(argv(job | {"save": tmp_path / "whole"}))
    assert (job["save"] / adapter.WEIGHTS).read_bytes() == (tmp_path / "whole" / adapter.WEIGHTS).read_bytes()
    assert stops[0] == stops[1] and (precision == "float16" or 3 < stops[0] < 20)


@pytest.mark.parametrize("change", ["flag", "image"])
def test_another_fit_does_not_continue_from_it(job, monkeypatch, at_step, change):
    monkeypatch.setattr(checkpoint, "EVERY", -1)
    at_step(3, interrupt)
    refusal(train.main, argv(job))
    if change == "image":
        make_images(job["data"], {"red": 1}, seed=5)
    train.main(argv(job | ({"dropout": 0.5} if change == "flag" else {})))
    assert at_step.count == 3 + 3


def test_a_fit_needs_no_file_once_it_has_begun(job, tmp_path, monkeypatch, at_step, capsys):
    val, model = (
        make_images(tmp_path / "val", {"red": 2}, seed=1),
        shutil.copytree(job["model"], tmp_path / "model"),
    )
    make_transformers_clip(tmp_path / "other", seed=1)
    monkeypatch.setattr("own_images.fitting.HELD", 2)
    monkeypatch.setattr("own_images.fitting.USUAL_SIZE", 32)
    load, decoded = episodes.load_image, []
    monkeypatch.setattr(episodes, "load_image", lambda *args: decoded.append(1) or load(*args))
    at_step(1, lambda: [shutil.rmtree(folder) for folder in (val, job["data"])])
    at_step(2, lambda: shutil.copy(tmp_path / "other/model.safetensors", model))  # in place
    train.main(argv(job | {"val": val, "model": model, "steps": 30}))
    assert "-> 100.00% of 2 images" in capsys.readouterr().out and len(decoded) == 7 + 2
    new = make_images(tmp_path / "new", {"red": 1}, seed=2)
    assert "has other weights" in refusal(predict.main, argv({"adapter": job["save"], "images": new}))
    assert "red" in next(predict.Classifier.load(job["save"], job["model"]).predict(new)).probabilities


def test_a_folder_that_gains_a_file_keeps_it_and_the_fit_goes_beside(job, tmp_path, at_step):
    job["save"].mkdir()
    at_step(1, (job["save"] / "notes.txt").touch)
    message = refusal(train.main, argv(job))
    (spare,) = tmp_path.glob("adapter-*")
    assert f"is in {spare} instead" in message and [x.name for x in job["save"].iterdir()] == ["notes.txt"]
    assert predict.Classifier.load(spare).labels == ["blue", "green", "red"]


def test_a_mount_point_is_refused_before_the_fit(job, monkeypatch):
    def rename(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    job["save"].mkdir()
    monkeypatch.setattr(Path, "rename", rename)
    monkeypatch.delattr("backbones.load")
    assert "name a folder inside it" in refusal(train.main, argv(job))


def test_a_failed_merge_keeps_the_adapter(job, monkeypatch):
    def full(*_):
        raise OSError("No space left")

    monkeypatch.setattr("backbones.export.save_file", full)
    assert f"the adapter is in {job['save']}" in refusal(train.main, [*argv(job), "--merge"])
    assert predict.Classifier.load(job["save"]).labels and not (job["save"] / "merged").exists()


def test_an_interrupt_drops_the_images_that_were_queued(flags, monkeypatch, at_step):
    load, release, read = episodes.load_image, threading.Event(), []

    def slow(path, size):
        if threading.current_thread() is not threading.main_thread():
            read.append(threading.current_thread())
            release.wait(30)
        return load(path, size)

    monkeypatch.setattr(episodes, "load_image", slow)
    monkeypatch.setattr(train, "begin", lambda *_: interrupt())
    assert refusal(train.main, argv(flags)) == "130"
    release.set()
    for thread in list(read):
        thread.join()
    assert len(read) <= 2  # of 18


def test_a_second_run_on_one_folder_is_refused(flags):
    with locked(Path(flags["out"])):
        assert "in use by another run" in refusal(train.main, argv(flags))
    assert not results.read_records(Path(flags["out"]))


def test_stray_records_never_count(flags, capsys):
    accuracy, out = train.run(train.configure(**flags))["accuracy"], Path(flags["out"])
    other = json.dumps({"episode": 1, "accuracy": 1.0}) + "\n"
    for name in ("episodes_old.jsonl", "episodes (1).jsonl", "episodes-copy.jsonl"):
        (out / name).write_text(other)
    assert train.run(train.configure(**flags))["accuracy"] == accuracy
    err = capsys.readouterr().err
    assert (
        "episodes_old.jsonl is no part" in err and "stored results, from 20" in err and f"delete {out}" in err
    )
    for name, message in [
        ("episodes-2024.jsonl", "not written by this run"),
        ("episodes-1.jsonl", "differ on episode 1"),
    ]:
        (out / name).write_text(other)
        assert message in refusal(train.main, argv(flags))
        (out / name).unlink()


def test_damage_is_rewritten_or_named(flags):
    summary, out = train.run(train.configure(**flags)), Path(flags["out"])
    for content in ("[]", "null", '{"format": 1, "acc'):
        (out / "summary.json").write_text(content)
        assert train.run(train.configure(**flags)) == summary
    for line in ("[]", '{"episode": 1e999, "accuracy": 1}', '{"episode": 0, "accuracy": NaN}'):
        (out / "episodes.jsonl").write_text(line + "\n")
        assert "line 1, is damaged" in refusal(train.main, argv(flags))


@pytest.mark.parametrize("name", ["0.png", "7.png"])
def test_a_run_resumes_once_a_broken_image_is_repaired(flags, tmp_path, name):
    data = shutil.copytree(flags["data"], tmp_path / "data")
    config = train.configure(**flags)
    first = train.draw(datasets.load(str(data)), config, 0)
    broken = data / min(set(COLOURS) - set(first.classes)) / name  # so that an episode ends before it is met
    command = argv(flags | {"data": data, "episodes": 20, "method": "probe"})
    good = broken.read_bytes()
    broken.write_bytes(good[:100])
    assert str(broken) in refusal(train.main, command)
    if name == "7.png":
        broken.unlink()
        assert str(broken) in refusal(train.main, command)
    broken.write_bytes(good)
    train.main(command)
    assert (
        len(results.read_records(Path(flags["out"]))) == 20
        and not Path(flags["out"], results.STOPPED).exists()
    )


def test_a_run_that_labels_nothing_keeps_the_old_csv(tiny_clip, tmp_path, capsys):
    (tmp_path / "a.png").write_text("no image")
    (out := tmp_path / "labels.csv").write_text("old")
    command = ["--model", tiny_clip, "--classes", "a", "b", "--out", out, "--images"]
    assert "no image could be read" in refusal(predict.main, [*command, tmp_path])
    assert (
        refusal(predict.main, [*command, ""]) == "2"
        and "--images: cannot be empty" in capsys.readouterr().err
    )
    assert out.read_text() == "old"
