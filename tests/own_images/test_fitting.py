import errno
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import episodes
import predict
import train
from conftest import argv, make_images, make_transformers_clip, refusal
from experiments import maple
from helpers import Named, contents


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
    for folder in (tmp_path / "again", job["save"]):  # which tell of the files
        (folder / "report.txt").unlink()
        (folder / "seen.safetensors").unlink()
    assert contents(tmp_path / "again") == contents(job["save"])


def test_a_hundred_classes_fit(job, tmp_path):
    data = make_images(tmp_path / "many", {f"kind {i}": 1 for i in range(100)})
    train.main(argv(job | {"data": data, "steps": 1}))
    assert len(predict.Classifier.load(job["save"]).labels) == 100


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


def test_names_survive_an_output_that_is_not_utf_8(job, monkeypatch):
    (job["data"] / "red").rename(job["data"] / "猫")
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    train.main(argv(job))
    predict.main(["--adapter", str(job["save"]), "--images", str(job["data"] / "猫")])
    assert "\\u732b: 1 image(s)" in (text := out.buffer.getvalue().decode()) and "猫/0.png," in text


def test_a_fit_needs_no_file_once_it_has_begun(job, tmp_path, monkeypatch, at_step, capsys):
    val, model = (
        make_images(tmp_path / "val", {"red": 2}, seed=1),
        shutil.copytree(job["model"], tmp_path / "model"),
    )
    make_transformers_clip(tmp_path / "other", seed=1)
    monkeypatch.setattr("own_images.fitting.HELD", 2)
    monkeypatch.setattr("own_images.checks.USUAL_SIZE", 32)
    load, decoded = episodes.load_image, []
    monkeypatch.setattr(episodes, "load_image", lambda *args: decoded.append(1) or load(*args))
    at_step(1, lambda: [shutil.rmtree(folder) for folder in (val, job["data"])])
    at_step(2, lambda: shutil.copy(tmp_path / "other/model.safetensors", model))  # in place
    train.main(argv(job | {"val": val, "model": model, "steps": 30}))
    assert "-> 100.00% of 2 images" in capsys.readouterr().out and len(decoded) == 7 + 2
    new = make_images(tmp_path / "new", {"red": 1}, seed=2)
    assert "has other weights" in refusal(predict.main, argv({"adapter": job["save"], "images": new}))
    assert "red" in next(predict.Classifier.load(job["save"], job["model"]).predict(new)).probabilities


def test_a_folder_that_gains_a_file_keeps_it_and_the_fit_goes_beside(job, tmp_path, at_step):
    job["save"].mkdir()
    at_step(1, (job["save"] / "notes.txt").touch)
    message = refusal(train.main, argv(job))
    (spare,) = tmp_path.glob("adapter-*")
    assert f"is in {spare} instead" in message and [x.name for x in job["save"].iterdir()] == ["notes.txt"]
    assert predict.Classifier.load(spare).labels == ["blue", "green", "red"]


def test_a_mount_point_is_refused_before_the_fit(job, monkeypatch):
    def rename(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    job["save"].mkdir()
    monkeypatch.setattr(Path, "rename", rename)
    monkeypatch.delattr("backbones.load")
    assert "name a folder inside it" in refusal(train.main, argv(job))


def test_a_failed_merge_keeps_the_adapter(job, monkeypatch):
    def full(*_):
        raise OSError("No space left")

    monkeypatch.setattr("backbones.export.save_file", full)
    assert f"the adapter is in {job['save']}" in refusal(train.main, [*argv(job), "--merge"])
    assert predict.Classifier.load(job["save"]).labels and not (job["save"] / "merged").exists()


def test_a_method_is_saved_if_an_adapter_can_hold_it(flags, tmp_path):
    config, called = train.configure(**flags), []
    train.save(
        config,
        tmp_path / "a",
        method=train.Method("mine", train.LoRALearner, lambda *_: called.append(1) or Named()),
    )
    assert called and json.loads((tmp_path / "a/vtt.json").read_text())["training"]["method"] == "mine"
    for method in (maple.METHODS["maple"], train.Method("other", train.LoRALearner, None, print)):
        with pytest.raises(ValueError, match="cannot be saved"):
            train.save(config, tmp_path / "b", method=method)


def test_a_file_managers_litter_is_passed_over_and_a_hidden_note_is_not(job):
    job["save"].mkdir()
    (job["save"] / ".DS_Store").touch()
    train.main([*argv(job), "--merge"])
    for name in ("Thumbs.db", "merged/.DS_Store", "._vtt.json", "desktop.ini"):
        (job["save"] / name).touch()
    train.main([*argv(job), "--overwrite"])
    (job["save"] / ".notes").touch()
    assert "holds .notes" in refusal(train.main, [*argv(job), "--overwrite"])


def test_a_learner_whose_features_predict_could_not_repeat_is_not_saved(flags, tmp_path):
    def without_a_block(model, config):
        model.text.blocks[0] = torch.nn.Identity()
        return train.LoRALearner(model, config)

    class Negated(train.LoRALearner):
        def pixels(self, images):
            return -super().pixels(images)

    for learner in (without_a_block, Negated):
        with pytest.raises(ValueError, match="by more than LoRA, so it cannot be saved"):
            train.save(train.configure(**flags), tmp_path / "a", method=train.Method("mine", learner))
