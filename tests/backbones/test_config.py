import json

import open_clip
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

import backbones
import clip
import episodes
import predict
from helpers import RGB, assert_matches_open_clip, edit, make_open_clip

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    "section, key, value",
    [
        ("vision_cfg", "pool_type", "avg"),
        ("vision_cfg", "image_size", [16, 64]),
        ("vision_cfg", "norm_kwargs", {"eps": 1e-3}),
        ("text_cfg", "no_causal_mask", True),
        ("text_cfg", "pool_type", "last"),
        ("text_cfg", "hf_tokenizer_name", "bert-base-uncased"),
        ("text_cfg", "hf_tokenizer_name", "someone/multilingual-clip"),
        ("text_cfg", "a_future_switch", True),
        ("text_cfg", "tokenizer_kwargs", {"clean": "canonicalize"}),
    ],
)
def test_an_open_clip_setting_that_we_lack_is_named(tmp_path, section, key, value):
    make_open_clip(tmp_path, True)
    edit(tmp_path / "open_clip_config.json", "model_cfg", section, key, value=value)
    with pytest.raises(ValueError, match=rf"{section}.{key}(\.\w+)? is"):
        backbones.load(str(tmp_path))


@pytest.mark.parametrize(
    "file, keys, value, message",
    [
        ("config.json", ["model_type"], "metaclip_2", "metaclip_2"),
        ("config.json", ["text_config", "eos_token_id"], 7, "eos_token_id"),
        ("config.json", ["vision_config"], 3, "wrong kind"),
        ("tokenizer.json", ["model", "vocab"], {"a": 0}, "not CLIP's tokenizer"),
        ("preprocessor_config.json", ["do_flip_channel_order"], True, "do_flip_channel_order"),
        ("preprocessor_config.json", ["do_something"], True, "do_something"),
        ("config.json", ["auto_map"], {"AutoModel": "mine.Model"}, "auto_map"),
        ("preprocessor_config.json", ["image_std"], [1, 0, 1], "image_std"),
    ],
)
def test_a_transformers_setting_that_we_lack_is_named(model_folder, file, keys, value, message):
    edit(model_folder / file, *keys, value=value)
    with pytest.raises(ValueError, match=message):
        backbones.load(str(model_folder))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5},
        {"do_normalize": False},
        {"rescale_factor": 0.01},
    ],
)
def test_the_preprocessors_statistics_are_honoured(model_folder, tiny_clip, options):
    processor = transformers.CLIPImageProcessor(do_resize=False, do_center_crop=False, **options)
    processor.save_pretrained(model_folder)
    model, image = backbones.load(str(model_folder)), Image.fromarray(RGB)
    assert_close(
        episodes.to_tensor([image], model.mean, model.std), processor(image, return_tensors="pt").pixel_values
    )
    assert (backbones.fingerprint(str(model_folder)) == backbones.fingerprint(tiny_clip)) == (not options)


@pytest.mark.parametrize(
    "file, content",
    [
        ("preprocessor_config.json", '{"return_tensors": "pt", "disable_grouping": true}'),
        ("tokenizer.json", POINTER),
        ("merges.txt", POINTER),
        ("vocab.json", '{"hello": 0}'),
        ("model-00001-of-00001.safetensors", None),
    ],
)
def test_files_that_change_no_feature_are_accepted(model_folder, tiny_clip, capsys, file, content):
    (model_folder / file).write_text(content) if content else (model_folder / "model.safetensors").rename(
        model_folder / file
    )
    images = [Image.fromarray(RGB).resize((32, 32))]
    ours, plain = (
        predict.Classifier.zero_shot(["a", "b"], x).logits(images) for x in (model_folder, tiny_clip)
    )
    err = capsys.readouterr().err
    assert torch.equal(ours, plain) and not err


def test_defaults_spelt_out_a_switch_that_is_off_and_unused_words_are_accepted(tmp_path):
    oracle, weights = make_open_clip(tmp_path, True), tmp_path / "open_clip_model.safetensors"
    spelt = {"tokenizer_kwargs": {"clean": "lower"}, "norm_kwargs": {"eps": 1e-5}, "a_future_switch": False}
    for key, value in (spelt | {"hf_tokenizer_name": "openai/clip-vit-base-patch16"}).items():
        edit(tmp_path / "open_clip_config.json", "model_cfg", "text_cfg", key, value=value)
    words = torch.cat([oracle.token_embedding.weight, torch.zeros(64, 32)])
    save_file(oracle.state_dict() | {"token_embedding.weight": words}, weights)
    assert_matches_open_clip(backbones.load(str(tmp_path)), oracle)
    (tmp_path / "vocab.json").write_text(json.dumps({f"w{i}": i for i in range(49_472)}))
    with pytest.raises(ValueError, match="not CLIP's tokenizer"):
        backbones.load(str(tmp_path))


def test_heads_come_from_the_other_librarys_config_or_are_asked_for(tmp_path, capsys):
    oracle = make_open_clip(tmp_path, True, text_width=64)
    (tmp_path / "open_clip_config.json").unlink()
    with pytest.raises(ValueError, match="cannot tell the vision tower's number of heads"):
        backbones.load(str(tmp_path), "quick_gelu")
    transformers.CLIPConfig(
        vision_config={"num_attention_heads": 8}, text_config={"num_attention_heads": 4}
    ).save_pretrained(tmp_path)
    assert_matches_open_clip(backbones.load(str(tmp_path), "quick_gelu"), oracle)
    assert not capsys.readouterr().err


def test_a_preprocessor_that_cannot_be_read_is_not_passed_over(model_folder):
    (model_folder / "preprocessor_config.json").write_text(POINTER)
    with pytest.raises(ValueError, match="preprocessor_config.json is not a valid JSON"):
        backbones.load(str(model_folder))


def test_heads_are_assumed_only_where_all_of_open_clips_models_agree():
    configs = [open_clip.get_model_config(name) for name in open_clip.list_models()]
    vision = [x.get("vision_cfg", {}) for x in configs]
    heads = {
        (x["width"], x.get("head_width", 64))
        for x in vision
        if isinstance(x.get("layers"), int) and "width" in x
    }
    heads |= {
        (x["width"], x["width"] / x["heads"])
        for x in (x.get("text_cfg", {}) for x in configs)
        if "heads" in x
    }
    assert {size for width, size in heads if width in clip.HEADS_OF_64[1:]} == {64} and (1280, 80) in heads
