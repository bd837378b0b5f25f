"""The scan, forward and backward, against its peers."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

import ssm_scan
from experiments.bench.measure import agree, race
from harness.cli import answer

SHAPES = [(25, 24, 512, 16), (25, 24, 768, 16), (100, 25, 512, 256)]  # batch, length, channels, state
CHECKED = 4  # the batch at which answers are checked: there, every peer and float64 fit on any card
Scan = Callable[..., Tensor]


def peers(device: torch.device, channels: int, state: int, compile_loop: bool) -> dict[str, Scan]:
    from mambapy.mamba import MambaBlock, MambaConfig

    scans: dict[str, Scan] = {"plain loop": ssm_scan.scan_loop}
    if compile_loop:
        scans["compiled loop"] = torch.compile(ssm_scan.scan_loop, fullgraph=True, dynamic=False)
    scans["mambapy"] = MambaBlock(MambaConfig(channels, 1, d_state=state, expand_factor=1)).selective_scan
    if device.type == "cuda" and find_spec("mamba_ssm"):
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn as theirs

        scans["mamba_ssm"] = lambda u, delta, A, B, C, D: theirs(u.mT, delta.mT, A, B.mT, C.mT, D).mT
    if ssm_scan.choose_backend(device) == "triton":
        scans["ours, Triton"] = partial(ssm_scan.selective_scan, backend="triton")
    return scans


def passes(scan: Scan, inputs: list[Tensor], dy: Tensor, times: int = 1) -> list[Tensor]:
    for _ in range(times):
        y = scan(*inputs)
        gradients = torch.autograd.grad(y, inputs, dy)
    return [y.detach(), *gradients]


def draw(shape: tuple[int, ...], device: torch.device) -> tuple[list[Tensor], Tensor]:
    """The scan's inputs, and its output's gradient."""
    batch, length, channels, state = shape
    torch.manual_seed(0)
    with device:
        u, dy, B, C = (torch.randn(batch, length, size) for size in (channels, channels, state, state))
        delta, A = torch.rand_like(u) / 10 + 0.001, -state * torch.rand(channels, state) - 0.01
        return [x.requires_grad_() for x in (u, delta, A, B, C, torch.randn(channels))], dy


def compare(device: torch.device, rounds: int, compile_loop: bool) -> None:
    each = 20 if device.type == "cuda" else 1
    for shape in SHAPES:
        answer(f"\nThe scan at {shape}, float32, forward and backward")
        scans = peers(device, *shape[2:], compile_loop)
        inputs, dy = draw((min(shape[0], CHECKED), *shape[1:]), device)
        exact = passes(ssm_scan.scan_loop, [x.double() for x in inputs], dy.double())
        for name, scan in reversed(scans.items()):  # ours first
            agree(f"{name} against float64", passes(scan, inputs, dy), exact, 1e-4)
        inputs, dy = draw(shape, device)
        race({name: partial(passes, f, inputs, dy, each) for name, f in scans.items()}, device, rounds, each)
