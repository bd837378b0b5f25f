"""Contenders timed in turn, so that whatever else the machine does falls on all alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from harness.cli import answer
from plumbing.console import table


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that `work`'s tensors hold at once, beyond what was there before."""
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
    peaks = {name: if_it_fits(partial(peak_bytes, work, device)) for name, work in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders if peaks[name] is not None}
    for turn in range(rounds):
        for name in list(times)[:: -1 if turn % 2 else 1]:
            start = clock(device)
            contenders[name]()
            times[name].append(1000 * (clock(device) - start) / each)
    rows = {name: [name, "does not fit in memory", "", "", ""] for name in contenders}
    for name, ms in times.items():
        median, mark = statistics.median(ms), statistics.median(next(iter(times.values())))
        spread = f"{min(ms):,.2f} to {max(ms):,.2f}"
        rows[name][1:] = f"{median:,.2f}", spread, f"{mark / median:.2f} x", f"{peaks[name] / 1e6:,.0f}"
    answer(table(["", "Median, ms", "Range, ms", "Speed", "Peak, MB"], rows.values()))


def if_it_fits(work: Callable[[], Any]) -> Any:
    """`work`'s result, or None if the device has too little memory for it."""
    with suppress(torch.OutOfMemoryError):
        return work()
    torch.cuda.empty_cache()
    return None


def agree(what: str, ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float) -> None:
    """Refuse to time a wrong answer: each tensor must be within `tolerance` of its reference's norm."""
    errors = [(x.double() - y).norm() / y.double().norm() for x, y in zip(ours, theirs, strict=True)]
    error = float(torch.stack(errors).max())
    if not error <= tolerance:
        raise FloatingPointError(f"{what}: relative error {error:.1e}, above the {tolerance:.0e} allowed")
    answer(f"{what}: relative error {error:.1e}")
