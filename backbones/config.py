"""The files beside local weights. Each setting is honoured, known to be harmless, or refused by name."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

import clip
from clip import CLIP

# Settings that are read, that the tensors show, or that change no feature here.
FREE = {
    *("embed_dim", "quick_gelu", "custom_text", "init_logit_scale", "init_logit_bias", "output_dict"),
    *("nonscalar_logit_scale", "output_tokens", "layers", "width", "head_width", "heads", "mlp_ratio"),
    *("patch_size", "image_size", "context_length", "vocab_size", "patch_dropout", "final_ln_after_pool"),
    *("attn_pooler_queries", "attn_pooler_heads", "timm_model_pretrained", "timm_pool", "timm_proj"),
    *("timm_drop", "timm_drop_path", "tiktoken_name", "hf_model_pretrained", "hf_proj_type"),
    *("hf_pooler_type", "hf_tokenizer_name", "bos_id", "eos_id", "pad_id"),
    *("pos_embed", "rope_temperature", "mlp_type", "norm_eps", "norm_placement"),  # for another text_arch
    # The recipe squashes every image, so how the makers resize and crop does not count.
    *("mean", "std", "size", "interpolation", "resize_mode", "fill_color"),
    *("do_normalize", "do_rescale", "do_resize", "do_center_crop", "do_convert_rgb"),
}
PE_CORES = {  # timm's name: the width, and the image size that its rotations are made for
    "vit_pe_core_tiny_patch16_384": (192, 384),
    "vit_pe_core_small_patch16_384": (384, 384),
    "vit_pe_core_base_patch16_224": (768, 224),
    "vit_pe_core_large_patch14_336": (1024, 336),
}
# Settings that change the features and that no tensor shows, with the values that we compute besides "off".
FIXED: dict[str, list[Any]] = {
    "vision_cfg.pool_type": ["tok"],
    "vision_cfg.pos_embed_type": ["learnable", "sin_cos_2d"],  # both are stored as a tensor
    "vision_cfg.timm_model_name": [*PE_CORES],
    "text_cfg.pool_type": ["argmax"],
    "text_cfg.proj_type": ["linear"],
    "text_cfg.text_arch": ["clip"],
    "text_cfg.attention_mode": ["causal"],
    "text_cfg.tokenizer_kwargs.clean": ["lower"],
    "text_cfg.tokenizer_kwargs.additional_special_tokens": [],
    "text_cfg.tokenizer_mode": [],
    "text_cfg.tokenizer_type": ["simple", "clip"],
    "text_cfg.no_causal_mask": [],
    **{f"{tower}_cfg.block_type": ["default", "custom"] for tower in ("vision", "text")},
    **{f"{tower}_cfg.norm_kwargs.eps": [1e-5] for tower in ("vision", "text")},
    **{f"{tower}_cfg.act_kwargs.approximate": ["none"] for tower in ("vision", "text")},
    "preprocess_cfg.mode": ["RGB"],
    "do_flip_channel_order": [],  # this and the next are in transformers' preprocessors
    "rescale_offset": [],
}
PADDED = range(49_408, 50_177, 64)  # rows of word embeddings: CLIP's, and unused ones up to a round number


def read(file: Path, needed: bool = True) -> dict[str, Any]:
    """One that is not `needed` may well be a git-lfs pointer."""
    with suppress(*() if needed else (ValueError,)):
        return clip.read_json(file) if file.is_file() else {}
    return {}


def refuse(where: Path, name: str, value: Any) -> None:
    raise ValueError(f"{where}: {name} is {value!r:.80}, which may change the features and is not supported")


def flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, "" if key == "model_cfg" else f"{prefix}{key}.")
        else:
            yield prefix + key, value


def check_settings(where: Path, settings: dict[str, Any]) -> None:
    for name, value in flatten(settings):
        key = name.rpartition(".")[2]
        oblong = key == "image_size" and isinstance(value, list) and len(set(value)) > 1
        if oblong or (value and value not in FIXED.get(name, [value] * (key in FREE))):
            refuse(where, name, value)


def check_transformers(file: Path, kind: str) -> None:
    """transformers ignores the keys that it does not know, so only these can change what it computes."""
    config = read(file)
    text = config.get("text_config_dict") or config.get("text_config") or {}
    if config.get("model_type", kind) != kind and text:
        refuse(file, "model_type", config["model_type"])
    if config.get("auto_map"):
        refuse(file, "auto_map, which names code of its own,", config["auto_map"])
    end = text.get("eos_token_id", 2)
    if kind == "clip" and end not in (2, 49407):  # old configs have 2, which transformers reads as 49407
        refuse(file, "eos_token_id, where text is pooled,", end)


def check_tokenizer(folder: Path, model: CLIP, named: str | None) -> None:
    """CLIP's tokenizer comes with this project. It is used only where no other can be meant."""
    ours, rows = model.tokenizer, model.text.words.num_embeddings
    assert isinstance(ours, clip.Tokenizer)
    stored = read(folder / "tokenizer.json", needed=False).get("model", {}).get("vocab")
    vocabulary = stored or read(folder / "vocab.json", needed=False)
    same = isinstance(vocabulary, dict) and vocabulary.items() >= ours.ids.items()
    if named and not same and not named.startswith("openai/clip-"):
        refuse(folder / "open_clip_config.json", "text_cfg.hf_tokenizer_name", named)
    others = [len(vocabulary)] if vocabulary and not same else []  # the sizes of tokenizers that differ
    with suppress(OSError, ValueError):
        if (ranks := clip.Tokenizer(folder / "merges.txt").ranks) != ours.ranks:
            others.append(len(ranks) + 514)  # with the bytes, alone and ending a word, and start and end
    in_transformers = "text_config" in read(folder / "config.json", needed=False)  # which uses tokenizer.json
    theirs = stored and not same and in_transformers
    if theirs or any(0.98 * rows < size <= rows for size in others) or (rows not in PADDED and not same):
        raise ValueError(
            f"{folder} has a vocabulary of {rows:,}, and not CLIP's tokenizer: no other is supported"
        )


def reshape(tower: clip.Tower, shape: clip.Shape) -> None:
    """Set what no tensor shows: the heads, the activation and the norms' epsilon."""
    for module in tower.modules():
        if isinstance(module, clip.Attention) and shape.heads != tower.shape.heads:
            module.heads = shape.heads  # only on a change, since PE-Core's pool has its own
        elif isinstance(module, clip.MLP):
            module.activation = clip.ACTIVATIONS[shape.activation]
        elif isinstance(module, nn.LayerNorm):
            module.eps = shape.eps
    tower.shape = shape


def three(value: Any) -> tuple[float, ...]:
    values = tuple(map(float, value if isinstance(value, list | tuple) else [value] * 3))
    if len(values) != 3:
        raise TypeError(f"{value} is not one number for each of red, green and blue")
    return values


def read_processor(folder: Path, needed: bool = True) -> dict[str, Any]:
    nested = read(folder / "processor_config.json", needed).get("image_processor")
    return nested or read(folder / "preprocessor_config.json", needed)


def statistics(folder: Path, family: type[CLIP]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation for pixels in 0 to 1: as either library's files state them, or the family's."""
    stated = read(folder / "open_clip_config.json").get("preprocess_cfg") or {}
    processor = read_processor(folder, needed=not {"mean", "std"} <= stated.keys())
    mean = three(stated.get("mean", processor.get("image_mean", family.mean)))
    std = three(stated.get("std", processor.get("image_std", family.std)))
    if not stated:
        scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
        mean, std = (mean, std) if processor.get("do_normalize", True) else (three(0), three(1))
        mean, std = (tuple(x / scale for x in values) for values in (mean, std))
    if not all(x > 0 for x in std):
        refuse(folder, "the deviation (std or image_std)", std)
    usual = all(abs(a - b) < 1e-6 for a, b in zip(mean + std, family.mean + family.std, strict=True))
    return (family.mean, family.std) if usual else (mean, std)


def apply(folder: Path, model: CLIP, open_clip: bool) -> None:
    """To a model just built from the weights in `folder`."""
    own = folder / "open_clip_config.json"
    config = read(own, needed=open_clip)
    if "model_cfg" in config:  # beside which open_clip reads nothing else
        config = {key: config.get(key) or {} for key in ("model_cfg", "preprocess_cfg")}
    is_clip = isinstance(model.tokenizer, clip.Tokenizer)
    if is_clip:
        check_tokenizer(folder, model, dict(flatten(config)).get("text_cfg.hf_tokenizer_name"))
    if open_clip or not (folder / "config.json").is_file():
        check_settings(own, config)
        timm_name = dict(flatten(config)).get("vision_cfg.timm_model_name", "")
        width, size = PE_CORES.get(timm_name, (0, 0))
        if width and width == model.vision.shape.width and size != model.image_size:
            refuse(own, "image_size", model.image_size)
    if not open_clip or not own.is_file():
        check_transformers(folder / "config.json", "clip" if is_clip else "siglip")
    if not config.get("preprocess_cfg"):
        switches = {k: x for k, x in read_processor(folder).items() if k.startswith("do_") or k in FIXED}
        check_settings(folder, switches)  # a preprocessor's other keys are sizes, or about its output's form
    model.mean, model.std = statistics(folder, type(model))
