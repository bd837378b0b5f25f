import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import episodes
import predict
import train
from conftest import COLOURS, argv, make_images, refusal
from harness import datasets, results
from helpers import interrupt, refused


@pytest.mark.parametrize("method", ["vtt", "lora", "zeroshot"])
def test_what_is_not_finite_is_never_scored(flags, tmp_path, method):
    file = shutil.copytree(flags["model"], tmp_path / "model") / "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    weights["visual_projection.weight"][0, 0] = float("nan")
    save_file(weights, file)
    assert "not finite" in refused(flags, model=file, method=method)
    assert not results.read_records(Path(flags["out"])) and not Path(flags["out"], "summary.json").exists()
    train.main(argv(flags))  # the folder is free for other settings


def test_classes_that_read_alike_are_refused(flags, tmp_path):
    (tmp_path / "names.csv").write_text("red,Blue\n")
    assert "blue and red have the same prompt" in refused(flags, names=tmp_path / "names.csv")


def test_a_default_run_never_falls_back_on_another_model(server, tmp_path):
    message = refused({"device": "cpu", "out": tmp_path / "out"})
    assert "403" in message and "--model FOLDER" in message and "--model siglip2" in message
    assert len(server.requests) == 1 and "vit_base_patch16_clip_224.openai" in server.requests[0]


@pytest.mark.parametrize("method, steps", [("vtt", "4 steps"), ("zeroshot", "0 steps")])
def test_the_first_line_states_the_protocol(flags, capsys, method, steps):
    train.main(argv(flags | {"method": method, "episodes": 1}))
    first = capsys.readouterr().err.splitlines()[0]
    assert first == f"{method} with {flags['model']}: 3 ways, 2 shots, {steps}, 1 episode"


def test_a_method_of_ones_own_runs_through_the_same_loop(flags):
    def nearest_mean(learner, auxiliary, support, queries):
        features = learner.encode_image(support.views, layers=False).final
        return train.logits(queries, features.view(learner.config.ways, -1, features.shape[1]).mean(1))

    config = train.configure(**flags | {"lr": 1e-9})
    summary = train.run(config, train.Method("nearest-mean", train.LoRALearner, None, nearest_mean))
    assert summary["config"]["method"] == "nearest-mean" and summary["accuracy"] > 80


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


@pytest.mark.parametrize("name", ["0.png", "7.png"])
def test_a_run_resumes_once_a_broken_image_is_repaired(flags, tmp_path, name):
    data = shutil.copytree(flags["data"], tmp_path / "data")
    config = train.configure(**flags)
    first = episodes.sample(datasets.load(str(data)).classes, config.ways, config.shots, config.queries, 0, 0)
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


@pytest.mark.parametrize("method", ["vtt", "lora"])
def test_evaluating_at_every_step_does_not_change_the_run(flags, tmp_path, method):
    flags |= {"method": method, "curves": True, "data": "demo"}
    seen = []

    def on_step(moment):
        torch.rand(3)
        seen.append((moment.episode, moment.number, float(moment.loss_ce), moment.accuracy()))

    train.run(train.configure(**flags), on_step=on_step)
    train.run(train.configure(**flags | {"out": tmp_path / "plain"}))
    watched, plain = (results.read_records(Path(x)) for x in (flags["out"], tmp_path / "plain"))
    assert all(watched[i] | {"seconds": 0} == plain[i] | {"seconds": 0} for i in range(3)) and len(seen) == 12
    assert seen[3::4] == [(i, 4, x["curves"]["loss_ce"][-1], x["accuracy"]) for i, x in plain.items()]


def test_an_image_that_changes_during_a_run_stops_it(flags, tmp_path):
    data = shutil.copytree(flags["data"], tmp_path / "data")

    def edit(moment):
        if (moment.episode, moment.number) == (1, 1):
            make_images(data, dict.fromkeys(COLOURS, 8), seed=1)

    with pytest.raises(ValueError, match=r"while the run went on, \S+png has changed"):
        train.run(train.configure(**flags | {"data": data}), on_step=edit)
    assert list(results.read_records(Path(flags["out"]))) == [0]


def test_copies_are_kept_apart_when_a_run_is_extended(flags, tmp_path):
    data = shutil.copytree(flags["data"], tmp_path / "data")
    for name in COLOURS:
        shutil.copy(data / name / "3.png", data / name / "3 again.png")
    for count in (1, 30):
        train.run(train.configure(**flags | {"episodes": count, "data": data, "method": "probe"}))
    for record in results.read_records(Path(flags["out"])).values():
        shown, asked = ({(data / x).read_bytes() for x in record[key]} for key in ("support", "query"))
        assert not shown & asked and len(record["query"]) == 12
