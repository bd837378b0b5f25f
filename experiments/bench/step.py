"""One training step: its matrix work, and its time against the baseline."""

import copy
import random
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import backbones
import lora
import ssm_scan
import train
import vtt
from clip import CLIP, Prefix
from experiments.bench import scan
from experiments.bench.baseline import Baseline
from experiments.bench.measure import agree, clock, race
from experiments.bench.models import write_random
from experiments.bench.precision import products
from harness import hardware
from harness.cli import answer
from harness.hardware.layers import swap_in_fast_layers
from harness.hardware.speed import FastFit, compiled
from plumbing.console import table

PROMPTS = [f"a photo of a {name}." for name in ("forest", "river", "highway", "pasture", "lake")]


def load(path: str, device: torch.device, repeat: int) -> CLIP:
    """With each block `repeat` times over: where only shapes matter, one block on disk is enough."""
    model = backbones.load(path).to(device)
    for tower in (model.vision, model.text):
        tower.blocks.extend([copy.deepcopy(block) for block in tower.blocks for _ in range(repeat - 1)])
    return model


class Views(train.Support):
    """A support whose views are given."""

    def __init__(self, learner: train.Learner, views: Prefix, labels: Tensor) -> None:
        super().__init__(learner, [], [], random.Random(0))
        self.views = views
        self.labels = labels


class Case:
    """A learner in mid-episode, a VtT module and one batch."""

    def __init__(self, model: str, device: torch.device, repeat: int = 1, **flags: Any) -> None:
        torch.manual_seed(0)
        config = train.Config(model=model, stop=False, **flags)  # so that every step has L_VtT
        config = hardware.settled(config, device)
        self.learner = learner = train.LoRALearner(load(model, device, repeat), config)
        self.module = cast(vtt.VtT, train.vtt_loss(learner.model, config).to(device))
        learner.reset(PROMPTS)
        for adapter in lora.adapters(learner.model.train()).values():
            torch.nn.init.normal_(adapter.B, std=0.01)  # at zero, no A would have a gradient
        size = learner.model.image_size
        self.pixels = torch.randn(config.batch_size, 3, size, size, device=device)
        self.labels = torch.arange(config.batch_size, device=device) % len(PROMPTS)
        with learner.autocast():
            self.batch = learner.model.prefix(self.pixels), self.labels

    def gradients(self, with_vtt: bool = True, compile: bool = False, scale: float = 1) -> list[Tensor]:
        """L_ce, then with the VtT module L_VtT and the cosines, then the gradients that the update takes."""
        device, module = self.labels.device, self.module if with_vtt else None
        theta = self.learner.parameters()
        phi = list(self.module.parameters()) if with_vtt else []
        compute = compiled(train.gradients, device) if compile else train.gradients
        factor = torch.tensor(float(scale), device=device)
        with nullcontext() if compile else swap_in_fast_layers(self.learner.model, self.learner.half):
            g_final, values = compute(self.learner, module, self.batch, theta, phi, factor)
        return [x.clone() for x in values if x is not None] + [g / scale for g in g_final if g is not None]


def count(work: Any) -> float:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() / 1e12


class Operators(TorchDispatchMode):
    """Counts the operators that a device would run, and the bytes that they move. Views are free."""

    total = casts = moved = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = op(*args, **kwargs or {})
        if not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            self.total += 1
            self.casts += op is torch.ops.aten._to_copy.default
            self.moved += sum(x.nbytes for x in tree_leaves((args, out)) if isinstance(x, Tensor))
        return out


def operators(case: Case, fast: bool) -> Operators:
    """Of a step with L_VtT, on a CPU with the layers that a GPU gets. The scan is the plain loop."""
    swapped = swap_in_fast_layers(case.learner.model, case.learner.half, for_cpu=False)
    theta, phi = case.learner.parameters(), list(case.module.parameters())
    with products(case.labels.device), swapped if fast else nullcontext():
        for _ in range(2):  # the first step casts the frozen weights
            with Operators() as counted:
                train.gradients(case.learner, case.module, case.batch, theta, phi, torch.ones(()))
    return counted


def flops(models: list[str], batch_size: int) -> None:
    """Counted on the meta device, where attention is plain products and so is counted too."""
    rows = []
    for name in models:
        with TemporaryDirectory() as folder:
            path, meta = write_random(name, Path(folder), depth=1), torch.device("meta")
            case, plain = Case(path, meta, repeat=12, batch_size=batch_size), load(path, meta, repeat=12)
        image = count(partial(plain.encode_image, case.pixels, layers=False))
        text = count(partial(plain.encode_text, plain.tokenize(PROMPTS[:1] * batch_size), layers=False))
        on, off = (count(partial(case.gradients, with_vtt)) for with_vtt in (True, False))
        rows.append([name, *(f"{x:.3f}" for x in (on, 3 * image + 2 * text, off, 2 * image))])
    answer(f"\nTFLOP of matrix work, batch {batch_size}")
    answer(table(["", "With L_VtT", "Its floor", "Without", "Its floor"], rows))


def count_operators(name: str, batch_size: int) -> None:
    """The bytes grow evenly with the batch, so batches of 2 and 3 give those of any other."""
    with TemporaryDirectory() as folder:
        path = write_random(name, Path(folder), depth=1)
        cases = [Case(path, torch.device("cpu"), 12, batch_size=x, precision="bfloat16") for x in (2, 3)]
    inputs, dy = scan.draw((1, 24, 8, 4), torch.device("cpu"))
    with Operators() as loop:  # which on a GPU is a few kernels
        scan.passes(ssm_scan.scan_loop, inputs, dy, times=2)
    rows = []
    for layers, fast in (("plain layers", False), ("as a run has them", True)):
        two, three = (operators(case, fast) for case in cases)
        moved = two.moved + (batch_size - 2) * (three.moved - two.moved)
        rows.append([layers, two.total - loop.total, two.casts, f"{moved / 1e9:.1f}"])
    answer(f"\nA step with L_VtT in bfloat16, {name}'s shape, batch {batch_size}")
    answer(table(["", "Operators", "Of those, casts", "GB read and written"], rows))


def check(case: Case, compile: bool) -> None:
    """Both losses, the cosines and every final gradient, against the baseline's. Dropout must be off."""
    baseline = Baseline(case.learner, case.module, PROMPTS)
    scale = 256 if baseline.half == torch.float16 else 1
    baseline.scaler = torch.amp.GradScaler(baseline.device.type, scale, enabled=scale > 1)
    loss_ce, loss_vtt, g_ce, g_comb = baseline.gradients(case.pixels, case.labels)
    cosines = baseline.project(g_ce, g_comb)
    g_final = [cast(Tensor, p.grad) / scale for p in [*baseline.tuned, *baseline.module.parameters()]]
    # L_VtT and a cosine can be near zero, so they are compared as distances from -1.
    theirs, tolerance = [loss_ce, loss_vtt + 1, cosines + 1, *g_final], 0.2 if baseline.half else 1e-3
    for _ in range(3 if compile else 1):  # a CUDA graph is warmed up, recorded, and only then replayed
        ours = case.gradients(compile=compile, scale=scale)
    ours[1:3] = ours[1] + 1, ours[2] + 1
    agree(f"{'compiled' if compile else 'eager'} step against the baseline", ours, theirs, tolerance)


def compare(
    name: str, device: torch.device, batch_size: int, rounds: int, compile: bool, precision: str = "auto"
) -> None:
    answer(f"\nA step with L_VtT, {name}'s shape, batch {batch_size}, {hardware.describe(device, precision)}")
    each = 50 if device.type == "cuda" else 1
    new_case = partial(Case, device=device, precision=precision)
    with TemporaryDirectory() as folder:
        path = write_random(name, Path(folder, "full"))
        check(new_case(path, batch_size=5, dropout=0.0), compile=False)
        if compile:  # two blocks a tower, since compiling twelve a second time takes minutes
            shallow = write_random(name, Path(folder, "shallow"), depth=2)
            check(new_case(shallow, batch_size=5, dropout=0.0, compile=True), compile=True)
            torch.compiler.reset()

        case = new_case(path, batch_size=batch_size, steps=each, compile=compile)
        baseline = Baseline(case.learner, case.module, PROMPTS)
        contenders: dict[str, Any] = {
            "transformers + peft": partial(baseline.steps, case.pixels, case.labels, each)
        }
        for on in [False, True] if compile else [False]:
            learner = copy.copy(case.learner)
            learner.config = replace(learner.config, compile=on)
            support = Views(learner, *case.batch)
            fit = partial(FastFit(train.fit, train.gradients), learner, case.module, support)
            contenders["ours, --compile" if on else "ours"] = fit
        weights = sum(p.nbytes for p in case.learner.model.parameters())
        answer(f"Peaks leave out the weights, {weights / 1e6:,.0f} MB.")
        start = clock(device)
        race(contenders, device, rounds, each)
        answer(f"With the warm-up and any compiling, that took {clock(device) - start:.0f} s.")
