"""A tiny CLIP with the same bytes everywhere, so that files stored with it open as users' files do."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH = 16
TOWER = {"num_attention_heads": 2, "hidden_act": "quick_gelu"}


def shapes():
    square, found = (WIDTH, WIDTH), {}
    layers = {f"self_attn.{x}_proj": square for x in ("q", "k", "v", "out")}
    layers |= {"mlp.fc1": square, "mlp.fc2": square, "layer_norm1": (WIDTH,), "layer_norm2": (WIDTH,)}
    with_bias = {
        f"{tower}_model.encoder.layers.{i}.{name}": shape
        for tower in ("vision", "text")
        for i in range(2)
        for name, shape in layers.items()
    }
    for name in ("vision_model.pre_layrnorm", "vision_model.post_layernorm", "text_model.final_layer_norm"):
        with_bias[name] = (WIDTH,)
    for name, shape in with_bias.items():
        found |= {f"{name}.weight": shape, f"{name}.bias": (WIDTH,)}
    return found | {
        "vision_model.embeddings.class_embedding": (WIDTH,),
        "vision_model.embeddings.patch_embedding.weight": (WIDTH, 3, 8, 8),
        "vision_model.embeddings.position_embedding.weight": (17, WIDTH),
        "text_model.embeddings.token_embedding.weight": (49408, WIDTH),
        "text_model.embeddings.position_embedding.weight": (77, WIDTH),
        "visual_projection.weight": square,
        "text_projection.weight": square,
    }


def write_clip(folder):
    rng = np.random.RandomState(0)  # NumPy never changes this generator's numbers
    weights = {
        name: (rng.randint(-64, 65, shape) / 128 + (len(shape) == 1 and "weight" in name)).astype(np.float32)
        for name, shape in shapes().items()
    }
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    config = {"model_type": "clip", "vision_config": TOWER, "text_config": TOWER}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
