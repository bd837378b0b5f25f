"""Files and folders that appear whole or not at all."""

import json
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


# What file managers leave in a folder that they show, and what `atomic` leaves if it is killed.
LITTER = re.compile(
    r"\.DS_Store|\._.+|(eh)?thumbs\.db|desktop\.ini|\.directory|@eaDir|\..+\.\w{8}\.part", re.I
)


def filled(folder: Path) -> bool:
    return folder.is_dir() and not all(LITTER.fullmatch(path.name) for path in folder.iterdir())


def beside(target: Path, word: str) -> Path:
    """A free name, such as labels-new.csv or labels-new-2.csv."""
    names = (f"{target.stem}-{word}{f'-{n}' * (n > 1)}{target.suffix}" for n in count(1))
    return next(path for path in map(target.with_name, names) if not os.path.lexists(path))


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """The system's errors name no file, or only a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno and (not error.filename or ".part" in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise


@contextmanager
def atomic(
    target: Path, replace: bool = False, rescue: bool = True, room: Path | None = None
) -> Iterator[Path]:
    """Yield a path in `room` to make a file or folder at. It becomes `target` only if the block succeeds.

    A file there is replaced, and keeps its permissions. A folder with anything in it is only with `replace`.
    With `rescue`, finished work that cannot take the target's place is kept beside it.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    options: Any = {"prefix": f".{target.name}.", "suffix": ".part", "dir": room or target.parent}
    with writing(target), tempfile.TemporaryDirectory(**options) as folder:
        new, old = Path(folder, target.name), Path(folder, f"{target.name}.old")
        yield new
        with suppress(OSError):  # there is no target yet, or the disk knows no permissions
            shutil.copymode(target, new)
            if sys.platform != "win32":
                os.chown(new, -1, target.stat().st_gid)
        try:
            if target.is_dir() and new.is_dir() and (replace or not filled(target)):
                target.rename(old)
            new.replace(target)
        except OSError as error:
            if not rescue:
                raise
            kept = new.rename(beside(target, "new"))
            raise OSError(
                f"{target} cannot be replaced ({error.strerror}), so the new one is {kept}"
            ) from None
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def append_line(file: Path, line: str) -> None:
    """After the last whole line: one that a kill or a full disk has torn is cut off."""
    with writing(file), file.open("a+b") as stream:
        if stream.tell():
            stream.seek(-1, os.SEEK_END)
            if stream.read(1) != b"\n":
                stream.truncate(file.read_bytes().rfind(b"\n") + 1)
        stream.write(line.encode() + b"\n")
        stream.flush()
        os.fsync(stream.fileno())


def write_json(file: Path, content: dict[str, Any]) -> None:
    with atomic(file) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def unpack(archives: Sequence[Path], target: Path) -> None:
    """Unpack zip files into the new folder `target`. zipfile makes no links, so only names can lead out."""
    with atomic(target, rescue=False) as folder:
        for archive in archives:
            try:
                with zipfile.ZipFile(archive) as contents:
                    for name in contents.namelist():
                        if not (folder / name).resolve().is_relative_to(folder.resolve()):
                            raise ValueError(f"{archive} is refused: {name} would unpack outside its folder")
                    contents.extractall(folder)
            except (zipfile.BadZipFile, zlib.error) as error:
                raise ValueError(f"{archive} is damaged ({error}): delete it and run again") from None


@contextmanager
def locked(lock: Path) -> Iterator[None]:
    """Keep other processes away from this file. The system lets go when this one ends, however it ends."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("ab") as file:
        try:
            if sys.platform == "win32":
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise OSError(
                f"{lock.parent} is in use by another run: wait for it, or choose another --out"
            ) from None
        except OSError:
            pass  # some cluster file systems have no locks
        yield
