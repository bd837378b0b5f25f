"""What this machine offers: a device, a precision and the scan's backend."""

import ctypes
import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch

from plumbing.console import say
from ssm_scan import choose_backend, triton_error

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
C = TypeVar("C")


def gpu_advice() -> str:
    """Why PyTorch cannot use an NVIDIA card that is there, and what to install. Empty if there is none."""
    card, query = "", ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        card = subprocess.run(query, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    if not card or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return ""
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
    return (
        f"PyTorch cannot use the NVIDIA card here (name and driver: {card.splitlines()[0]}): this build is "
        f"for {build}. Install another from https://pytorch.org/get-started/locally. CUDA 13 builds need "
        "driver 580 or newer; for an older driver, a V100 or a Pascal card, choose CUDA 12.6"
    )


def find_device(name: str, local_rank: int | None = None) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and (advice := gpu_advice()):
            say(f"warning: running on the CPU. {advice}")
        if name == "cpu" and torch.backends.mps.is_available():
            say("running on the CPU. To try this Mac's GPU, on which we have never run, pass --device mps")
    try:
        device = torch.device(name)
        if device == torch.device("cuda") and local_rank is not None:
            device = torch.device(name := f"cuda:{local_rank}")
            torch.cuda.set_device(device)
        probe = torch.ones(1, device=device)
        probe.add(1).item()  # runs a kernel, which the build may lack for this card
    except (RuntimeError, AssertionError, ImportError) as error:  # each is how some torch build says no
        wrong_build = name.startswith("cuda") and (not torch.cuda.is_available() or "kernel" in str(error))
        reason = (wrong_build and gpu_advice()) or str(error).splitlines()[0][:200]
        raise ValueError(f"--device {name} cannot be used: {reason}") from None
    return probe.device


def has_bfloat16() -> bool:
    """Whether this CPU has it in hardware. Emulated, it is about nine times slower than float32."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def find_precision(device: torch.device, precision: str = "auto") -> str:
    """Resolve "auto": bfloat16 where the hardware has it, float16 on older GPUs, and otherwise float32."""
    if precision not in PRECISIONS:
        raise ValueError(f"--precision must be one of {', '.join(PRECISIONS)}, not {precision}")
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    return "bfloat16" if device.type == "cpu" and has_bfloat16() else "float32"


def settled(config: C, device: torch.device) -> C:
    """A `train.Config` whose precision is no longer "auto"."""
    given: Any = config
    return replace(given, precision=find_precision(device, given.precision))


def is_emulated(device: torch.device, precision: str) -> bool:
    native = ["float32", find_precision(device)] + ["float16"] * (device.type != "cpu")
    return find_precision(device, precision) not in native


def describe(device: torch.device, precision: str) -> str:
    """For a command's first line, such as "cpu in float32"."""
    slow = " (which it may emulate, many times slower than float32)" * is_emulated(device, precision)
    return f"{device} in {find_precision(device, precision)}{slow}"


def check_kept(device: torch.device, kept: str, asked: str, what: str) -> None:
    """Stored work keeps its precision. Where that is slow, the choice is the user's."""
    if asked == "auto" and is_emulated(device, kept):
        raise ValueError(
            f"{what} is in {kept}, which {device} would emulate, many times slower. Pass --precision {kept} "
            f"to go on all the same, or --precision {find_precision(device)} to start again beside it"
        )


def keep_freed_memory() -> None:
    """For good, so only commands call it. glibc gives large tensors back, which costs page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX: take all memory from the heap
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap


def find_scan(device: torch.device, backend: str) -> str:
    """Triton can import and still fail to build. Learn that before any download."""
    if (chosen := choose_backend(device, backend)) == "triton" and (error := triton_error(device)):
        raise ValueError(f"the Triton scan cannot run here, so pass --scan torch: {error}")
    return chosen


@contextmanager
def own_random_state_and_gradients(device: str) -> Iterator[None]:
    """Inside, gradients are on and autocast is off. The caller's random state is restored afterwards."""
    uses_cuda = torch.cuda.is_initialized() or (str(device) != "cpu" and torch.cuda.is_available())
    gpus = range(torch.cuda.device_count() if uses_cuda else 0)
    # Inside any autocast block, even one that is off, a cached cast would outlive its weight's update.
    no_autocast = torch.autocast("cuda" if gpus else "cpu", enabled=False, cache_enabled=False)
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad(), no_autocast:
        yield
