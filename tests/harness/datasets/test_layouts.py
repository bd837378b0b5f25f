import pytest

from harness import datasets
from harness.datasets import layouts
from helpers import build

TRUTH = "ISIC2018_Task3_Training_GroundTruth/ISIC2018_Task3_Training_GroundTruth.csv"
HEADER = "image,MEL,NV,BCC,AKIEC,BKL,DF,VASC\n"


def found(name, root):
    return {c: paths for c, paths in datasets.load(name, str(root)).classes.items() if paths}


@pytest.mark.parametrize("top", ["", "2750/", "EuroSAT_RGB/", "EuroSAT/", "eurosat/2750/"])
def test_eurosat_layouts(tmp_path, capsys, top):
    wanted = {c: [f"{top}{c}/{c}_1.jpg"] for c in ("Forest", "SeaLake")}
    decoys = [f"{other}/{c}/x.tif" for other in ("EuroSATallBands", "EuroSAT_MS") for c in wanted]
    build(tmp_path / "eurosat", [*sum(wanted.values(), []), f"{top}train.csv", *decoys])
    assert found("eurosat", tmp_path) == wanted
    assert f"{tmp_path / 'eurosat' / top}\nread as eurosat: 2 of its 10 classes" in capsys.readouterr().err


@pytest.mark.parametrize("top", ["", "2750/", "EuroSAT_RGB/"])
def test_eurosat_given_by_path_gets_its_class_names(tmp_path, top):
    build(tmp_path, [f"{top}{c}/1.jpg" for c in layouts.EUROSAT])
    assert datasets.load(str(tmp_path)).names["Highway"] == "Highway or Road"


@pytest.mark.parametrize(
    "top, decoys",
    [
        ("", []),
        ("dataset/train/", ["dataset/test", "dataset/Testing"]),
        ("raw/color/", ["raw/grayscale", "raw/segmented"]),
        ("plantvillage dataset/color/", ["plantvillage dataset/grayscale"]),
        (
            "Plant_leave_diseases_dataset_without_augmentation/",
            ["Plant_leave_diseases_dataset_with_augmentation"],
        ),
        (
            "New Plant Diseases Dataset(Augmented)/" * 2 + "train/",
            ["New Plant Diseases Dataset(Augmented)/valid"],
        ),
        ("PlantVillage/", ["PlantVillage/PlantVillage"]),
    ],
)
def test_cropdisease_layouts(tmp_path, top, decoys):
    names = {
        "Corn_(maize)___Common_rust_": "Corn (maize) Common rust",
        "Pepper,_bell___healthy": "Pepper, bell healthy",
        "Tomato_Leaf_Mold": "Tomato Leaf Mold",
    }
    copies = [f"{top}Tomato_Leaf_Mold/a_{x}.JPG" for x in ("90deg", "flipTB", "new30degFlipLR", "newGRR")]
    paths = [f"{folder}{c}/a.JPG" for folder in [top, *(d + "/" for d in decoys)] for c in names]
    build(tmp_path / "cropdisease", [*paths, *copies, f"{top}Background_without_leaves/a.jpg"])
    dataset = datasets.load("cropdisease", str(tmp_path))
    assert dataset.classes == {c: [f"{top}{c}/a.JPG"] for c in names} and dataset.names == names


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "B,0.0,1.0,0.0,0.0,0.0,0.0,0.0\nA,0.0,0.0,0.0,0.0,0.0,1.0,0.0\n",
        "AKIEC,BCC,BKL,DF,MEL,NV,VASC,image\n0,0,0,1.0E+00,0,0,0,A\n0,0,0,0,0,1,0,B.jpg",
        "\ufeffLabels\r\n\r\n"
        + HEADER.replace(",", "; ").upper()
        + "B;0;1,0;0;0;0;0;0\r\n;;;\r\nA;0;0;0;0;0;1;0,0\r\n",
    ],
)
def test_isic_official_layout(tmp_path, text):
    build(tmp_path / "isic", ["in/A.jpg", "in/B.jpg", "in/LICENSE.txt"], {TRUTH: text})
    assert found("isic", tmp_path) == {"NV": ["in/B.jpg"], "DF": ["in/A.jpg"]}


def test_isic_kaggle_layout_counts_each_image_once(tmp_path, capsys):
    images = ["HAM10000_images_part_1/A.jpg", "HAM10000_images_part_2/B.jpg", "ham10000_images_part_1/A.jpg"]
    build(
        tmp_path / "isic",
        images,
        {"HAM10000_metadata.csv": "lesion_id,image_id,dx\n1,A,df\n2,B,nv\n3,C,nv\n"},
    )
    assert found("isic", tmp_path) == {"NV": [images[1]], "DF": [images[0]]}
    assert "1 labelled images that are not in" in capsys.readouterr().err


@pytest.mark.parametrize("file", layouts.CHESTX_LABELS)
@pytest.mark.parametrize("first, second", [("images", "images"), ("images_001/images", "images_002/images")])
def test_chestx_keeps_single_findings_of_seven(tmp_path, file, first, second):
    rows = (
        "a.png,Mass,0\r\nb.png,Mass|Nodule,0\r\nc.png,Pneumonia,0\r\nd.png,No Finding,0\r\ne.png,Nodule,0\r\n"
    )
    paths = [f"{first}/{x}.png" for x in "abcd"] + [f"{second}/e.png"]
    build(
        tmp_path / "chestx",
        paths,
        {file: "Image Index,Finding Labels,OriginalImage[Width,Height],\r\n" + rows},
    )
    assert found("chestx", tmp_path) == {"Mass": [paths[0]], "Nodule": [paths[4]]}


@pytest.mark.parametrize(
    "name, file, text, message",
    [
        ("isic", TRUTH, HEADER + "A,1,1,0,0,0,0,0", "line 2"),
        ("isic", TRUTH, HEADER + "A,1,0,0,0,0,0,0\nA,0,1,0,0,0,0,0", "two different labels"),
        ("isic", TRUTH, HEADER + ",1,0,0,0,0,0,0", "line 2: the column image is empty"),
        ("isic", TRUTH, "image,label\nA,MEL", "no header row"),
        ("isic", "HAM10000_metadata.csv", "image_id,dx\nA,mole", "line 2.*'mole'"),
        ("chestx", "Data_Entry_2017.csv", "Image Index,Finding Labels\na.png,Mas", "line 2.*'Mas'"),
        (
            "chestx",
            "Data_Entry_2017.csv",
            'Image Index,Finding Labels,x\na.png,Mass,"\nb.png,Mass,',
            "quotation",
        ),
    ],
)
def test_a_wrong_label_file_is_explained(tmp_path, name, file, text, message):
    with pytest.raises(ValueError, match=message):
        datasets.load(name, str(build(tmp_path / name, [], {file: text}).parent))


HAM = "lesion_id\timage_id\tdx\n1\tA\tdf\n2\tB\tnv\n3\tC\tmel\n"


@pytest.mark.parametrize("file", ["HAM10000_metadata.tab", "labels (1).csv", "tables/metadata"])
def test_a_label_table_is_known_by_its_columns(tmp_path, file):
    root = build(
        tmp_path / "isic", ["part_1/A.jpg", "part_2/B.jpg"], {file: HAM, "other.csv": "image,size\n"}
    )
    assert (
        found("isic", tmp_path)
        == found(str(root), tmp_path)
        == {"NV": ["part_2/B.jpg"], "DF": ["part_1/A.jpg"]}
    )
    build(root, [], {"second.csv": HAM.replace("df", "bcc")})
    with pytest.raises(ValueError, match="both label tables"):
        found("isic", tmp_path)


def test_a_table_with_a_sets_file_name_and_other_columns_is_just_a_file(tmp_path):
    build(tmp_path, ["a/1.jpg", "b/1.jpg"], {"sample_labels.csv": "file,label\na/1.jpg,a\n"})
    assert list(datasets.load(str(tmp_path)).classes) == ["a", "b"]


def test_a_table_overrules_class_folders_only_if_told_to(tmp_path):
    root = build(tmp_path / "set", ["benign/A.jpg", "benign/B.jpg", "malignant/C.jpg"], {"meta.csv": HAM})
    with pytest.raises(ValueError, match="meta.csv and the folders benign, malignant.*--class-list"):
        datasets.load(str(root))
    for listed in (["benign", "malignant"], ["MEL", "NV"]):
        (tmp_path / "list.txt").write_text("\n".join(listed))
        assert list(datasets.load(str(root), class_list=str(tmp_path / "list.txt")).classes) == listed
    agreeing = build(tmp_path / "sorted", ["df/A.jpg", "nv/B.jpg", "empty/notes.txt"], {"meta.csv": HAM})
    assert datasets.load(str(agreeing)).benchmark == "isic"


@pytest.mark.parametrize(
    "name, images, others",
    [
        ("eurosat", "2750/{}/1.jpg", "{}/notes.txt"),
        ("omniglot", "images_background/{}/character01/1.png", "strokes_background/{}/character01/1.txt"),
        ("dtd", "dtd/images/{}/1.jpg", "images/{}/notes.txt"),
    ],
)
def test_a_folder_with_no_images_never_wins(tmp_path, name, images, others):
    build(tmp_path / name, [path.format(x) for path in (images, others) for x in ("Forest", "River")])
    assert list(found(name, tmp_path).values()) == [[images.format(x)] for x in ("Forest", "River")]
