from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageSequence
from torch.testing import assert_close

import backbones
import episodes
import predict
import train
from conftest import make_images, refusal
from helpers import rows

OLD = "path,label,probability\nold.png,cat,0.9\n"


@pytest.fixture
def command(tiny_clip):
    return [
        "--model",
        tiny_clip,
        "--device=cpu",
        "--classes",
        "cat",
        "Annual_Crop",
        "crème, brûlée",
        "--images",
    ]


def test_zero_shot_probabilities_match_transformers(command, tiny_clip, tmp_path, capsys):
    folder = make_images(tmp_path, {"red": 2, "red/deep": 1, "blue": 1})
    predict.main([*command, str(folder / "red"), str(folder / "blue/0.png"), "--top=9", "--batch-size=3"])
    header, *found = rows(capsys.readouterr().out)
    paths = [folder / name for name in ("red/0.png", "red/1.png", "red/deep/0.png", "blue/0.png")]
    ours, labels = backbones.load(tiny_clip), ["cat", "Annual_Crop", "crème, brûlée"]
    ids = ours.tokenize([f"a photo of a {label.replace('_', ' ')}." for label in labels])
    pixels = episodes.to_tensor([episodes.load_image(path, 32) for path in paths], ours.mean, ours.std)
    out = transformers.CLIPModel.from_pretrained(tiny_clip)(ids, pixels)
    expected = (100 * out.image_embeds @ out.text_embeds.T).softmax(1).sort(descending=True)
    assert header == ["path", "label", "probability"]
    order = zip(paths, expected.indices, strict=True)
    assert [row[:2] for row in found] == [[str(path), labels[i]] for path, best in order for i in best]
    assert_close(torch.tensor([float(row[2]) for row in found]), expected.values.flatten(), atol=1e-4, rtol=0)


def test_unreadable_images_are_named_and_the_rest_labelled(command, tmp_path, capsys):
    folder, out = make_images(tmp_path / "in", {".": 2}), tmp_path / "new/labels.csv"
    for name in ("00.jpg", "01.jpg", "phone.HEIC"):
        (folder / name).write_text("no image")
    message = refusal(predict.main, [*command, folder, tmp_path / "gone.png", "--out", out, "--batch-size=1"])
    assert "4 of 6 images could not be read" in message
    assert [row[0] for row in rows(out.read_text())[1:]] == [str(folder / "0.png"), str(folder / "1.png")]
    errors = capsys.readouterr().err
    assert all(words in errors for words in ("00.jpg", "01.jpg", "gone.png", "HEIC photos to JPEG", "6/6"))


def test_only_a_batch_is_read_ahead(tiny_clip, tmp_path, monkeypatch):
    classifier, load, read = predict.Classifier.zero_shot(["a", "b"], tiny_clip), episodes.load_image, []
    monkeypatch.setattr(episodes, "load_image", lambda *args: read.append(1) or load(*args))
    results = classifier.predict(make_images(tmp_path, {".": 7}), batch_size=3)
    assert [len(read) for _ in results] == [3, 3, 3, 6, 6, 6, 7]


def test_bad_input_is_refused_before_the_model_loads_and_keeps_the_old_csv(command, tmp_path, monkeypatch):
    monkeypatch.delattr("backbones.load")
    (out := tmp_path / "labels.csv").write_text(OLD)
    folder = make_images(tmp_path, {"red": 1, "empty": 0})
    for more, message in [
        ([folder / "empty"], "found no images"),
        ([folder / "typo"], "is no file or folder"),
        ([folder, "--classes", "cat,dog"], "2 to 1,000 names"),
        ([folder, "--classes", *range(1001)], "2 to 1,000 names"),
        ([folder, "--classes", "a", "a"], "stands twice"),
        ([folder, "--template", "a photo"], "needs one {}"),
        ([folder, "--out", folder], "not a plain file"),
    ]:
        assert message in refusal(predict.main, ["--out", out, *command, *more])
    assert out.read_text() == OLD


@pytest.mark.parametrize("method", ["lora", "probe"])
def test_predict_takes_pictures_arrays_and_lists(flags, tmp_path, method):
    train.save(train.configure(**flags | {"method": method}), folder := tmp_path / "saved")
    classifier, file = predict.Classifier.load(folder), Path(flags["data"], "red/0.png")
    exif = Image.Exif()
    exif[274] = 6  # to be turned clockwise
    Image.open(file).rotate(90).save(tmp_path / "turned.png", exif=exif)
    turned, array = Image.open(tmp_path / "turned.png"), np.array(Image.open(file))
    found = list(classifier.predict([file, turned], array, np.stack([array] * 2), top=6, batch_size=2))
    assert [one.path for one in found] == [file, None, None, None, None] and turned.getexif()[274] == 6
    assert all(one.probabilities == pytest.approx(found[0].probabilities, abs=1e-4) for one in found)
    for wrong in (array / 255, array.transpose(2, 0, 1), torch.tensor(array), b"x", 3):
        with pytest.raises((ValueError, TypeError), match="uint8 of shape|takes paths"):
            next(classifier.predict(wrong))
    with pytest.raises(ValueError, match="is a saved classifier"):
        predict.Classifier.zero_shot(["a", "b"], str(folder))


def test_the_frames_of_one_open_file_are_each_labelled(tiny_clip, tmp_path):
    frames = [Image.new("RGB", (9, 9), colour) for colour in ("red", "blue")]
    frames[0].save(tmp_path / "x.gif", save_all=True, append_images=frames[1:])
    classifier = predict.Classifier.zero_shot(["a", "b"], tiny_clip)
    found = list(classifier.predict(ImageSequence.Iterator(Image.open(tmp_path / "x.gif"))))
    assert found == list(classifier.predict(frames)) and found[0] != found[1]


def test_one_string_is_no_list_of_classes(tiny_clip):
    with pytest.raises(ValueError, match="list of names"):
        predict.Classifier.zero_shot("cat,dog", tiny_clip)


def test_a_run_that_labels_nothing_keeps_the_old_csv(tiny_clip, tmp_path, capsys):
    (tmp_path / "a.png").write_text("no image")
    (out := tmp_path / "labels.csv").write_text(OLD)
    command = ["--model", tiny_clip, "--classes", "a", "b", "--out", out, "--images"]
    assert "no image could be read" in refusal(predict.main, [*command, tmp_path])
    assert (
        refusal(predict.main, [*command, ""]) == "2"
        and "--images: cannot be empty" in capsys.readouterr().err
    )
    assert out.read_text() == OLD


@pytest.mark.parametrize(
    "content, replaced",
    [
        ("", True),
        (OLD, True),
        ("\ufeffpath;label;probability\r\n", True),
        ("path,label,probability,checked\n", False),
    ],
)
def test_out_replaces_only_our_own_labels(command, tmp_path, content, replaced):
    (out := tmp_path / "labels.csv").write_text(content)
    arguments = [*command, str(make_images(tmp_path / "in", {".": 1})), "--out", str(out)]
    if replaced:
        predict.main(arguments)
    else:
        assert "name a new file" in refusal(predict.main, arguments)
    assert ("0.png" in out.read_text()) == replaced


def test_a_wildcard_is_expanded_unless_a_file_has_that_name(tmp_path):
    tmp_path = make_images(tmp_path / "roll [1]", {".": 2})
    assert predict.find_images([tmp_path / "[01].png"]) == [tmp_path / "0.png", tmp_path / "1.png"]
    (tmp_path / "[01].png").touch()
    assert predict.find_images([tmp_path / "[01].png"]) == [tmp_path / "[01].png"]
