"""The paper's ablations, each as one variant of VtT. It takes train.py's flags.

    python -m experiments.ablations --list
    python -m experiments.ablations --variant lstm --data eurosat --shots 1
    python -m experiments.ablations --variant beta-sweep --values 1,7,20 --data eurosat --shots 1

docs/reproduce.md says which row of the paper each variant is.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train
import vtt
from clip import CLIP, Features, Prefix
from episodes import VIEWS
from experiments import compare, figures, sweeps
from experiments.command import command, plain
from experiments.fusions import BOTH, TEXT, VISION, Constant, Mean, Released, Remixed, Rescanned
from experiments.prompts import name_span
from harness import cli, results
from harness.settings import checked
from train import flag

Auxiliary = Callable[[CLIP, train.Config], nn.Module]


def with_fusion(fusion: Callable[..., nn.Module], **options: Any) -> Auxiliary:
    return partial(train.vtt_loss, fusion=partial(fusion, **options))


class Unadapted(vtt.VtT):
    """The release builds Eq. 10's layer but never calls it: mu itself is the absorb token."""

    def __init__(self, model: CLIP, config: train.Config) -> None:
        plain = cast(vtt.VtT, train.vtt_loss(model, config, Released))
        super().__init__(plain.fusion, plain.absorb, model.embed_dim, plain.m3.out_features)
        # Where mu is not as wide as a word, which the release never meets, some map is needed.
        self.m3 = cast(nn.Linear, nn.Identity()) if self.m3.in_features == self.m3.out_features else self.m3

    def absorbed(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        return self.absorb(self.m3(cast(nn.Module, self.fusion)(image_layers, text_layers)))


class NamingLearner(train.LoRALearner):
    """Each class's layer tokens also carry the mean embedding of its name's tokens: (ways, l, e + w)."""

    def reset(self, prompts: list[str]) -> None:
        super().reset(prompts)
        spans = [name_span(self.model, self.config.template, prompt) for prompt in prompts]
        words = self.model.text.words(self.class_ids)
        self.names = torch.stack([row[span].mean(0) for row, span in zip(words, spans, strict=True)])

    def encode_text(self) -> Features:
        final, layers = super().encode_text()
        return Features(final, torch.cat([layers, self.names[:, None].expand(-1, layers.shape[1], -1)], 2))


class Appending(vtt.VtT):
    """Table 5 (c): the slot takes a linear map of A joined to the class's name, not A alone."""

    def __init__(self, model: CLIP, config: train.Config) -> None:
        plain = cast(vtt.VtT, train.vtt_loss(model, config))
        super().__init__(plain.fusion, plain.absorb, model.embed_dim, width := plain.m3.out_features)
        self.join = nn.Linear(2 * width, width)

    def absorbed(self, image_layers: Tensor, text_layers: Tensor) -> Tensor:
        text_layers, names = text_layers.split([self.m3.in_features, self.m3.out_features], 2)
        A = F.relu(self.m3(cast(nn.Module, self.fusion)(image_layers, text_layers)))
        return self.absorb(self.join(torch.cat([A, names[:, 0]], 1)))


def class_absorbed(learner: train.Learner, module: Any, support: train.Support) -> Tensor:
    """(ways, e) unit vectors. A' needs a label, so a class's is the mean over its support's plain views."""
    views = Prefix(*(x[::VIEWS].contiguous() for x in support.views))
    labels = support.image_labels
    text = learner.encode_text()
    with learner.autocast():
        image = learner.encode_image(views, layers=True)
        A_prime = F.normalize(module.absorbed(image.layers, text.layers[labels]).float(), dim=1)
    return F.normalize(F.one_hot(labels).T.float() @ A_prime, dim=1)


def nearest_absorbed(
    text_weight: float, learner: train.Learner, module: Any, support: train.Support, queries: Tensor
) -> Tensor:
    """Table 5 (a, b)."""
    text = F.normalize(learner.encode_text().final.float(), dim=1)
    return train.logits(queries, class_absorbed(learner, module, support) + text_weight * text)


SWITCHES: dict[str, dict[str, Any]] = {  # Tables 3 and 6: the same runs as train.py's with these flags
    "baseline": {"method": "lora"},
    "tia": {"fusion": False, "dgso": False},
    "tia-fusion": {"dgso": False},
    "tia-dgso": {"fusion": False},
    "full": {},
    "no-stop": {"stop": False},
}
PARTS: dict[str, dict[str, Any]] = {  # what replaces a part of the method
    "reversed": {"auxiliary": with_fusion(Rescanned, reverse=[True])},
    "both-directions": {"auxiliary": with_fusion(Rescanned, reverse=[False, True])},
    "vision-only": {"auxiliary": with_fusion(Rescanned, tokens=VISION)},
    "text-only": {"auxiliary": with_fusion(Rescanned, tokens=TEXT)},
    "mean": {"auxiliary": with_fusion(Mean, tokens=BOTH)},
    "text-mean": {"auxiliary": with_fusion(Mean, tokens=TEXT)},
    "vision-mean": {"auxiliary": with_fusion(Mean, tokens=VISION)},
    **{kind: {"auxiliary": with_fusion(Remixed, kind=kind)} for kind in ("attention", "rnn", "lstm")},
    "infer-absorbed": {"classifier": partial(nearest_absorbed, 0)},
    "infer-absorbed-plus-text": {"classifier": partial(nearest_absorbed, 1)},
    "append": {"learner": NamingLearner, "auxiliary": Appending},
    "released": {"auxiliary": Unadapted},
    "constant": {"auxiliary": with_fusion(Constant)},
}
SWEEPS = {"beta-sweep": ("beta", float, "1,3,5,7,9,11"), "window-sweep": ("window", int, "10,25,50,75,100")}
VARIANTS = [*SWITCHES, *PARTS, *SWEEPS]


@dataclass(frozen=True)
class Config(figures.Config):
    variant: str | None = flag(None, "one of --list")
    values: str | None = flag(None, "a sweep's values, with commas between")
    list: bool = flag(False, "print the variants, one a line")


def runs(
    variant: str, config: train.Config, values: str | None = None
) -> list[tuple[train.Config, train.Method]]:
    if variant not in VARIANTS:
        raise ValueError(f"--variant must be one of {', '.join(VARIANTS)}")
    if config.method != "vtt" or (variant in PARTS and not config.fusion):
        raise ValueError("--variant chooses the method and its fusion: drop --method and --no-fusion")
    if variant not in SWEEPS:
        if values:
            raise ValueError(f"--values is for {' and '.join(SWEEPS)}")
        config = replace(config, **SWITCHES.get(variant, {}))
        parts = {"name": f"vtt:{variant}", **PARTS[variant]} if variant in PARTS else {}
        return [(config, replace(train.METHODS[config.method], **parts))]
    field, kind, usual = SWEEPS[variant]
    try:
        numbers = dict.fromkeys(map(kind, (values or usual).replace(",", " ").split()))
    except ValueError:
        numbers = {}
    if not numbers:
        raise ValueError(f"--values must read like {usual}, not {values!r}")
    changes: Any = [{field: x, "out": config.out and str(Path(config.out, f"{field}-{x}"))} for x in numbers]
    return [(checked(replace(config, **change)), train.METHODS["vtt"]) for change in changes]


def main(argv: Sequence[str] | None = None) -> None:
    with command(Config, __doc__, argv) as config:
        if config.list:
            return cli.answer("\n".join(VARIANTS))
        if config.plot and config.variant not in SWEEPS:
            raise ValueError(f"--plot is for {' and '.join(SWEEPS)}")
        figure = config.plot and figures.new(4.5, 3.2, config.plot)
        summaries = []
        for settings, method in runs(str(config.variant), plain(config), config.values):
            if config.compile:
                torch.compiler.reset()  # or a sweep would meet PyTorch's limit on graphs for one function
            summaries.append(train.run(settings, method))
        folders = [Path(summary["folder"]) for summary in summaries]
        cli.answer(compare.table(folders) if config.variant in SWEEPS else results.headline(summaries[0]))
        if figure:
            figures.save(figure, sweeps.draw(figure, list(map(compare.Run, folders))), str(config.plot))


if __name__ == "__main__":
    main()
