"""Contenders timed in turn, so that whatever else the machine does falls on all alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from harness.cli import answer


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work`'s tensors hold at once, beyond what was there before."""
    if hasattr(work, "peak_bytes"):  # it runs in another process
        return work.peak_bytes()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    assert profile.kineto_results
    events = [(e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(size for _, size in sorted(events)), default=0)


def race(contenders: dict[str, Callable[[], object]], device: torch.device, rounds: int, each: int) -> None:
    """Print a table. A contender's call does `each` of what is timed. Speeds are against the first."""
    # The warm-up gives the peak: a CUDA graph's memory shows while it is recorded, not when it is replayed.
    peaks = {name: peak_bytes(work, device) for name, work in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            start = clock(device)
            contenders[name]()
            times[name].append(1000 * (clock(device) - start) / each)
    mark = statistics.median(next(iter(times.values())))
    answer("| | Median, ms | Range, ms | Speed | Peak, MB |\n|---|---|---|---|---|")
    for name, ms in times.items():
        median = statistics.median(ms)
        spread = f"{min(ms):,.2f} to {max(ms):,.2f}"
        answer(f"| {name} | {median:,.2f} | {spread} | {mark / median:.2f} x | {peaks[name] / 1e6:,.0f} |")


def agree(what: str, ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float) -> None:
    """Refuse to time a wrong answer: each tensor must be within `tolerance` of its reference's norm."""
    errors = [(x.double() - y).norm() / y.double().norm() for x, y in zip(ours, theirs, strict=True)]
    error = float(torch.stack(errors).max())
    if not error <= tolerance:
        raise FloatingPointError(f"{what}: relative error {error:.1e}, above the {tolerance:.0e} allowed")
    answer(f"{what}: relative error {error:.1e}")
