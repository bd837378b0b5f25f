"""SigLIP 2 at fixed resolution, from transformers' key layout, on clip.py's blocks.

It differs from CLIP at the ends of its towers: images are pooled by attention, and text is read
both ways, always at full length, and pooled at the last position.
"""

import json
import math
import re
from pathlib import Path

import torch
from torch import Tensor, nn

import clip

NAMES = [
    *((ours, theirs) for ours, _, theirs in clip.NAMES),
    ("text.projection", "text_model.head"),
    ("vision.head", "vision_model.head"),
    ("head.norm", "head.layernorm"),
    *((f"attn.{x}", f"attention.{x}_proj") for x in ("q", "k", "v", "out")),
]
APPLIED = {"Sequence", "Lowercase", "Replace", "Split"}  # of the steps that a tokenizer.json can name


class AttentionPool(nn.Module):
    def __init__(self, shape: clip.Shape) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.zeros(1, 1, shape.width))
        self.attn = clip.Attention(shape)
        self.norm, self.mlp = nn.LayerNorm(shape.width, shape.eps), clip.MLP(shape)

    def forward(self, x: Tensor) -> Tensor:
        # With one query, k and v need not be computed for every token: fold k's matrix into the query
        # (its bias cancels in the softmax), and apply v's after averaging. VtT pools at every layer.
        attn = self.attn
        q = attn.q(self.probe).view(attn.heads, -1)  # (heads, d)
        k, v = (layer.weight.view(*q.shape, -1) for layer in (attn.k, attn.v))  # (heads, d, w)
        scores = x @ torch.einsum("hd,hdw->wh", q, k) / math.sqrt(q.shape[1])  # (b, n, heads)
        means = scores.softmax(1).transpose(1, 2) @ x  # (b, heads, w)
        x = attn.out(torch.einsum("bhw,hdw->bhd", means, v).flatten(1) + attn.v.bias)  # (b, w)
        return x + self.mlp(self.norm(x))


class VisionTower(clip.Tower):
    def __init__(self, shape: clip.Shape, length: int, patch: int) -> None:
        super().__init__(shape, length)
        self.image_size = patch * math.isqrt(length)
        self.patches = clip.Patches(3, shape.width, patch, patch)
        self.head = AttentionPool(shape)

    def embed(self, images: Tensor) -> Tensor:
        return self.patches(images).flatten(2).transpose(1, 2).contiguous() + self.positions

    def pool(self, x: Tensor) -> Tensor:
        return self.head(self.norm(x))


class TextTower(clip.TextTower):
    def __init__(self, shape: clip.Shape, length: int, vocabulary: int, embed_dim: int) -> None:
        super().__init__(shape, length, vocabulary, embed_dim, causal=False)
        self.projection = nn.Linear(shape.width, embed_dim)

    def pad(self, rows: list[list[int]]) -> list[list[int]]:
        """The model was trained to attend to its padding, so none of it can be cut or masked."""
        return [row + [0] * (len(self.positions) - len(row)) for row in rows]

    def pool(self, x: Tensor, ids: Tensor) -> Tensor:
        return self.projection(self.norm(x[:, -1]))


class SigLIP2(clip.CLIP):
    mean = std = (0.5, 0.5, 0.5)


class Tokenizer:
    """Gemma's BPE from tokenizer.json: no start token, and UTF-8 bytes for unknown characters."""

    def __init__(self, file: Path) -> None:
        self.file, config = file, clip.read_json(file)
        self.ids: dict[str, int] = config.get("model", {}).get("vocab", {})
        if not ("<eos>" in self.ids and "<0xFF>" in self.ids and config.get("added_tokens")):
            raise ValueError(f"{file} is not SigLIP 2's tokenizer; the first SigLIP is not supported")
        around = (config.get("post_processor") or {}).get("single", [])
        other = {x["SpecialToken"]["id"] for x in around if "SpecialToken" in x} - {"<eos>"}
        steps = json.dumps([config.get("normalizer"), config.get("pre_tokenizer")])
        other.update(re.findall(r'"(prepend_scheme)(?=": "(?:always|first))', steps))
        other.update(set(re.findall(r'"type": "(\w+)"', steps)) - APPLIED)
        if other:
            raise ValueError(f"{file} is not SigLIP 2's tokenizer: it also has {', '.join(sorted(other))}")
        pairs = (x.split(" ") if isinstance(x, str) else x for x in config["model"]["merges"])  # both occur
        self.ranks = {tuple(pair): rank for rank, pair in enumerate(pairs)}
        self.added = {token["content"]: token["id"] for token in config["added_tokens"]}
        self.splitter = re.compile("(" + "|".join(map(re.escape, sorted(self.added, key=len)[::-1])) + ")")

    def __call__(self, text: str) -> list[int]:
        ids = []
        for piece in self.splitter.split(text.lower()):  # trained on lower case; the file does not say so
            if piece in self.added:
                ids.append(self.added[piece])
                continue
            symbols: list[str] = []
            for c in piece.replace(" ", "▁"):
                symbols += [c] if c in self.ids else [f"<0x{byte:02X}>" for byte in c.encode()]
            ids += [self.ids[word] for word in clip.merge_pairs(symbols, self.ranks)]
        return [*ids, self.ids["<eos>"]]


def load(
    path: str | Path,
    activation: str | None = None,
    tokenizer: Path | None = None,
    heads: tuple[int, ...] = (),
) -> clip.CLIP:
    """A frozen SigLIP 2 from a file or folder. Unless given, its tokenizer is the one beside the weights."""
    file = clip.find_weights(path)
    if tokenizer is None or tokenizer.suffix == ".gz":  # CLIP's, which every loader is offered
        tokenizer = file.parent / "tokenizer.json"
    if not tokenizer.is_file():
        raise FileNotFoundError(f"SigLIP 2 needs its tokenizer.json beside the weights, in {file.parent}")
    state = clip.rename(clip.read_weights(file), NAMES)
    config = clip.read_json(file.parent / "config.json") if (file.parent / "config.json").is_file() else {}

    def shape(tower: str) -> clip.Shape:
        options = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
        if config:
            options |= {"num_attention_heads": 12} | config.get(f"{tower}_config", {})
        if heads:
            options |= {"num_attention_heads": heads[tower == "text"]}
        return clip.read_shape(state, tower, options | ({"hidden_act": activation} if activation else {}))

    def build() -> clip.CLIP:
        tokens, patch, context, words, embed_dim = clip.read_sizes(state)
        return SigLIP2(
            VisionTower(shape("vision"), tokens, patch),
            TextTower(shape("text"), context, words, embed_dim),
            Tokenizer(tokenizer),
        )

    model = clip.assemble(build, state, file)
    model.text.pooled = slice(-1, None)
    return model
