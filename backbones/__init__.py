"""From a name, a folder or a file to a frozen model."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

import clip
from backbones import siglip2
from harness.download import DownloadError, HubFile

MERGES = Path(__file__).with_name("clip_merges.txt.gz")


class Pretrained(NamedTuple):
    weights: HubFile
    activation: str
    tokenizer: HubFile | None = None


def openai(vit: str, commit: str, size: int, sha256: str) -> Pretrained:
    weights = HubFile(f"timm/vit_{vit}_clip_224.openai", commit, "open_clip_model.safetensors", size, sha256)
    return Pretrained(weights, "quick_gelu")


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
    ),
}
# fmt: on


def local_weights(model: str) -> Path:
    if not Path(model).exists():
        raise FileNotFoundError(f"--model {model} is no folder or file, nor one of {', '.join(MODELS)}")
    return clip.find_weights(model)


def fingerprint(model: str) -> str:
    """A hash of the weights and the files that say how to read them. A named model's needs no download."""
    if model in MODELS:
        return MODELS[model].weights.sha256
    weights = local_weights(model)
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    if all(digest.hexdigest() != named.weights.sha256 for named in MODELS.values()):
        for beside in map(weights.with_name, ("config.json", "open_clip_config.json", "tokenizer.json")):
            digest.update(beside.read_bytes() if beside.is_file() else b"")
    return digest.hexdigest()


def is_siglip(weights: Path) -> bool:
    try:
        with safe_open(weights, "pt") as file:
            return "vision_model.head.probe" in file.keys()  # noqa: SIM118 (it is no dict)
    except SafetensorError:
        return False  # clip.load says what is wrong with it


def load(model: str, activation: str | None = None) -> clip.CLIP:
    tokenizer = None
    if pretrained := MODELS.get(model):
        activation = activation or pretrained.activation
        try:
            weights = pretrained.weights.fetch()
            tokenizer = pretrained.tokenizer.fetch() if pretrained.tokenizer else None
        except DownloadError as error:
            other = "" if model == "siglip2" else ", or try another backbone with --model siglip2"
            raise DownloadError(
                f"{error}\nPut the files of {pretrained.weights.repo} in a local folder "
                f"and pass --model FOLDER{other}."
            ) from None
    else:
        weights = local_weights(model)
    if is_siglip(weights):
        return siglip2.load(weights, activation, tokenizer)
    return clip.load(weights, activation, MERGES)
