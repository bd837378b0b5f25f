from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import train
from conftest import argv
from experiments.bench import step
from harness.hardware.speed import FastFit
from helpers import setup, tuned
from test_ssm_scan import DEVICE, needs_triton


def test_a_run_compiles_once_with_no_break_and_keeps_its_addresses(flags, graphs):
    """A CUDA graph must be recorded again whenever a parameter moves."""
    changes = {"lora_blocks": 1, "fusion": False, "window": 1, "steps": 12}
    method, learner, dataset = setup(flags, compile=True, **changes)
    fit, modules = FastFit(train.fit, train.gradients), []
    method = replace(method, classifier=lambda *args: modules.append(args[1]) or train.nearest_text(*args))
    for index in range(3):
        record = train.run_episode(method, learner, dataset, index, fit)
        assert_close(modules[-1].state_dict(), fit.kept.state_dict())  # the classifier gets the tuned values
        expected, tensors, _ = tuned(flags, index, **changes)
        assert record == expected
        assert_close(learner.parameters(), tensors)
    assert len(graphs) == 2 and sum(map(len, graphs)) == 3 * 12  # with L_VtT, and after its stop
    trained = {p.data_ptr() for p in [*learner.parameters(), *fit.kept.parameters()]}
    assert trained <= set(graphs[0][0]) and all(len(set(calls)) == 1 for calls in graphs)


@needs_triton
def test_siglip_and_the_kernels_trace_under_autocast(tiny_siglip, graphs, monkeypatch):
    case = step.Case(
        tiny_siglip, torch.device(DEVICE), batch_size=2, dropout=0.0, scan="triton", precision="bfloat16"
    )
    monkeypatch.setattr(step, "swap_in_fast_layers", lambda *args: nullcontext())  # they round differently
    assert_close(case.gradients(compile=True), case.gradients(), atol=1e-3, rtol=0.02)
    assert len(graphs) == 1


def test_the_compiled_step_gives_both_gradients(tiny_clip, capsys):
    """Through Inductor itself, against transformers and peft. On a CPU the fusion would add a minute."""
    torch.compiler.reset()
    flags = {"batch_size": 5, "dropout": 0.0, "beta": 1000.0, "lora_blocks": 1, "fusion": DEVICE == "cuda"}
    case = step.Case(tiny_clip, torch.device(DEVICE), precision="float32", **flags)
    step.check(case, compile=True)
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3


def test_a_step_that_cannot_compile_names_the_way_out(flags, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(train, "logits", lambda image, text: print(image))
    with pytest.raises(SystemExit, match="drop --compile"):
        train.main([*argv(flags | {"method": "lora", "lora_blocks": 1}), "--compile"])
