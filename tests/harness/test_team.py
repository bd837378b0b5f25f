import hashlib
import json
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import train
from conftest import COLOURS, ROOT, argv, make_images, refusal
from experiments import compare
from harness import datasets, results
from harness.team import TEAM, Team
from helpers import files, zipped


def torchrun(workers, flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={workers}", ROOT / "train.py", *argv(flags)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def records(folder):
    return {index: record | {"seconds": 0} for index, record in results.read_records(Path(folder)).items()}


def owned(file):
    return (
        [json.loads(line)["episode"] for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []
    )


def test_two_workers_are_killed_and_three_finish_with_one_workers_records(flags, tmp_path):
    flags, out = flags | {"data": "demo"}, Path(flags["out"])
    first, second = out / "episodes.jsonl", out / "episodes-1.jsonl"
    with torchrun(2, flags | {"episodes": 10_000}) as process:
        while process.poll() is None and min(len(owned(first)), len(owned(second))) < 2:
            time.sleep(0.01)
        process.terminate()  # which torchrun passes on to its workers
        process.communicate()
    for rank, file in enumerate((first, second)):
        assert owned(file)[1:] and owned(file) == list(range(rank, 2 * len(owned(file)), 2))
    kept = second.read_bytes().rpartition(b"\n")[0] + b"\n"
    second.write_bytes(kept + b'{"episode": 9, "cla')
    assert not (out / "summary.json").exists()

    flags["episodes"] = count = max(records(out)) + 5
    with torchrun(3, flags) as process:
        printed, errors = process.communicate()
    assert process.returncode == 0, errors
    alone = train.run(train.configure(**flags | {"out": str(tmp_path / "alone")}))
    assert records(out) == records(tmp_path / "alone") and second.read_bytes().startswith(kept)
    assert sorted(index for file in out.glob("*.jsonl") for index in owned(file)) == list(range(count))
    assert printed == results.headline(alone) + "\n" and errors.count("scan backend") == 1
    assert json.loads((out / "summary.json").read_text())["episodes"] == count


def test_a_node_with_another_disk_or_other_settings_is_refused(flags, monkeypatch):
    def as_worker_1(**changes):
        token = TEAM.set(Team(1, 2))
        try:
            train.run(train.configure(**flags | changes))
        finally:
            TEAM.reset(token)

    monkeypatch.setattr(Team, "wait", lambda _: None)
    with pytest.raises(ValueError, match="disk that all share"):
        as_worker_1()
    train.run(train.configure(**flags, shard="0/2"))
    with pytest.raises(ValueError, match="seed is 0 there"):
        as_worker_1(seed=1)


def shards(flags, tmp_path, *changes):
    """Run a shard with each of `changes` in a folder of its own, and copy all into the first."""
    for i, change in enumerate(changes):
        train.run(
            train.configure(**flags | {"episodes": 5, "shard": f"{i}/3", "out": tmp_path / str(i)} | change)
        )
    for i in range(1, len(changes)):
        shutil.copytree(tmp_path / str(i), tmp_path / "0", dirs_exist_ok=True)
    return flags | {"episodes": 5, "out": tmp_path / "0"}


def test_shards_put_together_are_the_whole_run_and_name_what_is_missing(flags, tmp_path, capsys):
    joined = shards(flags, tmp_path, {}, {})
    train.main(argv(joined | {"shard": "0/3"}))
    assert capsys.readouterr().out.endswith("4 episodes); 1 missing: 2\n")
    assert json.loads((tmp_path / "0/summary.json").read_text())["missing"] == [2]
    steps = []
    train.run(train.configure(**joined), on_step=steps.append)
    train.run(train.configure(**flags | {"episodes": 5}))
    assert {step.episode for step in steps} == {2} and records(tmp_path / "0") == records(flags["out"])


@pytest.mark.parametrize("part", ["settings", "precision", "images"])
def test_shards_of_two_origins_never_meet_in_a_mean(flags, tmp_path, part):
    other_pixels = make_images(tmp_path / "other", dict.fromkeys(COLOURS, 8), seed=1)
    change = {
        "settings": {"beta": 1},
        "precision": {"precision": "bfloat16"},
        "images": {"data": other_pixels},
    }
    joined = shards(flags, tmp_path, {}, change[part])
    assert f"other {part}" in refusal(train.main, argv(joined))
    assert f"other {part}" in refusal(train.main, argv(joined | change[part]))
    assert f"other {part}" in refusal(compare.main, [tmp_path / "0"])


def test_a_shard_with_no_episode_and_a_wrong_one(flags):
    assert results.headline(train.run(train.configure(**flags, shard="5/8"))).startswith("no episode")
    for wrong in ("8/8", "1", "-1/2", "a/b"):
        assert "i from 0 to N - 1" in refusal(train.main, argv(flags | {"shard": wrong}))


def test_first_downloads_at_the_same_moment_all_succeed(server, tmp_path, monkeypatch):
    body = zipped({f"2750/{name}/{i}.jpg": name for name in ("Forest", "River") for i in range(50)})
    pin = replace(datasets.EUROSAT_ZIP, size=len(body), sha256=hashlib.sha256(body).hexdigest())
    monkeypatch.setattr(datasets, "EUROSAT_ZIP", pin)
    together = threading.Barrier(4)
    route = f"/datasets/torchgeo/eurosat/resolve/{pin.commit}/EuroSAT.zip"
    server.routes[route] = lambda handler: (together.wait(30), handler.reply(body, len(body)))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: datasets.load("eurosat", str(tmp_path / "data")), range(4)))
    assert len(server.requests) == 4 and [dataset.size for dataset in found] == [100] * 4
    assert len(files(tmp_path)) == 100 + 1
