"""Each saving against the plain computation, and the compiled step. Nothing here is timed."""

import random
import threading
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import backbones
import clip
import dgso
import episodes
import train
from conftest import argv
from experiments.bench import growth, measure, precision, scan, step
from harness import results
from harness.datasets import images
from test_ssm_scan import DEVICE, needs_triton
from test_train import setup, tuned

CPU = torch.device("cpu")


def test_gradients_equal_those_of_transformers_and_peft(tiny_model, capsys):
    step.check(step.Case(tiny_model, CPU, batch_size=7, dropout=0.0, beta=1000.0), compile=False)
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3


def test_that_check_notices_a_missing_projection(tiny_clip, monkeypatch):
    project = dgso.project
    monkeypatch.setattr(dgso, "project", lambda ce, comb: (comb, project(ce, comb)[1]))
    with pytest.raises(FloatingPointError, match="relative error"):
        step.check(step.Case(tiny_clip, CPU, batch_size=7, dropout=0.0, beta=1000.0), compile=False)


def test_the_last_block_skips_tokens_that_nothing_reads(tiny_model):
    case, outcomes, work = step.Case(tiny_model, CPU, batch_size=3), [], []
    for _ in range(2):
        torch.manual_seed(0)  # even the dropout masks are the same
        work.append(step.count(lambda: outcomes.append(case.gradients())))
        case.learner.model.vision.pooled = case.learner.model.text.pooled = None
    assert work[0] < 0.97 * work[1]
    assert_close(*outcomes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("change", ["block", "attention", "hook", "pooling"])
def test_outside_code_at_the_last_block_still_gets_every_token(tiny_clip, change):
    model, pixels = backbones.load(tiny_clip), torch.randn(2, 3, 32, 32)
    block = model.vision.blocks[-1]
    if change == "block":
        model.vision.blocks[-1] = torch.nn.Sequential(block)
    elif change == "attention":
        block.attn = torch.nn.Sequential(block.attn)
    elif change == "hook":
        block.mlp.register_forward_hook(lambda _, args, out: out.flip(1))
    else:
        model.vision.pool = lambda x: x.mean(1)[:, :24]
    assert_close(model.train().encode_image(pixels), model.eval().encode_image(pixels))


def test_quick_gelu_is_its_definition():
    x = torch.linspace(-30, 30, 601, requires_grad=True)
    ours, plain = clip.ACTIVATIONS["quick_gelu"](x), x * torch.sigmoid(1.702 * x)
    assert_close((ours, torch.autograd.grad(ours.sum(), x)), (plain, torch.autograd.grad(plain.sum(), x)))


def test_projecting_at_once_equals_the_plain_form():
    torch.manual_seed(0)
    shapes = [(2, 6), (5,), (6, 2), (), (3, 4), (5,)] * 3
    ce, comb = ([torch.randn(shape) * 10.0 ** (i - 9) for i, shape in enumerate(shapes)] for _ in range(2))
    ce[0].zero_(), comb[1].zero_()
    g_final, cosines = dgso.project(ce, comb)
    assert 3 < (cosines < 0).sum() < 15
    for i, (plain, cosine) in enumerate(map(dgso.project_tensor, ce, comb)):
        assert (g_final[i] - plain).norm() <= 1e-5 * comb[i].norm() and abs(cosines[i] - cosine) < 1e-5


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([1, 1, 1, 0.5, 0.25, 0, -0.25, -1, torch.nan]), max_size=60), st.integers(1, 12)
)
def test_reading_late_stops_at_the_same_step(values, window):
    late, prompt = dgso.StopRule(window), dgso.StopRule(window)
    assert [late.observe(torch.tensor(float(c))) for c in values] == [prompt.update(c) for c in values]


def test_a_healthy_episode_seldom_reads_from_the_device(flags, monkeypatch):
    _, learner, _ = setup(flags, steps=100, beta=0.0)  # every cosine is 1
    learner.reset(["a cat", "a dog"])
    support = train.Support(learner.model.prefix(torch.randn(2, 3, 32, 32)), torch.tensor([0, 1]))
    module, reads = train.vtt_loss(learner.model, learner.config), []
    for name in ("item", "tolist", "__bool__", "__float__"):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, real=real: reads.append(1) or real(x))
    train.fit(learner, module, support, random.Random(0))
    # C is read when the unread values could outweigh the rest: at steps 1, 2, 4, 8, 16, 32, 57 and 82.
    assert len(reads) == 8 + 100 // 25  # and the losses every 25 steps


def test_a_step_runs_on_the_meta_device(tiny_model):
    """Which has no values, so nothing in the step can be waiting for one."""
    case = step.Case(tiny_model, torch.device("meta"), batch_size=4)
    _, _, cosines, *gradients = case.gradients()
    parameters = [*case.learner.parameters(), *case.module.parameters()]
    assert cosines.is_meta and [g.shape for g in gradients] == [p.shape for p in parameters]


def test_loss_scaling_leaves_the_projection_alone(tiny_clip):
    case = step.Case(tiny_clip, CPU, batch_size=7, dropout=0.0, beta=1000.0)
    assert_close(case.gradients(scale=2**14), case.gradients())


def test_the_next_episode_is_read_in_the_background(flags, monkeypatch):
    load, here, ahead = episodes.load_image, [], []

    def watched(path, size):
        (here if threading.current_thread() is threading.main_thread() else ahead).append(path)
        return load(path, size)

    monkeypatch.setattr(episodes, "load_image", watched)
    monkeypatch.setattr("harness.datasets.copies.LOOKED_AT", 0)  # the search for copies reads files too
    learners = []
    method = train.Method("lora", lambda *args: learners.append(train.LoRALearner(*args)) or learners[0])
    train.run(train.configure(**flags | {"episodes": 6}), method)
    records = results.read_records(Path(flags["out"])).values()
    drawn = [{Path(flags["data"], path) for path in x["support"] + x["query"]} for x in records]
    fingerprinted = set(Path(flags["data"]).glob("*/0.png"))
    assert set(here) == (drawn[0] - drawn[1]) | fingerprinted and len(ahead) == 5 * 18
    assert set(learners[0].image_loader.ahead) == drawn[4] | drawn[5]


def test_a_bad_image_ahead_waits_for_its_own_episode(tmp_path):
    loader = images.Loader(8)
    loader.prefetch([tmp_path / "gone.jpg"])
    with pytest.raises(ValueError, match="cannot read .*gone.jpg"):
        loader(tmp_path / "gone.jpg")


@pytest.fixture
def graphs(monkeypatch):
    """Trace as --compile does, but skip Inductor. For each graph, where its fixed inputs lay at each call."""
    found = []

    def backend(graph, examples):
        nodes = graph.graph.find_nodes(op="placeholder")
        fixed = [
            i for i, node in enumerate(nodes) if node.meta["tensor_dict"].get("_dynamo_static_input_type")
        ]
        function = torch._dynamo.lookup_backend("aot_eager")(graph, examples)
        found.append(calls := [])
        return lambda *args: calls.append(tuple(args[i].data_ptr() for i in fixed)) or function(*args)

    torch.compiler.reset()
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, fullgraph, mode: real(f, fullgraph=fullgraph, backend=backend)
    )
    return found


def test_a_run_compiles_once_with_no_break_and_keeps_its_addresses(flags, graphs):
    """A CUDA graph must be recorded again whenever a parameter moves."""
    changes = {"lora_blocks": 1, "fusion": False, "window": 1, "steps": 12}
    method, learner, dataset = setup(flags, compile=True, **changes)
    for index in range(3):
        record = train.run_episode(method, learner, dataset, index)
        expected, tensors, _ = tuned(flags, index, **changes)
        assert record | {"seconds": 0} == expected
        assert_close(learner.parameters(), tensors)
    assert len(graphs) == 2 and sum(map(len, graphs)) == 3 * 12  # with L_VtT, and after its stop
    trained = {p.data_ptr() for p in [*learner.parameters(), *learner.auxiliaries["vtt"].parameters()]}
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


def test_matrix_work_is_near_the_floor(capsys):
    step.flops(["clip", "siglip2"], 25)
    rows = [line.strip("| ").split(" | ")[1:] for line in capsys.readouterr().out.splitlines()[-2:]]
    (on, _, off, floor), siglip = (list(map(float, row)) for row in rows)
    # By hand, a pass is 25 images x (12 blocks x 197 tokens x (24 x 768^2 + 4 x 197 x 768) + the patches).
    assert floor == pytest.approx(
        2 * 25 * (12 * 197 * (24 * 768**2 + 4 * 197 * 768) + 392 * 768**2) / 1e12, 1e-3
    )
    assert 2.4 < on <= 2.8 and 1.6 < off <= 1.85 and siglip[1] < siglip[0] < 1.1 * siglip[1]


def test_contenders_alternate_after_a_warm_up_and_peaks_are_counted(capsys):
    order = []

    def work(name, floats):
        order.append(name)
        for _ in range(3):
            torch.ones(floats)

    measure.race({"a": partial(work, "a", 2_000_000), "b": partial(work, "b", 500_000)}, CPU, 3, 1)
    assert "".join(order) == "ab" + "abbaab"
    assert [line.split("|")[-2].strip() for line in capsys.readouterr().out.splitlines()[2:]] == ["8", "2"]


def test_the_step_and_growth_benchmarks_run_to_their_tables(tiny_clip, monkeypatch, capsys):
    for module in (step, growth):
        monkeypatch.setattr(module, "write_random", lambda *args, **options: tiny_clip)
    monkeypatch.setattr(
        growth, "write_images", lambda root, *sizes, write=growth.write_images: write(root, 5, 22)
    )
    step.compare("clip", CPU, batch_size=2, rounds=1, compile=False)
    growth.measure("clip", CPU, compile=False, short=True)
    out = capsys.readouterr().out
    assert all(words in out for words in ("| transformers + peft | ", "| ours | ", "after 10 episodes: "))


def test_the_scan_benchmark_checks_its_peers(monkeypatch, capsys):
    monkeypatch.setattr(scan, "SHAPES", [(2, 5, 8, 4)])
    scan.compare(CPU, 1, compile_loop=False)
    assert "mambapy against float64" in capsys.readouterr().out


def test_a_contender_that_does_not_fit_is_a_row(capsys):
    def too_large():
        raise torch.OutOfMemoryError

    measure.race({"peer": too_large, "ours": lambda: torch.ones(9)}, CPU, 1, 1)
    peer, ours = capsys.readouterr().out.splitlines()[2:]
    assert peer.startswith("| peer | does not fit in memory |") and "| 1.00 x |" in ours


def test_the_precision_benchmark_compares_two_different_computations(tiny_siglip):
    exact, half = precision.both(tiny_siglip, CPU, batch_size=5)
    assert len(exact.cosines) == 3 * 3 * 2 and not torch.equal(exact.tuned, half.tuned)
    assert torch.cosine_similarity(exact.tuned, half.tuned, dim=0) > 0.99
