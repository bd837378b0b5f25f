"""The VtT loss (Eq. 5-14): fuse both towers' layers into one token, let the text encoder read it
in place of a class name, and pull the image's feature towards what comes out.

Shapes: b batch, l layers, e the embedding that the towers share, w the text tower's width, n tokens.
The architecture is the paper's. docs/method.md lists where the authors' release differs from it.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssm_scan import selective_scan


def cross_scan(image_layers: Tensor, text_layers: Tensor) -> Tensor:
    """Eq. 5: f^l, t^l, ..., f^1, t^1, from (b, l, e) tokens in block order.

    The paper's towers are equally deep. If not, the deeper one gives evenly spaced layers, its last included.
    """
    towers = (image_layers, text_layers)
    depth = min(x.shape[1] for x in towers)
    return torch.stack([x[:, i * x.shape[1] // depth - 1] for i in range(depth, 0, -1) for x in towers], 1)


class MambaBlock(nn.Module):
    """A residual pre-norm Mamba block (Gu and Dao, 2023) with expansion 1."""

    def __init__(
        self, width: int, state: int = 16, conv: int = 4, backend: str = "auto", rank: int = 0
    ) -> None:
        super().__init__()
        rank = rank or math.ceil(width / 16)  # delta's
        self.sizes, self.backend = [rank, state, state], backend
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.in_proj = nn.Linear(width, 2 * width, bias=False)
        self.conv = nn.Conv1d(width, width, conv, padding=conv - 1, groups=width)
        self.x_proj = nn.Linear(width, sum(self.sizes), bias=False)
        self.dt_proj = nn.Linear(rank, width)
        self.A_log = nn.Parameter(torch.arange(1.0, state + 1).log().repeat(width, 1))  # A = -(1, ..., state)
        self.D = nn.Parameter(torch.ones(width))
        self.out_proj = nn.Linear(width, width, bias=False)
        delta = torch.empty(width).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.dt_proj.bias = nn.Parameter(delta.expm1().log())  # softplus's inverse

    def mix(self, x: Tensor) -> Tensor:
        u, gate = self.in_proj(x).chunk(2, -1)  # (b, n, e) each
        u = F.silu(self.conv(u.mT)[..., : x.shape[1]].mT)  # cutting the right-hand padding makes it causal
        delta, B, C = self.x_proj(u).split(self.sizes, -1)  # "selective": all three depend on the input
        y = selective_scan(u, F.softplus(self.dt_proj(delta)), -self.A_log.exp(), B, C, self.D, self.backend)
        return self.out_proj(y * F.silu(gate))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(self.norm(x))


class Fusion(nn.Module):
    """V-T Fusion (Eq. 5-9): both towers' layer tokens to one vector, mu. `depth` is the shallower tower's."""

    def __init__(self, width: int, depth: int, backend: str = "auto") -> None:
        super().__init__()
        self.m1 = nn.Sequential(
            nn.Linear(width, width), nn.LayerNorm(width), nn.LeakyReLU(0.1), nn.Linear(width, width)
        )
        self.m2 = nn.Linear(width, width)
        self.positions = nn.Parameter(0.02 * torch.randn(2 * depth, width))
        self.ssm = nn.Sequential(*(MambaBlock(width, backend=backend) for _ in range(2)))

    def forward(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        return self.fuse(cross_scan(image_layers, text_layers))  # Eq. 5: (b, 2l, e)

    def fuse(self, H: Tensor) -> Tensor:
        mu_res = self.m2(H.mean(1))  # Eq. 6: (b, e)
        H_hat = self.m1(H) + self.positions  # Eq. 7, whose M2 is a misprint for M1
        mu_ssm = self.ssm(H_hat).mean(1)  # Eq. 8
        return mu_res + mu_ssm  # Eq. 9


def absorbing_prompt(
    template: str,
    tokenize: Callable[[list[str]], Tensor],
    embed: Callable[[Tensor], Tensor],
    encode: Callable[[Tensor, Tensor], Tensor],
) -> Callable[[Tensor], Tensor]:
    """Eq. 11-13 as a function from absorb tokens A (b, w) to A' (b, e). `encode` takes ids and embeddings."""
    ids, other = tokenize([template.replace("{}", word) for word in "xy"])  # Eq. 11: (n,) each
    slot = ids != other  # found, not fixed at 5: SigLIP 2 has no start token
    if not slot.is_meta and slot.sum() != 1:
        raise ValueError(f"the {{}} in the template {template!r} must stand as a word of its own")

    def absorb(A: Tensor) -> Tensor:
        prompts = torch.where(slot[:, None], A[:, None], embed(ids))  # Eq. 12: (b, n, w)
        return encode(ids.expand(len(A), -1), prompts)  # Eq. 13

    return absorb


class VtT(nn.Module):
    """Text-encoder Information Absorption (Eq. 10-14). With no `fusion`, mu is the final image feature."""

    def __init__(
        self, fusion: nn.Module | None, absorb: Callable[[Tensor], Tensor], embed_dim: int, text_width: int
    ) -> None:
        super().__init__()
        self.fusion, self.absorb = fusion, absorb
        self.m3 = nn.Linear(embed_dim, text_width)

    def absorbed(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        mu = image_layers[:, -1] if self.fusion is None else self.fusion(image_layers, text_layers)
        return self.absorb(F.relu(self.m3(mu)))  # Eq. 10, then 11-13: A' (b, e)

    def forward(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        """L_VtT, from each image's layer tokens and those of its true class's prompt."""
        A_prime, f = self.absorbed(image_layers, text_layers), image_layers[:, -1]
        return -F.cosine_similarity(A_prime.float(), f.float()).mean()  # Eq. 14; both sides get gradients
