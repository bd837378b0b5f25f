"""Where a class's name stands among a prompt's tokens."""

from clip import CLIP


def name_span(model: CLIP, template: str, prompt: str) -> slice:
    ours, other = (model.tokenizer(template.replace("{}", word)) for word in "xy")
    start = next(i for i, (a, b) in enumerate(zip(ours, other, strict=False)) if a != b)
    after = len(ours) - start - 1
    return slice(start, max(start + 1, len(model.tokenizer(prompt)) - after))
