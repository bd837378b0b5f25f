import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

import episodes
import train
from harness import datasets
from harness.datasets import DEMO, copies
from helpers import build, photo, put_photos
from own_images import groups


def test_a_copy_is_found_after_resizing_and_saving_again():
    originals = [episodes.load_image(path, 224) for path in sorted((DEMO / "sneaker").iterdir())]
    originals[3].resize((150, 150)).save(buffer := io.BytesIO(), "JPEG")
    found = groups.of_copies([*map(copies.thumbnail, [*originals, Image.open(buffer), originals[7]])])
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
    assert groups.of_copies([*map(copies.thumbnail, [*originals, Image.open(buffer)])]).tolist() == [
        *range(40),
        5,
    ]


def test_a_scratch_seen_by_a_fixed_camera_makes_no_copy():
    part = episodes.load_image(min((DEMO / "bag").iterdir()), 224)
    scratched = ImageOps.invert(part).crop((100, 100, 130, 103))
    (other := part.copy()).paste(scratched, (100, 100))
    assert groups.of_copies([*map(copies.thumbnail, [part, other, part])]).tolist() == [0, 1, 0]


def test_a_large_set_is_searched_in_parts_that_keep_copies_together(monkeypatch):
    monkeypatch.setattr(groups, "LEAF", 100)
    compared, closest = [], copies.closest
    monkeypatch.setattr(copies, "closest", lambda x, *more: compared.append(len(x) ** 2) or closest(x, *more))
    originals = [photo(i) for i in range(700)]
    again = [ImageEnhance.Brightness(x).enhance(1.1).rotate(90 * i) for i, x in enumerate(originals[:100])]
    assert groups.of_copies([*map(copies.thumbnail, originals + again)]).tolist() == [
        *range(700),
        *range(100),
    ]
    assert sum(compared) == groups.TREES * 800 * 100  # in proportion to the images, not to their square


@pytest.mark.parametrize(
    "paths, expected",
    [
        ("a/1 a/2 b/1", "   "),
        ("a/photos/1 a/photos/2 b/b_pictures/1", "   "),
        ("a/p/1 a/p/left/2 a/q/3 a/4 b/p/1 b/r/1", " p p q p r "),
        ("a/all/p/1 a/all/q/1 b/all/r/1 b/all/r/2", "p q r r "),
    ],
)
def test_a_subfolder_is_a_subject_unless_it_only_wraps_its_class(tmp_path, paths, expected):
    build(tmp_path, [f"{path}.png" for path in paths.split()])
    dataset = datasets.Dataset(tmp_path, episodes.read_folders(tmp_path), {})
    assert "".join(f"{name} " for name in groups.subjects(dataset)) == expected


def test_a_tables_lesions_are_subjects_and_its_parts_are_not(tmp_path):
    table = "lesion_id,image_id,dx\nL1,A,df\nL1,B,df\nL2,C,df\n"
    build(tmp_path, ["part_1/A.jpg", "part_2/B.jpg", "part_2/C.jpg"], {"any name.csv": table})
    assert groups.subjects(datasets.load(str(tmp_path))) == ["L1", "L1", "L2"]


def test_subjects_and_copies_join_into_one_group():
    assert groups.joined(torch.tensor([0, 1, 2, 1, 4, 5]), ["p", "", "q", "q", "p", ""]).tolist() == [
        0,
        1,
        1,
        1,
        0,
        5,
    ]


@pytest.mark.parametrize("place, count", [("{subject}/{i}.png", 15), ("{subject}-{i}.png", 60)])
def test_the_estimate_is_for_new_subjects(tiny_clip, tmp_path, capsys, place, count):
    """A subject's photos are alike, and say nothing of its class. Loose photos count one by one."""
    rng = np.random.default_rng(0)
    for subject in range(15):
        large = photo(subject).resize((160, 160))
        corners = rng.integers(20, 60, (4, 2)).tolist()
        shots = {
            place.format(subject=subject, i=i): large.crop((x, y, x + 90, y + 90))
            for i, (x, y) in enumerate(corners)
        }
        put_photos(tmp_path / "set" / "abc"[subject % 3], shots)
    figures = train.save(
        train.configure(data=tmp_path / "set", model=tiny_clip, method="probe"), tmp_path / "p"
    )
    assert count - 6 <= figures["cv_groups"] <= count and (figures["cv_accuracy"][1] < 60) == (count == 15)
    assert (saved := (tmp_path / "p/report.txt").read_text()) == capsys.readouterr().out
    assert f"they are {figures['cv_groups']} group(s)" in saved


@pytest.mark.parametrize("place", ["table.csv", "train/table.csv"])
@pytest.mark.parametrize("header, folder", [("Patient ID;filename", ""), ("lesion_id;path", "train/a/")])
def test_a_table_in_or_beside_the_folder_names_the_subjects_of_val_too(tmp_path, place, header, folder):
    rows = [
        header,
        *(f"{subject};{folder}{i}.png" for i, subject in enumerate(["p", "p", "", "q", "p", "r"])),
    ]
    files = {f"{'train' if i < 4 else 'val'}/a/{i}.png": photo(i) for i in range(6)}
    build(put_photos(tmp_path, files), [], {place: "\n".join(rows)})
    fit, val = (datasets.load(str(tmp_path / split)) for split in ("train", "val"))
    assert groups.subjects(fit) == ["p", "p", "", "q"]
    assert groups.likely_subjects(val, fit.root) == [["p"], ["r"]]
