import re

import pytest
import transformers

import dgso
from conftest import ROOT
from experiments.bench import growth, step
from helpers import CPU


def test_gradients_equal_those_of_transformers_and_peft(tiny_model, capsys):
    step.check(step.Case(tiny_model, CPU, batch_size=7, dropout=0.0, beta=1000.0), compile=False)
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3


def test_that_check_notices_a_missing_projection(tiny_clip, monkeypatch):
    project = dgso.project
    monkeypatch.setattr(dgso, "project", lambda ce, comb: (comb, project(ce, comb)[1]))
    with pytest.raises(FloatingPointError, match="relative error"):
        step.check(step.Case(tiny_clip, CPU, batch_size=7, dropout=0.0, beta=1000.0), compile=False)


def test_matrix_work_is_near_the_floor(capsys):
    step.flops(["clip", "siglip2"], 25)
    rows = [line.strip("| ").split(" | ")[1:] for line in capsys.readouterr().out.splitlines()[-2:]]
    on, _, off, floor = map(float, rows[0])
    # By hand, a pass is 25 images x (12 blocks x 197 tokens x (24 x 768^2 + 4 x 197 x 768) + the patches).
    assert floor == pytest.approx(
        2 * 25 * (12 * 197 * (24 * 768**2 + 4 * 197 * 768) + 392 * 768**2) / 1e12, 1e-3
    )
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    assert all(" | ".join(row) in page for row in rows) and off < floor < on


def test_the_step_and_growth_benchmarks_run_to_their_tables(tiny_clip, monkeypatch, capsys):
    for module in (step, growth):
        monkeypatch.setattr(module, "write_random", lambda *args, **options: tiny_clip)
    monkeypatch.setattr(
        growth, "write_images", lambda root, *sizes, write=growth.write_images: write(root, 5, 22)
    )
    step.compare("clip", CPU, batch_size=2, rounds=1, compile=False)
    growth.measure("clip", CPU, compile=False, short=True)
    out = capsys.readouterr().out
    rows = re.findall(r"\| (transformers \+ peft|ours) \| ([\d.,]+) \|", out)
    assert [name for name, _ in rows] == ["transformers + peft", "ours"] and "after 10 episodes: " in out
    assert float(re.search(r"eager step against the baseline: relative error (\S+)", out)[1]) < 1e-3


def test_the_baseline_asks_for_no_kernels_from_the_hub(tiny_clip, monkeypatch):
    asked, load = [], transformers.AutoModel.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModel,
        "from_pretrained",
        lambda *a, **options: asked.append(options) or load(*a, **options),
    )
    step.check(step.Case(tiny_clip, CPU, batch_size=2, dropout=0.0), compile=False)
    assert [options["use_kernels"] for options in asked] == [False]
