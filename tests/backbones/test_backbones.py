import subprocess
import sys

import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import backbones
import episodes
from conftest import ROOT
from harness.datasets import DEMO
from helpers import CLOSE, PROMPTS, THEIRS


@pytest.mark.parametrize("family", ["pe_core", "resnet"])
@torch.no_grad()
def test_features_match_open_clip(request, family):
    folder, oracle = request.getfixturevalue(family)
    model = backbones.load(folder)
    images, ids = (
        torch.randn(3, 3, model.image_size, model.image_size),
        THEIRS(PROMPTS, oracle.context_length),
    )
    assert_close(model.encode_image(images).final, oracle.encode_image(images), **CLOSE)
    assert_close(model.encode_text(model.tokenize(PROMPTS)).final, oracle.encode_text(ids), **CLOSE)


@pytest.mark.parametrize(
    "family, name, tag", [("pe_core", "PE-Core-B-16", "meta"), ("resnet", "RN50", "openai")]
)
def test_preprocessing_matches_open_clips_for_the_real_weights(request, family, name, tag):
    """Its mean and deviation. The recipe squashes bilinearly on every backbone, as PE-Core itself does."""
    model, theirs = (
        backbones.load(request.getfixturevalue(family)[0]),
        open_clip.get_pretrained_cfg(name, tag),
    )
    resize = {"resize_mode": "squash", "interpolation": "bilinear"}
    assert (theirs.items() >= resize.items()) == (family == "pe_core")
    transform = open_clip.image_transform(model.image_size, False, theirs["mean"], theirs["std"], **resize)
    path = next((DEMO / "bag").iterdir())
    ours = episodes.to_tensor([episodes.load_image(path, model.image_size)], model.mean, model.std)
    assert_close(ours[0], transform(Image.open(path)))


def test_a_model_with_no_known_hash_says_so_and_is_known_by_its_file(pe_core, server, capsys):
    pin, file = backbones.MODELS["pe-core"].weights, backbones.local_weights(pe_core[0])
    server.routes[f"/{pin.repo}/resolve/{pin.commit}/{pin.name}"] = file.read_bytes()
    assert (
        backbones.fingerprint("pe-core")
        == backbones.weights_hash("pe-core")
        == backbones.weights_hash(str(file))
    )
    assert len(server.requests) == 1 and "no hash is known" in capsys.readouterr().err


def test_a_family_that_is_added_wins_over_one_of_ours(tiny_siglip, monkeypatch):
    monkeypatch.setitem(backbones.FAMILIES, "logit_bias", lambda *args: "mine")
    assert backbones.load(tiny_siglip) == "mine"


def test_another_module_named_clip_is_named():
    script = "import sys, types; sys.modules['clip'] = types.ModuleType('clip'); import train"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "cannot import name 'CLIP' from 'clip'" in done.stderr.splitlines()[-1]


def test_copying_the_weights_out_of_their_file_changes_no_bit(tiny_model):
    pixels = torch.randn(1, 3, 32, 32)
    copied, mapped = (load(tiny_model).encode_image(pixels) for load in (backbones.load, backbones.build))
    assert torch.equal(copied.layers, mapped.layers)


@pytest.mark.parametrize(
    "names, change, message",
    [
        (["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"], dict, "shards"),
        (["pytorch_model.bin"], dict, "pytorch_model.bin, a pickle"),
        (["model.safetensors"], lambda x: {f"_orig_mod.{k}": v for k, v in x.items()}, "prefix '_orig_mod.'"),
        (
            ["model.safetensors"],
            lambda x: {"vision_model.embeddings.patch_embedding.weight": torch.ones(2, 2)},
            "NaFlex",
        ),
    ],
)
def test_other_kinds_of_file_say_what_they_are(tiny_clip, tmp_path, names, change, message):
    for name in names:
        save_file(change(load_file(f"{tiny_clip}/model.safetensors")), tmp_path / name)
    with pytest.raises(ValueError, match=message):
        backbones.load(str(tmp_path))
