"""The VtT loss (Eq. 5-14): fuse both towers' layers into one token, let the text encoder read it
in place of a class name, and pull the image's feature towards what comes out.

A layer token is one block's output, passed through its tower's own final norm, pooling and projection, as the
last block's is to give the feature. So the last layer token is the final feature. For transformers' CLIP:

    hidden = model.vision_model(pixels, output_hidden_states=True).hidden_states[1:]  # a block each
    tokens = [model.visual_projection(model.vision_model.post_layernorm(x[:, 0])) for x in hidden]
    image_layers = torch.stack(tokens, 1)  # (b, l, e)

Shapes: b batch, l layers, e the embedding that the towers share, w the text tower's width, n tokens.
The equations are the paper's. The layer token and the layout of M1 follow the authors' code, and the
SSM's sizes are Mamba's usual ones, since the paper gives none of these.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    from ssm_scan import selective_scan
else:  # copied into a package, beside ssm_scan.py
    from .ssm_scan import selective_scan


def cross_scan(image_layers: Tensor, text_layers: Tensor) -> Tensor:
    """Eq. 5: f^l, t^l, ..., f^1, t^1, from (b, l, e) tokens in block order.

    The paper's towers are equally deep. If not, the deeper one gives evenly spaced layers, its last included.
    """
    depth = min(image_layers.shape[1], text_layers.shape[1])
    f = evenly_spaced(image_layers, depth).flip(1)  # f^l, ..., f^1
    t = evenly_spaced(text_layers, depth).flip(1)  # t^l, ..., t^1
    return torch.stack([f, t], 2).flatten(1, 2)  # interleaved: (b, 2l, e)


def evenly_spaced(layers: Tensor, count: int) -> Tensor:
    depth = layers.shape[1]
    if depth == count:
        return layers
    return torch.stack([layers[:, i * depth // count - 1] for i in range(1, count + 1)], 1)


def check_layers(image: Tensor, text: Tensor, width: int) -> None:
    if not (
        image.ndim == text.ndim == 3 and len(image) == len(text) and image.shape[2] == text.shape[2] == width
    ):
        raise ValueError(
            f"expected image and text layer tokens of shape (batch, layers, {width}), with each image's own "
            f"class as its text; got {tuple(image.shape)} and {tuple(text.shape)}"
        )


class MambaBlock(nn.Module):
    """A residual pre-norm Mamba block (Gu and Dao, 2023) with expansion 1."""

    def __init__(
        self, width: int, state: int = 16, conv: int = 4, backend: str = "auto", rank: int = 0
    ) -> None:
        super().__init__()
        rank = rank or math.ceil(width / 16)  # delta's
        self.sizes = [rank, state, state]
        self.backend = backend  # the scan's: auto, triton or torch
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
        self.m2 = nn.Linear(width, width)  # Eq. 6's "MLP" is one layer, as in the authors' code
        self.positions = nn.Parameter(0.02 * torch.randn(2 * depth, width))
        self.ssm = nn.Sequential(*(MambaBlock(width, backend=backend) for _ in range(2)))

    def forward(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        check_layers(image_layers, text_layers, self.m2.in_features)
        H = cross_scan(image_layers, text_layers)  # Eq. 5: (b, 2l, e)
        if H.shape[1] != len(self.positions):
            raise ValueError(
                f"expected {len(self.positions) // 2} layers in the shallower tower, got {H.shape[1] // 2}"
            )
        return self.fuse(H)

    def fuse(self, H: Tensor) -> Tensor:
        mu_res = self.m2(H.mean(1))  # Eq. 6: (b, e)
        H_hat = self.m1(H) + self.positions  # Eq. 7, whose M2 is a misprint for M1
        mu_ssm = self.ssm(H_hat).mean(1)  # Eq. 8
        return mu_res + mu_ssm  # Eq. 9


def find_slot(template: str, tokenize: Callable[[list[str]], Tensor]) -> tuple[Tensor, Tensor]:
    """Eq. 11's ids, and a mask of the class name's place: where the prompts for "x" and "y" differ."""
    ids, other = tokenize([template.replace("{}", word) for word in "xy"])  # (n,) each
    return ids, ids != other


def absorbing_prompt(
    template: str,
    tokenize: Callable[[list[str]], Tensor],
    embed: Callable[[Tensor], Tensor],
    encode: Callable[[Tensor, Tensor], Tensor],
) -> Callable[[Tensor], Tensor]:
    """Eq. 11-13 as a function from absorb tokens A (b, w) to A' (b, e).

    `embed` gives the ids' word embeddings. `encode(ids, embeddings)` runs the text tower on such embeddings.
    """
    ids, slot = find_slot(template, tokenize)  # Eq. 11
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
        self.fusion = fusion
        self.absorb = absorb
        self.m3 = nn.Linear(embed_dim, text_width)

    def absorbed(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        if self.fusion is None:  # then the text is not used, so only the image's tokens are checked
            check_layers(image_layers, image_layers, self.m3.in_features)
        mu = image_layers[:, -1] if self.fusion is None else self.fusion(image_layers, text_layers)  # Eq. 5-9
        A = F.relu(self.m3(mu))  # Eq. 10: the absorb token, (b, w)
        return self.absorb(A)  # Eq. 11-13: A', (b, e)

    def forward(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        """L_VtT, from each image's layer tokens and those of its true class's prompt."""
        A_prime = self.absorbed(image_layers, text_layers)
        f = image_layers[:, -1]
        return -F.cosine_similarity(A_prime.float(), f.float()).mean()  # Eq. 14; both sides get gradients
