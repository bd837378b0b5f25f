"""A saved classifier's folder. An adapter is PEFT's two files, our vtt.json, and perhaps a merged model."""

import math
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save

import backbones
import clip
import lora
from backbones import config as backbone_config
from backbones import export
from own_images import seen
from plumbing.files import LITTER, atomic, filled, write_json
from train import Config

FORMAT = 1
CARD, CONFIG, WEIGHTS = "vtt.json", "adapter_config.json", "adapter_model.safetensors"
PROBE_CARD, PROBE_WEIGHTS = "probe.json", "probe.safetensors"
SHAPES = "backbone.json"  # what the backbone's tensors do not show; an adapter may lack it
REPORT = "report.txt"
MERGED = ["model.safetensors", "config.json", "preprocessor_config.json", "merges.txt", "vocab.json"]
MERGED += ["tokenizer.json", "tokenizer_config.json"]
# PEFT's settings that change what an adapter computes, and that we lack.
PEFT_LACKED = ("use_dora", "lora_bias", "layer_replication", "alora_invocation_tokens", "modules_to_save")
PEFT_NEW_BASE = ("pissa", "olora", "corda", "loftq")  # these ways to start LoRA also change the base weights


@dataclass(frozen=True)
class Card:
    """What PEFT's files have no place for."""

    model: str  # a name, or where the weights were
    model_sha256: str
    activation: str | None
    classes: dict[str, str]  # label: the words for it
    template: str
    preprocessing: dict[str, Any]
    training: dict[str, Any]  # for the record only

    @property
    def prompts(self) -> list[str]:
        return [self.template.replace("{}", words) for words in self.classes.values()]


def preprocessing(model: clip.CLIP) -> dict[str, Any]:
    sizes = {"size": model.image_size, "resize": "bilinear, no crop"}
    return sizes | {"mean": list(model.mean), "std": list(model.std)}


def key(layer: str, matrix: str) -> str:
    return f"base_model.model.{export.their_name(layer)}.lora_{matrix}.weight"


def check_target(folder: Path, model: str, overwrite: bool) -> None:
    """Before any training: the folder can be written, and writing it destroys nothing unasked."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"--save {folder} is a file: name a new folder")
    ours = [CARD, CONFIG, WEIGHTS, SHAPES, PROBE_CARD, PROBE_WEIGHTS, REPORT, seen.FILE]
    ours += ["merged", *(f"merged/{x}" for x in MERGED)]
    for path in folder.rglob("*"):
        inside = path.relative_to(folder)
        if inside.as_posix() not in ours and not any(map(LITTER.fullmatch, inside.parts)):
            raise FileExistsError(
                f"--save {folder} holds {path.name}, no part of an adapter: name a new folder"
            )
    has_card = (folder / CARD).is_file() or (folder / PROBE_CARD).is_file()
    if filled(folder) and not has_card:
        raise FileExistsError(f"--save {folder} is in use, and has no {CARD}: name a new folder")
    if has_card and not overwrite:
        raise FileExistsError(f"{folder} already holds a classifier: pass --overwrite to replace it")
    if model not in backbones.MODELS and Path(model).resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"replacing {folder} would delete --model {model}: name a new folder")
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.resolve().parent) as beside:
        if folder.exists():
            try:  # nothing can be renamed into a mount point, and a mount point cannot be replaced
                Path(mkdtemp(dir=beside)).rename(folder / ".trial").rmdir()
            except OSError as error:
                raise OSError(
                    f"--save {folder} cannot be replaced ({error.strerror}): name a folder inside it"
                ) from None


def new_card(model: clip.CLIP, sha256: str, config: Config, method: str, classes: dict[str, str]) -> Card:
    activations = {model.vision.shape.activation, model.text.shape.activation}
    tuning = ["tune", "steps", "batch_size", "lr", "fusion_lr", "weight_decay"]
    tuning += ["fusion", "dgso", "stop", "beta", "window"]
    training = {"method": method, "seed": config.seed, "precision": config.precision}
    return Card(
        # Not resolved: in the hub's cache a weights file is a link to a blob with no config beside it.
        model=config.model if config.model in backbones.MODELS else os.path.abspath(config.model),
        model_sha256=sha256,
        activation=activations.pop() if len(activations) == 1 else None,
        classes=classes,
        template=config.template,
        preprocessing=preprocessing(model),
        training=training | {name: getattr(config, name) for name in tuning if method != "probe"},
    )


def write_shapes(folder: Path, model: clip.CLIP) -> None:
    write_json(folder / SHAPES, {"vision": asdict(model.vision.shape), "text": asdict(model.text.shape)})


def weights_of(model: clip.CLIP) -> bytes:
    adapters = lora.adapters(model).items()
    weights = {key(name, x): getattr(one, x).detach().cpu() for name, one in adapters for x in "AB"}
    return save(weights, {"format": "pt"})


def is_written(folder: Path, model: clip.CLIP) -> bool:
    return (folder / WEIGHTS).is_file() and (folder / WEIGHTS).read_bytes() == weights_of(model)


def write(folder: Path, model: clip.CLIP, config: Config, card: Card) -> None:
    named, adapters = backbones.MODELS.get(card.model), lora.adapters(model)
    peft: dict[str, Any] = {
        "peft_type": "LORA",
        "base_model_name_or_path": named.in_transformers if named else card.model,
        "r": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": config.dropout,
        "use_rslora": True,  # PEFT's word for a scale of alpha / sqrt(r)
        "target_modules": [export.their_name(name) for name in adapters],
    }
    if type(model) in export.THEIR_CLASSES:  # for peft.AutoPeftModel
        kind, their_class = export.THEIR_CLASSES[type(model)]
        library = f"transformers.models.{kind}.modeling_{kind}"
        peft["auto_mapping"] = {"base_model_class": their_class, "parent_library": library}
    write_json(folder / CARD, {"format": FORMAT, **asdict(card)})
    write_json(folder / CONFIG, peft)
    (folder / WEIGHTS).write_bytes(weights_of(model))


def write_merged(folder: Path, model: clip.CLIP) -> None:
    """In a folder of its own: beside an adapter_config.json, transformers would load the base model."""
    lora.merge(model)
    try:
        # Made beside the folder, so that a kill leaves nothing in it.
        with atomic(folder / "merged", replace=True, rescue=False, room=folder.resolve().parent) as partial:
            export.save(model, partial)
            export.save_tokenizer(model, partial)
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"the adapter is in {folder}, but --merge failed: {error}. The same command finishes it"
        ) from None


def read_card(folder: Path, name: str = CARD, newest: int = FORMAT) -> Card:
    if not (folder / name).is_file():
        raise FileNotFoundError(f"{folder} is no tuned adapter made by train.py --save: it has no {name}")
    stored = clip.read_json(folder / name)
    try:
        if (version := stored.pop("format")) > newest:
            raise ValueError(
                f"{folder} is in format {version}, and this version reads up to {newest}: upgrade"
            )
        card = Card(**stored)
        if not isinstance(card.model, str) or not card.prompts:
            raise TypeError("it names no model or no classes")
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / name} is damaged: {error!r}") from None
    return card


def load_backbone(folder: Path, card: Card, model: str | None) -> clip.CLIP:
    """As it was in the fit, whatever config lies beside it now. `model` says where it is, if it has moved."""
    if model is None and card.model not in backbones.MODELS and not Path(card.model).exists():
        raise FileNotFoundError(f"{folder} was tuned on {card.model}, which is gone: say where with --model")
    if backbones.weights_hash(model := model or card.model) != card.model_sha256:
        raise ValueError(f"{folder} was tuned on the backbone {card.model}, and {model} has other weights")
    try:
        stored = clip.read_json(folder / SHAPES) if (folder / SHAPES).is_file() else {}
        shapes = {tower: clip.Shape(**shape) for tower, shape in stored.items()}
        heads = (shapes["vision"].heads, shapes["text"].heads) if shapes else None
        backbone = backbones.build(model, shapes["vision"].activation if shapes else card.activation, heads)
        for tower, shape in shapes.items():
            backbone_config.reshape(getattr(backbone, tower), shape)
        backbone.mean, backbone.std = (backbone_config.three(card.preprocessing[x]) for x in ("mean", "std"))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder}'s description of its backbone is damaged: {error!r}") from None
    if card.preprocessing != preprocessing(backbone):
        raise ValueError(f"{folder} expects the preprocessing {card.preprocessing}, which is not {model}'s")
    return backbone


def peft_rank_and_alpha(peft: dict[str, Any], layer: str) -> tuple[int, float]:
    """Of a layer with transformers' name, as PEFT reads its config. The alpha is for our scale."""

    def named_in(patterns: Any) -> bool:
        if isinstance(patterns, str):
            return patterns == "all-linear" or bool(re.fullmatch(patterns, layer))
        return any(f".{layer}".endswith(f".{name}") for name in patterns or ())

    def value(setting: str, patterns: str) -> Any:
        pairs = (peft.get(patterns) or {}).items()
        return next((x for key, x in pairs if re.fullmatch(rf"(.*\.)?({key})", layer)), peft[setting])

    blocks = peft.get("layers_to_transform")
    blocks = [blocks] if isinstance(blocks, int) else blocks or []
    if (
        not named_in(peft.get("target_modules") or "all-linear")
        or named_in(peft.get("exclude_modules"))
        or (blocks and not any(f".{i}." in layer for i in blocks))
    ):
        raise KeyError(f"target_modules, exclude_modules or layers_to_transform leave out {layer}")
    rank, alpha = value("r", "rank_pattern"), value("lora_alpha", "alpha_pattern")
    return rank, alpha if peft.get("use_rslora") else alpha / math.sqrt(rank)


def load(folder: Path, model: str | None = None) -> tuple[clip.CLIP, Card]:
    """The backbone with the adapter's LoRA in it."""
    card, peft = read_card(folder), clip.read_json(folder / CONFIG)
    for name, value in peft.items():
        new_base = name == "init_lora_weights" and str(value).lower().startswith(PEFT_NEW_BASE)
        if new_base or (value and name in PEFT_LACKED):
            backbone_config.refuse(folder / CONFIG, name, value)
    weights = clip.read_weights(folder / WEIGHTS)
    tuned = load_backbone(folder, card, model)
    try:
        names = [name for name, _ in tuned.named_modules() if key(name, "A") in weights]
        with torch.random.fork_rng(devices=[]):
            for name in names:
                lora.inject(tuned, [name], *peft_rank_and_alpha(peft, export.their_name(name)), dropout=0)
        for name, one in lora.adapters(tuned).items():
            stored = {x: weights.pop(key(name, x)) for x in "AB"}
            one.load_state_dict(stored | one.base.state_dict(prefix="base."))
        if weights or not names:
            raise KeyError(f"no layer for {min(weights, default='any tensor')}")
    except (KeyError, TypeError, AttributeError, RuntimeError, ZeroDivisionError, re.error) as error:
        raise ValueError(
            f"{folder}'s {CONFIG} and {WEIGHTS} do not fit its backbone: {error!s:.300}"
        ) from None
    return tuned.requires_grad_(False), card
