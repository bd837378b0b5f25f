import random
import shutil

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import backbones
import episodes
from conftest import make_siglip, real, real_models
from harness.datasets import DEMO
from helpers import CLOSE, edit

REAL = backbones.MODELS["siglip2"]


@pytest.fixture(scope="module")
def real_siglip():
    if "siglip2" not in real_models():
        pytest.skip("a 1.5 GB download: name siglip2 in VTT_MODELS")
    return real("siglip2")


@pytest.fixture(scope="module")
def their_tokenizer(real_siglip):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_file(str(REAL.tokenizer.fetch())), pad_token="<pad>"
    )


@torch.no_grad()
def test_every_layer_matches_transformers(tmp_path):
    oracle, model = make_siglip(tmp_path), backbones.load(str(tmp_path))
    images, ids = torch.randn(2, 3, 32, 32), model.tokenize(["a cat.", "é"])
    vision, text = oracle.vision_model, oracle.text_model
    hidden = vision(images, output_hidden_states=True).hidden_states[1:]
    expected = torch.stack([vision.head(vision.post_layernorm(x)) for x in hidden], 1)
    assert_close(model.encode_image(images).layers, expected, **CLOSE)
    hidden = text(ids, output_hidden_states=True).hidden_states[1:]
    expected = torch.stack([text.head(text.final_layer_norm(x)[:, -1]) for x in hidden], 1)
    assert_close(model.encode_text(ids).layers, expected, **CLOSE)


def test_another_models_tokenizer_is_refused(tmp_path):
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(ValueError, match="not SigLIP 2's tokenizer"):
        backbones.siglip2.Tokenizer(tmp_path / "tokenizer.json")


@torch.no_grad()
def test_real_features_match_transformers(real_siglip, their_tokenizer):
    config = transformers.SiglipConfig(text_config={"vocab_size": 256000})
    oracle = transformers.SiglipModel.from_pretrained(
        None, config=config, state_dict=load_file(REAL.weights.fetch())
    )
    prompts = ["a photo of a Sea or Lake.", "crème brûlée"]
    ids = their_tokenizer(
        [p.lower() for p in prompts], padding="max_length", max_length=64, return_tensors="pt"
    )
    assert torch.equal(real_siglip.tokenize(prompts), ids.input_ids)
    ours = real_siglip.encode_text(ids.input_ids).final
    assert_close(ours, oracle.get_text_features(ids.input_ids).pooler_output, **CLOSE)
    image = episodes.load_image(next((DEMO / "bag").iterdir()), real_siglip.image_size)
    pixels = episodes.to_tensor([image], real_siglip.mean, real_siglip.std)
    assert_close(pixels, transformers.SiglipImageProcessor()(image, return_tensors="pt").pixel_values)
    assert_close(
        real_siglip.encode_image(pixels).final, oracle.get_image_features(pixels).pooler_output, **CLOSE
    )


def test_real_ids_match_transformers(real_siglip, their_tokenizer):
    rng = random.Random(0)
    pieces = [*map(chr, range(32, 127)), *"   \t\n▁éЖ猫🐶\U000e0fff", "photo", "ing", "<b>", "<eos>", "\n\n"]
    for text in ["", *("".join(rng.choices(pieces, k=rng.randint(1, 25))) for _ in range(1000))]:
        assert real_siglip.tokenizer(text) == their_tokenizer(text.lower()).input_ids, text


def test_merges_written_as_strings_and_a_start_token(tiny_siglip, tmp_path):
    file = shutil.copytree(tiny_siglip, tmp_path / "model") / "tokenizer.json"
    edit(file, "model", "vocab", "at", value=7)
    edit(file, "model", "merges", value=["a t"])
    assert backbones.load(str(file.parent)).tokenizer("at") == [7, 1]
    edit(file, "post_processor", "single", value=[{"SpecialToken": {"id": "<bos>"}}])
    with pytest.raises(ValueError, match="also has <bos>"):
        backbones.load(str(file.parent))
