"""Checkpoints, images and folders that could be misread without a word."""

import json
import re
import shutil
import struct

import numpy as np
import pytest
import tifffile
import torch
import transformers
from PIL import Image, PngImagePlugin
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import backbones
import episodes
import predict
import train
from conftest import argv, make_images
from harness import datasets
from test_adapter import job as job
from test_clip import assert_matches_open_clip, make_open_clip

RGB = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)


def edit(file, *keys, value):
    config = part = json.loads(file.read_text()) if file.exists() else {}
    for key in keys[:-1]:
        part = part.setdefault(key, {})
    part[keys[-1]] = value
    file.write_text(json.dumps(config))


@pytest.fixture
def folder(tiny_clip, tmp_path):
    return shutil.copytree(tiny_clip, tmp_path / "model")


@pytest.mark.parametrize(
    "section, key, value",
    [
        ("vision_cfg", "pool_type", "avg"),
        ("vision_cfg", "image_size", [16, 64]),
        ("vision_cfg", "norm_kwargs", {"eps": 1e-3}),
        ("text_cfg", "no_causal_mask", True),
        ("text_cfg", "pool_type", "last"),
        ("text_cfg", "hf_tokenizer_name", "bert-base-uncased"),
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
        ("preprocessor_config.json", ["image_std"], [1, 0, 1], "image_std"),
    ],
)
def test_a_transformers_setting_that_we_lack_is_named(folder, file, keys, value, message):
    edit(folder / file, *keys, value=value)
    with pytest.raises(ValueError, match=message):
        backbones.load(str(folder))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5},
        {"do_normalize": False},
        {"rescale_factor": 0.01},
    ],
)
def test_the_preprocessors_statistics_are_honoured(folder, tiny_clip, options):
    processor = transformers.CLIPImageProcessor(do_resize=False, do_center_crop=False, **options)
    processor.save_pretrained(folder)
    model, image = backbones.load(str(folder)), Image.fromarray(RGB)
    assert_close(
        episodes.to_tensor([image], model.mean, model.std), processor(image, return_tensors="pt").pixel_values
    )
    assert (backbones.fingerprint(str(folder)) == backbones.fingerprint(tiny_clip)) == (not options)


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    "file, content, note",
    [
        ("preprocessor_config.json", '{"return_tensors": "pt", "disable_grouping": true}', ""),
        ("preprocessor_config.json", '{"do_something": true}', "do_something is True, which we do not know"),
        ("tokenizer.json", POINTER, "git-lfs"),
        ("merges.txt", POINTER, "CLIP's own is used"),
        ("vocab.json", '{"hello": 0}', "CLIP's own is used"),
        ("model-00001-of-00001.safetensors", None, ""),
    ],
)
def test_files_that_change_no_feature_are_accepted(folder, tiny_clip, capsys, file, content, note):
    (folder / file).write_text(content) if content else (folder / "model.safetensors").rename(folder / file)
    images = [Image.fromarray(RGB).resize((32, 32))]
    ours, plain = (predict.Classifier.zero_shot(["a", "b"], x).logits(images) for x in (folder, tiny_clip))
    err = capsys.readouterr().err
    assert torch.equal(ours, plain) and (note in err if note else not err)


def test_defaults_spelt_out_an_unknown_switch_and_unused_words_are_accepted(tmp_path, capsys):
    oracle, weights = make_open_clip(tmp_path, True), tmp_path / "open_clip_model.safetensors"
    spelt = {"tokenizer_kwargs": {"clean": "lower"}, "norm_kwargs": {"eps": 1e-5}, "a_future_switch": True}
    for key, value in (spelt | {"hf_tokenizer_name": "openai/clip-vit-base-patch16"}).items():
        edit(tmp_path / "open_clip_config.json", "model_cfg", "text_cfg", key, value=value)
    words = torch.cat([oracle.token_embedding.weight, torch.zeros(64, 32)])
    save_file(oracle.state_dict() | {"token_embedding.weight": words}, weights)
    assert_matches_open_clip(backbones.load(str(tmp_path)), oracle)
    assert "a_future_switch" in capsys.readouterr().err
    (tmp_path / "vocab.json").write_text(json.dumps({f"w{i}": i for i in range(49_472)}))
    with pytest.raises(ValueError, match="not CLIP's tokenizer"):
        backbones.load(str(tmp_path))


@pytest.mark.parametrize("rounded_counts", [False, True], ids=["02835d6", "4eeaf80"])
@pytest.mark.parametrize("named", [False, True])
def test_a_run_stored_on_a_rounded_mean_resumes(flags, folder, tmp_path, monkeypatch, rounded_counts, named):
    monkeypatch.chdir(tmp_path)
    flags |= {"model": folder, "method": "zeroshot", "out": flags["out"] if named else None}
    file, mean = folder / "preprocessor_config.json", [0.4815, 0.4578, 0.4082]
    edit(file, "image_mean" if rounded_counts else "unused", value=mean)
    stored = train.run(train.configure(**flags))["folder"]
    edit(file, "image_mean", value=mean)
    assert train.run(train.configure(**flags | {"episodes": 4}))["folder"] == stored


def test_copying_the_weights_out_of_their_file_changes_no_bit(tiny_model):
    pixels = torch.randn(1, 3, 32, 32)
    copied, mapped = (load(tiny_model).encode_image(pixels) for load in (backbones.load, backbones.build))
    assert torch.equal(copied.layers, mapped.layers)


def test_heads_come_from_the_other_librarys_config_or_are_said_to_be_guessed(tmp_path, capsys):
    oracle = make_open_clip(tmp_path, True, text_width=64)
    (tmp_path / "open_clip_config.json").unlink()
    backbones.load(str(tmp_path), "quick_gelu")
    assert "heads are guessed" in capsys.readouterr().err
    transformers.CLIPConfig(
        vision_config={"num_attention_heads": 8}, text_config={"num_attention_heads": 4}
    ).save_pretrained(tmp_path)
    assert_matches_open_clip(backbones.load(str(tmp_path), "quick_gelu"), oracle)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("method", ["lora", "probe"])
def test_a_classifier_rebuilds_its_model_from_the_bare_weights(job, tmp_path, method):
    (model := tmp_path / "model").mkdir()
    make_open_clip(model, True, text_width=64)
    edit(model / "open_clip_config.json", "preprocess_cfg", value={"mean": [0.5] * 3, "std": [0.1] * 3})
    train.main(argv(job | {"model": model, "method": method}) + ["--merge"] * (method == "lora"))
    images = [Image.fromarray(RGB).resize((32, 32))]
    before = predict.Classifier.load(job["save"])
    bare = (model / "open_clip_model.safetensors").rename(tmp_path / "bare.safetensors")
    assert before.model.std == (0.1,) * 3 and before.model.vision.blocks[0].attn.heads == 8
    assert_close(predict.Classifier.load(job["save"], str(bare)).logits(images), before.logits(images))
    assert method == "probe" or backbones.load(str(job["save"] / "merged")).std == pytest.approx([0.1] * 3)


def test_merges_written_as_strings_and_a_start_token(tiny_siglip, tmp_path):
    file = shutil.copytree(tiny_siglip, tmp_path / "model") / "tokenizer.json"
    edit(file, "model", "vocab", "at", value=7)
    edit(file, "model", "merges", value=["a t"])
    assert backbones.load(str(file.parent)).tokenizer("at") == [7, 1]
    edit(file, "post_processor", "single", value=[{"SpecialToken": {"id": "<bos>"}}])
    with pytest.raises(ValueError, match="also has <bos>"):
        backbones.load(str(file.parent))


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


def assert_shows(path, pixels):
    expected = Image.fromarray(pixels).convert("RGB").resize((16, 16), Image.Resampling.BILINEAR)
    assert episodes.load_image(path, 16).tobytes() == expected.tobytes()


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("orientation, turns", [(1, 0), (3, 2), (6, -1), (8, 1)])
@pytest.mark.parametrize("kind", ["rgb", "grey", "planar", "white is zero", "16 bits, white is zero"])
def test_tiffs_are_read_as_shown(tmp_path, kind, orientation, turns, compression):
    grey = RGB[..., 0]
    stored, options = {
        "rgb": (RGB, {}),
        "grey": (grey, {}),
        "planar": (RGB.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}),
        "white is zero": (255 - grey, {"photometric": "miniswhite"}),
        "16 bits, white is zero": ((255 - grey).astype(np.uint16) * 257, {"photometric": "miniswhite"}),
    }[kind]
    tifffile.imwrite(
        tmp_path / "x.tif", stored, compression=compression, extratags=[(274, "H", 1, orientation)], **options
    )
    assert_shows(tmp_path / "x.tif", np.rot90(RGB if stored.ndim == 3 else grey, turns))


def test_a_mask_is_no_page_and_infrared_is_no_alpha(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "x.tif") as file:
        file.write(RGB, metadata=None)
        file.write(np.ones((12, 20), bool), photometric="mask", subfiletype=4, metadata=None)
    assert_shows(path, RGB)
    infrared = RGB[..., 0].copy()
    infrared[0, :3], infrared[4:] = 255, 0  # a bright roof, and water
    tifffile.imwrite(path, np.dstack([RGB, infrared]), photometric="rgb", extrasamples=["unassalpha"])
    with pytest.raises(ValueError, match="more bands"):
        episodes.load_image(path, 16)
    tifffile.imwrite(path, np.ones((3, 8, 8), np.uint16), photometric="rgb", planarconfig="separate")
    with pytest.raises(ValueError, match="planar"):
        episodes.load_image(path, 16)


def test_odd_metadata_and_an_unused_alpha_change_nothing(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_text("notes", "x" * 3_000_000, zip=True)
    Image.fromarray(RGB).save(tmp_path / "x.png", pnginfo=info, exif=b"Exif\0\0nonsense")
    assert_shows(tmp_path / "x.png", RGB)
    pixels = np.dstack([RGB, np.zeros((12, 20), np.uint8)])[::-1].tobytes()
    header = struct.pack("<IiiHHI20x4I", 108, 20, 12, 1, 32, 3, 0xFF, 0xFF00, 0xFF0000, 0xFF000000).ljust(
        108, b"\0"
    )
    (tmp_path / "x.bmp").write_bytes(b"BM" + struct.pack("<III", 0, 0, 122) + header + pixels)
    assert_shows(tmp_path / "x.bmp", RGB)


def test_a_16_bit_pngs_transparent_value_turns_white(tmp_path):
    grey = RGB[..., 0].copy()
    grey[:6] = 3
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "x.png", transparency=3 * 257)
    assert_shows(tmp_path / "x.png", np.where(grey == 3, 255, grey).astype(np.uint8))


def test_a_hot_pixel_does_not_hide_a_dark_image(tmp_path):
    values = np.full((20, 20), 9000, np.uint16)
    values[0, 0] = 65535
    Image.fromarray(values).save(tmp_path / "x.png")
    with pytest.warns(UserWarning, match="nearly black"):
        episodes.load_image(tmp_path / "x.png", 8)


@pytest.mark.parametrize("size, decoded", [((1024, 1024), (1024, 1024)), ((4000, 2400), (500, 300))])
def test_only_a_large_jpeg_is_decoded_in_draft(tmp_path, monkeypatch, size, decoded):
    Image.fromarray(RGB).resize(size).save(tmp_path / "x.jpg")
    shown, sizes = episodes.as_shown, []
    monkeypatch.setattr(
        episodes, "as_shown", lambda file, folder: sizes.append(file.size) or shown(file, folder)
    )
    found = np.asarray(episodes.load_image(tmp_path / "x.jpg", 32), int)
    whole = Image.open(tmp_path / "x.jpg").resize((32, 32), Image.Resampling.BILINEAR)
    assert sizes == [decoded] and np.abs(found - whole).max() <= 3


@pytest.mark.parametrize(
    "folders, splits, note",
    [
        ("seg_train/seg_train/red seg_train/seg_train/blue seg_test/red other", "seg_test, seg_train", ""),
        ("my_train/red my_train/blue my_test", "my_test, my_train", ""),
        ("TrainingSet/red TrainingSet/blue val2017/red", "TrainingSet, val2017", ""),
        (
            "healthy/june healthy/july blight/june blight/july",
            None,
            "blight, healthy have the same subfolders",
        ),
        ("train_station/day train_station/night test_track/wet test_track/dry", None, ""),
        ("cats/images dogs/images", None, ""),
        ("Test1/a Test1/b Test2/c Test2/d control", None, ""),
        ("train bus test_tube", None, ""),
        ("valid invalid 猫", None, ""),
        ("red blue again/red again/blue", None, "again is read as a class, but holds class folders"),
        ("0 class_1 n01440764", None, "0, class_1, n01440764 mean nothing to the text encoder"),
    ],
)
def test_folders_are_refused_only_if_surely_splits(tmp_path, capsys, folders, splits, note):
    root = make_images(tmp_path / "set", dict.fromkeys(folders.split(), 1))
    tops = sorted(path.name for path in root.iterdir())
    (listed := tmp_path / "list.txt").write_text("\n".join(tops))
    if splits:
        with pytest.raises(ValueError, match=rf"holds splits \({splits}\).*--class-list"):
            datasets.load(str(root))
    assert list(datasets.load(str(root), class_list=str(listed) if splits else None).classes) == tops
    err = capsys.readouterr().err
    assert note in err if note else not err


def test_a_split_among_the_classes_and_other_files_are_left_out_and_named(tmp_path, capsys):
    make_images(tmp_path, dict.fromkeys(["red", "blue", "valid/red", "valid/blue"], 1))
    for name in ("a.jp2", "b", "notes.txt"):
        (tmp_path / "red" / name).touch()
    assert datasets.load(str(tmp_path)).classes == {"blue": ["blue/0.png"], "red": ["red/0.png"]}
    err = capsys.readouterr().err
    assert "left out: valid, a split" in err and "2 file(s) of other kinds" in err


def test_a_folder_of_ones_own_called_demo_is_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    assert datasets.load("demo").root == datasets.DEMO
    make_images(tmp_path / "demo", {"red": 1, "blue": 1})
    assert list(datasets.load("demo").classes) == ["blue", "red"]


def test_copies_in_val_are_not_scored_and_a_lost_class_is_named(job, tmp_path, capsys):
    val = make_images(tmp_path / "val", {"red": 2}, seed=1)
    Image.open(job["data"] / "red/0.png").save(val / "red/again.bmp")
    train.main(argv(job | {"val": val, "steps": 1, "lr": 1e-9}))
    out, err = capsys.readouterr()
    assert "of 2 images" in out and "1 of --val's images" in err and "again.bmp" in err
    found = predict.Classifier.load(job["save"]).predict(job["data"])
    lost = {"blue", "green", "red"} - {
        x.path.parent.name for x in found if x.path.parent.name in x.probabilities
    }
    assert lost and set(re.findall(r"(\w+) \(0 of", out.splitlines()[-2])) == lost
