import errno
from pathlib import Path

import pytest

from plumbing.files import append_line, atomic, write_json


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (file := tmp_path / "private.json").touch(0o600)
    write_json(file, {"a": 1})
    assert file.stat().st_mode & 0o777 == 0o600 and '"a"' in file.read_text()


def test_work_that_cannot_take_its_place_is_kept_beside_it(tmp_path, monkeypatch):
    def held(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    (file := tmp_path / "labels.csv").write_text("old")
    monkeypatch.setattr(Path, "replace", held)
    for name in ("labels-new.csv", "labels-new-2.csv"):
        with pytest.raises(OSError, match=f"labels.csv cannot be replaced.*{name}"), atomic(file) as partial:
            partial.write_text(name)
        assert (tmp_path / name).read_text() == name
    assert file.read_text() == "old" and len(list(tmp_path.iterdir())) == 3


def test_a_failed_write_names_the_target_and_needs_no_chmod(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    (file := tmp_path / "out.json").write_text("old")
    with pytest.raises(OSError, match="No space left: .*out.json'"), atomic(file):
        raise OSError(errno.ENOSPC, "No space left")
    assert file.read_text() == "old"
    monkeypatch.setattr("os.chmod", refuse)
    write_json(file, {})
    assert file.read_text() == "{}\n"


def test_a_torn_line_is_cut_off(tmp_path):
    (file := tmp_path / "lines").write_text("one\ntw")
    append_line(file, "two")
    append_line(file, "three")
    assert file.read_text() == "one\ntwo\nthree\n"
