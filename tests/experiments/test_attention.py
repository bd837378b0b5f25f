from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

import backbones
import episodes
import train
from conftest import COLOURS, argv, make_images, real
from experiments import attention
from harness import datasets
from harness.datasets import DEMO
from helpers import numbers, their_features


def test_grad_cam_matches_transformers_and_each_column_differs(flags, tiny_model, tmp_path):
    train.save(train.configure(**flags | {"model": tiny_model}), folder := tmp_path / "$mine$")
    paths = [Path(flags["data"], name, "0.png") for name in COLOURS]
    attention.main(list(map(str, ["--images", *paths, "--adapter", folder, "--remove=1", "--out", tmp_path])))
    columns = numbers(tmp_path, "attention")["columns"]
    assert [column["title"] for column in columns] == ["untuned", "without text block 1", "$mine$"]
    assert len({column["maps"][0]["similarity"] for column in columns}) == 3

    ours, oracle, seen = backbones.load(tiny_model), transformers.AutoModel.from_pretrained(tiny_model), []
    vision = oracle.vision_model
    norm = vision.post_layernorm if hasattr(vision, "head") else vision.encoder.layers[-1].layer_norm1
    norm.register_forward_hook(lambda _, args, out: seen.append(out))
    pixels = episodes.to_tensor([episodes.load_image(path, 32) for path in paths], ours.mean, ours.std)
    out = oracle(ours.tokenize([f"a photo of a {name}." for name in COLOURS]), pixels)
    similarity = (out.image_embeds * out.text_embeds).sum(1)
    A, slope = (
        x[:, -16:].mT.unflatten(2, (4, 4)) for x in (*seen, *torch.autograd.grad(similarity.sum(), seen))
    )
    expected = (slope.mean((2, 3), keepdim=True) * A).sum(1).relu()
    found = [torch.tensor([one[key] for one in columns[0]["maps"]]) for key in ("similarity", "map")]
    assert_close(found, [similarity, expected], atol=1e-6, rtol=1e-3)
    assert expected.max() > 1e-4


def test_a_baseline_adapter_is_drawn_whole_and_without_a_block(flags, tmp_path):
    train.save(train.configure(**flags | {"method": "lora"}), folder := tmp_path / "lora", merge=True)
    path, merged = Path(flags["data"], "red", "0.png"), str(folder / "merged")
    attention.main(argv({"images": path, "baseline": folder, "remove": 1, "out": tmp_path}))
    columns = numbers(tmp_path, "attention")["columns"]
    assert [column["title"] for column in columns] == ["lora", "without text block 1"]
    record = {"query": ["red/0.png"], "classes": ["red"]}
    expected = [their_features(merged, record, flags["data"], skip)[0].item() for skip in (None, 1)]
    assert [column["maps"][0]["similarity"] for column in columns] == pytest.approx(expected, abs=1e-5)


def test_the_map_of_a_eurosat_image_has_trainings_prompt(tiny_clip, tmp_path):
    root = make_images(tmp_path / "set", dict.fromkeys(datasets.layouts.EUROSAT, 1))
    attention.main(argv({"images": root / "SeaLake", "model": tiny_clip, "out": tmp_path}))
    assert numbers(tmp_path, "attention")["columns"][0]["maps"][0]["prompt"] == "a photo of a Sea or Lake."


def test_a_real_map_finds_the_object():
    image = Image.new("RGB", (224, 224))
    image.paste(episodes.load_image(min((DEMO / "bag").iterdir()), 96))
    heat = torch.tensor(attention.grad_cam(real("clip-b32"), image, "a photo of a bag.")["map"])
    bag, *empty = (heat[y : y + 3, x : x + 3].sum() for y in (0, 4) for x in (0, 4))
    assert bag > max(empty)
