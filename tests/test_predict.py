import csv
import io
import os
import shutil

import numpy as np
import pytest
import tifffile
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

import backbones
import episodes
import predict
from conftest import make_images, refusal
from harness.datasets.tables import as_text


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


def rows(text):
    return list(csv.reader(io.StringIO(text, newline="")))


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


@pytest.mark.parametrize(
    "name",
    ["=1+1", "+a", "-x.jpg", "@SUM(A1)", " =x", "\tx", "007", "3-4", "1e5", "1.10", "TRUE", "SEPT2", "'a"],
)
def test_what_a_spreadsheet_would_change_is_marked_as_text(name):
    assert as_text(name) == "'" + name


@pytest.mark.parametrize("name", ["0", "12", "1.jpg", "a=b", "may", "737 MAX", "2024/1.png", "猫", "e"])
def test_other_names_are_left_alone(name):
    assert as_text(name) == name


def test_odd_names_reach_the_csv_whole(tiny_clip, tmp_path, monkeypatch):
    monkeypatch.chdir(make_images(tmp_path, {".": 1}))
    for name in ("=a.png", 'b,"c"\r\n.png', os.fsdecode(b"d\xff.png")):
        shutil.copy("0.png", name)
    predict.main(["--model", tiny_clip, "--classes", "=x", "@y", "--images", ".", "--out", "labels.csv"])
    found = rows((tmp_path / "labels.csv").read_bytes().decode())[1:]
    assert [row[0] for row in found] == ["0.png", "'=a.png", 'b,"c"\r\n.png', "d\\udcff.png"]
    assert {row[1] for row in found} <= {"'=x", "'@y"}


def test_bad_input_is_refused_before_the_model_loads_and_keeps_the_old_csv(command, tmp_path, monkeypatch):
    monkeypatch.delattr("backbones.load")
    (out := tmp_path / "labels.csv").write_text("old")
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
    assert out.read_text() == "old"


@pytest.mark.parametrize(
    "shape, options",
    [
        ((8, 8, 13), {"photometric": "minisblack", "planarconfig": "contig"}),
        ((8, 8, 4), {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        ((8, 8, 5), {"photometric": "rgb", "extrasamples": ["unspecified"] * 2, "planarconfig": "contig"}),
        ((3, 8, 8), {"photometric": "minisblack", "planarconfig": "separate"}),
        ((8, 8, 4), {"photometric": "rgb"}),
        ((13, 8, 8), {"photometric": "minisblack"}),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_multi_band_tiff_is_named_with_what_to_do(tmp_path, shape, options, dtype):
    tifffile.imwrite(
        tmp_path / "tile.tif", np.full(shape, 200 * np.dtype(dtype).itemsize ** 4, dtype), **options
    )
    with pytest.raises(ValueError, match="tile.tif.*export three bands"):
        episodes.load_image(tmp_path / "tile.tif", 8)


def test_dark_16_bit_colour_draws_the_warning_too(tmp_path):
    tifffile.imwrite(tmp_path / "tile.tif", np.full((8, 8, 3), 3000, np.uint16), photometric="rgb")
    with pytest.warns(UserWarning, match="nearly black"):
        episodes.load_image(tmp_path / "tile.tif", 8)


def test_whatever_a_decoder_raises_names_the_file(tmp_path, monkeypatch):
    def fail(self):
        raise RuntimeError("Failed to decode frame 0")

    path = make_images(tmp_path, {".": 1}) / "0.png"
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", fail)
    with pytest.raises(ValueError, match="cannot read .*0.png"):
        episodes.load_image(path, 8)


def test_a_tiff_with_a_thumbnail_or_alpha_is_one_picture(tmp_path):
    image = Image.new("RGBA", (8, 8), "red")
    image.save(tmp_path / "x.tif", save_all=True, append_images=[Image.new("RGB", (2, 2))])
    assert episodes.load_image(tmp_path / "x.tif", 8) == image.convert("RGB")


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 13400 13400 255 ")
    with pytest.raises(ValueError, match="limit of 178956970 pixels.*shrink it"):
        episodes.load_image(tmp_path / "huge.ppm", 8)
