"""A probe that is kept: fitted on all of the images, cross-validated, calibrated, written and read."""

import random
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

import clip
import probe
from harness import probing
from own_images import adapter
from plumbing.files import write_json
from train import finite

FORMAT = 1
MAX_IMAGES = 5000
FOLDS = 5
INFLATION = 1 + FOLDS / (FOLDS - 1)  # of the variance, since fits share images (Nadeau and Bengio, 2003)


class Kept(NamedTuple):
    fitted: probe.Probe
    factor: float  # scores times this are logits
    known: Tensor  # the training images' parts
    radius: float

    def logits(self, x: Tensor) -> Tensor:
        return self.factor * probe.scores(self.fitted, x)

    def unfamiliar(self, x: Tensor) -> Tensor:
        return probe.distances(x, self.known).amin(1) > self.radius


def deal_folds(labels: list[int], groups: list[int], seed: int) -> Tensor:
    """Stratified, with each group in one fold. A class's only group cannot be held out, and gets -1."""
    classes = defaultdict(set)
    for label, group in zip(labels, groups, strict=True):
        classes[label].add(group)
    folds = {min(members): -1 for members in classes.values() if len(members) == 1}
    rng, dealt = random.Random(seed), 0
    for members in classes.values():
        for group in rng.sample(sorted(members), len(members)):
            if group not in folds:
                folds[group] = dealt % FOLDS
                dealt += 1
    return torch.tensor([folds[group] for group in groups])


def fit(x: Tensor, labels: Tensor, text: Tensor, groups: Tensor, seed: int) -> tuple[Kept, Tensor, Tensor]:
    """The probe, each image's cross-validated scores, and a mask of the images that have them."""
    fitted = probe.fit(finite(x), labels, finite(text))
    folds = deal_folds(labels.tolist(), groups.tolist(), seed)
    scores, held = probe.cross_validate(x, labels, text, folds), folds >= 0
    evidence = (scores[held], labels[held]) if held.any() else (probe.scores(fitted, x), labels)
    return Kept(fitted, probe.calibrate(*evidence), x, probe.familiar_radius(x, groups, labels)), scores, held


def write(folder: Path, kept: Kept, card: adapter.Card) -> None:
    write_json(folder / adapter.PROBE_CARD, {"format": FORMAT, **asdict(card)})
    tensors = kept.fitted._asdict() | {"known": kept.known.half()}
    tensors |= {"factor": torch.tensor(kept.factor), "radius": torch.tensor(kept.radius)}
    (folder / adapter.PROBE_WEIGHTS).write_bytes(save({key: x.contiguous() for key, x in tensors.items()}))


def load(folder: Path, model: str | None, device: torch.device) -> tuple[clip.CLIP, adapter.Card, Kept]:
    card = adapter.read_card(folder, adapter.PROBE_CARD, FORMAT)
    backbone = adapter.load_backbone(folder, card, model).to(device)
    file = folder / adapter.PROBE_WEIGHTS
    stored = {key: x.to(device, torch.float32) for key, x in clip.read_weights(file).items()}
    p, d = probing.parts_shape(backbone)
    c = len(card.classes)
    shapes = {"centre": (p, d), "text": (c, backbone.embed_dim), "prior_mean": (c,), "weights": (p * d, c)}
    shapes |= {"known": (*stored.get("known", torch.empty(0)).shape[:1], p, d), "factor": (), "radius": ()}
    if {key: x.shape for key, x in stored.items()} != shapes:
        raise ValueError(f"{file} does not fit its {adapter.PROBE_CARD} and backbone")
    fitted = probe.Probe(*(stored[key] for key in probe.Probe._fields))
    return backbone, card, Kept(fitted, float(stored["factor"]), stored["known"], float(stored["radius"]))
