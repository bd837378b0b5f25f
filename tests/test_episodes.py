import random
import struct
from collections import Counter

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

import episodes
from conftest import make_images
from helpers import RGB

CLASSES = {name: [f"{name}/{i}" for i in range(12)] for name in "abcdefg"}
PIXELS = np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8)


def assert_shows(path, pixels):
    expected = Image.fromarray(pixels).convert("RGB").resize((16, 16), Image.Resampling.BILINEAR)
    assert episodes.load_image(path, 16).tobytes() == expected.tobytes()


class Extreme(random.Random):
    def random(self):
        return 0.0  # so -45 degrees, factors of 0.6, and a flip


@settings(max_examples=100, derandomize=True)
@given(st.integers(2, 7), st.integers(1, 5), st.integers(1, 7), st.integers(), st.integers(0, 10**6))
def test_support_and_query_are_distinct_and_rightly_labelled(ways, shots, queries, seed, index):
    e = episodes.sample(CLASSES, ways, shots, queries, seed, index)
    assert len(set(e.support + e.query)) == ways * (shots + queries)
    assert Counter(path[0] for path in e.support) == dict.fromkeys(e.classes, shots)
    assert [path[0] for path in e.support + e.query] == [
        e.classes[i] for i in e.support_labels + e.query_labels
    ]
    assert e == episodes.sample(CLASSES, ways, shots, queries, seed, index)


def test_episodes_differ_and_draw_evenly():
    drawn = [episodes.sample(CLASSES, 3, 2, 2, seed, index) for seed in range(40) for index in range(70)]
    assert len({(*e.support, *e.query) for e in drawn}) == len({e.seed for e in drawn}) == 2800
    counts = Counter(path for e in drawn for path in e.support)  # 200 expected each, give or take 14
    assert len(counts) == 84 and min(counts.values()) > 140 and max(counts.values()) < 260


def test_batches_walk_permutations():
    order = episodes.batches(10, 4, 5, random.Random(0))
    first, second = order.view(2, 10).tolist()
    assert order.shape == (5, 4) and sorted(first) == sorted(second) == list(range(10)) and first != second
    assert episodes.batches(3, 25, 2, random.Random(0)).sort().values.tolist() == [[0, 1, 2]] * 2


def test_the_five_views_match_torchvision():
    from torchvision.transforms import functional as tv

    def jitter(x):
        return tv.adjust_saturation(tv.adjust_contrast(tv.adjust_brightness(x, 0.6), 0.6), 0.6)

    image = Image.fromarray(PIXELS)
    turned = tv.rotate(image, -45)
    assert episodes.views(image, Extreme()) == [
        image,
        tv.hflip(jitter(turned)),
        turned,
        jitter(image),
        tv.hflip(image),
    ]


def test_preprocessing_matches_torchvision(tmp_path):
    from torchvision import transforms as tv

    image, mean, std = Image.fromarray(PIXELS[:9]), (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)
    image.save(tmp_path / "x.png")
    theirs = tv.Compose([tv.Resize((12, 12)), tv.ToTensor(), tv.Normalize(mean, std)])(image)
    torch.testing.assert_close(
        episodes.to_tensor([episodes.load_image(tmp_path / "x.png", 12)], mean, std)[0], theirs
    )


@pytest.mark.parametrize("mode, suffix", [("RGBA", "png"), ("CMYK", "tif"), ("RGB", "bmp"), ("RGB", "ppm")])
def test_other_modes_and_formats_give_the_same_pixels(tmp_path, mode, suffix):
    Image.fromarray(PIXELS).convert(mode).save(tmp_path / f"x.{suffix}")
    assert np.array_equal(episodes.load_image(tmp_path / f"x.{suffix}", 16), PIXELS)


@pytest.mark.parametrize("suffix, dtype", [("png", np.uint16), ("tif", np.uint16), ("pgm", np.int32)])
def test_16_bit_grey_is_scaled_not_clipped(tmp_path, suffix, dtype):
    Image.fromarray(PIXELS[..., 0].astype(dtype) * 257).save(tmp_path / f"x.{suffix}")
    assert np.array_equal(episodes.load_image(tmp_path / f"x.{suffix}", 16), PIXELS[..., [0, 0, 0]])


def test_12_bits_in_a_16_bit_file_are_refused(tmp_path):
    Image.new("I;16", (2, 2), 4095).save(tmp_path / "x.png")
    with pytest.raises(ValueError, match="12-bit data does.*rescale"):
        episodes.load_image(tmp_path / "x.png", 2)


def test_a_class_behind_a_dangling_link_is_named(tmp_path):
    (tmp_path / "cats").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match="cats"):
        episodes.read_folders(tmp_path)


def test_a_phone_photo_is_turned_upright_and_transparency_is_white(tmp_path):
    exif = Image.Exif()
    exif[ImageOps.ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "x.png", exif=exif)
    assert np.array_equal(episodes.load_image(tmp_path / "x.png", 16), PIXELS)
    Image.new("RGBA", (2, 2)).save(tmp_path / "clear.png")
    assert np.all(np.asarray(episodes.load_image(tmp_path / "clear.png", 2)) == 255)


def test_an_unreadable_image_is_named(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:300])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "huge.ppm").write_bytes(b"P6 20000 20000 255 ")
    Image.new("F", (2, 2), 0.5).save(tmp_path / "float.tif")
    Image.new("I", (2, 2), 200).save(tmp_path / "int32.tif")
    for name in ("int32.tif", "cut.png", "empty.jpg", "huge.ppm", "float.tif", "gone.jpg"):
        with pytest.raises(ValueError, match=f"cannot read .*{name}"):
            episodes.load_image(tmp_path / name, 8)


def test_listing_passes_over_clutter_and_follows_links(tmp_path):
    root = make_images(
        tmp_path / "set", {"b, é": 1, "a": 1, "a/deep": 1, "__MACOSX/a": 1, "a/.ipynb_checkpoints": 1}
    )
    for name in ("a/._0.png", "a/.DS_Store", "a/Thumbs.db", "a/notes.txt", "labels.csv", "a/X.JPG"):
        (root / name).touch()
    (root / "c").symlink_to(make_images(tmp_path, {"elsewhere": 1}) / "elsewhere")
    (root / "a" / "loop").symlink_to(root)
    assert list(episodes.read_folders(root).items()) == [
        ("a", ["a/0.png", "a/X.JPG", "a/deep/0.png"]),
        ("b, é", ["b, é/0.png"]),
        ("c", ["c/0.png"]),
    ]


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
    with pytest.raises(ValueError, match="12-bit data does.*rescale"):
        episodes.load_image(tmp_path / "x.png", 8)


@pytest.mark.parametrize("size, decoded", [((1024, 1024), (1024, 1024)), ((4000, 2400), (500, 300))])
def test_only_a_large_jpeg_is_decoded_in_draft(tmp_path, monkeypatch, size, decoded):
    Image.fromarray(RGB).resize(size).save(tmp_path / "x.jpg")
    shown, sizes = episodes.as_shown, []
    monkeypatch.setattr(episodes, "as_shown", lambda file: sizes.append(file.size) or shown(file))
    found = np.asarray(episodes.load_image(tmp_path / "x.jpg", 32), int)
    whole = Image.open(tmp_path / "x.jpg").resize((32, 32), Image.Resampling.BILINEAR)
    assert sizes == [decoded] and np.abs(found - whole).max() <= 3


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


def test_dark_16_bit_colour_is_refused_too(tmp_path):
    tifffile.imwrite(tmp_path / "tile.tif", np.full((8, 8, 3), 3000, np.uint16), photometric="rgb")
    with pytest.raises(ValueError, match="12-bit data does.*rescale"):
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


def test_a_dark_image_whose_range_is_certain_is_read(tmp_path):
    dark = PIXELS[..., 0] // 8
    Image.fromarray(dark.astype(np.uint16) * 257).save(tmp_path / "stretched.png")
    Image.fromarray(dark).save(tmp_path / "plain.png")
    assert episodes.load_image(tmp_path / "stretched.png", 16) == episodes.load_image(
        tmp_path / "plain.png", 16
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "bmp"])
def test_a_cut_off_file_gets_advice_that_fits_it(tmp_path, suffix):
    Image.fromarray(PIXELS).resize((99, 99)).save(file := tmp_path / f"x.{suffix}")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(ValueError, match="cut off.*copy it again") as error:
        episodes.load_image(file, 8)
    assert "8-bit" not in str(error.value)


def test_too_few_classes_or_images_are_named():
    with pytest.raises(ValueError, match="takes 8 classes, and there are 7"):
        episodes.sample(CLASSES, 8, 1, 1, 0, 0)
    with pytest.raises(ValueError, match="takes 13 images of each class"):
        episodes.sample(CLASSES, 2, 1, 12, 0, 0)
