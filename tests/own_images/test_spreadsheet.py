import csv
import os
import re
import shutil

import pytest

import predict
from conftest import make_images, refusal
from helpers import rows
from own_images.spreadsheet import as_text, write_rows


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


@pytest.mark.parametrize("name", ["a;=1+1;.png", "a\t@x", 'a; "-1', "a,b;+1", "a\n=1", "a;'b"])
@pytest.mark.parametrize("separator", ",;\t")
def test_no_separator_splits_a_formula_out_of_a_name(tmp_path, name, separator):
    with write_rows(str(file := tmp_path / "x.csv")) as write:
        write(name, name, 0.5)
    with file.open(newline="") as lines:
        cells = [cell for row in csv.reader(lines, delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.strip(' "').startswith(tuple("=+-@"))]
    assert re.sub(r"(^|[;\t\r\n])'", r"\1", rows(file.read_text())[0][0]) == name


def test_labels_that_a_run_with_failures_replaces_are_kept_once(tiny_clip, tmp_path):
    folder, out = make_images(tmp_path / "in", {".": 2}), tmp_path / "labels.csv"
    command = ["--model", tiny_clip, "--classes", "a", "b", "--images", str(folder), "--out", str(out)]
    predict.main(command)
    whole = out.read_text()
    (folder / "1.png").write_text("lost")
    for _ in range(3):
        assert "1 of 2 images could not be read" in refusal(predict.main, command)
    assert (tmp_path / "labels-earlier.csv").read_text() == whole and len(rows(out.read_text())) == 2
    assert len(list(tmp_path.glob("labels*"))) == 3
