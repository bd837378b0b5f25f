import json
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

import train
from conftest import examples, make_images
from harness import datasets
from harness.datasets import images
from harness.datasets.meta_dataset import MEMBERS, SIGNS

pytestmark = pytest.mark.usefixtures("elsewhere")


PIXELS = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)


def put(path, content=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        Image.fromarray(PIXELS).save(path, "PNG")  # whatever the suffix, so that pixels compare exactly
    else:
        Path(path).write_text(content if isinstance(content, str) else json.dumps(content))


def first_image(dataset, name, size):
    return np.asarray(images.load(dataset.root / dataset.classes[name][0], size))


def coco(files, names, annotations):
    return {
        "images": [
            {"id": i, "file_name": file, "width": 60, "height": 40} for i, file in enumerate(files, 7)
        ],
        "categories": [{"id": i, "name": name} for i, name in names.items()],
        "annotations": [{"image_id": i, "category_id": c, "bbox": box} for i, c, box in annotations],
    }


@pytest.mark.parametrize(
    "name, files, words",
    [
        (
            "omniglot",
            [
                "images_background/Early_Aramaic/character01/1.png",
                "images_evaluation/Tibetan/character20/1.png",
            ],
            {
                "Early_Aramaic-character01": "Early Aramaic character 1",
                "Tibetan-character20": "Tibetan character 20",
            },
        ),
        (
            "gtsrb",
            [f"GTSRB/Final_Training/Images/{c}/00000_00001.ppm" for c in ("00014", "00040")],
            {"00014": "stop traffic sign", "00040": "roundabout traffic sign"},
        ),
        (
            "dtd",
            [
                "dtd/images/banded/1.jpg",
                "dtd/images/woven/1.jpg",
                "dtd/images/woven/.directory",
                "dtd/labels/a.txt",
            ],
            {"banded": "banded", "woven": "woven"},
        ),
        (
            "cub",
            [
                "CUB_200_2011/images/001.Black_footed_Albatross/1.jpg",
                "CUB_200_2011/images/017.Cardinal/1.jpg",
            ],
            {"001.Black_footed_Albatross": "Black footed Albatross", "017.Cardinal": "Cardinal"},
        ),
    ],
)
def test_sets_of_class_folders(name, files, words):
    (
        put("data/cub/segmentations/001.Black_footed_Albatross/1.png"),
        put("data/cub/segmentations/017.Cardinal/1.png"),
    )
    for file in files:
        put(f"data/{name}/{file}")
    dataset = datasets.load(name)
    assert dataset.names == words and [*dataset.classes.values()] == [[file] for file in files[:2]]


def test_every_sign_has_its_own_name():
    assert len(set(SIGNS)) == 43


def test_quickdraw_rows_are_images(flags):
    Path("data/quickdraw").mkdir(parents=True)
    rows = np.random.default_rng(0).integers(0, 256, (2100, 784), dtype=np.uint8)
    for name, count in (("hot air balloon", 2100), ("cat", 6), ("dog", 6)):
        np.save(f"data/quickdraw/{name}.npy", rows[:count])
    dataset = datasets.load("quickdraw")
    assert {name: len(paths) for name, paths in dataset.classes.items()} == {
        "cat": 6,
        "dog": 6,
        "hot air balloon": 2000,
    }
    image = images.load(dataset.root / dataset.classes["cat"][5], 28)
    assert np.array_equal(np.asarray(image)[..., 1], rows[5].reshape(28, 28))
    assert train.run(train.configure(**flags | {"data": "quickdraw"}))["episodes"] == 3
    Path("data/quickdraw/cat.npy").write_bytes(b"cut")
    with pytest.raises(ValueError, match="cat.npy is not an array"):
        datasets.load("quickdraw")


def test_aircraft_are_cut_to_their_boxes():
    top = "data/aircraft/fgvc-aircraft-2013b/data"
    put(f"{top}/images_box.txt", "0001 3 6 22 25\n0002 1 1 60 40\n0003 1 1 9 9\n")
    put(f"{top}/images_variant_trainval.txt", "0001 F/A-18\n0002 Cessna 172\n")
    put(f"{top}/images_variant_test.txt", "0003 F/A-18\n")
    for number in "123":
        put(f"{top}/images/000{number}.jpg")
    dataset = datasets.load("aircraft")
    assert {name: len(paths) for name, paths in dataset.classes.items()} == {"Cessna 172": 1, "F/A-18": 2}
    assert np.array_equal(first_image(dataset, "F/A-18", 20), PIXELS[5:25, 2:22])
    put(f"{top}/images_variant_test.txt", "\n")
    with pytest.raises(ValueError, match="images_variant_test.txt is empty"):
        datasets.load("aircraft")
    put(f"{top}/images_box.txt", "0001 3 6\n")
    with pytest.raises(ValueError, match="images_box.txt, line 1"):
        datasets.load("aircraft")


def test_coco_boxes_grow_by_a_fifth_within_the_image(capsys):
    boxes = [(7, 1, [12, 7, 20, 20]), (7, 90, [0, 30, 60, 10]), (7, 90, [5, 5, 0, 9]), (8, 1, [1, 1, 9, 9])]
    put(
        "data/mscoco/annotations/instances_train2017.json",
        coco(["1.jpg", "2.jpg"], {1: "cat", 90: "bed"}, boxes),
    )
    put("data/mscoco/train2017/1.jpg")
    dataset = datasets.load("mscoco")
    assert dataset.classes == {
        "bed": ["train2017/1.jpg#xywh=0,29,60,11"],
        "cat": ["train2017/1.jpg#xywh=10,5,24,24"],
    }
    assert np.array_equal(first_image(dataset, "cat", 24), PIXELS[5:29, 10:34])
    assert "left out: 1 labelled" in capsys.readouterr().err


def test_fungi_joins_train_and_val():
    files, names = [f"images/1{i}_x/{i}.JPG" for i in range(3)], {0: "Amanita muscaria", 1: "Boletus edulis"}
    put("data/fungi/train.json", coco(files[:2], names, [(7, 0, None), (8, 1, None)]))
    put("data/fungi/val.json", coco(files[2:], names, [(7, 0, None)]))
    for file in files:
        put(f"data/fungi/{file}")
    assert datasets.load("fungi").classes == {"Amanita muscaria": files[::2], "Boletus edulis": files[1:2]}


def test_the_documented_routes_to_class_folders():
    for file in [
        *(f"jpg/image_0000{i}.jpg" for i in "123"),
        *(f"train/n01/n01_{i}.JPEG" for i in (9, 10, 200)),
    ]:
        put(file)
    put("VggFlower_labels.txt", "# a comment\n'pink primrose'\nsweet pea\n")
    scipy.io.savemat("imagelabels.mat", {"labels": np.array([[2, 1, 2]], np.uint8)})
    put("LOC_synset_mapping.txt", "n01 king crab, Alaska crab\n")
    put("test.csv", "filename,label\nn0100000002.jpg,n01\n")
    for script in examples("data.md"):
        exec(script, {})
    assert datasets.load("flowers").classes == {
        "pink primrose": ["pink primrose/image_00002.jpg"],
        "sweet pea": ["sweet pea/image_00001.jpg", "sweet pea/image_00003.jpg"],
    }
    assert datasets.load("mini-imagenet").classes == {"king crab": ["king crab/n01_10.JPEG"]}


@pytest.mark.parametrize("name", MEMBERS)
def test_a_missing_set_says_where_to_get_it(name):
    Path("data", name).mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match=f"(?s)no {name} here.*Get "):
        datasets.load(name)


def test_a_folder_with_a_sets_name_is_still_a_folder():
    make_images(Path("cub"), {"001.red": 1, "002.blue": 1})
    assert [*datasets.load("cub").names.values()] == ["001.red", "002.blue"]
    assert [*datasets.load("cub", data_root=".").names.values()] == ["red", "blue"]


def test_the_real_omniglot_sample(samples):
    dataset = datasets.load("omniglot", str(samples))
    assert (len(dataset.classes), dataset.size) == (46, 920)
    assert first_image(dataset, "Greek-character01", 105).mean() > 200  # black on white


@pytest.mark.parametrize("prefix", ["", "full_numpy_bitmap_", "full%2Fnumpy_bitmap%2F"])
def test_a_browsers_prefix_is_no_part_of_a_drawings_name(prefix):
    assert MEMBERS["quickdraw"].words(f"{prefix}hot dog") == "hot dog"
