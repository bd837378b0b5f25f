import os
import shutil

import pytest

import predict
from conftest import make_images
from helpers import rows
from own_images.spreadsheet import as_text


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
