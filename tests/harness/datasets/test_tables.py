import shutil
from pathlib import Path

import pytest

import train
from conftest import make_images
from harness import datasets, results
from helpers import build


@pytest.mark.parametrize(
    "text",
    [
        'AnnualCrop,"wheat, ripe"\ncafé,coffee',
        "\ufeffFolder;Name\r\n\r\nAnnualCrop;wheat, ripe;\r\n;\r\ncafe\u0301 ; coffee\r\n",
        'My names\nname,note,folder\n"wheat, ripe",x,AnnualCrop\ncoffee,,café',
        "class\twords\nAnnualCrop\twheat,  ripe\ncafé\tcoffee\n",
    ],
)
def test_names_as_spreadsheets_save_them(tmp_path, text):
    build(tmp_path, ["AnnualCrop/1.jpg", "café/1.jpg", "SeaLake__x/1.jpg"], {"names.csv": text})
    names = datasets.load(str(tmp_path), names=str(tmp_path / "names.csv")).names
    assert names == {"AnnualCrop": "wheat, ripe", "SeaLake__x": "Sea Lake x", "café": "coffee"}


@pytest.mark.parametrize(
    "content, message",
    [
        (b"aa,x\nb,y", "line 1: there is no class 'aa'"),
        (b"a,x\nc,y", "line 2: there is no class 'c'"),
        (b"a,x, y", "line 1.*Quote.*more columns"),
        (b"folder,name\na,x, y", "line 2.*quote"),
        (b"a,", "line 1"),
        (b"a,x\na,y", "line 2.*already"),
        (b"a,caf\xe9", "UTF-8"),
        (b"", "names no class"),
    ],
)
def test_a_wrong_names_file_is_explained(tmp_path, content, message):
    (build(tmp_path, ["a/1.jpg", "b/1.jpg"]) / "names.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        datasets.load(str(tmp_path), names=str(tmp_path / "names.csv"))


@pytest.mark.usefixtures("elsewhere")
@pytest.mark.parametrize(
    "text",
    [
        "red\nPepper,_bell\nblue\n",
        '\ufeffclass\r\nblue\r\n\r\n"Pepper,_bell"\r\n red \r\n',
        'red, blue, "Pepper,_bell"',
        "red;\nblue;\nPepper,_bell;\n",
    ],
)
def test_a_class_list_restricts_the_episodes(flags, text):
    shutil.copytree(flags["data"], "set")
    Path("set/green").rename("set/Pepper,_bell")
    Path("list.txt").write_bytes(text.encode())
    train.run(train.configure(**flags | {"data": "set", "class_list": "list.txt", "method": "zeroshot"}))
    for record in results.read_records(Path(flags["out"])).values():
        assert sorted(record["classes"]) == ["Pepper,_bell", "blue", "red"]


@pytest.mark.usefixtures("elsewhere")
@pytest.mark.parametrize(
    "text, message",
    [
        ("red\nbleu\n", "line 2: there is no class 'bleu'"),
        ("\n", "no class"),
        ("class,count\nred,8\n", "line 1.*several columns"),
        ("red,blue\ngreen,blue\n", "line 2.*several columns"),
    ],
)
def test_a_bad_class_list_is_named(flags, text, message):
    Path("list.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        datasets.load(flags["data"], class_list="list.txt")


@pytest.mark.usefixtures("elsewhere")
def test_numbered_classes_may_share_lines_that_are_no_table():
    Path("list.txt").write_text("0,1,2\n3,4\n")
    make_images(Path("digits"), dict.fromkeys("012345", 1))
    assert list(datasets.load("digits", class_list="list.txt").classes) == list("01234")
