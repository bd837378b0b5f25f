"""What this machine offers: a device, a precision and the scan's backend."""

import os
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


def describe(device: torch.device, precision: str) -> str:
    """For a command's first line, such as "cpu in float32"."""
    taken = find_precision(device, precision)
    slow = device.type == "cpu" and taken not in ("float32", find_precision(device))
    return f"{device} in {taken}" + " (which this CPU may emulate, many times slower than float32)" * slow


def find_scan(device: torch.device, backend: str) -> str:
    """Triton can import and still fail to build. Learn that before any download."""
    if (chosen := choose_backend(device, backend)) == "triton" and (error := triton_error(device)):
        raise ValueError(f"the Triton scan cannot run here, so pass --scan torch: {error}")
    return chosen


@contextmanager
def own_random_state_and_gradients(device: str) -> Iterator[None]:
    """Inside, gradients are on. Afterwards, the caller's random numbers go on as if nothing had run."""
    uses_cuda = torch.cuda.is_initialized() or (str(device) != "cpu" and torch.cuda.is_available())
    gpus = range(torch.cuda.device_count() if uses_cuda else 0)
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        yield
