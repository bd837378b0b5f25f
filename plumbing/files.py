"""Files and folders that appear whole or not at all."""

import json
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


def filled(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


@contextmanager
def atomic(target: Path, replace: bool = False) -> Iterator[Path]:
    """Yield a path to make a file or folder at. It becomes `target` only if the block succeeds.

    A file there is replaced. A folder with anything in it is only with `replace`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", suffix=".part", dir=target.parent) as folder:
        new, old = Path(folder, target.name), Path(folder, f"{target.name}.old")
        yield new
        try:
            if replace and target.is_dir():
                target.rename(old)
            new.replace(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def write_json(file: Path, content: dict[str, Any]) -> None:
    with atomic(file) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def unpack(archives: Sequence[Path], target: Path) -> None:
    """Unpack zip files into the new folder `target`. zipfile makes no links, so only names can lead out."""
    with atomic(target) as folder:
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
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of `folder`. The system lets go when this one ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("ab") as file:
        try:
            if sys.platform == "win32":
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise OSError(
                f"{folder} is in use by another run: wait for it, or choose another --out"
            ) from None
        except OSError:
            pass  # some cluster file systems have no locks
        yield
