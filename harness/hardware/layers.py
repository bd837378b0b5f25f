"""A faster step on a CPU, applied from outside. In float32 no value changes."""

import ctypes
import math
import platform

import torch
from torch import Tensor, nn

import lora


class Dropout(nn.Dropout):
    """PyTorch's CPU dropout draws and tests one value at a time. This draws the bits in bulk."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and x.is_cpu):
            return super().forward(x)
        if torch.is_autocast_enabled("cpu"):  # four values from each 64-bit word
            words = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
            keep = words.view(torch.int16)[: x.numel()].view(x.shape) >= int(self.p * 2**16) - 2**15
        else:  # PyTorch's own mask, which takes 53 bits of a word for each value
            words = torch.empty_like(x, dtype=torch.int64).random_()
            keep = words.bitwise_and_(2**53 - 1) < math.ceil((1 - self.p) * 2**53)
        return (x * keep.view(torch.uint8)).mul_(1 / x.new_tensor(1 - self.p))


def keep_freed_memory() -> None:
    """glibc returns large tensors to the system, so every step pays again for their page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX: take all memory from the heap
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never shrink the heap


def speed_up(model: nn.Module) -> None:
    keep_freed_memory()
    for adapter in lora.adapters(model).values():
        if type(adapter.dropout) is nn.Dropout:
            adapter.dropout = Dropout(adapter.dropout.p).train(adapter.dropout.training)
