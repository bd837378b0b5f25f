import math
import os
import subprocess
import sys

import pytest
import torch
from mambapy.mamba import MambaBlock, MambaConfig
from torch.utils._python_dispatch import TorchDispatchMode

import ssm_scan
from conftest import ROOT
from ssm_scan import selective_scan

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # on a CPU the kernels run in Triton's interpreter
needs_triton = pytest.mark.skipif(ssm_scan.tl is None, reason="Triton is not installed")
BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]


def make_inputs(batch, length, channels, state, dtype=torch.float32):
    torch.manual_seed(0)
    u, B, C = (torch.randn(batch, length, size) for size in (channels, state, state))
    delta = torch.empty_like(u).uniform_(math.log(1e-4), math.log(20)).exp()
    A = -torch.rand(channels, state) * state - 0.01
    return [x.to(DEVICE, dtype) for x in (u, delta, A, B, C, torch.randn(channels))]


def oracle(u, delta, A, B, C, D):
    block = MambaBlock(MambaConfig(d_model=u.shape[2], n_layers=1, d_state=A.shape[1], expand_factor=1))
    return block.selective_scan_seq(u, delta, A, B, C, D)


def results(scan, inputs, dy):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = scan(*inputs)
    return [y, *torch.autograd.grad(y, inputs, dy)]


def assert_matches_float64(backend, inputs, dy, tolerance):
    ours = results(lambda *x: selective_scan(*x, backend=backend), inputs, dy)
    theirs = results(oracle, [x.double() for x in inputs], dy.double())
    for name, got, expected, like in zip(
        ["y", "du", "ddelta", "dA", "dB", "dC", "dD"], ours, theirs, [inputs[0], *inputs], strict=True
    ):
        assert got.dtype == like.dtype, name
        assert (got - expected).abs().max() <= tolerance * expected.abs().max(), name


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_steps_worked_by_hand(backend):
    # a = 1/2, then 1/4. h = 1 * 2 * 3 = 6, then 6 / 4 + 2 * 4 * 1 = 9.5. y = C h + 10 u.
    u, delta, B, C = (
        torch.tensor(x, device=DEVICE).view(1, 2, 1) for x in ([2.0, 4], [1.0, 2], [3.0, 1], [1.0, 2])
    )
    A, D = torch.tensor([[-math.log(2)]], device=DEVICE), torch.tensor([10.0], device=DEVICE)
    assert selective_scan(u, delta, A, B, C, D, backend).flatten().tolist() == pytest.approx([26, 59])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (2, 24, 33, 16), (3, 7, 5, 3), (1, 25, 70, 256), (2, 3, 32, 129), (1, 300, 3, 17)]
)
def test_output_and_six_gradients_at_awkward_sizes(backend, shape):
    inputs = make_inputs(*shape)
    assert_matches_float64(backend, inputs, torch.randn_like(inputs[0]), 2e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float16, 2e-3), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("as_autocast_gives", [False, True])
def test_half_precision(backend, dtype, tolerance, as_autocast_gives):
    inputs = make_inputs(2, 9, 35, 16, dtype)
    if as_autocast_gives:
        inputs = [x.float() if i in (1, 2, 5) else x for i, x in enumerate(inputs)]
    assert_matches_float64(backend, inputs, torch.randn_like(inputs[0]), tolerance)


@pytest.mark.parametrize("backend", BACKENDS)
def test_non_contiguous_inputs_and_a_broadcast_gradient(backend):
    inputs = [torch.stack([x, -x], -1)[..., 0] for x in make_inputs(2, 5, 37, 6)]
    inputs[0] = inputs[0].mT.contiguous().mT
    assert not any(x.is_contiguous() for x in inputs)
    assert_matches_float64(backend, inputs, torch.ones(1, device=DEVICE).expand_as(inputs[0]), 2e-5)


@needs_triton
def test_kernels_repeat_exactly_and_keep_no_history():
    batch, length, channels, state = 2, 12, 64, 16
    inputs, sizes = make_inputs(batch, length, channels, state), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.is_floating_point():
                sizes.append(out.numel())
            return out

    with Watch():
        first, second = (
            results(lambda *x: selective_scan(*x, "triton"), inputs, inputs[0]) for _ in range(2)
        )
    assert all(map(torch.equal, first, second))
    assert max(sizes) == batch * channels * state  # dA's partial sums


@needs_triton
def test_kernels_compile_for_ampere_and_hopper(tmp_path):
    env = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    env |= {"PYTHONPATH": str(ROOT), "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, ROOT / "tests/compile_kernels.py"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" compiled") == 3 * 4 * 2


def test_auto_is_the_loop_on_a_cpu():
    assert ssm_scan.choose_backend(torch.device("cpu")) == "torch"


@pytest.mark.parametrize("wrong", range(6))
def test_a_wrong_shape_is_refused(wrong):
    inputs = make_inputs(2, 3, 4, 5)
    inputs[wrong] = inputs[wrong][..., 1:]
    with pytest.raises(ValueError, match="expected u and delta"):
        selective_scan(*inputs)


@needs_triton
def test_the_kernels_refuse_a_state_past_their_limit():
    with pytest.raises(ValueError, match="at most 256"):
        selective_scan(*make_inputs(1, 1, 1, 257), backend="triton")
