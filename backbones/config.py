"""The files beside local weights. A setting that changes the features is honoured, or refused by name."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

import clip
from plumbing.console import say

# open_clip's settings that are read, that the tensors show, or that change no feature here.
FREE = {
    *("model_cfg", "preprocess_cfg", "vision_cfg", "text_cfg", "embed_dim", "quick_gelu", "custom_text"),
    *("init_logit_scale", "init_logit_bias", "nonscalar_logit_scale", "output_dict", "output_tokens"),
    *("layers", "width", "head_width", "heads", "mlp_ratio", "patch_size", "image_size", "context_length"),
    *("vocab_size", "patch_dropout", "final_ln_after_pool", "attn_pooler_queries", "attn_pooler_heads"),
    *("timm_model_pretrained", "timm_pool", "timm_proj", "timm_drop", "timm_drop_path", "tiktoken_name"),
    *("hf_model_pretrained", "hf_proj_type", "hf_pooler_type", "bos_id", "eos_id", "pad_id"),
    *("pos_embed", "rope_temperature", "mlp_type", "norm_eps", "norm_placement"),  # for another text_arch
    # A preprocessor's. The recipe squashes every image, so how the makers resize and crop does not count.
    *("mean", "std", "size", "interpolation", "resize_mode", "fill_color", "image_mean", "image_std"),
    *("do_normalize", "do_rescale", "rescale_factor", "do_resize", "resample", "do_center_crop", "crop_size"),
    *("do_convert_rgb", "default_to_square", "use_square_size", "data_format", "_valid_processor_keys"),
    *("image_processor_type", "feature_extractor_type", "processor_class", "_processor_class"),
}
PE_CORES = {  # timm's name: the width, and the image size that its rotations are made for
    "vit_pe_core_tiny_patch16_384": (192, 384),
    "vit_pe_core_small_patch16_384": (384, 384),
    "vit_pe_core_base_patch16_224": (768, 224),
    "vit_pe_core_large_patch14_336": (1024, 336),
}
# What we compute. Any other setting must be off.
FIXED: dict[str, list[Any]] = {
    "vision_cfg.pool_type": ["tok"],
    "vision_cfg.pos_embed_type": ["learnable"],
    "vision_cfg.timm_model_name": [None, *PE_CORES],
    "text_cfg.pool_type": ["argmax"],
    "text_cfg.proj_type": ["linear"],
    "text_cfg.text_arch": ["clip"],
    "text_cfg.attention_mode": ["causal"],
    **{f"{tower}_cfg.block_type": [None, "default"] for tower in ("vision", "text")},
    "preprocess_cfg.mode": ["RGB"],
}


def read(file: Path) -> dict[str, Any]:
    return clip.read_json(file) if file.is_file() else {}


def refuse(where: Path, name: str, value: Any) -> None:
    raise ValueError(f"{where}: {name} is {value!r:.80}, which changes the features and is not supported")


def check_settings(where: Path, settings: dict[str, Any], section: str = "") -> None:
    for key, value in settings.items():
        name = f"{section}.{key}".lstrip(".")
        if key.endswith("_cfg") and key in FREE:
            check_settings(where, value or {}, key)
            continue
        supported = value in FIXED[name] if name in FIXED else key in FREE or not value
        oblong = key == "image_size" and isinstance(value, list) and len(set(value)) > 1
        if oblong or not supported:
            refuse(where, name, value)


def check_transformers(file: Path, kind: str) -> None:
    """transformers ignores the keys that it does not know, so only these can change what it computes."""
    config = read(file)
    if config.get("model_type", kind) != kind or config.get("auto_map"):
        refuse(file, "model_type", config.get("auto_map") or config["model_type"])
    end = (config.get("text_config_dict") or config.get("text_config") or {}).get("eos_token_id", 2)
    if kind == "clip" and end not in (2, 49407):  # old configs have 2, which transformers reads as 49407
        refuse(file, "eos_token_id, where text is pooled,", end)


def check_tokenizer(folder: Path, model: clip.CLIP) -> None:
    """CLIP's tokenizer comes with this project, so any that lies beside the weights must be the same."""
    ours = model.tokenizer
    assert isinstance(ours, clip.Tokenizer)
    theirs = read(folder / "tokenizer.json").get("model", {}).get("vocab") or read(folder / "vocab.json")
    same = not theirs or (isinstance(theirs, dict) and theirs.items() >= ours.ids.items())
    if (folder / "merges.txt").is_file():
        same &= clip.Tokenizer(folder / "merges.txt").ranks == ours.ranks
    words = model.text.words.num_embeddings
    if not same or (words > 49408 and not theirs):
        raise ValueError(
            f"{folder} has a vocabulary of {words:,}, and not CLIP's tokenizer: no other is supported"
        )


def check_heads(folder: Path, model: clip.CLIP, open_clip: bool) -> None:
    """For weights without their own library's config: the other library's may still know the heads."""
    known = (
        "vision_config" in read(folder / "config.json")
        if open_clip
        else read(folder / "open_clip_config.json")
    )
    for tower, options in zip(
        (model.vision, model.text), clip.read_options(folder, not open_clip), strict=True
    ):
        if known and hasattr(tower, "shape"):
            heads = options.get("num_attention_heads") or tower.shape.width // options.get("head_width", 64)
            reshape(
                tower, replace(tower.shape, heads=heads, eps=options.get("layer_norm_eps", tower.shape.eps))
            )
    if not known:
        say(f"no config in {folder}, so heads are guessed to be 64 wide; that is wrong for ViT-H and larger")


def reshape(tower: clip.Tower, shape: clip.Shape) -> None:
    """Set what no tensor shows: the heads, the activation and the norms' epsilon."""
    for module in tower.modules():
        if (
            isinstance(module, clip.Attention) and shape.heads != tower.shape.heads
        ):  # PE-Core's pool has its own
            module.heads = shape.heads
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


def statistics(folder: Path, family: type[clip.CLIP]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and deviation for pixels in 0 to 1: as either library's files state them, or the family's."""
    stated = read(folder / "open_clip_config.json").get("preprocess_cfg") or {}
    processor = read(folder / "processor_config.json").get("image_processor")
    processor = processor or read(folder / "preprocessor_config.json")
    mean = three(stated.get("mean", processor.get("image_mean", family.mean)))
    std = three(stated.get("std", processor.get("image_std", family.std)))
    if not stated:
        check_settings(folder, processor)
        scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
        mean, std = (mean, std) if processor.get("do_normalize", True) else (three(0), three(1))
        mean, std = (tuple(x / scale for x in values) for values in (mean, std))
    if not all(x > 0 for x in std):
        refuse(folder, "the deviation (std or image_std)", std)
    usual = all(abs(a - b) < 1e-6 for a, b in zip(mean + std, family.mean + family.std, strict=True))
    return (family.mean, family.std) if usual else (mean, std)


def apply(folder: Path, model: clip.CLIP, open_clip: bool) -> None:
    """To a model just built from the weights in `folder`."""
    own = folder / ("open_clip_config.json" if open_clip else "config.json")
    is_clip = isinstance(model.tokenizer, clip.Tokenizer)
    if is_clip:
        check_tokenizer(folder, model)
    if open_clip:
        config = read(own)
        check_settings(own, config)
        timm_name = config.get("model_cfg", config).get("vision_cfg", {}).get("timm_model_name")
        width, size = PE_CORES.get(timm_name, (0, 0))
        if width and width == model.vision.shape.width and size != model.image_size:
            refuse(own, "image_size", model.image_size)
    else:
        check_transformers(own, "clip" if is_clip else "siglip")
    if not own.is_file():
        check_heads(folder, model, open_clip)
    model.mean, model.std = statistics(folder, type(model))
