"""Whether bfloat16 gives float32's step: real weights, the demo's images, and LoRA after a few steps."""

import random
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import backbones
import episodes
import train
from harness import datasets, hardware
from harness.cli import answer
from harness.hardware.layers import swap_in_fast_layers
from plumbing.console import table

WARM_UP = 3  # steps in float32; before them B is zero, and no A has a gradient


class Simulated(TorchDispatchMode):
    """For a CPU that would emulate bfloat16 for many minutes. As in hardware, a product takes bfloat16,
    adds in float32 and rounds its result."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        product = name in ("mm", "addmm", "bmm", "baddbmm") or "flash_attention" in name
        if not product or args[0].dtype != torch.bfloat16:
            return op(*args, **kwargs or {})
        out = op(*tree_map_only(Tensor, Tensor.float, args), **kwargs or {})
        if name.endswith("attention_for_cpu"):  # its second result is always float32
            return out[0].bfloat16(), out[1]
        return tree_map_only(Tensor, Tensor.bfloat16, out)


def products(device: torch.device) -> Any:
    """A context in which bfloat16 is bearably fast."""
    return Simulated() if device.type == "cpu" and not hardware.has_bfloat16() else nullcontext()


class Outcome(NamedTuple):
    losses: list[Tensor]  # L_ce and L_VtT
    cosines: Tensor  # Eq. 16
    tuned: Tensor  # G_final of all LoRA tensors, as one vector
    module: Tensor  # the same for the VtT module


def both(model: str, device: torch.device, batch_size: int) -> list[Outcome]:
    """One batch in float32 and in bfloat16, without dropout, whose masks would differ."""
    config = train.Config(
        model=model, shots=1, steps=WARM_UP, batch_size=batch_size, dropout=0, stop=False, precision="float32"
    )
    dataset, rng = datasets.load("demo"), random.Random(0)
    episode = episodes.sample(dataset.classes, config.ways, config.shots, config.queries, config.seed, 0)
    learner = train.LoRALearner(backbones.load(model).to(device), config)
    prompts = dataset.prompts(config.template, episode.classes)
    module = train.begin(train.METHODS["vtt"], learner, prompts, episode.seed)
    assert module is not None
    support = train.Support(learner, dataset.paths(episode.support), episode.support_labels, rng)
    train.fit(learner, module, support)

    batch = next(support.batches())
    theta, phi = learner.parameters(), list(module.parameters())
    outcomes = []
    for half in (None, torch.bfloat16):
        learner.half = half
        with products(device), swap_in_fast_layers(learner.model, half):
            g, step = train.gradients(learner, module, batch, theta, phi, torch.ones((), device=device))
        *losses, cosines = cast(Any, step)
        flat = [x.flatten() for x in g]
        outcomes.append(
            Outcome(losses, cosines, torch.cat(flat[: len(cosines)]), torch.cat(flat[len(cosines) :]))
        )
    return outcomes


def compare(model: str, device: torch.device, batch_size: int) -> None:
    exact, half = both(model, device, batch_size)
    answer(f"\n{model}, batch {batch_size}, after {WARM_UP} steps")
    rows = []
    for name, (losses, cosines, _, _) in (("float32", exact), ("bfloat16", half)):
        cells = [f"{x:.4f}" for x in (*losses, cosines.mean(), cosines.min(), cosines.max())]
        rows.append([name, *cells, f"{int((cosines < 0).sum())} of {len(cosines)}"])
    answer(table(["", "L_ce", "L_VtT", "Eq. 16: mean (C)", "Lowest", "Highest", "Negative"], rows))
    answer(f"largest difference in one tensor's Eq. 16: {(exact.cosines - half.cosines).abs().max():.4f}")
    for name, pair in (("LoRA", (exact.tuned, half.tuned)), ("the VtT module", (exact.module, half.module))):
        cosine = F.cosine_similarity(pair[0].double(), pair[1].double(), dim=0)
        answer(f"cosine between the two G_final, {name}: {cosine:.5f}")
