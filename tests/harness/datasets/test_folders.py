from functools import partial

import numpy as np
import pytest
from PIL import Image

from conftest import make_images
from harness import datasets
from helpers import photo, put_photos


@pytest.mark.parametrize(
    "folders, doubtful",
    [
        ("seg_train/seg_train/red seg_train/seg_train/blue seg_test/red other", "seg_test, seg_train"),
        ("fit/red/images fit/blue/images eval/red/images eval/blue/images", "eval, fit"),
        ("my_train my_test", "my_test, my_train"),
        ("train/red train/blue unlabelled", "train"),
        ("healthy/june healthy/july blight/june blight/july", "blight, healthy"),
        ("red blue again/red again/blue", "again"),
        ("train_station/day train_station/night test_track/wet test_track/dry", None),
        ("cats/data/images dogs/data/images", None),
        ("cats/p1 cats/p2 cats/p3 dogs/p3 dogs/p4 dogs/p5", None),
        ("Test1/a Test1/b Test2/c Test2/d control", None),
        ("train bus test_tube", None),
        ("valid invalid 猫 0 n01440764", None),
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_folders_with_two_readings_are_refused_until_listed(tmp_path, capsys, folders, doubtful, named):
    root = make_images(tmp_path / "flowers", dict.fromkeys(folders.split(), 1))
    tops, load = (
        sorted(path.name for path in root.iterdir()),
        partial(datasets.load, "flowers" if named else str(root), tmp_path),
    )
    (listed := tmp_path / "list.txt").write_text("\n".join(tops))
    if doubtful:
        with pytest.raises(ValueError, match=rf"^{doubtful} in .* --data {root}/.*--class-list"):
            load()
    assert list(load(class_list=str(listed) if doubtful else None).classes) == tops
    assert named or not capsys.readouterr().err


def shape(seed, values=(0, 255)):
    y, x = np.indices((64, 64))
    return Image.fromarray(np.array(values, np.uint8)[(np.hypot(x - 30, y - 20 - seed) < 15).astype(int)])


@pytest.mark.parametrize(
    "of_photo, of_mask, values",
    [
        ("{}.png", "{}_mask.png", (0, 255)),
        ("scan ({}).png", "scan ({})_gt_1.png", (0, 1)),
        ("img_{}.jpg", "seg_{}.jpg", (0, 255)),
        ("images/{}.png", "labels/{}.png", (3, 7)),
        ("{}.jpg", "{}.png", (0, 255)),
        ("case{}/image.png", "case{}/outline.png", (0, 255)),
    ],
)
def test_a_photos_mask_is_left_out(tmp_path, capsys, of_photo, of_mask, values):
    photos = {f"{name}/{of_photo.format(i)}": photo(i) for i, name in enumerate("aaabbb")}
    put_photos(
        tmp_path,
        photos | {f"{name}/{of_mask.format(i)}": shape(i, values) for i, name in enumerate("aaabbb")},
    )
    assert sum(datasets.load(str(tmp_path)).classes.values(), []) == list(photos)
    assert "6 mask(s)" in capsys.readouterr().err


def test_photos_named_like_masks_and_drawings_are_kept(tmp_path):
    pictures = {f"face/{i}{end}.png": photo(i, len(end)) for i in range(3) for end in ("", "_mask")}
    pictures |= {f"drawing/{i}{end}.png": shape(i) for i in range(3) for end in ("", "_again")}
    pictures |= {"both/photo_1.png": photo(1), "both/sketch_2.png": shape(2)}
    assert datasets.load(str(put_photos(tmp_path, pictures))).size == len(pictures)


def test_a_split_among_the_classes_and_other_files_are_left_out_and_named(tmp_path, capsys):
    make_images(tmp_path, dict.fromkeys(["red", "blue", "valid/red", "valid/blue"], 1))
    for name in ("a.jp2", "b", "notes.txt"):
        (tmp_path / "red" / name).touch()
    assert datasets.load(str(tmp_path)).classes == {"blue": ["blue/0.png"], "red": ["red/0.png"]}
    err = capsys.readouterr().err
    assert "left out: valid, with class folders" in err and "2 file(s) of other kinds" in err


def test_a_folder_of_masks_beside_the_classes_is_no_class(tmp_path):
    pictures = {f"{name}/{name}{i}.jpg": photo(i) for name in ("cat", "dog") for i in range(3)}
    put_photos(tmp_path, pictures | {f"masks/{path[4:-4]}.png": shape(0) for path in pictures})
    assert list(datasets.load(str(tmp_path)).for_episodes(2, 1).classes) == ["cat", "dog"]
