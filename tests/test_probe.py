"""probe.py against its formula, and the probe in episodes and as a saved classifier."""

import csv
import io
import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageEnhance, ImageOps
from torch.testing import assert_close

import backbones
import episodes
import predict
import probe
import train
from conftest import ROOT, argv, make_images, refusal
from experiments import demo, frozen
from harness import datasets, probing, results
from harness.datasets import DEMO, copies
from own_images import kept_probe, report


def test_a_case_worked_by_hand():
    # Centred, the two images are u and -u, so K = [[1, -1], [-1, 1]]. The centred labels are +-0.5 and the
    # centred prior +-4, which leaves -+3.5. K + 0.1 I has eigenvalue 2.1 there: 4 - 3.5 * 2 / 2.1 = 2 / 3.
    x = torch.eye(2)[:, None]
    fitted = probe.fit(x, torch.tensor([0, 1]), 5 * torch.eye(2))
    assert_close(probe.scores(fitted, x), torch.tensor([[2, -2], [-2, 2]]) / 3)
    assert_close(probe.distances(x, x), 1 - torch.eye(2))


@pytest.mark.parametrize("width, embedding", [(7, 4), (4, 7)])
def test_scores_equal_the_formula_in_float64(width, embedding):
    rng, labels = np.random.default_rng(0), np.array([0, 0, 1, 1, 2, 2])
    patches, tokens = rng.normal(1, 2, (2, 10, 5, width)), rng.normal(size=(2, 10, embedding))
    text = rng.normal(size=(3, embedding))

    def unit(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    normed = (patches - patches.mean(-1, keepdims=True)) / np.sqrt(patches.var(-1, keepdims=True) + 1e-5)
    parts = [unit(unit(x) - unit(x)[:6].mean(0)) for x in (*tokens, *normed.mean(2), *normed.std(2))]
    k = np.mean([x @ x[:6].T for x in parts], 0)
    p, Y = 8 * unit(tokens[-1]) @ unit(text).T, np.eye(3)[labels]
    p -= p[:6].mean(0)
    expected = p[6:] + k[6:] @ np.linalg.inv(k[:6] + 0.1 * np.eye(6)) @ (Y - Y.mean(0) - p[:6])

    x = probe.parts(torch.tensor(patches), torch.tensor(tokens))
    found = probe.scores(probe.fit(x[:6], torch.tensor(labels), torch.tensor(text)), x[6:])
    assert_close(found.double(), torch.tensor(expected), atol=1e-4, rtol=0)


@torch.no_grad()
def test_parts_come_from_the_top_blocks_without_the_class_token(tiny_model):
    model, pixels = backbones.load(tiny_model), torch.randn(2, 3, 32, 32)
    oracle = transformers.AutoModel.from_pretrained(tiny_model).vision_model
    hidden = oracle(pixels, output_hidden_states=True).hidden_states[
        2:
    ]  # of 3 or 4 blocks, all but the first
    patches = [x[:, 1:] if x.shape[1] == 17 else x for x in hidden]
    expected = probe.parts(patches, model.encode_image(pixels).layers[:, 1:].unbind(1))
    assert_close(probing.encode(model, pixels), expected)


def test_an_unbalanced_fit_equals_one_with_the_small_classes_repeated(monkeypatch):
    torch.manual_seed(0)
    x, text = F.normalize(torch.randn(9, 2, 6), dim=2), torch.randn(3, 6)
    labels, repeated = torch.tensor([0, 0, 0, 0, 1, 1, 2]), torch.tensor([0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6])
    weighted = probe.scores(probe.fit(x[:7], labels, text), x)
    monkeypatch.setattr(probe, "RIDGE", 0.1 * 12 / 7)  # the weights add up to 7, and the repeats to 12
    assert_close(weighted, probe.scores(probe.fit(x[repeated], labels[repeated], text), x))


def test_the_factor_makes_the_probability_the_smoothed_accuracy():
    # 6 of 8 are right. Smoothing by 1 / 10 makes that 0.725, and sigmoid(factor) must equal it.
    scores, labels = torch.tensor([[1.0, 0]] * 8), torch.tensor([0] * 6 + [1] * 2)
    assert probe.calibrate(scores, labels) == pytest.approx(math.log(0.725 / 0.275), rel=0.02)


def test_cross_validation_does_not_see_the_held_labels():
    torch.manual_seed(0)
    x, labels, text = F.normalize(torch.randn(200, 3, 300), dim=2), torch.arange(200) % 2, torch.randn(2, 300)
    scores = probe.cross_validate(x, labels, text, torch.arange(200) // 2 % 5)
    assert 35 < train.accuracy(scores, labels) < 65
    assert train.accuracy(probe.scores(probe.fit(x, labels, text), x), labels) == 100


def test_the_radius_passes_over_copies():
    angles = torch.tensor([0, 0, 0.1, 0.5, 0.5])
    x = torch.stack([angles.cos(), angles.sin()], 1)[:, None]
    assert probe.familiar_radius(x, torch.tensor([0, 0, 2, 3, 3])) == pytest.approx(1 - math.cos(0.4))


def test_folds_are_stratified_and_keep_copies_together():
    labels, groups = [0] * 5 + [1] * 7 + [2] * 2, [*range(10), 5, 6, 12, 12]
    folds = kept_probe.deal_folds(labels, groups, seed=0).tolist()
    assert sorted(folds[:5]) == sorted(folds[5:10]) == [0, 1, 2, 3, 4]
    assert folds[10:] == [folds[5], folds[6], -1, -1]


def test_a_copy_is_found_after_resizing_and_saving_again():
    originals = [episodes.load_image(path, 224) for path in sorted((DEMO / "sneaker").iterdir())]
    originals[3].resize((150, 150)).save(buffer := io.BytesIO(), "JPEG")
    found = copies.groups([*map(copies.thumbnail, [*originals, Image.open(buffer), originals[7]])])
    assert found.tolist() == [*range(40), 3, 7]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: ImageEnhance.Brightness(x).enhance(0.7),
        lambda x: ImageEnhance.Contrast(x).enhance(1.2),
        ImageOps.mirror,
        lambda x: ImageEnhance.Brightness(x).enhance(1.1).rotate(90),
    ],
)
def test_an_augmented_copy_is_found(change):
    originals = [episodes.load_image(path, 224) for path in sorted((DEMO / "sneaker").iterdir())]
    change(originals[5]).save(buffer := io.BytesIO(), "JPEG")
    assert copies.groups([*map(copies.thumbnail, [*originals, Image.open(buffer)])]).tolist() == [
        *range(40),
        5,
    ]


def test_a_scratch_seen_by_a_fixed_camera_makes_no_copy():
    part = episodes.load_image(min((DEMO / "bag").iterdir()), 224)
    scratched = ImageOps.invert(part).crop((100, 100, 130, 103))
    (other := part.copy()).paste(scratched, (100, 100))
    assert copies.groups([*map(copies.thumbnail, [part, other, part])]).tolist() == [0, 1, 0]


@pytest.mark.parametrize("right, count", [(0, 5), (43, 50), (25, 25)])
def test_the_interval_matches_scipy(right, count):
    expected = scipy.stats.binomtest(right, count).proportion_ci(method="wilson")
    assert report.wilson(100 * right / count, count) == pytest.approx([100 * x for x in expected], abs=0.01)


def test_episodes_encode_each_image_once_and_resume_alike(flags, tiny_model, tmp_path, monkeypatch):
    flags |= {"method": "probe", "model": tiny_model, "episodes": 12}
    encode, encoded = probing.encode, []
    monkeypatch.setattr(probing, "encode", lambda model, x: encoded.append(len(x)) or encode(model, x))
    monkeypatch.setattr(probing, "PAGE", 5)
    assert train.run(train.configure(**flags))["accuracy"] > 85
    records = list(results.read_records(Path(flags["out"])).values())
    assert sum(encoded) == len({path for x in records for path in x["support"] + x["query"]})
    for count in (5, 12):
        train.run(train.configure(**flags | {"out": str(tmp_path / "resumed"), "episodes": count}))
    resumed = results.read_records(tmp_path / "resumed").values()
    assert [x["predictions"] for x in resumed] == [x["predictions"] for x in records]


def test_an_untuned_classifier_gets_the_support(flags):
    def nearest(learner, auxiliary, support, queries):
        views, labels = support
        assert (
            labels.tolist() == support.labels.tolist() == support.image_labels.repeat_interleave(5).tolist()
        )
        features = learner.encode_queries(support.paths)
        assert_close(learner.encode_image(views, layers=False).final[::5], features, atol=1e-4, rtol=0)
        return train.logits(queries, F.one_hot(support.image_labels).T.float() @ features)

    assert (
        train.run(train.configure(**flags), train.Method("mine", train.Learner, None, nearest))["accuracy"]
        > 80
    )


def test_the_experiments_agree_with_train(flags, tmp_path, capsys):
    flags |= {"data": "demo", "episodes": 1, "shots": 1}
    expected = {
        name: train.run(train.configure("quick", **flags | {"method": name, "out": str(tmp_path / name)}))[
            "accuracy"
        ]
        for name in ("zeroshot", "probe", "vtt")
    }
    demo.main(argv(flags))
    assert [line.split()[-2] for line in capsys.readouterr().out.splitlines()[2:]] == [
        f"{x:.2f}" for x in expected.values()
    ]
    frozen.main(argv(flags))
    for name in ("zeroshot", "probe"):
        assert results.read_records(Path(flags["out"], f"{name}-1shot"))[0]["accuracy"] == expected[name]


@pytest.fixture
def job(tiny_clip, tmp_path):
    data = make_images(tmp_path / "images", {"red": 8, "green": 8, "blue": 8})
    return {"data": data, "model": tiny_clip, "method": "probe", "device": "cpu", "save": tmp_path / "kept"}


def test_a_saved_probe_reports_labels_and_flags(job, tmp_path, capsys):
    (job["data"] / "red/7.png").rename(wrong := job["data"] / "blue/wrong.png")
    shutil.copy(wrong, wrong.with_name("wrong copy.png"))  # in another fold, it would vouch for its original
    make_images(job["data"], {"yellow": 1})
    train.main(argv(job))
    out = capsys.readouterr().out
    assert f"  {wrong}: blue, taken for red\n" in out and "  blue taken for red: 2 of 10\n" in out
    assert (
        "-> 80.00% of 10\n" in out and "-> 92.00% of 25 images, zero" in out and "not scored: yellow" in out
    )

    shutil.rmtree(job["data"] / "yellow")  # an image with no neighbour widens what counts as familiar
    train.main([*argv(job), "--overwrite"])
    capsys.readouterr()
    shutil.rmtree(job["data"])
    folder, new = job["save"].rename(tmp_path / "moved"), make_images(tmp_path / "new", {"green": 3}, seed=1)
    Image.open(next((DEMO / "bag").iterdir())).save(new / "other.png")
    predict.main(argv({"adapter": folder, "images": new}))
    out, err = capsys.readouterr()
    rows = list(csv.DictReader(io.StringIO(out)))
    assert [row["label"] for row in rows[:3]] == ["green"] * 3
    assert [row["unfamiliar"] for row in rows] == list("0001")
    assert err.splitlines()[-1].startswith("1 of 4 images are unfamiliar")
    assert {file.suffix for file in folder.iterdir()} == {".json", ".safetensors"}


@pytest.mark.parametrize("method", ["probe", "lora"])
def test_scoring_later_gives_the_fits_own_report(job, tmp_path, capsys, method):
    val = make_images(tmp_path / "val", {"red": 4, "blue": 3}, seed=1)
    (val / "red/3.png").rename(val / "blue/odd.png")
    config = train.configure(data=str(job["data"]), model=job["model"], method=method, steps=30, lr=0.01)
    fitted = train.save(config, job["save"], val=str(val))
    capsys.readouterr()
    predict.main(argv({"adapter": job["save"], "val": val}))
    assert capsys.readouterr().out.splitlines() == [
        "validation accuracy: 85.71% of 7 images",
        "95% interval: 48.7% to 97.4%; mean recall of the classes: 87.50%",
        "validation recall:",
        "  blue: 75.00% of 4",
        "  red: 100.00% of 3",
        "most confused:",
        "  blue taken for red: 1 of 4",
        "the most confident misses, whose labels may be wrong:",
        f"  {val}/blue/odd.png: blue, taken for red",
    ]
    assert fitted["val_accuracy"][1] == pytest.approx(600 / 7) and fitted["val_missed"] == [
        f"{val}/blue/odd.png"
    ]


def test_only_a_few_confident_misses_are_listed(capsys):
    dataset = datasets.Dataset(Path(), {"a": list("0123456789"), "b": ["x"]}, {})
    logits = torch.tensor([[0, x] for x in (0.1, 0.2, 0.3, 2, 3, 4, 5, 6, 7, 8, 9)])
    assert len(report.show("held-out", dataset, logits)["missed"]) == 10
    out = capsys.readouterr().out
    assert re.findall(r"(\d): a, taken", out) == list("98765") and "correctly: a (0 of 10)" in out


def test_a_large_class_keeps_its_recall_beside_small_ones(job, tmp_path):
    data = make_images(tmp_path / "uneven", {"red": 200, "green": 2, "blue": 1})
    config = train.configure(data=data, model=job["model"], method="probe")
    assert train.save(config, job["save"])["cv_recall"]["red"][1] > 95


def test_copies_are_held_out_together_and_reported(job, tmp_path, capsys):
    """The classes cannot be learnt, so only a photo's copies could tell its label."""
    rng = np.random.default_rng(0)
    for i in range(24):
        photo = Image.fromarray(rng.integers(30, 200, (4, 4, 3), np.uint8)).resize((64, 64))
        (folder := tmp_path / "export" / ["cat", "dog", "fox"][i % 3]).mkdir(parents=True, exist_ok=True)
        for factor in (0.85, 1, 1.15):
            ImageEnhance.Brightness(photo).enhance(factor).save(folder / f"{i}-{factor}.jpg", quality=90)
    ImageOps.mirror(photo).save(tmp_path / "export/cat/astray.png")
    config = train.configure(data=tmp_path / "export", model=job["model"], method="probe", ways=3, episodes=1)
    figures, out = train.save(config, job["save"]), capsys.readouterr().out
    assert figures["cv_accuracy"][1] < 60 and "49 image(s) look like copies" in out
    assert figures["cv_interval"] == pytest.approx(report.wilson(figures["cv_accuracy"][1], 24 / 2.25))
    assert re.search(r"astray.png and \S*fox/23\S* look like one photo in two classes", out)
    train.run(replace(config, out=tmp_path / "run"))
    assert "looks like a copy of its episode's support image" in capsys.readouterr().err


def test_one_image_per_class_gives_no_estimate(job, tmp_path, capsys):
    train.main(argv(job | {"data": make_images(tmp_path / "one", {"red": 1, "blue": 1})}))
    assert "no estimate" in (out := capsys.readouterr().out) and "accuracy:" not in out
    assert [*next(predict.Classifier.load(job["save"]).predict(job["data"] / "red")).probabilities] == ["red"]


def test_what_a_probe_cannot_do_is_refused(job, monkeypatch):
    train.main(argv(job))
    labelling, card = argv({"adapter": job["save"], "images": job["data"]}), job["save"] / "probe.json"
    stored = json.loads(card.read_text())
    for change, message in [({"format": 2}, "is in format 2"), ({"classes": {"a": "a"}}, "does not fit")]:
        card.write_text(json.dumps(stored | change))
        assert message in refusal(predict.main, labelling)
    monkeypatch.delattr("backbones.load")
    assert "pass --overwrite" in refusal(train.main, argv(job))
    assert "no weights to --merge" in refusal(train.main, [*argv(job), "--merge"])
    assert "a ResNet has none" in refusal(train.main, argv(job | {"model": "clip-rn50"}))
    monkeypatch.setattr(kept_probe, "MAX_IMAGES", 23)
    monkeypatch.delattr("episodes.load_image")
    assert "at most 23 images" in refusal(train.main, [*argv(job), "--overwrite"])


def test_a_stored_probe_of_format_1_opens(tiny_clip, tmp_path, monkeypatch):
    folder = ROOT / "tests/released/probe"
    monkeypatch.setattr(
        "backbones.weights_hash", lambda _: json.loads((folder / "probe.json").read_text())["model_sha256"]
    )
    found = predict.Classifier.load(folder, tiny_clip, "cpu").predict(
        make_images(tmp_path, {"blue": 1, "red": 1}, 5)
    )
    assert [[*one.probabilities] for one in found] == [["blue"], ["red"]]
