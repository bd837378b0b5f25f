"""Where a class's name stands among a prompt's tokens."""

import torch

from clip import CLIP
from vtt import find_slot


def name_span(model: CLIP, template: str, prompt: str) -> slice:
    _, slot = find_slot(
        template, lambda texts: torch.tensor(model.text.pad(list(map(model.tokenizer, texts))))
    )
    start = int(slot.nonzero()[0])
    after = len(model.tokenizer(template.replace("{}", "x"))) - start - 1
    return slice(start, max(start + 1, len(model.tokenizer(prompt)) - after))
