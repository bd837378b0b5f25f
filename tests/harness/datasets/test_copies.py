import io

import pytest
from PIL import Image, ImageEnhance, ImageOps

import episodes
from harness.datasets import DEMO, copies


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
