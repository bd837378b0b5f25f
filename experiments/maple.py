"""MaPLe's coupled prompts as the learner, alone or with VtT (Tables 2 and 9). It is our reconstruction.

    python -m experiments.maple --data eurosat --shots 5 --method maple    # alone
    python -m experiments.maple --data eurosat --shots 5 --method vtt      # with VtT

It takes train.py's flags; those for LoRA have no effect.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import train
from clip import CLIP, Features
from experiments import text_layers
from experiments.command import command
from experiments.prompts import name_span
from harness import cli, results
from train import flag

TOKENS, DEPTH = 2, 9
RECIPE = {"lr": 0.0035, "weight_decay": 5e-4}


@dataclass(frozen=True)
class Config(text_layers.Config):
    method: str = flag("vtt", "MaPLe with VtT, or alone", choices=("vtt", "maple"))
    lr: float = flag(RECIPE["lr"], "the prompts' learning rate", above=0)
    weight_decay: float = flag(RECIPE["weight_decay"], "SGD's", least=0)


class MaPLe(train.Learner):
    """Before each of the first blocks, learnt tokens take the place of "a photo" in the text, and a linear
    map of them stands after the patches in the image."""

    def __init__(self, model: CLIP, config: train.Config) -> None:
        if type(model) is not CLIP:
            raise ValueError("MaPLe is defined for CLIP's ViTs only")
        super().__init__(model, config)
        template = config.template.replace("{}", "x")
        if name_span(model, config.template, template).start < 1 + TOKENS:
            raise ValueError(
                f"MaPLe learns the template's first {TOKENS} words, so {{}} must come after them"
            )
        self.first_words = model.text.words(model.tokenize([template]))[0, 1 : 1 + TOKENS]
        depth = min(DEPTH, len(model.vision.blocks), len(model.text.blocks))
        widths = model.text.shape.width, model.vision.shape.width
        self.tokens = [nn.Parameter(torch.empty_like(self.first_words)) for _ in range(depth)]
        self.maps = [nn.Linear(*widths, device=model.device) for _ in range(depth)]
        for i in range(depth):
            model.text.blocks[i].register_forward_pre_hook(partial(self.prompt_text, i))
            model.vision.blocks[i].register_forward_pre_hook(partial(self.prompt_image, i))

    def prompt_text(self, i: int, block: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = args[0]
        tokens = self.tokens[i] + (self.model.text.positions[1 : 1 + TOKENS] if i == 0 else 0)
        return torch.cat([x[:, :1], tokens.expand(len(x), -1, -1), x[:, 1 + TOKENS :]], 1), *args[1:]

    def prompt_image(self, i: int, block: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, vision = args[0], self.model.vision
        tokens = vision.pre_norm(self.maps[i](self.tokens[i])) if i == 0 else self.maps[i](self.tokens[i])
        return torch.cat([x[:, : len(vision.positions)], tokens.expand(len(x), -1, -1)], 1), *args[1:]

    def parameters(self) -> list[nn.Parameter]:
        return [*self.tokens, *(p for layer in self.maps for p in layer.parameters())]

    def optimizer(self) -> torch.optim.Optimizer:
        config = self.config
        return torch.optim.SGD(self.parameters(), config.lr, momentum=0.9, weight_decay=config.weight_decay)

    @torch.no_grad()
    def reset(self, prompts: list[str]) -> None:
        self.class_prompts, self.class_ids = prompts, self.model.tokenize(prompts)
        for tokens, layer in zip(self.tokens, self.maps, strict=True):
            tokens.normal_(std=0.02)
            layer.reset_parameters()
        self.tokens[0].copy_(self.first_words)

    def encode_text(self) -> Features:
        return self.model.encode_text(self.class_ids)


METHODS = {"maple": train.Method("maple", MaPLe), "vtt": train.Method("maple+vtt", MaPLe, train.vtt_loss)}


def main(argv: Sequence[str] | None = None) -> None:
    with command(Config, __doc__, argv, **RECIPE) as config:
        cli.answer(results.headline(train.run(config, text_layers.altered(METHODS[config.method]))))


if __name__ == "__main__":
    main()
