"""train.py as a user runs it: results, resuming and errors."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import train
from conftest import COLOURS, ROOT, argv, make_images, make_transformers_clip
from harness import datasets, progress, results
from harness.datasets import DEMO


def lines(folder):
    records = map(json.loads, Path(folder, "episodes.jsonl").read_text().splitlines())
    return [record | {"seconds": 0} for record in records]


def refusal(flags, **changes):
    with pytest.raises(SystemExit) as exit:
        train.main(argv(flags | changes))
    return str(exit.value)


def test_records_summary_and_printed_line_agree(flags, capsys):
    flags["data"] = str(DEMO)  # hard enough that episodes differ
    train.main(argv(flags))
    records, summary = lines(flags["out"]), json.loads(Path(flags["out"], "summary.json").read_text())
    assert [record["episode"] for record in records] == [0, 1, 2]
    for record in records:
        assert list(record) == [
            "episode",
            "classes",
            "support",
            "query",
            "predictions",
            "accuracy",
            "stop_step",
            "seconds",
            "support_accuracy",
        ]
        assert all(Path(flags["data"], path).is_file() for path in record["support"] + record["query"])
        right = np.array(record["predictions"]) == [path.split("/")[0] for path in record["query"]]
        assert record["accuracy"] == pytest.approx(100 * right.mean())
    values = np.array([record["accuracy"] for record in records])
    mean, ci95 = values.mean(), 1.96 * values.std(ddof=1) / 3**0.5
    assert ci95 > 0 and (summary["accuracy"], summary["ci95"]) == pytest.approx((mean, ci95))
    assert summary.items() >= {"format": 1, "episodes": 3, "device": "cpu", "scan_backend": "torch"}.items()
    assert summary["config"].items() >= flags.items() and "torch" in summary["versions"]
    out, err = capsys.readouterr()
    assert out == f"accuracy {mean:.2f} +- {ci95:.2f}% (95% interval, 3 episodes)\n"
    assert f"Student's t gives +- {4.3027 * values.std(ddof=1) / 3**0.5:.2f}" in err
    assert "scan backend: torch" in err and f"| mean {mean:.2f}% | 0 s left" in err


def test_a_killed_run_resumes_to_the_same_records(flags, tmp_path):
    flags, file = flags | {"data": "demo"}, Path(flags["out"], "episodes.jsonl")
    with subprocess.Popen(
        [sys.executable, ROOT / "train.py", *argv(flags | {"episodes": 10_000})]
    ) as process:
        while process.poll() is None and not (file.exists() and file.read_bytes().count(b"\n") >= 2):
            time.sleep(0.01)
        process.kill()
    kept = file.read_bytes().rpartition(b"\n")[0] + b"\n"
    file.write_bytes(kept + b'{"episode": 7, "cla')
    flags["episodes"] = kept.count(b"\n") + 3
    train.main(argv(flags))
    train.main(argv(flags | {"out": tmp_path / "whole"}))
    assert file.read_bytes().startswith(kept)
    assert lines(flags["out"]) == lines(tmp_path / "whole")


def test_a_run_extends_after_its_files_move_and_fewer_episodes_lose_nothing(flags, tmp_path, monkeypatch):
    train.main(argv(flags))
    moved = {key: shutil.copytree(flags[key], tmp_path / key) for key in ("data", "model")}
    train.main(argv(flags | moved | {"episodes": 5}))
    records = lines(flags["out"])
    assert [record["episode"] for record in records] == [0, 1, 2, 3, 4]
    monkeypatch.delattr("backbones.load")  # nothing is left to run
    summary = train.run(train.configure(**flags | {"episodes": 1}))
    assert (summary["accuracy"], summary["ci95"]) == (records[0]["accuracy"], None)
    assert lines(flags["out"]) == records


def test_other_settings_in_the_same_folder_are_refused_by_name(flags, tmp_path):
    train.main(argv(flags))
    before = {file: file.read_bytes() for file in Path(flags["out"]).iterdir()}
    make_transformers_clip(tmp_path / "model", seed=1)
    (tmp_path / "names.csv").write_text("red,crimson\n")
    same_listing = make_images(tmp_path / "data", dict.fromkeys(COLOURS, 8), seed=1)
    assert "settings: shots is 2 there and 1 here. " in refusal(flags, shots=1)
    assert "settings: method is 'vtt' there and 'lora' here. " in refusal(flags, method="lora")
    assert "settings: model differs. " in refusal(flags, model=tmp_path / "model")
    config = shutil.copytree(flags["model"], tmp_path / "edited") / "config.json"
    config.write_text(config.read_text().replace("quick_gelu", "gelu"))
    assert "settings: model differs. " in refusal(flags, model=config.parent)
    assert "settings: data differs. " in refusal(flags, data=same_listing)
    assert "settings: names differs. " in refusal(flags, names=tmp_path / "names.csv")
    assert before == {file: file.read_bytes() for file in Path(flags["out"]).iterdir()}


def test_two_runs_started_into_one_empty_folder_do_not_mix(tmp_path):
    config = {"out": str(tmp_path), "episodes": 1}
    first, second = (results.Results(config | {"method": method}, {}) for method in ("vtt", "lora"))
    second.append({"episode": 0, "accuracy": 20})
    with pytest.raises(ValueError, match="method is 'lora' there"):
        first.append({"episode": 0, "accuracy": 90})
    assert results.read_records(tmp_path) == {0: {"episode": 0, "accuracy": 20}}


@pytest.mark.parametrize("name", ["settings.json", "summary.json"])
def test_another_programs_files_are_not_overwritten(flags, tmp_path, name):
    (tmp_path / name).write_text('{"theme": "dark"}')
    assert "choose another --out" in refusal(flags, out=tmp_path)
    assert (tmp_path / name).read_text() == '{"theme": "dark"}'


def test_the_default_folder_follows_the_settings(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    del flags["out"]
    for changes in ({"episodes": 1}, {"episodes": 2}, {"episodes": 1, "beta": 3}):
        train.main(argv(flags | changes))
    assert sorted(len(lines(folder)) for folder in Path("runs").glob("colours*-vtt-3way-2shot-*")) == [1, 2]


def test_damage_and_newer_formats_are_named(flags):
    train.main(argv(flags))
    settings, file = Path(flags["out"], "settings.json"), Path(flags["out"], "episodes.jsonl")
    settings.write_text(settings.read_text().replace('"format": 1', '"format": 99'))
    assert "format 99" in refusal(flags)
    settings.unlink()
    assert "no run's settings.json" in refusal(flags)
    file.write_text("{oops\n" + file.read_text())
    assert "episodes.jsonl, line 1" in refusal(flags)


@pytest.mark.parametrize("method", ["vtt", "lora", "zeroshot"])
def test_what_is_not_finite_is_never_scored(flags, tmp_path, method):
    file = shutil.copytree(flags["model"], tmp_path / "model") / "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    weights["visual_projection.weight"][0, 0] = float("nan")
    save_file(weights, file)
    assert "not finite" in refusal(flags, model=file, method=method)
    assert not results.read_records(Path(flags["out"])) and not Path(flags["out"], "summary.json").exists()
    train.main(argv(flags))  # the folder is free for other settings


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
    assert message in refusal(flags, **changes)


def test_classes_that_read_alike_are_refused(flags, tmp_path):
    (tmp_path / "names.csv").write_text("red,Blue\n")
    assert "blue and red have the same prompt" in refusal(flags, names=tmp_path / "names.csv")


def test_a_default_run_never_falls_back_on_another_model(server, tmp_path):
    message = refusal({"device": "cpu", "out": tmp_path / "out"})
    assert "403" in message and "--model FOLDER" in message and "--model siglip2" in message
    assert len(server.requests) == 1 and "vit_base_patch16_clip_224.openai" in server.requests[0]


def test_switches_parse(monkeypatch):
    seen = []
    monkeypatch.setattr(train, "run", lambda c: seen.append(c) or {"accuracy": 0, "ci95": None})
    train.main(["--no-fusion", "--no-dgso", "--no-stop", "--steps", "250", "--preset", "quick"])
    assert seen == [train.configure("quick", fusion=False, dgso=False, stop=False, steps=250)]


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


@pytest.mark.parametrize("method, steps", [("vtt", "4 steps"), ("zeroshot", "0 steps")])
def test_the_first_line_states_the_protocol(flags, capsys, method, steps):
    train.main(argv(flags | {"method": method, "episodes": 1}))
    first = capsys.readouterr().err.splitlines()[0]
    assert first == f"{method} with {flags['model']}: 3 ways, 2 shots, {steps}, 1 episode"


def test_a_draw_from_each_class_is_seeded_nested_and_kept_apart(flags):
    def drawn(count, seed=0):
        return datasets.named_by(train.Config(per_class=count, seed=seed)).classes

    assert {len(paths) for paths in drawn(7).values()} == {7} and drawn(99) == drawn(None)
    assert drawn(7) == drawn(7) != drawn(7, seed=1) and set(drawn(7)["bag"]) < set(drawn(8)["bag"])
    assert train.run(train.configure(**flags, per_class=6))["data"]["images"] == 36
    assert "data differs" in refusal(flags, per_class=7)


def test_a_method_of_ones_own_runs_through_the_same_loop(flags):
    def nearest_mean(learner, auxiliary, support, queries):
        features = learner.encode_image(support.views, layers=False).final
        return train.logits(queries, features.view(learner.config.ways, -1, features.shape[1]).mean(1))

    config = train.configure(**flags | {"lr": 1e-9})
    summary = train.run(config, train.Method("nearest-mean", train.LoRALearner, None, nearest_mean))
    assert summary["config"]["method"] == "nearest-mean" and summary["accuracy"] > 80
