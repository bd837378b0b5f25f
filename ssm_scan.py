"""Mamba's selective scan: first as a plain loop, then as Triton forward and backward kernels.

For each channel, with sums over its states:

    a_t = exp(delta_t A)      h_t = a_t h_(t-1) + delta_t u_t B_t      y_t = sum(C_t h_t) + D u_t

    u, delta, y: (batch, length, channels), delta > 0      A: (channels, state), usually negative
    B, C: (batch, length, state)                           D: (channels,)

The kernels suit short, wide inputs such as VtT's. One program keeps the states of a tile of channels in
registers, in float32, and walks through time. It stores no history of h and uses no atomics, so memory
stays small and results repeat exactly. Each new length, width or state size compiles once.
"""

from __future__ import annotations

import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor

try:
    import triton.language as tl
    from triton import jit
except ImportError:  # Triton is for Linux; the plain loop runs anywhere
    tl, jit = None, lambda kernel: kernel

MAX_STATE = 256  # the kernels' limit: a tile must fit in registers
TILE = 32  # channels a program


def scan_loop(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
    dtype = u.dtype
    u, delta, A, B, C, D = (x.to(torch.promote_types(dtype, torch.float32)) for x in (u, delta, A, B, C, D))
    h = u.new_zeros(len(u), *A.shape)  # (batch, channels, state)
    ys = []
    for u_t, delta_t, B_t, C_t in zip(*(x.unbind(1) for x in (u, delta, B, C)), strict=True):
        h = torch.exp(delta_t[..., None] * A) * h + (delta_t * u_t)[..., None] * B_t[:, None]
        ys.append((C_t[:, None] * h).sum(-1) + D * u_t)
    return torch.stack(ys, 1).to(dtype)


# In the kernels: L length, K channels, N state, and TK x TN the tile. Program (b, j) owns tile j of sample b.
# fmt: off
@jit
def read(row: tl.tensor, index: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Zeros past the edge keep a tile's spare channels and states at h = 0."""
    return tl.load(row + index, mask=index < size, other=0).to(tl.float32)


@jit
def forward_kernel(
    u: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, D: tl.tensor, y: tl.tensor,
    L: tl.constexpr, K: tl.constexpr, N: tl.constexpr, TK: tl.constexpr, TN: tl.constexpr,
) -> None:
    b, k, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * TK + tl.arange(0, TK), tl.arange(0, TN)
    inside = (k[:, None] < K) & (n[None, :] < N)
    A_k, D_k = tl.load(A + k[:, None] * N + n[None, :], mask=inside, other=0).to(tl.float32), read(D, k, K)
    h = tl.zeros_like(A_k)  # (TK, TN)
    for t in range(L):
        row = b * L + t
        u_t, delta_t = read(u + row * K, k, K), read(delta + row * K, k, K)  # (TK,)
        B_t, C_t = read(B + row * N, n, N)[None, :], read(C + row * N, n, N)[None, :]  # (1, TN)
        h = tl.exp(delta_t[:, None] * A_k) * h + (delta_t * u_t)[:, None] * B_t
        tl.store(y + row * K + k, tl.sum(C_t * h, 1) + D_k * u_t, mask=k < K)


@jit
def backward_kernel(
    u: tl.tensor, delta: tl.tensor, A: tl.tensor, B: tl.tensor, C: tl.tensor, D: tl.tensor, dy: tl.tensor,
    du: tl.tensor, ddelta: tl.tensor, dA: tl.tensor, dB: tl.tensor, dC: tl.tensor, p: tl.tensor,
    L: tl.constexpr, K: tl.constexpr, N: tl.constexpr, TK: tl.constexpr, TN: tl.constexpr,
) -> None:
    """h runs forward in time and its gradient g_t = dy_t C_t + a_(t+1) g_(t+1) backward. dA and ddelta
    seem to need both at once, hence a stored history. Two identities avoid that:

    dA = the sum over t of dy_t C_t e_t, where e_t = dh_t / dA = a_t (e_(t-1) + delta_t h_(t-1)) runs forward.
    ddelta_t = u_t sum(g_t B_t) + r_t, where r_t = sum(A g_t a_t h_(t-1)) = r_(t+1) + p_t - delta_t u_t q_t,
    with p_t = sum(A dy_t C_t a_t h_(t-1)) from h alone and q_t = sum(A a_(t+1) g_(t+1) B_t) from g alone.
    """
    b, k, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * TK + tl.arange(0, TK), tl.arange(0, TN)
    inside = (k[:, None] < K) & (n[None, :] < N)
    A_k, D_k = tl.load(A + k[:, None] * N + n[None, :], mask=inside, other=0).to(tl.float32), read(D, k, K)
    share = (b * tl.num_programs(1) + tl.program_id(1)) * L  # this program's first row of dB and dC

    h, e, dA_k = tl.zeros_like(A_k), tl.zeros_like(A_k), tl.zeros_like(A_k)
    for t in range(L):
        row = b * L + t
        u_t, delta_t, dy_t = read(u + row * K, k, K), read(delta + row * K, k, K), read(dy + row * K, k, K)
        B_t, C_t = read(B + row * N, n, N)[None, :], read(C + row * N, n, N)[None, :]
        a, w = tl.exp(delta_t[:, None] * A_k), dy_t[:, None] * C_t
        e = a * (e + delta_t[:, None] * h)
        dA_k += w * e
        tl.store(p + row * K + k, tl.sum(A_k * w * a * h, 1), mask=k < K)
        h = a * h + (delta_t * u_t)[:, None] * B_t
        tl.store(dC + (share + t) * N + n, tl.sum(dy_t[:, None] * h, 0), mask=n < N)
    tl.store(dA + (b * K + k[:, None]) * N + n[None, :], dA_k, mask=inside)
    tl.debug_barrier()  # the thread that reads a value of p need not be the one that wrote it

    later, r = tl.zeros_like(A_k), tl.zeros_like(D_k)  # later is a_(t+1) g_(t+1)
    for back in range(L):
        row = b * L + L - 1 - back
        u_t, delta_t, dy_t = read(u + row * K, k, K), read(delta + row * K, k, K), read(dy + row * K, k, K)
        B_t, C_t = read(B + row * N, n, N)[None, :], read(C + row * N, n, N)[None, :]
        r += read(p + row * K, k, K) - delta_t * u_t * tl.sum(A_k * later * B_t, 1)
        g = dy_t[:, None] * C_t + later
        gB = tl.sum(g * B_t, 1)
        tl.store(du + row * K + k, delta_t * gB + D_k * dy_t, mask=k < K)
        tl.store(ddelta + row * K + k, u_t * gB + r, mask=k < K)
        tl.store(dB + (share + L - 1 - back) * N + n, tl.sum(g * (delta_t * u_t)[:, None], 0), mask=n < N)
        later = tl.exp(delta_t[:, None] * A_k) * g
# fmt: on


def launch(kernel: Any, *tensors: Tensor) -> None:
    (batch, L, K) = tensors[0].shape
    N = tensors[2].shape[1]
    TN = 1 << (N - 1).bit_length()
    warps = max(1, TILE * TN // 1024)  # 32 states a thread, which compiles without spilling registers
    with torch.cuda.device_of(tensors[0]):
        kernel[batch, -(-K // TILE)](*tensors, L, K, N, TILE, TN, num_warps=warps)


def scan_forward(inputs: list[Tensor]) -> Tensor:
    y = inputs[0].new_empty(inputs[0].shape)
    launch(forward_kernel, *(x.contiguous() for x in inputs), y)
    return y


def scan_backward(inputs: list[Tensor], dy: Tensor) -> list[Tensor]:
    u, A = inputs[0], inputs[2]
    (batch, L, K), N = u.shape, A.shape[1]
    du, ddelta, p = (u.new_empty(u.shape, dtype=torch.float32) for _ in range(3))
    # What programs share leaves them as partial sums, which PyTorch adds up in a fixed order.
    dA = du.new_empty(batch, K, N)
    dB, dC = (du.new_empty(batch, -(-K // TILE), L, N) for _ in range(2))
    launch(backward_kernel, *(x.contiguous() for x in (*inputs, dy)), du, ddelta, dA, dB, dC, p)
    return [du, ddelta, dA.sum(0), dB.sum(1), dC.sum(1), (dy.float() * u).sum((0, 1))]


# For torch.compile, each launch is one operator, whose shapes it learns from a fake.
LIBRARY = __name__.replace(".", "_")  # so that two copies of this file can be imported together
forward_op = torch.library.custom_op(f"{LIBRARY}::forward", scan_forward, mutates_args=())
backward_op = torch.library.custom_op(f"{LIBRARY}::backward", scan_backward, mutates_args=())
forward_op.register_fake(lambda inputs: inputs[0].new_empty(inputs[0].shape))
backward_op.register_fake(lambda inputs, dy: [x.new_empty(x.shape, dtype=torch.float32) for x in inputs])


class TritonScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
        inputs = [x.contiguous() for x in (u, delta, A, B, C, D)]  # once, for both directions
        ctx.save_for_backward(*inputs)
        return (forward_op if torch.compiler.is_compiling() else scan_forward)(inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        backward = backward_op if torch.compiler.is_compiling() else scan_backward
        return tuple(backward(list(ctx.saved_tensors), dy))


@cache
def triton_error(device: torch.device) -> str | None:
    """Why the kernels cannot run, if they cannot. Triton builds a launcher in C when it is first used."""
    x = torch.ones(1, 1, 1, device=device)
    try:
        scan_forward([x, x, -x[0], x, x, x[0, 0]])
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        return f"{reason} (Triton needs a C compiler and Python.h: on Debian, install gcc and python3-dev)"
    return None


@cache
def best_backend(gpu: torch.device) -> str:
    if torch.cuda.get_device_capability(gpu) < (8, 0):
        return "torch"
    if error := triton_error(gpu):
        logging.getLogger(__name__).warning("using the plain scan, since Triton cannot run: %s", error)
    return "torch" if error else "triton"


def choose_backend(device: torch.device, backend: str = "auto") -> str:
    """Resolve "auto": the kernels on a GPU where Triton can run them, and the loop elsewhere."""
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f"the scan's backend is auto, triton or torch, not {backend!r}")
    on_gpu = tl is not None and device.type == "cuda"
    if backend == "auto":
        return best_backend(device) if on_gpu else "torch"
    if backend == "triton" and not on_gpu and type(forward_kernel).__name__ != "InterpretedFunction":
        raise ValueError("the triton scan needs Triton and a GPU (or TRITON_INTERPRET=1, for tests)")
    return backend


def selective_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, backend: str = "auto"
) -> Tensor:
    """y, in u's type. "auto" leaves float64 and states past MAX_STATE to the loop."""
    inputs = (u, delta, A, B, C, D)
    shapes = [tuple(x.shape) for x in inputs]
    rows, K, N = shapes[0][:2], shapes[0][2:], shapes[2][1:]
    if (
        u.ndim != 3
        or A.ndim != 2
        or 0 in rows + K + N
        or shapes[1:] != [rows + K, K + N, rows + N, rows + N, K]
    ):
        raise ValueError(
            "expected u and delta (batch, length, channels), A (channels, state), B and C "
            f"(batch, length, state) and D (channels,), none of them empty; got {shapes}"
        )
    if choose_backend(u.device, backend) == "triton":
        if A.shape[1] <= MAX_STATE and u.dtype != torch.float64:
            return TritonScan.apply(*inputs)
        if backend == "triton":
            raise ValueError(f"the triton scan takes at most {MAX_STATE} states, and no float64")
    return scan_loop(*inputs)
