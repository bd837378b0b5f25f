import json
import shutil
from pathlib import Path

import open_clip
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import backbones
import clip
import episodes
import predict
import train
from backbones import export
from conftest import argv, make_transformers_clip, real, refusal
from harness.datasets import DEMO
from helpers import (
    CLOSE,
    FILES,
    MODELS,
    REAL_PROMPTS,
    RGB,
    contents,
    edit,
    make_open_clip,
    their_model,
    their_pixels,
)
from own_images import adapter


@pytest.mark.parametrize("tune", ["vision", "both"])
def test_six_ways_to_the_same_logits(job, tiny_model, tmp_path, monkeypatch, tune):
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
    assert_close(peft.AutoPeftModel.from_pretrained(folder)(*inputs).image_embeds, out.image_embeds)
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
    out = theirs(
        ours.model.tokenize([f"a photo of a {x}." for x in ours.labels]), ours.learner.pixels(images)
    )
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


@pytest.mark.parametrize("name", [name for name in MODELS if name not in backbones.RESNETS])
def test_an_adapter_and_a_merged_checkpoint_match_peft_and_transformers(name, tmp_path):
    export.save(real(name), tmp_path / "base")
    (tmp_path / "classes.txt").write_text("\n".join(REAL_PROMPTS))
    flags = {"class_list": str(tmp_path / "classes.txt"), "per_class": 1, "steps": 2, "batch_size": 2}
    train.save(train.configure(model=name, lr=1e-3, device="cpu", **flags), tmp_path / "a", merge=True)
    images = [episodes.load_image(file, 224) for file in FILES]
    ours = predict.Classifier.load(tmp_path / "a", device="cpu").logits(images)

    inputs = open_clip.tokenize(list(REAL_PROMPTS.values())), their_pixels()
    with torch.no_grad():
        base = transformers.AutoModel.from_pretrained(tmp_path / "base")
        untuned = base(*inputs).logits_per_image
        image, text, _ = their_model(name)(*inputs[::-1])
        assert_close(untuned, 100 * image @ text.T, atol=1e-3, rtol=0)  # so `base` is OpenAI's model
        assert (ours - untuned).abs().max() > 0.5
        merged = transformers.AutoModel.from_pretrained(tmp_path / "a/merged")
        for theirs in (peft.PeftModel.from_pretrained(base, tmp_path / "a"), merged):
            assert_close(theirs(*inputs).logits_per_image, ours, atol=1e-3, rtol=0)
