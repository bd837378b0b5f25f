import pytest

from conftest import make_images
from harness import datasets


@pytest.mark.parametrize(
    "folders, splits, note",
    [
        ("seg_train/seg_train/red seg_train/seg_train/blue seg_test/red other", "seg_test, seg_train", ""),
        ("my_train/red my_train/blue my_test", "my_test, my_train", ""),
        ("TrainingSet/red TrainingSet/blue val2017/red", "TrainingSet, val2017", ""),
        (
            "healthy/june healthy/july blight/june blight/july",
            None,
            "blight, healthy have the same subfolders",
        ),
        ("train_station/day train_station/night test_track/wet test_track/dry", None, ""),
        ("cats/images dogs/images", None, ""),
        ("Test1/a Test1/b Test2/c Test2/d control", None, ""),
        ("train bus test_tube", None, ""),
        ("valid invalid 猫", None, ""),
        ("red blue again/red again/blue", None, "again is read as a class, but holds class folders"),
        ("0 class_1 n01440764", None, "0, class_1, n01440764 mean nothing to the text encoder"),
    ],
)
def test_folders_are_refused_only_if_surely_splits(tmp_path, capsys, folders, splits, note):
    root = make_images(tmp_path / "set", dict.fromkeys(folders.split(), 1))
    tops = sorted(path.name for path in root.iterdir())
    (listed := tmp_path / "list.txt").write_text("\n".join(tops))
    if splits:
        with pytest.raises(ValueError, match=rf"holds splits \({splits}\).*--class-list"):
            datasets.load(str(root))
    assert list(datasets.load(str(root), class_list=str(listed) if splits else None).classes) == tops
    err = capsys.readouterr().err
    assert note in err if note else not err


def test_a_split_among_the_classes_and_other_files_are_left_out_and_named(tmp_path, capsys):
    make_images(tmp_path, dict.fromkeys(["red", "blue", "valid/red", "valid/blue"], 1))
    for name in ("a.jp2", "b", "notes.txt"):
        (tmp_path / "red" / name).touch()
    assert datasets.load(str(tmp_path)).classes == {"blue": ["blue/0.png"], "red": ["red/0.png"]}
    err = capsys.readouterr().err
    assert "left out: valid, a split" in err and "2 file(s) of other kinds" in err
