"""What the ablations put in V-T Fusion's place. Each maps two towers' (b, l, e) tokens to mu, (b, e)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vtt import Fusion, MambaBlock, cross_scan

# Which of Eq. 5's tokens are read.
BOTH, VISION, TEXT = slice(None), slice(0, None, 2), slice(1, None, 2)


class Rescanned(Fusion):
    """Table 4: only some of the tokens, or another order. With two directions, their results are averaged."""

    def __init__(
        self, width: int, depth: int, backend: str, tokens: slice = BOTH, reverse: Sequence[bool] = (False,)
    ) -> None:
        super().__init__(width, depth, backend)
        self.tokens, self.reverse = tokens, reverse
        self.positions = nn.Parameter(self.positions.detach()[tokens].clone())

    def forward(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        H = cross_scan(image_layers, text_layers)[:, self.tokens]
        return torch.stack([self.fuse(H.flip(1) if reverse else H) for reverse in self.reverse]).mean(0)


class Mean(nn.Module):
    """Table 4: nothing learnt."""

    def __init__(self, width: int, depth: int, backend: str, tokens: slice) -> None:
        super().__init__()
        self.tokens = tokens

    def forward(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        return cross_scan(image_layers, text_layers)[:, self.tokens].mean(1)


class Constant(nn.Module):
    """Our control, not the paper's: one learnt vector, whatever the image and its class."""

    def __init__(self, width: int, depth: int, backend: str) -> None:
        super().__init__()
        self.mu = nn.Parameter(torch.randn(width))

    def forward(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        return self.mu.expand(len(image_layers), -1)


class Mixer(nn.Module):
    """A residual pre-norm block, as a Mamba block is, around one of PyTorch's sequence layers."""

    def __init__(self, width: int, kind: str) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-5)
        if kind == "attention":
            self.layer: nn.Module = nn.MultiheadAttention(width, math.gcd(width, 8), batch_first=True)
        else:
            self.layer = {"rnn": nn.RNN, "lstm": nn.LSTM}[kind](width, width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        inputs = [self.norm(x)] * (3 if isinstance(self.layer, nn.MultiheadAttention) else 1)
        return x + self.layer(*inputs)[0]


class Remixed(Fusion):
    """Table 11: two such blocks in place of the two Mamba blocks."""

    def __init__(self, width: int, depth: int, backend: str, kind: str) -> None:
        super().__init__(width, depth, backend)
        self.ssm = nn.Sequential(Mixer(width, kind), Mixer(width, kind))


class Released(nn.Module):
    """The authors' released fusion. docs/method.md sets it beside the paper's."""

    def __init__(self, width: int, depth: int, backend: str) -> None:
        super().__init__()
        length, hidden = 2 * depth + 1, 1024
        self.m1 = nn.Sequential(
            nn.Linear(width, hidden),
            nn.LayerNorm([length, hidden]),
            nn.LeakyReLU(0.1),
            nn.Linear(hidden, width, bias=False),
        )
        self.m2 = nn.Linear(width, width, bias=False)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.ssm = MambaBlock(width, state=256, backend=backend, rank=256)
        del self.ssm.norm  # `mix` is the block without its norm and residual
        # 25 tokens are a 5 x 5 grid; other counts leave its last row short.
        side = math.ceil(math.sqrt(length))
        self.by_column = sorted(range(length), key=lambda i: i % side)

    def forward(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        H = torch.cat([image_layers[:, -1:], cross_scan(text_layers, image_layers)], 1)  # f, t^l, f^l, ...
        rows = self.m1(H) + self.positions
        columns = torch.stack([rows[:, i] for i in self.by_column], 1)
        scanned = self.ssm.mix(torch.cat([rows, columns, rows.flip(1), columns.flip(1)]))  # (4 b, n, e)
        # The mean over tokens follows, so the four outputs need not be put back in order to be summed.
        return self.m2(H.mean(1)) + scanned.unflatten(0, (4, -1)).sum(0).mean(1)
