"""The way back: a CLIP or SigLIP 2 in transformers' names, as a checkpoint that it and we both load."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import clip
from backbones import siglip2
from plumbing.files import write_json

NO_LAYOUT = "--merge writes CLIP's ViTs and SigLIP 2; transformers has no such class for this backbone"
THEIR_CLASSES = {clip.CLIP: ("clip", "CLIPModel"), siglip2.SigLIP2: ("siglip", "SiglipModel")}


def their_name(name: str) -> str:
    """transformers' name for a module or tensor that CLIP has, or SigLIP 2 has alike."""
    for ours, _, theirs in clip.NAMES:
        name = f".{name}.".replace(f".{ours}.", f".{theirs}.")[1:-1]
    return name


def their_weights(model: clip.CLIP) -> dict[str, Tensor]:
    state = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
    weights = {"logit_scale": torch.tensor(100.0).log()}  # Eq. 1's, so that their logits are ours
    if isinstance(model, siglip2.SigLIP2):
        weights = {"logit_scale": weights["logit_scale"][None], "logit_bias": torch.zeros(1)}
        for kind in ("weight", "bias"):
            fused = torch.cat([state.pop(f"vision.head.attn.{x}.{kind}") for x in "qkv"])
            weights[f"vision_model.head.attention.in_proj_{kind}"] = fused
            weights[f"vision_model.head.attention.out_proj.{kind}"] = state.pop(
                f"vision.head.attn.out.{kind}"
            )
            weights[f"vision_model.head.layernorm.{kind}"] = state.pop(f"vision.head.norm.{kind}")
            weights[f"text_model.head.{kind}"] = state.pop(f"text.projection.{kind}")
    return weights | {their_name(key).replace("vision.", "vision_model."): x for key, x in state.items()}


def their_config(model: clip.CLIP) -> dict[str, Any]:
    if type(model) not in THEIR_CLASSES:
        raise ValueError(NO_LAYOUT)
    vision, text = (
        {
            "hidden_size": tower.shape.width,
            "intermediate_size": tower.shape.hidden,
            "num_hidden_layers": tower.shape.depth,
            "num_attention_heads": tower.shape.heads,
            "hidden_act": tower.shape.activation,
            "layer_norm_eps": tower.shape.eps,
        }
        for tower in (model.vision, model.text)
    )
    vision |= {"image_size": model.image_size, "patch_size": model.vision.patches.stride[0]}
    text |= {"vocab_size": len(model.text.words.weight), "max_position_embeddings": len(model.text.positions)}
    if isinstance(model, siglip2.SigLIP2):
        text |= {"projection_size": model.embed_dim, "bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}
    kind, their_class = THEIR_CLASSES[type(model)]
    family: dict[str, Any] = {"model_type": kind, "architectures": [their_class]}
    if kind == "clip":
        family["projection_dim"] = model.embed_dim
    return family | {"vision_config": vision, "text_config": text}


def their_preprocessor(model: clip.CLIP) -> dict[str, Any]:
    """The recipe's: squashed to the model's size, bilinear, with no crop."""
    kind = "Siglip" if isinstance(model, siglip2.SigLIP2) else "CLIP"
    size = {"height": model.image_size, "width": model.image_size}
    resizing = {"size": size, "crop_size": size, "do_center_crop": False, "resample": 2}
    statistics = {"image_mean": model.mean, "image_std": model.std}
    return {"image_processor_type": f"{kind}ImageProcessor"} | resizing | statistics


def save(model: clip.CLIP, folder: Path) -> None:
    """Write the weights and their configs. Any LoRA must have been merged."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(their_weights(model), folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", their_config(model))
    write_json(folder / "preprocessor_config.json", their_preprocessor(model))
    with suppress(OSError):  # some disks know no permissions
        shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors left it private


def save_tokenizer(model: clip.CLIP, folder: Path) -> None:
    tokenizer: Any = model.tokenizer
    options: dict[str, Any] = {"model_max_length": len(model.text.positions)}
    if isinstance(tokenizer, siglip2.Tokenizer):
        shutil.copyfile(tokenizer.file, folder / "tokenizer.json")
        options |= {"tokenizer_class": "Siglip2Tokenizer", "padding_side": "right", "add_bos_token": False}
        options |= {"add_eos_token": True, "model_input_names": ["input_ids"]}
    else:
        merges = "".join(f"{first} {second}\n" for first, second in tokenizer.ranks)
        (folder / "merges.txt").write_bytes(f"#version: 0.2\n{merges}".encode())
        words = [*tokenizer.ids, "<|startoftext|>", "<|endoftext|>"]
        write_json(folder / "vocab.json", {word: i for i, word in enumerate(words)})
        options |= {"tokenizer_class": "CLIPTokenizer"}
    write_json(folder / "tokenizer_config.json", options)
