"""Checkpoints of the real models' shapes, with random weights."""

import json
from pathlib import Path

import torch

import clip
from backbones import export, siglip2


def write_random(name: str, folder: Path, depth: int = 12) -> str:
    """CLIP's or SigLIP 2's ViT-B/16. The latter gets a vocabulary of bytes: its prompts are padded anyway."""
    torch.manual_seed(0)
    if name.startswith("clip"):
        vision, text = (
            clip.Shape(width, depth, width // 64, 4 * width, "quick_gelu") for width in (768, 512)
        )
        patch = 32 if name == "clip-b32" else 16
        tower = clip.VisionTower(vision, (224 // patch) ** 2 + 1, patch, 512)
        model = clip.CLIP(tower, clip.TextTower(text, 77, 49408, 512), no_ids)
    else:
        shape = clip.Shape(768, depth, 12, 3072, "gelu_pytorch_tanh", 1e-6)
        words = ["<pad>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256))]
        towers = siglip2.VisionTower(shape, 196, 16), siglip2.TextTower(shape, 64, len(words), 768)
        model = siglip2.SigLIP2(*towers, no_ids)
        bpe = {"vocab": {word: i for i, word in enumerate(words)}, "merges": []}
        folder.mkdir(parents=True, exist_ok=True)
        tokenizer = {"model": bpe, "added_tokens": [{"id": 1, "content": "<eos>"}]}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    for tensor in model.state_dict().values():
        if not tensor.any():  # zeros would hide mistakes, and can run faster than real values
            tensor.normal_(std=0.02)
    export.save(model, folder)
    return str(folder)


def no_ids(text: str) -> list[int]:
    raise RuntimeError("the model is only written; the one read back has a tokenizer")
