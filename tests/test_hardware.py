"""Precision, the CPU's faster parts, and machines where a GPU or Triton cannot be used."""

import json
import os
import time
from pathlib import Path

import pytest
import torch

import episodes
import predict
import ssm_scan
import train
from conftest import argv, refusal
from harness import hardware, progress
from test_ssm_scan import needs_triton

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")


@pytest.mark.parametrize(
    "features, expected",
    [
        ({"avx2": True, "avx512_bf16": False}, torch.float32),
        ({"avx512_f": True, "avx512_vnni": True}, torch.float32),
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"amx_bf16": True}, torch.bfloat16),
    ],
)
def test_a_cpu_takes_bfloat16_only_in_hardware(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    with train.autocast(CPU, "auto"):
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == expected
    assert train.half_type(CPU, "float32") is train.half_type(CPU) is None
    assert ("emulate" in hardware.describe(CPU, "bfloat16")) == (expected == torch.float32)


@pytest.mark.parametrize("capability, expected", [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_gpu_takes_the_half_type_that_it_has(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert train.half_type(GPU) == expected and train.half_type(GPU, "float32") is None


def test_the_precision_is_said_and_recorded_but_not_compared(flags, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: True)
    for precision, count, recorded in [
        ("auto", 1, "bfloat16"),
        ("float32", 1, "bfloat16"),
        ("float32", 2, "float32"),
    ]:
        train.main(argv(flags | {"precision": precision, "episodes": count}))
        summary = json.loads(Path(flags["out"], "summary.json").read_text())
        assert (summary["precision"], summary["episodes"]) == (recorded, count)
    assert json.loads(Path(flags["out"], "settings.json").read_text())["sources"]["precision"] == "bfloat16"
    assert capsys.readouterr().err.count("on cpu in bfloat16;") == 1


def test_an_adapter_and_its_labels_in_bfloat16(flags, tmp_path, capsys):
    train.main(argv(flags | {"precision": "bfloat16", "save": tmp_path / "a", "steps": 40}))
    assert json.loads((tmp_path / "a/vtt.json").read_text())["training"]["precision"] == "bfloat16"
    assert "a step takes" in capsys.readouterr().err
    rows = []
    for precision in ("float32", "bfloat16"):
        predict.main(argv({"adapter": tmp_path / "a", "images": flags["data"], "precision": precision}))
        out, err = capsys.readouterr()
        rows.append([line.split(",") for line in out.splitlines()])
        assert f"in {precision}" in err
    assert rows[0] != rows[1] and sum(a[:2] != b[:2] for a, b in zip(*rows, strict=True)) <= 2


def test_the_trial_of_a_baseline_is_the_baseline():
    assert progress.trial_command(train.Config(method="lora")).endswith("--method lora --preset quick")


@pytest.mark.parametrize(
    "total, forecast",
    [
        (None, ["49 min more"]),
        (800, ["28 days more", "python train.py --data 'my leaves' --shots 1 --preset quick"]),
    ],
)
def test_the_forecast_is_measured_and_said_once(monkeypatch, capsys, total, forecast):
    status = progress.Progress(total, train.Config("my leaves", shots=1, queries=500, out="x"), [], CPU)
    for step in [1, 2, 3, 4, 1, 2, 3]:
        monkeypatch.setattr(time, "monotonic", lambda step=step: 500 + 12 * step)
        status.step(step)
    said = [line for line in capsys.readouterr().err.splitlines() if "takes" in line]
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


@pytest.fixture
def no_compiler(monkeypatch):
    """A GPU on which Triton imports, but cannot build."""

    def launch(*args):
        raise RuntimeError("Failed to find C compiler.\nPlease specify via CC")

    monkeypatch.setattr(ssm_scan, "launch", launch)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch, "ones", lambda *size, device, ones=torch.ones: ones(*size))
    for cached in (caches := (ssm_scan.triton_error, ssm_scan.best_backend)):
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


@needs_triton
def test_without_a_compiler_auto_falls_back_and_triton_refuses(no_compiler, caplog):
    assert hardware.find_scan(GPU, "auto") == ssm_scan.choose_backend(GPU) == "torch"
    (line,) = caplog.messages
    assert "plain scan" in line and "C compiler. Please" in line and "python3-dev" in line
    with pytest.raises(ValueError, match="--scan torch: Failed to find C compiler"):
        hardware.find_scan(GPU, "triton")


@pytest.mark.parametrize("cuda, build", [("13.0", "for CUDA 13.0"), (None, "for CPUs only")])
def test_a_card_that_torch_cannot_use_is_named(flags, tmp_path, monkeypatch, capsys, cuda, build):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100, 535.54'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert hardware.find_device("auto") == CPU
    for text in (capsys.readouterr().err, refusal(train.main, argv(flags | {"device": "cuda:99"}))):
        assert "Tesla V100, 535.54" in text and build in text and "pytorch.org" in text
    hardware.find_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hardware.find_device("auto")
    assert not capsys.readouterr().err
