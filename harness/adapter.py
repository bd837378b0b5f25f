"""An adapter folder: PEFT's two files, our vtt.json beside them, and on request a merged checkpoint."""

import gzip
import math
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import save_file

import backbones
import clip
import lora
from backbones import export, siglip2
from harness.hardware import find_precision
from harness.results import write_json
from plumbing.files import atomic, filled

FORMAT = 1
CARD, CONFIG, WEIGHTS = "vtt.json", "adapter_config.json", "adapter_model.safetensors"
MERGED = [f"merged/{name}" for name in ("model.safetensors", "config.json", "merges.txt", "tokenizer.json")]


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
    for path in folder.rglob("*"):
        if path.relative_to(folder).as_posix() not in (CARD, CONFIG, WEIGHTS, "merged", *MERGED, ".DS_Store"):
            raise FileExistsError(
                f"--save {folder} holds {path.name}, no part of an adapter: name a new folder"
            )
    if filled(folder) and not (folder / CARD).is_file():
        raise FileExistsError(f"--save {folder} is in use, and has no {CARD}: name a new folder")
    if (folder / CARD).is_file() and not overwrite:
        raise FileExistsError(f"{folder} already holds an adapter: pass --overwrite to replace it")
    if model not in backbones.MODELS and Path(model).resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"replacing {folder} would delete --model {model}: name a new folder")
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    TemporaryDirectory(dir=folder.resolve().parent).cleanup()


def write(folder: Path, model: clip.CLIP, config: Any, classes: dict[str, str], merge: bool) -> None:
    """`config` is train.py's. With `merge`, the model's LoRA is folded into it."""
    named, adapters = backbones.MODELS.get(config.model), lora.adapters(model)
    # Not resolved: in the hub's cache a weights file is a link to a blob with no config beside it.
    source = config.model if named else os.path.abspath(config.model)
    activations = {model.vision.shape.activation, model.text.shape.activation}
    settings = ("method", "tune", "seed", "steps", "batch_size", "lr", "fusion_lr", "weight_decay")
    card = Card(
        model=source,
        model_sha256=backbones.weights_hash(config.model),
        activation=activations.pop() if len(activations) == 1 else None,
        classes=classes,
        template=config.template,
        preprocessing=preprocessing(model),
        training={
            name: getattr(config, name) for name in (*settings, "fusion", "dgso", "stop", "beta", "window")
        }
        | {"precision": find_precision(model.device, config.precision)},
    )
    peft = {
        "peft_type": "LORA",
        "base_model_name_or_path": named.in_transformers if named else source,
        "r": config.rank,
        "lora_alpha": config.alpha,
        "lora_dropout": config.dropout,
        "use_rslora": True,  # PEFT's word for a scale of alpha / sqrt(r)
        "target_modules": [export.their_name(name) for name in adapters],
    }
    weights = {key(name, x): getattr(one, x).detach().cpu() for name, one in adapters.items() for x in "AB"}
    with atomic(folder.resolve(), replace=True) as partial:
        write_json(partial / CARD, {"format": FORMAT, **asdict(card)})
        write_json(partial / CONFIG, peft)
        save_file(weights, partial / WEIGHTS, {"format": "pt"})
        shutil.copymode(partial / CONFIG, partial / WEIGHTS)  # safetensors makes its files private
        if merge:  # in a folder of its own: beside an adapter_config.json, transformers would load the base
            lora.merge(model)
            export.save(model, partial / "merged")
            if isinstance(model.tokenizer, siglip2.Tokenizer):
                shutil.copyfile(model.tokenizer.file, partial / "merged/tokenizer.json")
            else:
                (partial / "merged/merges.txt").write_bytes(gzip.decompress(backbones.MERGES.read_bytes()))


def read_card(folder: Path) -> Card:
    if not (folder / CARD).is_file():
        raise FileNotFoundError(f"{folder} is no adapter made by train.py --save: it has no {CARD}")
    stored = clip.read_json(folder / CARD)
    try:
        if (version := stored.pop("format")) > FORMAT:
            raise ValueError(
                f"{folder} is in format {version}, and this version reads up to {FORMAT}: upgrade"
            )
        card = Card(**stored)
        if not isinstance(card.model, str) or not card.prompts:
            raise TypeError("it names no model or no classes")
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / CARD} is damaged: {error!r}") from None
    return card


def load(folder: Path, model: str | None = None) -> tuple[clip.CLIP, Card]:
    """The backbone with the adapter's LoRA in it. `model` says where the backbone is, if it has moved."""
    card, peft = read_card(folder), clip.read_json(folder / CONFIG)
    weights = clip.read_weights(folder / WEIGHTS)
    if model is None and card.model not in backbones.MODELS and not Path(card.model).exists():
        raise FileNotFoundError(f"{folder} was tuned on {card.model}, which is gone: say where with --model")
    if backbones.weights_hash(model := model or card.model) != card.model_sha256:
        raise ValueError(f"{folder} was tuned on the backbone {card.model}, and {model} has other weights")
    tuned = backbones.load(model, card.activation)
    if card.preprocessing != preprocessing(tuned):
        raise ValueError(f"{folder} expects the preprocessing {card.preprocessing}, which is not {model}'s")
    try:
        rank, alpha = peft["r"], peft["lora_alpha"]
        names = [name for name, _ in tuned.named_modules() if key(name, "A") in weights]
        with torch.random.fork_rng(devices=[]):
            lora.inject(tuned, names, rank, alpha if peft.get("use_rslora") else alpha / math.sqrt(rank), 0)
        for name, one in lora.adapters(tuned).items():
            one.load_state_dict(
                {x: weights.pop(key(name, x)) for x in "AB"} | one.base.state_dict(prefix="base.")
            )
        if weights or not names:
            raise KeyError(f"no layer for {min(weights, default='any tensor')}")
    except (KeyError, TypeError, RuntimeError, ZeroDivisionError) as error:
        raise ValueError(f"{folder}'s {CONFIG} and {WEIGHTS} do not fit {model}: {error!s:.300}") from None
    return tuned.requires_grad_(False), card
