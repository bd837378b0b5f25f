"""Figure 7d: how much of the end token's attention falls on the class name, block by block.

    python -m experiments.name_attention --data eurosat --out runs/figures

It takes train.py's flags, and reads only the class names. In SigLIP 2, the pooled last position stands for
the end token.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clip import CLIP
from experiments import figures
from experiments.command import command, load
from experiments.prompts import name_span
from harness import cli

LINES = {"of_words": ("of that on the prompt's words", figures.ORANGE), "of_all": ("of all", figures.BLUE)}


@torch.no_grad()
def end_attention(model: CLIP, prompt: str) -> Tensor:
    """The pooled token's attention, averaged over heads: (l, n). It is the last, so nothing is masked."""
    rows = []

    def watch(attention: Any, args: tuple[Tensor, ...]) -> None:
        q, k, _ = attention.split(args[0])
        rows.append((q[0, :, -1:] @ k[0].mT / math.sqrt(q.shape[-1])).softmax(-1).mean((0, 1)))

    with ExitStack() as hooks:
        for block in model.text.blocks:
            hooks.enter_context(block.get_submodule("attn").register_forward_pre_hook(watch))
        model.encode_text(model.tokenize([prompt]), layers=False)
    return torch.stack(rows)


def shares(model: CLIP, template: str, prompts: list[str]) -> dict[str, list[float]]:
    """The name's share, by block. Start, end and padding tokens draw much attention, hence two measures."""
    of_all, of_words, first = [], [], len(model.tokenizer("")) - 1
    for prompt in prompts:
        weights, words = end_attention(model, prompt), slice(first, len(model.tokenizer(prompt)) - 1)
        of_all.append(name := weights[:, name_span(model, template, prompt)].sum(1))
        of_words.append(name / weights[:, words].sum(1))
    return {
        "of_all": torch.stack(of_all).mean(0).tolist(),
        "of_words": torch.stack(of_words).mean(0).tolist(),
    }


def main(argv: Sequence[str] | None = None) -> None:
    with command(figures.Config, __doc__, argv) as config:
        figure = figures.new(6.4, 3.6, config.plot)
        _, dataset, model = load(config)
        prompts = dataset.prompts(config.template, dataset.classes)
        numbers, axes = shares(model, config.template, prompts), figure.subplots()
        blocks = range(1, len(model.text.blocks) + 1)
        for key, (label, colour) in LINES.items():
            axes.plot(
                blocks, numbers[key], marker="o", markersize=4, color=colour, label=f"as a share {label}"
            )
            cli.answer(f"share {label}: {', '.join(f'{x:.2f}' for x in numbers[key])}")
        axes.set(xticks=blocks, xlabel="text block", ylabel="attention on the class name", ylim=(0, 1))
        axes.set_title(f"{figures.title(config)}: mean of {len(prompts)} prompts")
        axes.legend(frameon=False, fontsize="small")
        file = config.plot or Path(config.out or "runs/figures", "name_attention.png")
        figures.save(figure, {"prompts": prompts, **numbers}, file)


if __name__ == "__main__":
    main()
