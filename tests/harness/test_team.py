import hashlib
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import train
from conftest import ROOT, argv
from harness import datasets, results
from harness.team import Team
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


def test_a_node_with_another_disk_or_other_settings_is_refused(tmp_path):
    config = {"out": str(tmp_path), "episodes": 4, "seed": 0}
    with pytest.raises(ValueError, match="disk that all share"):
        results.Results(config, {}, Team(1, 2))
    assert results.Results(config, {}, Team(0, 2)).pending() == [0, 2]
    with pytest.raises(ValueError, match="seed is 0 there"):
        results.Results(config | {"seed": 1}, {}, Team(1, 2))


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
