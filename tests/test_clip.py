import hashlib
import shutil

import open_clip
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import backbones
import clip
import episodes
from conftest import make_transformers_clip, real
from experiments.bench import step
from helpers import (
    CLOSE,
    CPU,
    FILES,
    MODELS,
    PROMPTS,
    REAL_PROMPTS,
    THEIRS,
    assert_matches_open_clip,
    make_open_clip,
    their_model,
    their_pixels,
)

OURS = clip.Tokenizer(backbones.MERGES)


@pytest.mark.parametrize("activation", ["quick_gelu", "gelu"])
@torch.no_grad()
def test_every_layer_matches_transformers(tmp_path, activation):
    oracle, model = make_transformers_clip(tmp_path, activation), backbones.load(str(tmp_path))
    images, ids = torch.randn(3, 3, 32, 32), THEIRS(PROMPTS)
    image, text = model.encode_image(images), model.encode_text(model.tokenize(PROMPTS))
    theirs = oracle.get_image_features(images, output_hidden_states=True)
    assert_close(image.final, theirs.pooler_output, **CLOSE)
    hidden = torch.stack(theirs.hidden_states[1:], 1)[:, :, 0]
    assert_close(image.layers, oracle.visual_projection(oracle.vision_model.post_layernorm(hidden)), **CLOSE)
    theirs = oracle.get_text_features(ids, output_hidden_states=True)
    assert_close(text.final, theirs.pooler_output, **CLOSE)
    hidden = torch.stack(theirs.hidden_states[1:], 2)[range(3), ids.argmax(1)]
    assert_close(text.layers, oracle.text_projection(oracle.text_model.final_layer_norm(hidden)), **CLOSE)


@pytest.mark.parametrize("quick_gelu", [True, False])
def test_features_match_open_clip(tmp_path, quick_gelu):
    oracle = make_open_clip(tmp_path, quick_gelu)
    (tmp_path / "config.json").write_text('{"architecture": "timm\'s own"}')
    save_file({"head.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    assert_matches_open_clip(backbones.load(str(tmp_path)), oracle)


def test_a_bare_file_needs_its_activation_stated(tmp_path):
    oracle = make_open_clip(tmp_path, True, text_width=64, head_width=64, width=192)
    (tmp_path / "open_clip_config.json").unlink()
    file = str((tmp_path / "open_clip_model.safetensors").rename(tmp_path / "mine.safetensors"))
    with pytest.raises(ValueError, match="--activation"):
        backbones.load(file)
    assert_matches_open_clip(backbones.load(file, "quick_gelu"), oracle)


def test_a_named_clip_downloads_and_loads_with_quick_gelu(tmp_path, server, monkeypatch):
    oracle = make_open_clip(tmp_path, True, text_width=64, head_width=64, width=192)
    body, real = (tmp_path / "open_clip_model.safetensors").read_bytes(), backbones.MODELS["clip"].weights
    tiny = backbones.openai("base_patch16", real.commit, len(body), hashlib.sha256(body).hexdigest())
    monkeypatch.setitem(backbones.MODELS, "clip", tiny)
    server.routes[f"/timm/vit_base_patch16_clip_224.openai/resolve/{real.commit}/{real.name}"] = body
    assert_matches_open_clip(backbones.load("clip"), oracle)


def test_old_transformers_files_in_half_precision_load(tmp_path, tiny_clip):
    weights = {key: tensor.half() for key, tensor in load_file(f"{tiny_clip}/model.safetensors").items()}
    weights["text_model.embeddings.position_ids"] = torch.arange(77)[None]
    save_file(weights, tmp_path / "model.safetensors")
    shutil.copy(f"{tiny_clip}/config.json", tmp_path)
    model = backbones.load(str(tmp_path))
    assert {(p.dtype, p.requires_grad) for p in model.parameters()} == {(torch.float32, False)}


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda weights: weights.pop("text_projection.weight"), "text.projection.weight"),
        (lambda weights: weights.pop("vision_model.pre_layrnorm.bias"), "pre_norm.bias"),
        (lambda weights: weights.update({"layer_scale": torch.ones(1)}), "layer_scale"),
    ],
)
def test_another_architecture_is_refused(tmp_path, tiny_clip, damage, message):
    damage(weights := load_file(f"{tiny_clip}/model.safetensors"))
    save_file(weights, tmp_path / "model.safetensors")
    shutil.copy(f"{tiny_clip}/config.json", tmp_path)
    with pytest.raises(ValueError, match=message):
        backbones.load(str(tmp_path))


def test_a_cut_off_file_is_named(tmp_path, tiny_clip):
    shutil.copytree(tiny_clip, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="model.safetensors is not a whole"):
        backbones.load(str(tmp_path))


@pytest.mark.parametrize("depth", [0, 2])
def test_resuming_from_a_prefix_equals_one_pass(tiny_model, depth):
    model, images = backbones.load(tiny_model), torch.randn(2, 3, 32, 32)
    whole, prefix = model.encode_image(images), model.prefix(images, depth)
    assert_close(model.encode_image(prefix).layers, whole.layers)
    assert_close(model.encode_image(prefix, layers=False).final, whole.final)


def test_a_block_can_be_skipped_from_outside(tiny_clip):
    model, oracle = backbones.load(tiny_clip), transformers.CLIPModel.from_pretrained(tiny_clip)
    model.text.blocks[0] = torch.nn.Identity()
    del oracle.text_model.encoder.layers[0]
    theirs = oracle.get_text_features(THEIRS(PROMPTS)).pooler_output
    assert_close(model.encode_text(model.tokenize(PROMPTS)).final, theirs, **CLOSE)


@pytest.mark.parametrize(
    "text",
    [
        *("", "A  Photo of\tBoeing 737-800", "it's a dog's life!!", "!'s we'll 'LL", "crème brûlée"),
        *("cre\u0300me", "annual_crop &amp;amp; 猫 🐶", "it’s ﬁne “so”", "m² ½ Ⅳ …", "ＡＢＣ１ ｶﾞ"),
        *("\ufeffa\x00b", "#hashtag ###", "İstanbul ΣΟΦΟΣ", "aaaaaaa hahahaha", "no\u00a0break"),
    ],
)
def test_ids_match_open_clip(text):
    assert OURS(text) == [49406, *THEIRS.encode(text), 49407]


def test_ids_match_open_clip_on_imagenet_names():
    for name in open_clip.IMAGENET_CLASSNAMES:
        assert OURS(name)[1:-1] == THEIRS.encode(name)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.text([*map(chr, range(32, 127)), *"'''st  \t\néñжЖ猫²🐶"], max_size=40))
def test_ids_match_open_clip_on_random_text(text):
    assert OURS(text)[1:-1] == THEIRS.encode(text)


@pytest.mark.parametrize("prompt", ["a " * 76, "a" * 1_000_000], ids=["one too many", "huge"])
def test_a_prompt_past_the_context_is_refused(tiny_clip, prompt):
    model = backbones.load(tiny_clip)
    assert model.tokenize(["a " * 75]).shape == (1, 77)
    with pytest.raises(ValueError, match="77 tokens"):
        model.tokenize([prompt])


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_tokens_pixels_and_features_match_open_clip(name):
    model, oracle = real(name), their_model(name)
    prompts = [*REAL_PROMPTS.values(), "a photo of a Sea or Lake.", "Crème brûlée's 2nd"]
    ids, their_ids = model.tokenize(prompts), open_clip.tokenize(prompts)
    assert torch.equal(ids, their_ids[:, : ids.shape[1]]) and not their_ids[:, ids.shape[1] :].any()
    assert_close(model.encode_text(ids).final, oracle.encode_text(their_ids), atol=1e-4, rtol=0)
    images = [episodes.load_image(file, model.image_size) for file in FILES]
    pixels = episodes.to_tensor(images, model.mean, model.std)
    assert_close(pixels, their_pixels())
    assert_close(model.encode_image(pixels).final, oracle.encode_image(their_pixels()), atol=1e-4, rtol=0)


def test_the_last_block_skips_tokens_that_nothing_reads(tiny_model):
    case, outcomes, work = step.Case(tiny_model, CPU, batch_size=3), [], []
    for _ in range(2):
        torch.manual_seed(0)  # even the dropout masks are the same
        work.append(step.count(lambda: outcomes.append(case.gradients())))
        case.learner.model.vision.pooled = case.learner.model.text.pooled = None
    assert work[0] < 0.97 * work[1]
    assert_close(*outcomes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("change", ["block", "attention", "hook", "pooling"])
def test_outside_code_at_the_last_block_still_gets_every_token(tiny_clip, change):
    model, pixels = backbones.load(tiny_clip), torch.randn(2, 3, 32, 32)
    block = model.vision.blocks[-1]
    if change == "block":
        model.vision.blocks[-1] = torch.nn.Sequential(block)
    elif change == "attention":
        block.attn = torch.nn.Sequential(block.attn)
    elif change == "hook":
        block.mlp.register_forward_hook(lambda _, args, out: out.flip(1))
    else:
        model.vision.pool = lambda x: x.mean(1)[:, :24]
    assert_close(model.train().encode_image(pixels), model.eval().encode_image(pixels))


def test_quick_gelu_is_its_definition():
    x = torch.linspace(-30, 30, 601, requires_grad=True)
    ours, plain = clip.ACTIVATIONS["quick_gelu"](x), x * torch.sigmoid(1.702 * x)
    assert_close((ours, torch.autograd.grad(ours.sum(), x)), (plain, torch.autograd.grad(plain.sum(), x)))


@pytest.mark.parametrize("bias", [False, True])
def test_the_patch_embedding_as_a_product_is_the_convolution(bias):
    layer, x = clip.Patches(3, 5, 4, 4, bias=bias), torch.randn(2, 3, 9, 14)
    assert_close(layer.as_product(x), F.conv2d(x, layer.weight, layer.bias, 4))
