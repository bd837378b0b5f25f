"""train.py --save, and the adapter folder."""

import io
import json
import random
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from harness.learner import StreamedSupport
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import backbones
import clip
import episodes
import predict
import train
from conftest import ROOT, argv, examples, make_images, make_transformers_clip, refusal
from harness.datasets import DEMO
from own_images import adapter
from test_train import setup

CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture
def job(tiny_clip, tmp_path):
    data = make_images(tmp_path / "images", {"red": 1, "green": 2, "blue": 4})
    sizes = {"steps": 3, "batch_size": 6, "lr": 1e-2, "device": "cpu"}
    return sizes | {"data": data, "model": tiny_clip, "save": tmp_path / "adapter"}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("tune", ["vision", "both"])
def test_five_ways_to_the_same_logits(job, tiny_model, tmp_path, monkeypatch, tune):
    images = [episodes.load_image(path, 32) for path in job["data"].rglob("*.png")]
    prompts, write, live = {c: f"a photo of a {c}." for c in ("blue", "green", "red")}, adapter.write, []

    def watched(folder, model, **more):
        live.append(predict.Classifier(model, prompts).logits(images))
        write(folder, model, **more)

    monkeypatch.setattr(adapter, "write", watched)
    train.main([*argv(job | {"model": tiny_model, "tune": tune, "lora_blocks": 2, "alpha": 5.5}), "--merge"])
    shutil.rmtree(job["data"])
    folder, ours = job["save"].rename(tmp_path / "moved"), backbones.load(tiny_model)
    assert (predict.Classifier(ours, prompts).logits(images) - live[0]).abs().max() > 0.1
    assert_close(predict.Classifier.load(folder, device="cpu").logits(images), live[0], **CLOSE)
    merged = (clip.load if type(ours) is clip.CLIP else backbones.siglip2.load)(folder / "merged")
    assert_close(predict.Classifier(merged, prompts).logits(images), live[0], **CLOSE)

    inputs = ours.tokenize(list(prompts.values())), episodes.to_tensor(images, ours.mean, ours.std)
    theirs, report = transformers.AutoModel.from_pretrained(folder / "merged", output_loading_info=True)
    assert not any(report.values())
    assert_close(theirs(*inputs).logits_per_image, live[0], **CLOSE)
    out = peft.PeftModel.from_pretrained(transformers.AutoModel.from_pretrained(tiny_model), folder)(*inputs)
    assert_close(100 * out.image_embeds @ out.text_embeds.T, live[0], **CLOSE)
    assert len({(folder / path).stat().st_mode for path in contents(folder)}) == 1
    assert {path.suffix for path in contents(folder)} <= {".json", ".safetensors", ".txt"}


def test_a_merged_folder_serves_transformers_pipeline(job):
    train.main([*argv(job), "--merge"])
    train.main([*argv(job), "--merge", "--overwrite"])
    image = Image.open(next((DEMO / "bag").iterdir())).resize((40, 25))
    ours = next(predict.Classifier.load(job["save"]).predict(image, top=3)).probabilities
    pipeline = transformers.pipeline("zero-shot-image-classification", str(job["save"] / "merged"))
    theirs = pipeline(image, candidate_labels=list(ours), hypothesis_template="a photo of a {}.")
    assert {x["label"]: x["score"] for x in theirs} == pytest.approx(ours, abs=0.01)


@pytest.mark.parametrize(
    "options", [{"alpha_pattern": {"v_proj": 64}}, {"rank_pattern": {"k_proj": 2}, "use_rslora": False}]
)
def test_an_adapter_tuned_further_with_peft_gives_pefts_logits(job, options):
    train.main(argv(job))
    config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False, **options)
    theirs = peft.get_peft_model(transformers.AutoModel.from_pretrained(job["model"]), config)
    theirs.save_pretrained(job["save"])
    ours, images = predict.Classifier.load(job["save"]), [episodes.load_image(job["data"] / "red/0.png", 32)]
    out = theirs(ours.model.tokenize([f"a photo of a {x}." for x in ours.labels]), ours.pixels(images))
    assert_close(ours.logits(images), 100 * out.image_embeds @ out.text_embeds.T, **CLOSE)

    stored = json.loads((file := job["save"] / adapter.CONFIG).read_text())
    for name, value in {
        "use_dora": True,
        "init_lora_weights": "pissa",
        "exclude_modules": ["k_proj"],
    }.items():
        file.write_text(json.dumps(stored | {name: value}))
        with pytest.raises(ValueError, match=name):
            predict.Classifier.load(job["save"])


def test_the_report_comes_in_order_and_agrees_with_predict(job, tmp_path, capsys):
    val = make_images(tmp_path / "val", {"red": 3, "blue": 5}, seed=1)
    train.main(argv(job | {"val": val, "steps": 30}))
    lines = capsys.readouterr().out.splitlines()
    untuned = predict.Classifier.zero_shot(["blue", "green", "red"], job["model"], device="cpu")
    before, after = (
        {c: 100 * sum(c in one.probabilities for one in model.predict(val / c)) for c in ("blue", "red")}
        for model in (untuned, predict.Classifier.load(job["save"], device="cpu"))
    )
    assert [line for line in lines if not line.startswith("95% interval")] == [
        "blue: 4 image(s), 'a photo of a blue.'",
        "green: 2 image(s), 'a photo of a green.'",
        "red: 1 image(s), 'a photo of a red.'",
        f"held-out accuracy: {sum(before.values()) / 8:.2f}% -> {sum(after.values()) / 8:.2f}% of 8 images"
        ", before -> after tuning",
        "held-out recall:",
        f"  blue: {before['blue'] / 5:.2f}% -> {after['blue'] / 5:.2f}% of 5",
        f"  red: {before['red'] / 3:.2f}% -> {after['red'] / 3:.2f}% of 3",
        "accuracy on the training images: 100.00% of 7",
    ]
    assert sum(after.values()) > sum(before.values())


def test_val_and_clutter_change_nothing(job, tmp_path):
    train.main(argv(job))
    messy = shutil.copytree(job["data"], tmp_path / "messy")
    for path, suffix in zip(
        sorted((messy / "blue").iterdir()), (".BMP", ".tif", ".ppm", ".webp"), strict=True
    ):
        Image.open(path).save(path.with_name(f"{path.stem}, é 猫{suffix}"), lossless=True)
        path.unlink()
    (messy / "green").rename(messy / ".hidden")
    make_images(messy, {"green": 0, "empty": 0, "__MACOSX": 1, "red/.ipynb_checkpoints": 1})
    (messy / "green/june").symlink_to(messy / ".hidden")
    for name in (".DS_Store", "notes.txt", "red/._0.png", "red/Thumbs.db"):
        (messy / name).write_text("x")
    train.main(argv(job | {"data": messy, "save": tmp_path / "again", "val": job["data"]}))
    assert contents(tmp_path / "again") == contents(job["save"])


def test_a_hundred_classes_fit(job, tmp_path):
    data = make_images(tmp_path / "many", {f"kind {i}": 1 for i in range(100)})
    train.main(argv(job | {"data": data, "steps": 1}))
    assert len(predict.Classifier.load(job["save"]).labels) == 100


def test_streamed_views_are_the_held_ones(flags):
    _, learner, dataset = setup(flags, lora_blocks=2)
    paths, rows = dataset.labelled()[0][::8], torch.tensor([12, 10, 14, 13, 11])
    streamed = StreamedSupport(learner, paths, range(6), seed=7).take(rows)
    assert_close(streamed, learner.support(paths[2:3], [2], random.Random("7/2")).take(rows - 10))


def test_a_large_set_is_streamed_and_learnt(job, monkeypatch, capsys):
    monkeypatch.setattr("own_images.fitting.HELD", 6)
    monkeypatch.delattr(train.Learner, "support")
    train.main(argv(job | {"steps": 30}))
    assert capsys.readouterr().out.endswith("100.00% of 7\n")


def test_an_adapter_is_replaced_only_when_asked_and_never_in_part(job, monkeypatch):
    train.main([*argv(job), "--merge"])
    before, again = contents(job["save"]), [*argv(job | {"seed": 1}), "--overwrite"]
    assert "pass --overwrite" in refusal(train.main, argv(job))
    assert "would delete --model" in refusal(train.main, [*again, f"--model={job['save']}/merged"])
    (job["save"] / "labels.csv").touch()
    assert "holds labels.csv" in refusal(train.main, again)
    (job["save"] / "labels.csv").unlink()
    for target in ("own_images.adapter.save", "pathlib.Path.replace"):
        with monkeypatch.context() as patch:
            real = Path.replace

            def fail(*args, real=real):
                if isinstance(args[0], Path) and args[0].is_file():
                    return real(*args)
                raise OSError("No space left")

            patch.setattr(target, fail)
            assert "No space left" in refusal(train.main, again)
        assert contents(job["save"]) == before and len(list(job["save"].parent.iterdir())) == 2
    train.main(again)
    assert contents(job["save"])[Path(adapter.WEIGHTS)] != before[Path(adapter.WEIGHTS)]
    assert not (job["save"] / "merged").exists()


@pytest.mark.parametrize(
    "counts, extra, message",
    [
        ({"red": 2}, None, "2 to 1,000 classes, one subfolder each, but"),
        ({"red": 2, "blue": 0}, None, "has 1: red"),
        ({".": 2}, None, "has no class folders"),
        ({"red": 1, "blue": 1, ".": 1}, None, "0.png is in no class folder"),
        ({"train/red": 1, "train/blue": 1, "val/red": 1, "samples": 1}, None, "holds splits (train, val)"),
        ({"red": 1, "blue": 1}, "red/broken.jpg", "red/broken.jpg"),
        ({"red": 1, "blue": 1}, "red/IMG_1.HEIC", "convert these to JPEG"),
    ],
)
def test_a_bad_folder_is_refused_before_the_model_loads(job, tmp_path, monkeypatch, counts, extra, message):
    data = make_images(tmp_path / "bad", counts)
    if extra:
        (data / extra).write_text("no image")
    monkeypatch.delattr("backbones.load")
    assert message in refusal(train.main, argv(job | {"data": data})) and not job["save"].exists()


def test_bad_flags_are_refused_before_the_model_loads(job, flags, tmp_path, monkeypatch):
    monkeypatch.delattr("backbones.load")
    for i in range(1001):
        (tmp_path / f"many/{i}").mkdir(parents=True)
        (tmp_path / f"many/{i}/x.png").touch()
    for changes, message in [
        ({"data": tmp_path / "many"}, "has 1,001"),
        ({"method": "zeroshot"}, "tunes nothing"),
        ({"val": make_images(tmp_path / "val", {"pink": 1})}, "--data lacks: pink"),
        ({"val": tmp_path / "absent"}, "--val"),
        ({"save": job["data"]}, "no part of an adapter"),
        ({"save": job["data"] / "red/0.png"}, "is a file"),
        ({"save": ""}, "cannot be ''"),
    ]:
        assert message in refusal(train.main, argv(job | changes))
    assert "--merge needs --save" in refusal(train.main, [*argv(flags), "--merge"])


@pytest.mark.parametrize("name, message", [("Blue", "the same prompt"), ("very " * 80, "77 tokens")])
def test_bad_prompts_are_refused_before_training(job, tmp_path, monkeypatch, name, message):
    (tmp_path / "names.csv").write_text(f"red,{name}\n")
    monkeypatch.delattr("train.fit")
    assert message in refusal(train.main, argv(job | {"names": tmp_path / "names.csv"}))


def test_the_wrong_backbone_a_newer_format_and_damage_are_named(job, tmp_path):
    model = shutil.copytree(job["model"], tmp_path / "model")
    train.main(argv(job | {"model": model}))
    folder, command = job["save"], ["--adapter", job["save"], "--images", job["data"]]
    moved = model.rename(tmp_path / "elsewhere")
    assert f"{model}, which is gone" in refusal(predict.main, command)
    assert f"{model}, and clip has other weights" in refusal(predict.main, [*command, "--model=clip"])
    make_transformers_clip(model, seed=1)
    assert "has other weights" in refusal(predict.main, command)
    predict.main(list(map(str, command := [*command, "--model", moved])))

    weights = {key: tensor.clone() for key, tensor in load_file(folder / adapter.WEIGHTS).items()}
    for damaged in (dict(list(weights.items())[1:]), weights | {"other": torch.ones(1)}, {}):
        save_file(damaged, folder / adapter.WEIGHTS)
        assert "do not fit" in refusal(predict.main, command)
    card = json.loads((folder / adapter.CARD).read_text())
    for changed, message in [
        ({"format": 2, "new": 1}, "is in format 2"),
        (card | {"classes": 3}, "is damaged"),
    ]:
        (folder / adapter.CARD).write_text(json.dumps(changed))
        assert message in refusal(predict.main, command)
    assert "has no vtt.json" in refusal(predict.main, ["--adapter", moved, "--images", job["data"]])


def test_a_linked_weights_file_keeps_its_config_and_the_activation_is_the_adapters(job, tmp_path):
    file = shutil.copytree(job["model"], tmp_path / "snapshot") / "model.safetensors"
    file.symlink_to(file.rename(tmp_path / "blob"))
    train.main(argv(job | {"model": file}))
    config = file.with_name("config.json")
    config.write_text(config.read_text().replace("quick_gelu", "gelu"))
    assert (
        predict.Classifier.load(job["save"]).model.vision.shape == backbones.load(job["model"]).vision.shape
    )


def test_a_class_list_applies_to_val_too(job, tmp_path, capsys):
    (tmp_path / "list.txt").write_text("red\nblue\n")
    train.main(argv(job | {"class_list": tmp_path / "list.txt", "val": job["data"]}))
    out, err = capsys.readouterr()
    assert (
        "green" not in out
        and "held-out" not in out
        and "of 5 images" in out
        and "5 of --val's images are training images" in err
    )


def test_names_survive_an_output_that_is_not_utf_8(job, monkeypatch):
    (job["data"] / "red").rename(job["data"] / "猫")
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    train.main(argv(job))
    predict.main(["--adapter", str(job["save"]), "--images", str(job["data"] / "猫")])
    assert "\\u732b: 1 image(s)" in (text := out.buffer.getvalue().decode()) and "猫/0.png," in text


def test_a_stored_adapter_of_format_1_opens(tiny_clip, monkeypatch):
    folder = ROOT / "tests/released/adapter"
    stored, card = load_file(folder / adapter.WEIGHTS), json.loads((folder / adapter.CARD).read_text())
    monkeypatch.setattr("backbones.weights_hash", lambda model: card["model_sha256"])
    classifier = predict.Classifier.load(folder, tiny_clip, "cpu")
    layer = classifier.model.vision.blocks[3].attn.v
    name = "base_model.model.vision_model.encoder.layers.3.self_attn.v_proj"
    assert torch.equal(layer.B, stored[f"{name}.lora_B.weight"]) and layer.scale == 8
    assert classifier.labels == ["blue", "green", "orange", "purple", "red", "yellow"]


def test_the_documented_python_runs(tiny_siglip, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_images(Path("my_images"), {"red": 2, "blue": 2}), make_images(Path("new_images"), {".": 3})
    exec(examples("own-images.md")[0].replace('"siglip2"', repr(tiny_siglip)), {})
    assert capsys.readouterr().out.count("new_images") == 3
