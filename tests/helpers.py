"""What the tests of several files share."""

import csv
import io
import json
import zipfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torchvision.transforms import v2

import backbones
import clip
import episodes
import train
import vtt
from conftest import argv, real_models, refusal, shake
from experiments import ablations
from harness import datasets, origin, results
from harness.datasets import DEMO
from harness.hardware.speed import FastFit
from plumbing.files import append_line

CLOSE = {"atol": 1e-4, "rtol": 0}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_open_clip(folder, oracle, config):
    save_file(oracle.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return str(folder), oracle


def refused(flags, **changes):
    return refusal(train.main, argv(flags | changes))


EUROSAT = {"benchmark": "eurosat", "classes": 10, "images": 27_000}


def write_run(folder, accuracies, data=EUROSAT, kind=train.Config, name=None, code=None, image="0", **flags):
    """A finished run's files, with no work done."""
    config = kind(**train.recipe(**{"data": "eurosat", "episodes": len(accuracies)} | flags))
    settings = origin.settings_of(config) | {"method": name or config.method, "data": "hash", "names": {}}
    settings["model"] = backbones.MODELS[config.model].weights.sha256
    came_from = origin.Origin(settings, flags.get("precision", "float32"), code)
    results.write_header(folder := Path(folder), came_from, {"data": "eurosat", "model": config.model}, [])
    for index, accuracy in enumerate(accuracies):
        record = {"episode": index, "accuracy": accuracy, "classes": ["a"], "query": []}
        record |= {"support": [f"{config.seed}/{index}"], "origin": came_from.stamp() | {"images": image}}
        append_line(folder / "episodes.jsonl", json.dumps(record))
    (folder / "summary.json").write_text(json.dumps({"config": asdict(config), "data": data}))
    return folder


def edit_code(monkeypatch):
    """As if L_VtT had been changed in vtt.py."""
    forward = vtt.VtT.forward
    monkeypatch.setattr(vtt.VtT, "forward", lambda self, image, text: 2 * forward(self, image, text))


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if not file.name.startswith(".")}


def build(root, paths, texts=None):
    for path, text in (dict.fromkeys(paths, "") | (texts or {})).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text.encode())
    return root


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def zipped(contents):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in contents.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def numbers(folder, name):
    assert Image.open(Path(folder, f"{name}.png")).entropy() > 1
    return json.loads(Path(folder, f"{name}.json").read_text())


def their_features(folder, record, data, skip=None):
    ours, oracle = backbones.load(folder), transformers.AutoModel.from_pretrained(folder)
    if skip:
        del oracle.text_model.encoder.layers[skip - 1]
    images = [episodes.load_image(Path(data, path), 32) for path in record["query"]]
    ids = ours.tokenize([f"a photo of a {datasets.readable(name)}." for name in record["classes"]])
    out = oracle(ids, episodes.to_tensor(images, ours.mean, ours.std))
    return out.image_embeds @ out.text_embeds.T, torch.arange(3).repeat_interleave(4)


CPU, GPU = torch.device("cpu"), torch.device("cuda:0")


def interrupt():
    raise KeyboardInterrupt


RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)


def edit(file, *keys, value):
    config = part = json.loads(file.read_text()) if file.exists() else {}
    for key in keys[:-1]:
        part = part.setdefault(key, {})
    part[keys[-1]] = value
    file.write_text(json.dumps(config))


class Named(torch.nn.Module):
    def forward(self, image_layers, text_layers, labels=None):
        return 0 * image_layers.sum() + labels.sum()


def rows(text):
    return list(csv.reader(io.StringIO(text, newline="")))


ARCHITECTURES = {"clip-b32": "ViT-B-32", "clip": "ViT-B-16", "clip-l14": "ViT-L-14", "clip-rn50": "RN50"}


MODELS = [name for name in real_models() if name in ARCHITECTURES]


REAL_PROMPTS = {"bag": "a photo of a bag.", "sandal": "a photo of a sandal."}


FILES = [min((DEMO / name).iterdir()) for name in REAL_PROMPTS]


def their_pixels():
    """The recipe's preprocessing, with open_clip's statistics."""
    statistics = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
    steps = v2.Resize((224, 224)), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(*statistics)
    return torch.stack([v2.Compose(steps)(Image.open(file).convert("RGB")) for file in FILES])


def their_model(name):
    oracle = open_clip.create_model(f"{ARCHITECTURES[name]}-quickgelu")
    oracle.load_state_dict(load_file(backbones.MODELS[name].weights.fetch()), strict=name != "clip-rn50")
    return oracle.eval()


def variant(flags, name, **changes):
    ((config, method),) = ablations.runs(name, train.configure(**flags | changes))
    learner = method.learner(backbones.load(config.model), config)
    torch.manual_seed(0)
    learner.reset(["a photo of a cat.", "a photo of a sea lion."])
    return method, learner, method.auxiliary and shake(method.auxiliary(learner.model, config))


def tokens():
    return torch.randn(3, 2, 24), torch.randn(3, 2, 24)


def shaped(vision, text, tokens, embed_dim):
    towers = [clip.Shape(width, depth, width // 64, 4 * width, "gelu") for width, depth in (vision, text)]
    with torch.device("meta"):
        model = (
            clip.VisionTower(towers[0], tokens, 16, embed_dim),
            clip.TextTower(towers[1], 77, 49408, embed_dim),
        )
    return clip.CLIP(*model, clip.Tokenizer(backbones.MERGES))


def setup(flags, **changes):
    config = train.configure(**flags | changes)
    method = train.find_method(config.method)
    learner = method.learner(backbones.load(config.model).to(config.device), config)
    return method, learner, datasets.load(config.data)


def collect(steps):
    return lambda number, step: steps.append(step)


def fast_fit(on_step=None):
    """`train.fit` as a run has it."""
    return partial(FastFit(train.fit, train.gradients), on_step=on_step)


def tuned(flags, index=0, **changes):
    """One episode's record, its tuned tensors and its steps."""
    method, learner, dataset = setup(flags, **changes)
    steps = []
    record = train.run_episode(method, learner, dataset, index, fast_fit(collect(steps)))
    return record, [p.detach() for p in learner.parameters()], steps


PROMPTS = ["a photo of a cat.", "a photo of a Herbaceous Vegetation Land.", "x"]


THEIRS = open_clip.SimpleTokenizer()


def make_open_clip(folder, quick_gelu, text_width=32, head_width=16, width=128):
    torch.manual_seed(0)
    config = {
        "embed_dim": 24,
        "vision_cfg": {
            "image_size": 32,
            "patch_size": 8,
            "width": width,
            "layers": 2,
            "head_width": head_width,
        },
        "text_cfg": {"width": text_width, "heads": text_width // head_width, "layers": 3},
    } | ({"quick_gelu": True} if quick_gelu else {})
    oracle = shake(open_clip.CLIP(**config))
    save_file(oracle.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return oracle


@torch.no_grad()
def assert_matches_open_clip(model, oracle):
    images = torch.randn(3, 3, 32, 32)
    assert_close(model.encode_image(images).final, oracle.encode_image(images), **CLOSE)
    assert_close(
        model.encode_text(model.tokenize(PROMPTS)).final, oracle.encode_text(THEIRS(PROMPTS)), **CLOSE
    )


def photo(*seed):
    """Coloured blotches that say nothing about any class."""
    blotches = np.random.default_rng(seed).integers(30, 200, (4, 4, 3), np.uint8)
    return Image.fromarray(blotches).resize((64, 64), Image.Resampling.BICUBIC)


def put_photos(root, pictures):
    for path, picture in pictures.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        picture.save(root / path)
    return root
