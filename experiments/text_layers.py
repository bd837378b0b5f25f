"""Removing (Eq. 3) and emphasising (Eq. 4) one block of the text tower, in training or after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train
from clip import CLIP, Features
from train import flag

GAMMA = 0.2


@dataclass(frozen=True)
class Config(train.Config):
    method: str = flag("vtt", "lora: vtt without L_VtT", choices=("vtt", "lora", "zeroshot"))
    remove: int | None = flag(None, "train and classify without this text block, from 1 (Eq. 3)", least=1)
    emphasize: int | None = flag(None, "train and classify with this text block mixed in (Eq. 4)", least=1)

    def __post_init__(self) -> None:
        if self.remove and self.emphasize:
            raise ValueError("--remove and --emphasize are alternatives: pass one")


def check_block(model: CLIP, block: int) -> None:
    if not 1 <= block <= len(model.text.blocks):
        raise ValueError(f"there is no text block {block}: this model's are 1 to {len(model.text.blocks)}")


@contextmanager
def without(model: CLIP, block: int) -> Iterator[None]:
    """Eq. 3. Blocks count from 1."""
    check_block(model, block)
    kept, model.text.blocks[block - 1] = model.text.blocks[block - 1], nn.Identity()
    try:
        yield
    finally:
        model.text.blocks[block - 1] = kept


def emphasized(text: Features, block: int) -> Tensor:
    """Eq. 4, on unit vectors, since the paper's t is one."""
    return (1 - GAMMA) * F.normalize(text.final, dim=-1) + GAMMA * F.normalize(
        text.layers[:, block - 1], dim=-1
    )


def altered(method: train.Method) -> train.Method:
    """`method` with its config's --remove or --emphasize in force from its first step."""

    def build(model: CLIP, config: Any) -> train.Learner:
        check_block(model, config.remove or config.emphasize or 1)
        if config.remove:
            model.text.blocks[config.remove - 1] = nn.Identity()
        learner = method.learner(model, config)
        if block := config.emphasize:
            plain = learner.encode_text

            def encode_text() -> Features:
                text = plain()
                return Features(emphasized(text, block), text.layers)

            learner.encode_text = encode_text  # type: ignore[method-assign]
        return learner

    return replace(method, learner=build)


def measure(learner: train.Learner, queries: Tensor, labels: Tensor) -> dict[str, Any]:
    """The accuracy with each text block skipped or emphasised, and how queries align with their class.

    One pass over the images serves all of it.
    """
    model, text = learner.model, learner.encode_text()
    tunes_text = any(p.requires_grad for p in model.text.parameters())
    known = {} if tunes_text else vars(learner).setdefault("skipped_text", {})  # by prompt and block

    def skipping(block: int) -> Tensor:
        with without(model, block):
            for prompt in learner.class_prompts:
                if (prompt, block) not in known:
                    known[prompt, block] = model.encode_text(model.tokenize([prompt]), layers=False).final
        return torch.cat([known[prompt, block] for prompt in learner.class_prompts])

    def accuracy(classes: Tensor) -> float:
        return train.accuracy(train.logits(queries, classes), labels)

    blocks, cosines = range(1, len(model.text.blocks) + 1), train.TAU * train.logits(queries, text.final)
    own = F.one_hot(labels, len(text.final)).bool()
    skipped = [train.logits(queries, skipping(block)) for block in blocks]
    right = [(scores.argmax(1) == labels).tolist() for scores in skipped]
    return {
        "without_layer": [train.accuracy(scores, labels) for scores in skipped],
        "right_without_layer": ["".join("01"[hit] for hit in hits) for hits in right],  # a digit a query
        "with_emphasis": [accuracy(emphasized(text, block)) for block in blocks],
        "own_cosine": float(cosines[own].mean()),
        "other_cosine": float(cosines[~own].mean()),
    }


def measured(method: train.Method) -> train.Method:
    return replace(method, name=f"{method.name}+measures", measure=measure)
