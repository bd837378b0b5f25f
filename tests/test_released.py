"""Files that the releases stored, which tests/released/ holds."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import backbones
import pinned
import predict
import train
from conftest import ROOT, make_images
from harness import datasets, results
from helpers import edit, edit_code
from own_images import adapter

RELEASED = ROOT / "tests/released"
LATEST = RELEASED / "1265d15"  # written with pinned.py's model


@pytest.fixture
def beside_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pinned.write_clip(Path("pinned"))


def test_a_models_fingerprint_is_pinned(beside_the_model):
    """Stored runs hold it, and their folders are named by it."""
    fingerprint = "3f65da0d1049d56067d966daada349e54de3ee3b195e5e1c6b468ef0c27f92ef"
    weights = "136c830885b822c1688030b0929ff4df71edb8f4fe7911ad39f21cc29c0f80d9"
    assert (backbones.fingerprint("pinned"), backbones.weights_hash("pinned")) == (fingerprint, weights)
    assert backbones.fingerprint("clip").startswith("4b8699299b1e8997")


def test_a_stored_run_is_found_and_extended_and_its_episodes_repeat(beside_the_model, monkeypatch):
    (folder,) = shutil.copytree(LATEST / "runs", Path("runs")).iterdir()
    stored, flags = results.read_records(folder), json.loads((folder / "summary.json").read_text())["config"]
    summary = train.run(train.configure(**flags | {"episodes": 3}))
    assert (summary["folder"], summary["episodes"]) == (str(folder), 3)
    assert results.read_records(folder).items() > stored.items() and results.Stored(folder).format == 2
    with monkeypatch.context() as patch:  # from now on its code is known
        edit_code(patch)
        assert train.run(train.configure(**flags))["folder"] != str(folder)
    train.run(train.configure(**flags | {"out": "again"}))
    for index, again in results.read_records(Path("again")).items():
        assert all(again[key] == stored[index][key] for key in ("support", "query", "predictions"))
        assert again["curves"]["loss_vtt"] == pytest.approx(stored[index]["curves"]["loss_vtt"], abs=1e-3)


@pytest.mark.parametrize("kind", ["adapter", "probe"])
def test_a_stored_classifier_gives_the_probabilities_that_it_gave(beside_the_model, kind):
    images = [max((datasets.DEMO / name).iterdir()) for name in ("bag", "coat")]
    found = predict.Classifier.load(LATEST / kind, device="cpu").predict(images, top=3)
    expected = json.loads((LATEST / f"{kind}_probabilities.json").read_text())
    assert [one.probabilities for one in found] == [pytest.approx(x, abs=1e-4) for x in expected]


def test_a_fit_that_4eeaf80_left_at_step_4_goes_on(tiny_clip, tmp_path, monkeypatch, capsys):
    """The model goes by a name, so that the fit's identity holds no path."""
    stored = json.loads((RELEASED / "progress/fit.json").read_text())
    monkeypatch.setitem(backbones.MODELS, "tiny", backbones.MODELS["clip"])
    monkeypatch.setattr(backbones, "fetch", lambda *_: Path(tiny_clip, "model.safetensors"))
    shutil.copy(RELEASED / "progress/progress.safetensors", tmp_path / ".adapter.progress")
    monkeypatch.chdir(RELEASED / "progress")
    train.save(train.configure(data="images", **stored), tmp_path / "adapter")
    assert "continuing after step 4" in capsys.readouterr().err
    ours, theirs = (load_file(x / adapter.WEIGHTS) for x in (tmp_path / "adapter", RELEASED / "progress"))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_a_stored_adapter_of_format_1_opens(tiny_clip, monkeypatch):
    folder = ROOT / "tests/released/adapter"
    stored, card = load_file(folder / adapter.WEIGHTS), json.loads((folder / adapter.CARD).read_text())
    monkeypatch.setattr("backbones.weights_hash", lambda model: card["model_sha256"])
    classifier = predict.Classifier.load(folder, tiny_clip, "cpu")
    layer = classifier.model.vision.blocks[3].attn.v
    name = "base_model.model.vision_model.encoder.layers.3.self_attn.v_proj"
    assert torch.equal(layer.B, stored[f"{name}.lora_B.weight"]) and layer.scale == 8
    assert classifier.labels == ["blue", "green", "orange", "purple", "red", "yellow"]


def test_a_stored_probe_of_format_1_opens(tiny_clip, tmp_path, monkeypatch):
    folder = ROOT / "tests/released/probe"
    monkeypatch.setattr(
        "backbones.weights_hash", lambda _: json.loads((folder / "probe.json").read_text())["model_sha256"]
    )
    found = predict.Classifier.load(folder, tiny_clip, "cpu").predict(
        make_images(tmp_path, {"blue": 1, "red": 1}, 5)
    )
    assert [[*one.probabilities] for one in found] == [["blue"], ["red"]]


def test_a_folder_of_the_first_release_resumes(tiny_clip, tmp_path, monkeypatch):
    """The folder's name and files are as that release wrote them. Its model is stood in for by its hash."""
    (stored,) = (shutil.copytree(ROOT / "tests/released/results", tmp_path / "runs")).iterdir()
    before, written = results.read_records(stored), json.loads((stored / "summary.json").read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("backbones.fingerprint", lambda model: results.read_settings(stored)["model"])
    monkeypatch.setattr("backbones.local_weights", lambda model: Path(tiny_clip, "model.safetensors"))
    summary = train.run(train.Config(**written["config"]))
    assert Path(summary["folder"]).resolve() == stored and results.read_records(stored) == before
    assert (summary["accuracy"], summary["episodes"]) == (written["accuracy"], written["episodes"])


@pytest.mark.parametrize("rounded_counts", [False, True])
def test_a_run_stored_on_a_rounded_mean_resumes(beside_the_model, rounded_counts):
    """One release's fingerprint left a mean that is only rounded out, and the next took it in."""
    (folder,) = shutil.copytree(LATEST / "runs", Path("runs")).iterdir()
    flags = json.loads((folder / "summary.json").read_text())["config"]
    edit(Path("pinned/preprocessor_config.json"), "image_mean", value=[0.4815, 0.4578, 0.4082])
    if rounded_counts:
        edit(folder / "settings.json", "settings", "model", value=backbones.fingerprint("pinned"))
    assert train.run(train.configure(**flags | {"episodes": 3}))["folder"] == str(folder)


def test_another_runs_line_in_a_stored_folder_is_not_taken_over(beside_the_model):
    (folder,) = shutil.copytree(LATEST / "runs", Path("runs")).iterdir()
    flags = json.loads((folder / "summary.json").read_text())["config"]
    with (folder / "episodes.jsonl").open("a") as file:
        print(json.dumps(results.read_records(folder)[0] | {"episode": 2}), file=file)
    with pytest.raises(ValueError, match="episode 2 in .* is another run's"):
        train.run(train.configure(**flags))
