"""From a name, a folder or a file to a frozen model."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

import clip
from backbones import config, pe_core, resnet, siglip2
from plumbing.download import DownloadError, Untrusted
from plumbing.hub import HubFile

MERGES = Path(__file__).with_name("clip_merges.txt.gz")
OPEN_CLIP = "open_clip_model.safetensors"
Loader = Callable[[Path, str | None, Path], clip.CLIP]
# A tensor that only this family has: its loader, from (weights, activation, the tokenizer's file).
FAMILIES: dict[str, Loader] = {
    "vision_model.head.probe": siglip2.load,
    "visual.trunk.attn_pool.latent": pe_core.load,
    "visual.attnpool.c_proj.weight": resnet.load,
}
OUR_LOADERS = (clip.load, *FAMILIES.values())  # a loader that a user adds checks its own files
PREFIXED = re.compile(
    r"(.+\.)(visual\.(conv1\.weight|trunk\.pos_embed)|vision_model\.post_layernorm\.weight)"
)
CLASSIFIERS = {"adapter_model.safetensors": "adapter_config.json", "probe.safetensors": "probe.json"}
ROUNDING = 0.005  # of a mean or deviation that is given to two places
RESNETS = ("clip-rn50", "clip-rn101")


class Pretrained(NamedTuple):
    weights: HubFile
    activation: str
    tokenizer: HubFile | None = None
    in_transformers: str | None = None  # the same weights, for peft to load an adapter onto
    loader: Loader | None = None  # if given, a finished run is known without the download


def openai(vit: str, commit: str, size: int, sha256: str) -> Pretrained:
    weights = HubFile(f"timm/vit_{vit}_clip_224.openai", commit, OPEN_CLIP, size, sha256)
    return Pretrained(weights, "quick_gelu", None, f"openai/clip-vit-{vit.replace('_', '-')}", clip.load)


SIGLIP2 = ("google/siglip2-base-patch16-224", "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2")
# fmt: off
MODELS = {
    "clip": openai("base_patch16", "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d", 598_516_980,
                   "4b8699299b1e8997753c64b052ba32031449d5d853f55a039148560ee02b820f"),
    "clip-b32": openai("base_patch32", "a6f597a30f7b82c51704746581f9a4e41421e878", 605_143_284,
                       "e6d1bd7789aa45192b3bf90570a789b478bae1b74ebcce7eddd908e83a2b7c31"),
    "clip-l14": openai("large_patch14", "18d0535469bb561bf468d76c1d73aa35156c922b", 1_710_517_724,
                       "9ce2e8a8ebfff3793d7d375ad6d3c35cb9aebf3de7ace0fc7308accab7cd207e"),
    "siglip2": Pretrained(
        HubFile(*SIGLIP2, "model.safetensors", 1_500_800_904,
                "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b"),
        "gelu_pytorch_tanh",
        HubFile(*SIGLIP2, "tokenizer.json", 34_363_039,
                "cb9140fae3ac5122c972d37adf83e1248471a38147ad76f8215c8872c6fd8322"),
        SIGLIP2[0], siglip2.load,
    ),
    "pe-core": Pretrained(
        HubFile("timm/PE-Core-B-16", "0038414f37721c5eafc1a5e0da802d291c909de3", OPEN_CLIP, None, None),
        "gelu",
    ),
    "clip-rn50": Pretrained(
        HubFile("timm/resnet50_clip.openai", "ec3d92cf63a5f9d591f0d611b736895966c73076", OPEN_CLIP,
                408_291_932, "da0baa37fb2211eee5729ab69ed587eb10d48f5b7076ceeed01552fc3d4cb4ee"),
        "quick_gelu", loader=resnet.load,
    ),
    "clip-rn101": Pretrained(
        HubFile("timm/resnet101_clip.openai", "main", OPEN_CLIP, None, None), "quick_gelu"
    ),
}
# fmt: on


def local_weights(model: str) -> Path:
    model = os.path.expanduser(model)
    if not Path(model).exists():
        raise FileNotFoundError(f"--model {model} is no folder or file, nor one of {', '.join(MODELS)}")
    folder = Path(model) if Path(model).is_dir() else Path(model).parent
    alone = not (folder / "model.safetensors").is_file() or Path(model).name in CLASSIFIERS
    for name, card in CLASSIFIERS.items():
        if alone and (folder / card).is_file() and (Path(model) == folder or Path(model).name == name):
            raise ValueError(
                f"--model {model} is a saved classifier, not a backbone: give it to predict.py as --adapter, "
                "or use the merged folder that --merge writes"
            )
    try:
        weights = clip.find_weights(model)
        if not re.search(r"-\d+-of-(?!0*1\.)\d+\.safetensors$", weights.name):  # one of several shards
            return weights
    except FileNotFoundError:
        if pickles := [x.name for x in folder.iterdir() if x.suffix in (".bin", ".pt", ".pth", ".ckpt")]:
            raise ValueError(
                f"{folder} has only {pickles[0]}, a pickle, which is not read: load it with its own library "
                "and save it as safetensors"
            ) from None
        if not any(folder.glob("*-of-*.safetensors")):
            raise
    raise ValueError(
        f"the weights in {folder} are split into shards: load them with transformers, and save one file "
        'with save_pretrained(..., max_shard_size="100GB")'
    )


def fetch(model: str, file: HubFile) -> Path:
    try:
        return file.fetch()
    except DownloadError as error:
        same = model == "siglip2" or isinstance(error, Untrusted)
        other = "" if same else ", or try another backbone with --model siglip2"
        raise DownloadError(
            f"{error}\nPut the files of {file.repo} in a local folder and pass --model FOLDER{other}."
        ) from None


def digest(weights: Path) -> "hashlib._Hash":
    with weights.open("rb") as file:
        return hashlib.file_digest(file, "sha256")


def weights_hash(model: str) -> str:
    """A pinned model's needs no download."""
    if named := MODELS.get(model):
        return named.weights.sha256 or digest(fetch(model, named.weights)).hexdigest()
    return digest(local_weights(model)).hexdigest()


@contextmanager
def plain_config_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"a config in {folder} has a value of the wrong kind: {error}") from None


def unusual_statistics(weights: Path, tolerance: float) -> tuple[Any, ...] | None:
    """The mean and deviation that the files beside `weights` state, if they are not the family's."""
    families: dict[Any, type[clip.CLIP]] = {siglip2.load: siglip2.SigLIP2, pe_core.load: pe_core.PECore}
    family = families.get(find_loader(weights), clip.CLIP)
    with plain_config_errors(weights.parent):
        mean, std = config.statistics(weights.parent, family)
    gap = max(abs(a - b) for a, b in zip(mean + std, family.mean + family.std, strict=True))
    return (mean, std) if gap > tolerance else None


def fingerprint(model: str, tolerance: float = 0) -> str:
    """A hash of the weights and the files that say how to read them."""
    if model in MODELS:
        return weights_hash(model)
    found = digest(weights := local_weights(model))
    if all(found.hexdigest() != named.weights.sha256 for named in MODELS.values()):
        for beside in map(weights.with_name, ("config.json", "open_clip_config.json", "tokenizer.json")):
            found.update(beside.read_bytes() if beside.is_file() else b"")
        if stated := unusual_statistics(weights, tolerance):
            found.update(repr(stated).encode())
    return found.hexdigest()


def fingerprints(model: str) -> list[str]:
    """`fingerprint`, and if the stated statistics are the family's but rounded, that of the exact ones."""
    weights = None if model in MODELS else local_weights(model)
    if weights and unusual_statistics(weights, 0) and not unusual_statistics(weights, ROUNDING):
        return [fingerprint(model), fingerprint(model, ROUNDING)]
    return [fingerprint(model)]


def has_tensor(weights: Path, key: str) -> bool:
    try:
        with safe_open(weights, "pt") as file:
            return key in file.keys()  # noqa: SIM118 (it is no dict)
    except SafetensorError:
        return False  # clip.load says what is wrong with it


def find_loader(weights: Path) -> Loader:
    """Of several that fit, the last to be added."""
    return next((load for key, load in reversed(FAMILIES.items()) if has_tensor(weights, key)), clip.load)


def loader_of(model: str) -> Loader:
    if named := MODELS.get(model):
        return named.loader or find_loader(fetch(model, named.weights))
    return find_loader(local_weights(model))


def check_layout(weights: Path) -> None:
    """Name the kinds of file that look like one of ours, and are not."""
    with suppress(SafetensorError), safe_open(weights, "pt") as file:  # clip.load names a damaged file
        for key in file.keys():  # noqa: SIM118
            if wrapped := PREFIXED.fullmatch(key):
                raise ValueError(
                    f"the keys in {weights} have the prefix {wrapped[1]!r}: save them without it"
                )
            if key.endswith("patch_embedding.weight") and len(file.get_slice(key).get_shape()) == 2:
                raise ValueError(f"{weights} is a NaFlex model: take a SigLIP 2 of fixed resolution instead")


def unmapped(tensor: Tensor) -> Tensor:
    """A copy that outlives changes to the file. It keeps its alignment, which affects how products round."""
    offset = tensor.data_ptr() % 64 // tensor.element_size()
    return tensor.new_empty(offset + tensor.numel())[offset:].view(tensor.shape).copy_(tensor)


def build(model: str, activation: str | None = None, heads: tuple[int, int] | None = None) -> clip.CLIP:
    """`load`, without checking the files beside local weights. `heads` are the two towers', if known."""
    named = MODELS.get(model)
    weights = fetch(model, named.weights) if named else local_weights(model)
    activation = activation or (named.activation if named else None)
    tokenizer = fetch(model, named.tokenizer) if named and named.tokenizer else MERGES
    loader: Any = find_loader(weights)
    known = {"heads": heads} if heads and loader in (clip.load, siglip2.load) else {}
    return loader(weights, activation, tokenizer, **known)


def load(model: str, activation: str | None = None) -> clip.CLIP:
    if model in MODELS:
        if any(Path(model).glob("*.safetensors")):
            raise ValueError(
                f"--model {model} may be the folder here: pass ./{model}, or rename it to get ours"
            )
        return build(model, activation)
    weights = local_weights(model)
    if find_loader(weights) not in OUR_LOADERS:
        return build(model, activation)
    check_layout(weights)
    with plain_config_errors(weights.parent):
        built = build(model, activation)
        open_clip = not has_tensor(weights, "text_model.final_layer_norm.weight")
        config.apply(weights.parent, built, open_clip)
    for tensor in (*built.parameters(), *built.buffers()):
        tensor.data = unmapped(tensor.data)
    return built
