"""CLIP's two towers and its tokenizer, read straight from a safetensors file.

    model = load("folder/or/file.safetensors")      # open_clip's or transformers' key layout
    text = model.encode_text(model.tokenize(["a photo of a cat."])).final
    image = model.encode_image(pixels).final        # pixels normalised with model.mean and model.std

Shapes: b batch, n tokens, w a tower's width, l layers, e the embedding that the towers share.
"""

import gzip
import html
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "quick_gelu": lambda x: F.silu(1.702 * x).div_(1.702),  # x sigmoid(1.702 x), in fewer passes
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


class Features(NamedTuple):
    final: Tensor  # (b, e), not normalised
    layers: Tensor  # (b, l, e): each block's output through the tower's final norm, pooling and projection


class Prefix(NamedTuple):
    """Images part of the way up the vision tower."""

    hidden: Tensor  # (b, n, w)
    layers: Tensor  # (b, blocks passed, e)


@dataclass(frozen=True)
class Shape:
    width: int
    depth: int
    heads: int
    hidden: int  # the MLP's width
    activation: str
    eps: float = 1e-5


class Attention(nn.Module):
    def __init__(self, shape: Shape, causal: bool = False) -> None:
        super().__init__()
        self.heads = shape.heads
        self.causal = causal
        self.q, self.k, self.v, self.out = (nn.Linear(shape.width, shape.width) for _ in range(4))

    def split(self, x: Tensor) -> list[Tensor]:
        """q, k and v, each (b, heads, n, w / heads)."""
        return [f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2)
        )

    def forward(self, x: Tensor, only: slice = slice(None)) -> Tensor:
        q, k, v = self.split(x)
        return self.attend(q[:, :, only], k, v)


class MLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.fc1 = nn.Linear(shape.width, shape.hidden)
        self.fc2 = nn.Linear(shape.hidden, shape.width)
        self.activation = ACTIVATIONS[shape.activation]

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))


class Block(nn.Module):
    def __init__(self, shape: Shape, causal: bool) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(shape.width, shape.eps)
        self.attn = Attention(shape, causal)
        self.norm2 = nn.LayerNorm(shape.width, shape.eps)
        self.mlp = MLP(shape)

    def forward(self, x: Tensor, only: slice | None = None) -> Tensor:
        """With `only`, just those tokens come out. Not for causal attention."""
        x = x + self.attn(self.norm1(x)) if only is None else x[:, only] + self.attn(self.norm1(x), only)
        return x + self.mlp(self.norm2(x))


class Tower(nn.Module):
    """Positions, blocks and a final norm. Any of `blocks` can be wrapped or replaced from outside."""

    pooled: slice | None = None  # the tokens that the pooling reads, if not all

    def __init__(self, shape: Shape, length: int, causal: bool = False) -> None:
        super().__init__()
        self.shape = shape
        self.positions = nn.Parameter(torch.zeros(length, shape.width))
        self.blocks = nn.ModuleList(Block(shape, causal) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(shape.width, shape.eps)

    def forward(self, x: Tensor, pool: Callable[[Tensor], Tensor], layers: bool, start: int = 0) -> Features:
        *lower, last = list(self.blocks)[start:]
        tokens = []
        for block in lower:
            x = block(x)
            if layers:
                tokens.append(pool(x))
        # In training, where time counts, make only the tokens that `pool` reads. last(x) gives the same.
        x = last(x, self.pooled) if self.training and self.untouched(last) else last(x)
        tokens.append(pool(x))
        return Features(tokens[-1], torch.stack(tokens, 1))

    def untouched(self, block: nn.Module) -> bool:
        """False if a user has replaced or hooked `block` or the pooling, which may then need every token."""
        replaced = type(block) is not Block or type(block.attn) is not Attention or "pool" in vars(self)
        hooked = any(part._forward_hooks or part._forward_pre_hooks for part in block.modules())
        return not replaced and not hooked


class Patches(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        """Never in 16 bits, where this one layer would add more error than all of the blocks together."""
        with torch.autocast("cpu" if input.is_meta else input.device.type, enabled=False):
            x = input.to(self.weight.dtype)
            return self.as_product(x) if x.is_cuda else super().forward(x)

    def as_product(self, x: Tensor) -> Tensor:
        """The same convolution. A GPU would round a convolution's inputs to TF32, but not a product's."""
        side = self.stride[0]
        patches = x.unfold(2, side, side).unfold(3, side, side)  # (b, 3, rows, columns, side, side)
        y = torch.einsum("bcyxij,wcij->bwyx", patches, self.weight)
        return y if self.bias is None else y + self.bias[:, None, None]


class VisionTower(Tower):
    def __init__(self, shape: Shape, length: int, patch: int, embed_dim: int) -> None:
        super().__init__(shape, length)
        self.image_size = patch * math.isqrt(length - 1)
        self.patches = Patches(3, shape.width, patch, patch, bias=False)
        self.class_token = nn.Parameter(torch.zeros(shape.width))
        self.pre_norm = nn.LayerNorm(shape.width, shape.eps)
        self.projection = nn.Linear(shape.width, embed_dim, bias=False)

    def embed(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)  # (b, n - 1, w)
        return self.pre_norm(torch.cat([self.class_token.expand(len(x), 1, -1), x], 1) + self.positions)

    def pool(self, x: Tensor) -> Tensor:
        return self.projection(self.norm(x[:, 0]))


class TextTower(Tower):
    def __init__(
        self, shape: Shape, length: int, vocabulary: int, embed_dim: int, causal: bool = True
    ) -> None:
        super().__init__(shape, length, causal)
        self.words = nn.Embedding.from_pretrained(torch.zeros(vocabulary, shape.width))
        self.projection = nn.Linear(shape.width, embed_dim, bias=False)

    def pad(self, rows: list[list[int]]) -> list[list[int]]:
        """To the longest row only: under a causal mask, what follows the end token changes nothing."""
        longest = max(map(len, rows), default=0)
        return [row + [0] * (longest - len(row)) for row in rows]

    def pool(self, x: Tensor, ids: Tensor) -> Tensor:
        end = ids.argmax(1)  # the end token has the largest id
        return self.projection(self.norm(x[torch.arange(len(x), device=x.device), end]))


class CLIP(nn.Module):
    """The interface of every backbone. With `layers=False`, `Features.layers` holds only the last layer."""

    mean: tuple[float, ...] = (0.48145466, 0.4578275, 0.40821073)
    std: tuple[float, ...] = (0.26862954, 0.26130258, 0.27577711)

    def __init__(self, vision: Any, text: TextTower, tokenizer: Callable[[str], list[int]]) -> None:
        super().__init__()
        self.vision = vision
        self.text = text
        self.tokenizer = tokenizer
        self.image_size: int = vision.image_size
        self.embed_dim = text.projection.out_features

    @property
    def device(self) -> torch.device:
        return self.text.positions.device

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        context = len(self.text.positions)
        rows = []
        for text in texts:
            if len(text) > 20 * context or len(row := self.tokenizer(text)) > context:
                raise ValueError(f"the prompt {text[:80]!r} does not fit the model's {context} tokens")
            if max(row) >= self.text.words.num_embeddings:
                raise ValueError("the checkpoint's vocabulary is smaller than its tokenizer's")
            rows.append(row)
        return torch.tensor(self.text.pad(rows), device=self.device)  # (b, n)

    def encode_text(self, ids: Tensor, embeddings: Tensor | None = None, layers: bool = True) -> Features:
        """`embeddings` (b, n, w) stand in for the ids' own; the ids then only mark the end token."""
        x = self.text.words(ids) if embeddings is None else embeddings
        return self.text(x + self.text.positions[: x.shape[1]], partial(self.text.pool, ids=ids), layers)

    def prefix(self, images: Tensor, depth: int = 0) -> Prefix:
        """Run the lowest `depth` vision blocks. While they are frozen, once per image is enough."""
        x = self.vision.embed(images)
        tokens = [x.new_empty(len(x), 0, self.embed_dim)]
        for block in list(self.vision.blocks)[:depth]:
            x = block(x)
            tokens.append(self.vision.pool(x)[:, None])
        return Prefix(x, torch.cat(tokens, 1))

    def encode_image(self, images: Tensor | Prefix, layers: bool = True) -> Features:
        x, below = images if isinstance(images, Prefix) else self.prefix(images)
        if below.shape[1] == len(self.vision.blocks):
            return Features(below[:, -1], below if layers else below[:, -1:])
        final, above = self.vision(x, self.vision.pool, layers, start=below.shape[1])
        return Features(final, torch.cat([below, above], 1) if layers else above)


# ---- Tokenizer ----

# What OpenAI's tokenizer repairs with ftfy: quotes, ligatures, widths and controls. Not wrong encodings.
LIGATURES = [0x132, 0x133, *range(0x1C4, 0x1CD), *range(0x1F1, 0x1F4), *range(0xFB00, 0xFB07)]
REPAIRS = {
    **{c: unicodedata.normalize("NFKC", chr(c)) for c in [*LIGATURES, *range(0xFF01, 0xFFF0)]},
    **dict.fromkeys([0x2BC, *range(0x2018, 0x201C)], "'"),
    **dict.fromkeys(range(0x201C, 0x2020), '"'),
    **dict.fromkeys([*range(9), 0xB, *range(0xE, 0x20), 0x7F, 0xFEFF], ""),
}


def merge_pairs(symbols: list[str], ranks: dict[tuple[str, ...], int]) -> list[str]:
    """Byte-pair encoding: join the best-ranked neighbours, leftmost first, until no pair has a rank."""
    while ranked := [(ranks[pair], i) for i, pair in enumerate(pairwise(symbols)) if pair in ranks]:
        i = min(ranked)[1]
        symbols[i : i + 2] = [symbols[i] + symbols[i + 1]]
    return symbols


class Tokenizer:
    """Text to ids, with the start and end tokens. `merges` is CLIP's merges.txt, gzipped or not."""

    def __init__(self, merges: Path) -> None:
        self.merges = merges
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        self.symbols = {b: chr(b) for b in printable} | {b: chr(256 + i) for i, b in enumerate(others)}

    @cached_property
    def ranks(self) -> dict[tuple[str, ...], int]:
        data = self.merges.read_bytes()
        lines = (gzip.decompress(data) if self.merges.suffix == ".gz" else data).decode().splitlines()
        return {tuple(line.split()): rank for rank, line in enumerate(lines[1:48895])}  # line 0 is a header

    @cached_property
    def ids(self) -> dict[str, int]:
        singles = list(self.symbols.values())
        words = [*singles, *(s + "</w>" for s in singles), *map("".join, self.ranks)]
        return {word: i for i, word in enumerate(words)}

    def __call__(self, text: str) -> list[int]:
        text = unicodedata.normalize("NFC", html.unescape(html.unescape(text)).translate(REPAIRS)).lower()
        # `re` has no \p{L} or \p{N}, so match on a copy in which other letters read L and numbers N.
        kinds = "".join(
            kind if (kind := unicodedata.category(c)[0]) in "LN" and c not in "strevmld" else c for c in text
        )
        ids = []
        for piece in re.finditer(r"'(?:s|t|re|ve|m|ll|d)|[La-z]+|N|[^\sLNa-z]+", kinds):
            symbols = [self.symbols[byte] for byte in text[piece.start() : piece.end()].encode()]
            symbols[-1] += "</w>"
            ids += [self.ids[word] for word in merge_pairs(symbols, self.ranks)]
        return [len(self.ids), *ids, len(self.ids) + 1]


# ---- Checkpoints ----

NAMES = [  # ours, open_clip's, transformers'
    ("vision.patches", "visual.conv1", "vision_model.embeddings.patch_embedding"),
    ("vision.class_token", "visual.class_embedding", "vision_model.embeddings.class_embedding"),
    ("vision.positions", "visual.positional_embedding", "vision_model.embeddings.position_embedding.weight"),
    ("vision.pre_norm", "visual.ln_pre", "vision_model.pre_layrnorm"),  # sic
    ("vision.blocks", "visual.transformer.resblocks", "vision_model.encoder.layers"),
    ("vision.norm", "visual.ln_post", "vision_model.post_layernorm"),
    ("vision.projection.weight", "visual.proj", "visual_projection.weight"),
    ("text.words", "token_embedding", "text_model.embeddings.token_embedding"),
    ("text.positions", "positional_embedding", "text_model.embeddings.position_embedding.weight"),
    ("text.blocks", "transformer.resblocks", "text_model.encoder.layers"),
    ("text.norm", "ln_final", "text_model.final_layer_norm"),
    ("text.projection.weight", "text_projection", "text_projection.weight"),
    ("norm1", "ln_1", "layer_norm1"),
    ("norm2", "ln_2", "layer_norm2"),
    *((f"attn.{x}", f"attn.{x}_proj", f"self_attn.{x}_proj") for x in ("q", "k", "v", "out")),
    ("mlp.fc1", "mlp.c_fc", "mlp.fc1"),
    ("mlp.fc2", "mlp.c_proj", "mlp.fc2"),
]
UNUSED = ("logit_scale", "logit_bias", "position_ids", "input_resolution", "context_length", "vocab_size")
HEADS_OF_64 = (
    64,
    192,
    384,
    512,
    640,
    768,
    1024,
)  # the widths whose heads need no config. ViT-H's are 80 wide.


def find_weights(path: str | Path) -> Path:
    path = Path(path)
    # timm's folders can hold both files; their model.safetensors is the image tower alone.
    files = [path, path / "open_clip_model.safetensors", path / "model.safetensors"]
    others = list(path.glob("*.safetensors"))
    for file in files + (others if len(others) == 1 else []):
        if file.is_file():
            return file
    raise FileNotFoundError(f"found no open_clip_model.safetensors or model.safetensors at {path}")


def read_weights(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except SafetensorError as error:
        raise ValueError(
            f"{file} is not a whole safetensors file; .bin and .pt are not read ({error})"
        ) from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file} is not a valid JSON object: {error}") from None


def rename(weights: dict[str, Tensor], names: Iterable[tuple[str, str]]) -> dict[str, Tensor]:
    """Apply (ours, theirs) pairs to the keys, split fused q, k and v, and cast to float32."""
    state: dict[str, Tensor] = {}
    for key, tensor in weights.items():
        if "in_proj_" in key:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            state |= {key.replace("in_proj_", f"{x}_proj."): part for x, part in parts}
        elif not key.endswith(UNUSED):  # open_clip stores the two projections transposed
            state[key] = tensor.T if key in ("visual.proj", "text_projection") else tensor
    for ours, theirs in names:
        state = {f".{k}.".replace(f".{theirs}.", f".{ours}.")[1:-1]: v for k, v in state.items()}
    return {key: tensor.float().contiguous() for key, tensor in state.items()}


def read_shape(state: dict[str, Tensor], tower: str, options: dict[str, Any]) -> Shape:
    """Sizes come from the tensors, and what no tensor shows from `options`, in transformers' words."""
    hidden, width = state[f"{tower}.blocks.0.mlp.fc1.weight"].shape
    depth = len({key.split(".")[2] for key in state if key.startswith(f"{tower}.blocks.")})
    head_width = options.get("head_width", 64 if width in HEADS_OF_64 else None)
    heads = options.get("num_attention_heads") or (head_width and width // head_width)
    if not heads or width % heads:
        raise ValueError(
            f"cannot tell the {tower} tower's number of heads: put its config beside the weights"
        )
    if (activation := options.get("hidden_act")) not in ACTIVATIONS:
        raise ValueError(
            f"no config beside the weights names a known activation (got {activation}): "
            "pass --activation quick_gelu for OpenAI's weights, or gelu for most others"
        )
    return Shape(width, depth, heads, hidden, activation, options.get("layer_norm_eps", 1e-5))


def read_sizes(state: dict[str, Tensor]) -> tuple[int, int, int, int, int]:
    """The image's tokens, a patch's side, the text's context, the vocabulary and the shared embedding."""
    keys = ("vision.positions", "text.positions", "text.words.weight", "text.projection.weight")
    tokens, context, words, embed_dim = (len(state[key]) for key in keys)
    return tokens, state["vision.patches.weight"].shape[-1], context, words, embed_dim


def read_options(folder: Path, open_clip: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each tower's options from the config in `folder`, over the defaults of the library that wrote it."""
    for library in (open_clip, not open_clip):  # the other library's config serves too
        file = folder / ("open_clip_config.json" if library else "config.json")
        config = read_json(file) if file.is_file() else {}
        if file.is_file() and (library == open_clip or config.keys() & {"model_cfg", "vision_config"}):
            break
    else:
        return {}, {}
    if library:
        config = config.get("model_cfg", config)
        shared = {"hidden_act": "quick_gelu" if config.get("quick_gelu") else "gelu"}
        text_heads = {"num_attention_heads": config.get("text_cfg", {}).get("heads", 8)}
        return shared | {"head_width": 64} | config.get("vision_cfg", {}), shared | text_heads
    vision, text = (
        {"hidden_act": "quick_gelu", "num_attention_heads": heads}
        | (config.get(f"{tower}_config_dict") or config.get(f"{tower}_config") or {})
        for tower, heads in (("vision", 12), ("text", 8))
    )
    return vision, text


def assemble(build: Callable[[], CLIP], state: dict[str, Tensor], file: Path) -> CLIP:
    """Build a model without allocating, give it `state`, and freeze it."""
    try:
        with torch.device("meta"):
            model = build()
        model.load_state_dict(state, assign=True)
    except (KeyError, RuntimeError) as error:
        detail = (
            f"no tensor for {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        )
        raise ValueError(f"{file} is not a two-tower ViT checkpoint of a known layout: {detail}") from None
    return model.requires_grad_(False).eval()


def load(
    path: str | Path,
    activation: str | None = None,
    merges: str | Path | None = None,
    heads: Sequence[int] = (),
) -> CLIP:
    """A frozen CLIP from a file or folder. `merges` defaults to the merges.txt beside the weights."""
    file = find_weights(path)
    weights = read_weights(file)
    open_clip = "positional_embedding" in weights
    state = rename(weights, [(row[0], row[1 if open_clip else 2]) for row in NAMES])
    given = {"hidden_act": activation} if activation else {}
    vision, text = (options | given for options in read_options(file.parent, open_clip))
    if heads:
        vision["num_attention_heads"], text["num_attention_heads"] = heads

    def build() -> CLIP:
        tokens, patch, context, words, embed_dim = read_sizes(state)
        return CLIP(
            VisionTower(read_shape(state, "vision", vision), tokens, patch, embed_dim),
            TextTower(read_shape(state, "text", text), context, words, embed_dim),
            Tokenizer(Path(merges or file.parent / "merges.txt")),
        )

    model = assemble(build, state, file)
    model.vision.pooled = slice(0, 1)  # the class token
    return model
