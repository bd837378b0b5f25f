import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import train
from conftest import COLOURS, ROOT, argv, make_images, make_transformers_clip, refusal
from harness import results
from harness.datasets import DEMO
from helpers import refused
from plumbing.files import locked


def lines(folder):
    records = map(json.loads, Path(folder, "episodes.jsonl").read_text().splitlines())
    return [record | {"seconds": 0} for record in records]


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
            "support_accuracy",
            "seconds",
            "origin",
        ]
        assert all(Path(flags["data"], path).is_file() for path in record["support"] + record["query"])
        right = np.array(record["predictions"]) == [path.split("/")[0] for path in record["query"]]
        assert record["accuracy"] == pytest.approx(100 * right.mean())
    values = np.array([record["accuracy"] for record in records])
    mean, ci95 = values.mean(), scipy.stats.t.ppf(0.975, 2) * values.std(ddof=1) / 3**0.5
    assert ci95 > 0 and (summary["accuracy"], summary["ci95"]) == pytest.approx((mean, ci95), rel=1e-5)
    assert (
        summary.items()
        >= {"format": 2, "missing": [], "episodes": 3, "device": "cpu", "scan_backend": "torch"}.items()
    )
    assert summary["config"].items() >= flags.items() and "torch" in summary["versions"]
    out, err = capsys.readouterr()
    assert out == f"accuracy {mean:.2f} +- {ci95:.2f}% (95% interval, 3 episodes)\n"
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
    assert "other settings: shots is 2 there and 1 here. " in refused(flags, shots=1)
    assert "other settings: method is 'vtt' there and 'lora' here. " in refused(flags, method="lora")
    assert "other settings: model differs. " in refused(flags, model=tmp_path / "model")
    config = shutil.copytree(flags["model"], tmp_path / "edited") / "config.json"
    config.write_text(config.read_text().replace("quick_gelu", "gelu"))
    assert "other settings: model differs. " in refused(flags, model=config.parent)
    assert "other images: " in refused(flags, data=same_listing)
    assert "other settings: names differs. " in refused(flags, names=tmp_path / "names.csv")
    assert before == {file: file.read_bytes() for file in Path(flags["out"]).iterdir()}


def test_two_runs_started_into_one_empty_folder_do_not_mix(flags):
    def another_takes_the_folder(moment):
        if moment.number == 1:
            train.run(train.configure(**flags | {"method": "lora", "shard": "1/3"}))

    with pytest.raises(ValueError, match="method is 'lora' there"):
        train.run(train.configure(**flags), on_step=another_takes_the_folder)
    assert list(results.read_records(Path(flags["out"]))) == [1]


@pytest.mark.parametrize("name", ["settings.json", "summary.json"])
def test_another_programs_files_are_not_overwritten(flags, tmp_path, name):
    (tmp_path / name).write_text('{"theme": "dark"}')
    assert "choose another --out" in refused(flags, out=tmp_path)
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
    settings.write_text((header := settings.read_text()).replace('"format": 2', '"format": 99'))
    assert "format 99" in refused(flags)
    settings.unlink()
    assert "no run's settings.json" in refused(flags)
    settings.write_text(header)
    file.write_text("{oops\n" + file.read_text())
    assert "episodes.jsonl, line 1" in refused(flags)


@pytest.mark.parametrize("freedom", [1, 2, 4, 11, 29, 98, 799, 10**6])
def test_students_t_matches_scipy(freedom):
    assert results.student(freedom) == pytest.approx(scipy.stats.t.ppf(0.975, freedom), rel=1e-5)


def test_a_second_run_on_one_folder_is_refused(flags):
    with locked(Path(flags["out"], ".lock")):
        assert "in use by another run" in refusal(train.main, argv(flags))
    assert not results.read_records(Path(flags["out"]))


def test_stray_records_never_count(flags, capsys):
    accuracy, out = train.run(train.configure(**flags))["accuracy"], Path(flags["out"])
    other = json.dumps({"episode": 1, "accuracy": 1.0}) + "\n"
    for name in ("episodes_old.jsonl", "episodes (1).jsonl", "episodes-copy.jsonl"):
        (out / name).write_text(other)
    assert train.run(train.configure(**flags))["accuracy"] == accuracy
    err = capsys.readouterr().err
    assert "episodes_old.jsonl is no part" in err and "nothing is left to run" in err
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


def test_the_interval_of_two_episodes_covers_the_truth_95_times_in_100():
    draws = np.random.default_rng(0).normal(70, 8, (4000, 2))
    assert np.mean([abs(x.mean() - 70) < results.interval(list(x)) for x in draws]) == pytest.approx(
        0.95, abs=0.01
    )
