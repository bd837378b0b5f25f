"""Compile the kernels for real cards, with no card: ssm_scan's own launches, stopped short of running."""

import torch
import triton
from triton.backends.compiler import GPUTarget

import ssm_scan


class NoCard:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton caches the target by device

    def get_current_stream(self, device):
        return 0


class CompileOnly:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        def compile(*args, **options):
            asm = self.kernel.warmup(*args, grid=grid, **options).asm
            assert asm["cubin"] and f".target sm_{capability}" in asm["ptx"]
            assert "atom." not in asm["ptx"] and "red.global" not in asm["ptx"]
            print(f"sm_{capability} {self.kernel.__name__} {args[0].dtype} {args[-5:]} compiled")

        return compile


ssm_scan.forward_kernel = CompileOnly(ssm_scan.forward_kernel)
ssm_scan.backward_kernel = CompileOnly(ssm_scan.backward_kernel)
for capability in (80, 86, 90):
    triton.runtime.driver.set_active(NoCard(capability))
    for dtype, L, K, N in [
        (torch.bfloat16, 24, 512, 16),
        (torch.float32, 25, 512, 256),
        (torch.float16, 7, 33, 5),
        (torch.float32, 1, 1, 1),
    ]:
        u, B = (torch.zeros(2, L, size, dtype=dtype, requires_grad=True) for size in (K, N))
        y = ssm_scan.TritonScan.apply(u, u.float(), torch.zeros(K, N), B, B, torch.zeros(K))
        y.sum().backward()
