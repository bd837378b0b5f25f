"""What must be right on a GPU before anything is timed: the default command, and attention's gradients."""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import train
from experiments.bench.measure import agree
from experiments.bench.models import write_random
from harness import hardware
from harness.cli import answer

KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def default_command(name: str, device: torch.device, *more: str) -> None:
    """train.py as a user first runs it: eager, with the whole recipe. It downloads nothing."""
    answer(f"\nOne episode of train.py's defaults on the demo images, with random weights of {name}'s shape")
    with TemporaryDirectory() as folder:
        model = write_random(name, Path(folder, "model"))
        train.main([f"--model={model}", f"--device={device}", "--episodes=1", f"--out={folder}/out", *more])


def attention_passes(qkv: Tensor, dy: Tensor) -> list[Tensor]:
    """The output and three gradients. As in a block, q, k and v are strided views of one tensor."""
    qkv = qkv.detach().requires_grad_()  # (b, n, 3, heads, d)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    y = F.scaled_dot_product_attention(q[:, :, : dy.shape[2]], k, v)
    return [y.detach(), *torch.autograd.grad(y, qkv, dy.to(y))[0].unbind(2)]


def attention(device: torch.device, batch_size: int) -> None:
    """Each fused kernel against the math backend in float32. CLIP's last block asks with one token."""
    dtype = getattr(torch, hardware.find_precision(device))
    choices = {"PyTorch's choice": [*KERNELS, SDPBackend.MATH]} | {x.name.lower(): [x] for x in KERNELS}
    torch.manual_seed(0)
    qkv = torch.randn(batch_size, 197, 3, 12, 64, device=device, dtype=dtype)
    for queries in (1, 197):
        answer(f"\nAttention with {queries} of 197 tokens as queries, in {dtype}")
        dy = torch.randn(batch_size, 12, queries, 64, device=device, dtype=dtype)
        with sdpa_kernel(SDPBackend.MATH):
            exact = attention_passes(qkv.float(), dy)
        for name, kernels in choices.items():
            try:
                with warnings.catch_warnings(action="ignore"), sdpa_kernel(kernels):
                    found = attention_passes(qkv, dy)
            except RuntimeError as error:
                if len(kernels) > 1:
                    raise
                answer(f"{name} does not run here: {str(error).splitlines()[0]:.100}")
            else:
                agree(f"{name} against the math backend", found, exact, 0.02)
