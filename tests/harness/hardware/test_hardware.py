import json
import os
import platform
from argparse import Namespace
from pathlib import Path

import pytest
import torch

import predict
import ssm_scan
import train
from conftest import argv, refusal
from harness import hardware, results
from helpers import CPU, GPU, tuned
from test_ssm_scan import needs_triton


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
    assert getattr(torch, hardware.settled(train.Config(), CPU).precision) == expected
    assert ("emulate" in hardware.describe(CPU, "bfloat16")) == (expected == torch.float32)


@pytest.mark.parametrize("capability, expected", [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_gpu_takes_the_half_type_that_it_has(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert train.HALF_TYPES[hardware.find_precision(GPU)] == expected
    assert hardware.find_precision(GPU, "float32") == "float32"


@pytest.mark.parametrize("begun_in", ["bfloat16", "float32"])
def test_a_run_keeps_its_precision_on_another_cpu(flags, monkeypatch, begun_in):
    def on_cpu(has_bfloat16, **changes):
        monkeypatch.setattr(hardware, "has_bfloat16", lambda: has_bfloat16)
        halves, config = set(), train.configure(**flags | {"precision": "auto"} | changes)
        summary = train.run(config, on_step=lambda moment: halves.add(moment.learner.half))
        return summary["precision"], halves

    first = on_cpu(new := begun_in == "bfloat16", episodes=1)
    assert first == (begun_in, {train.HALF_TYPES[begun_in]})
    assert on_cpu(not new, episodes=1) == (begun_in, set())  # nothing to compute, so nothing is slow
    if new:
        with pytest.raises(ValueError, match="would emulate.*--precision bfloat16.*--precision float32"):
            on_cpu(False)
        with pytest.raises(ValueError, match="precision is 'bfloat16' there and 'float32' here"):
            on_cpu(False, precision="float32", accept_changes=True)
    assert on_cpu(not new, precision="bfloat16" if new else "auto") == first


def test_predict_computes_in_float32_unless_asked(tiny_clip, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: True)
    assert predict.parse(["--classes", "a", "b", "--images", "x"]).precision == "float32"
    for options, half in (({}, None), ({"precision": "auto"}, torch.bfloat16)):
        assert (
            predict.Classifier.zero_shot(["a", "b"], tiny_clip, device="cpu", **options).learner.half == half
        )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_callers_autocast_does_not_reach_the_run(flags, tmp_path, precision):
    flags |= {"precision": precision, "episodes": 1}
    with torch.autocast("cpu"):
        train.run(train.configure(**flags, curves=True))
    expected = [float(step.loss_ce) for step in tuned(flags)[2]]
    assert results.read_records(Path(flags["out"]))[0]["curves"]["loss_ce"] == expected


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="this is about glibc's allocator")
def test_only_the_command_sets_the_allocator(flags, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        hardware, "ctypes", Namespace(CDLL=lambda _: Namespace(mallopt=lambda *x: calls.append(x)))
    )
    train.run(train.configure(**flags))
    train.save(train.configure(**flags), tmp_path / "adapter")
    assert not calls
    train.main(argv(flags))
    assert calls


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


def test_a_mac_is_told_of_its_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.find_device("auto") == CPU and "--device mps" in capsys.readouterr().err
    assert hardware.find_device("cpu") == CPU and not capsys.readouterr().err
