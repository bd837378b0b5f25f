"""What each of `train.Config`'s fields may hold, checked the same way from Python and the command line."""

import math
import os
import re
from dataclasses import Field, fields, replace
from operator import ge, gt, le, lt
from pathlib import Path
from typing import Any, TypeVar, get_args

import backbones
from backbones import resnet
from clip import ACTIVATIONS
from harness import datasets, hardware

C = TypeVar("C")
BOUNDS = [("least", "at least", ge), ("most", "at most", le), ("above", "above", gt), ("below", "below", lt)]
RULES: dict[str, dict[str, Any]] = {
    "ways": {"least": 2, "below": datasets.MAX_CLASSES + 1},
    **dict.fromkeys(["shots", "queries", "batch_size", "lora_blocks", "per_class"], {"least": 1}),
    **dict.fromkeys(["episodes", "steps"], {"least": 1, "most": 10**6}),
    **dict.fromkeys(["lr", "fusion_lr"], {"above": 0, "most": 10**6}),
    "weight_decay": {"least": 0, "most": 10**6},
    "rank": {"least": 1, "most": 4096},
    "alpha": {"above": 0, "most": 10**9},
    "dropout": {"least": 0, "below": 1},
    "beta": {"least": 0, "most": 10**9},
    "window": {"least": 1, "most": 10**9},
    "method": {"choices": ("vtt", "lora", "zeroshot", "probe")},
    "precision": {"choices": hardware.PRECISIONS},
    "activation": {"choices": tuple(ACTIVATIONS)},
    "data": {"path": True, "names": datasets.NAMES},
    "model": {"path": True, "names": backbones.MODELS},
    **dict.fromkeys(["data_root", "names", "class_list", "out", "plot"], {"path": True}),
}


def rules_of(item: Field[Any]) -> dict[str, Any]:
    """A field's own rules, given to `train.flag`, override the table's."""
    return RULES.get(item.name, {}) | dict(item.metadata)


def type_of(item: Field[Any]) -> Any:
    return (get_args(item.type) or [item.type])[0]  # of `int | None`, int


def as_path(value: Any) -> str:
    here = isinstance(value, os.PathLike) and os.path.isdir(value) and len(Path(value).parts) == 1
    return os.path.join(".", value) if here else os.path.expanduser(value)  # Path("clip") is no model's name


def plain(value: Any, item: Field[Any]) -> Any:
    """A setting as the flag would give it: a Python caller may pass a NumPy number, a Path or "2e-4"."""
    kind, rules = type_of(item), rules_of(item)
    if hasattr(value, "item"):
        value = value.item()
    if kind is bool and isinstance(value, str):
        raise ValueError(value)
    if rules.keys() & {"least", "above"} and kind in (int, float) and not isinstance(value, int):
        value = float(value)
        if kind is int and not value.is_integer():
            raise ValueError(value)
        return kind(value)
    return as_path(value) if rules.get("path") or isinstance(value, os.PathLike) else value


def checked_value(value: Any, item: Field[Any]) -> Any:
    rules, name = rules_of(item), item.name.replace("_", "-")
    try:
        value = plain(value, item)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"--{name} must be of type {type_of(item).__name__}, not {value!r}") from None
    if "choices" in rules and value not in rules["choices"]:
        raise ValueError(f"--{name} must be one of {', '.join(rules['choices'])}, not {value}")
    if value == "" or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"--{name} cannot be {value!r}")
    for rule, words, holds in BOUNDS:
        if rule in rules and not holds(value, rules[rule]):
            raise ValueError(f"--{name} must be {words} {rules[rule]:,}, not {value}")
    return value


def checked(config: C) -> C:
    """`config` with plain values, or an error that names the flag at fault."""
    given: Any = config
    flags = [x for x in fields(given) if "help" in x.metadata and getattr(given, x.name) is not None]
    found = replace(given, **{x.name: checked_value(getattr(given, x.name), x) for x in flags})
    check_template(found.template)
    shard = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(found.shard or "0/1"))
    if not shard or int(shard[1]) >= int(shard[2]):
        raise ValueError(f"--shard must read i/N, with i from 0 to N - 1, not {found.shard}")
    if found.model in backbones.RESNETS and found.method != "zeroshot":  # before a download
        raise ValueError(resnet.NO_BLOCKS)
    return found


def check_template(template: str) -> None:
    if template.count("{}") != 1:
        raise ValueError(f"--template needs one {{}} for the class name, not {template!r}")


def is_medical(data: Any) -> bool:
    return datasets.identify(as_path(data)) in ("isic", "chestx")


def grown(config: C, images: int) -> C:
    """With --grow-steps applied, for a support of this many images."""
    given: Any = config
    factor = math.sqrt(max(1, images / 5)) if given.grow_steps else 1
    return replace(given, steps=round(given.steps * factor), grow_steps=False)
