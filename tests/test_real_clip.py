"""OpenAI's own weights against outside libraries. VTT_MODELS names others than ViT-B/32."""

import open_clip
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close
from torchvision.transforms import v2

import backbones
import episodes
import predict
import train
from backbones import export
from conftest import real, real_models
from harness.datasets import DEMO

ARCHITECTURES = {"clip-b32": "ViT-B-32", "clip": "ViT-B-16", "clip-l14": "ViT-L-14", "clip-rn50": "RN50"}
MODELS = [name for name in real_models() if name in ARCHITECTURES]
PROMPTS = {"bag": "a photo of a bag.", "sandal": "a photo of a sandal."}
FILES = [min((DEMO / name).iterdir()) for name in PROMPTS]


def their_pixels():
    """The recipe's preprocessing, with open_clip's statistics."""
    statistics = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
    steps = v2.Resize((224, 224)), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(*statistics)
    return torch.stack([v2.Compose(steps)(Image.open(file).convert("RGB")) for file in FILES])


def their_model(name):
    oracle = open_clip.create_model(f"{ARCHITECTURES[name]}-quickgelu")
    oracle.load_state_dict(load_file(backbones.MODELS[name].weights.fetch()), strict=name != "clip-rn50")
    return oracle.eval()


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_tokens_pixels_and_features_match_open_clip(name):
    model, oracle = real(name), their_model(name)
    prompts = [*PROMPTS.values(), "a photo of a Sea or Lake.", "Crème brûlée's 2nd"]
    ids, their_ids = model.tokenize(prompts), open_clip.tokenize(prompts)
    assert torch.equal(ids, their_ids[:, : ids.shape[1]]) and not their_ids[:, ids.shape[1] :].any()
    assert_close(model.encode_text(ids).final, oracle.encode_text(their_ids), atol=1e-4, rtol=0)
    images = [episodes.load_image(file, model.image_size) for file in FILES]
    pixels = episodes.to_tensor(images, model.mean, model.std)
    assert_close(pixels, their_pixels())
    assert_close(model.encode_image(pixels).final, oracle.encode_image(their_pixels()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in backbones.RESNETS])
def test_an_adapter_and_a_merged_checkpoint_match_peft_and_transformers(name, tmp_path):
    export.save(real(name), tmp_path / "base")
    (tmp_path / "classes.txt").write_text("\n".join(PROMPTS))
    flags = {"class_list": str(tmp_path / "classes.txt"), "per_class": 1, "steps": 2, "batch_size": 2}
    train.save(train.configure(model=name, lr=1e-3, device="cpu", **flags), tmp_path / "a", merge=True)
    images = [episodes.load_image(file, 224) for file in FILES]
    ours = predict.Classifier.load(tmp_path / "a", device="cpu").logits(images)

    inputs = open_clip.tokenize(list(PROMPTS.values())), their_pixels()
    with torch.no_grad():
        base = transformers.AutoModel.from_pretrained(tmp_path / "base")
        untuned = base(*inputs).logits_per_image
        image, text, _ = their_model(name)(*inputs[::-1])
        assert_close(untuned, 100 * image @ text.T, atol=1e-3, rtol=0)  # so `base` is OpenAI's model
        assert (ours - untuned).abs().max() > 0.5
        merged = transformers.AutoModel.from_pretrained(tmp_path / "a/merged")
        for theirs in (peft.PeftModel.from_pretrained(base, tmp_path / "a"), merged):
            assert_close(theirs(*inputs).logits_per_image, ours, atol=1e-3, rtol=0)
