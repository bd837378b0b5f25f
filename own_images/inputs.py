"""What a classifier can be asked to label: files, folders, and pictures in memory."""

import glob
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL.Image import Image, Resampling, fromarray
from torch import Tensor

import episodes


def expand(path: Path) -> list[Path]:
    """Windows' shells pass *.png on as it is. The leading folders that exist are no part of the pattern."""
    base = next((folder for folder in path.parents if folder.is_dir()), path)
    pattern = os.path.join(glob.escape(str(base)), path.relative_to(base))
    return sorted(map(Path, glob.glob(pattern, recursive=True)))


def find_images(paths: Iterable[str | Path]) -> list[Path]:
    """Files as they are given, and each folder's images at any depth."""
    found = []
    for given in paths:
        if given == "":
            raise ValueError("an image's path cannot be empty")
        path = Path(os.path.expanduser(given))
        matches = [] if path.exists() else expand(path)  # a name with brackets is first taken as a name
        for match in matches or [path]:
            inside = [match / x for x in episodes.list_images(match)] if match.is_dir() else [match]
            if not inside and match == path:
                raise FileNotFoundError(f"found no images in {path}")
            found += inside
    return list(dict.fromkeys(found))


def unpack(inputs: Iterable[Any], seen: set[Path]) -> Iterator[Path | Image]:
    """Each file once, and each picture, from paths, PIL images, arrays and lists of them."""
    for given in inputs:
        if isinstance(given, str | os.PathLike):
            files = [file for file in find_images([os.fspath(given)]) if file not in seen]
            seen.update(files)
            yield from files
        elif isinstance(given, Image):
            yield given
        elif isinstance(given, np.ndarray) and given.dtype.kind in "buif" and given.ndim < 4:
            if given.dtype != np.uint8 or given.ndim < 2 or given.shape[2:] not in ((), (3,), (4,)):
                found = f"{given.dtype} of shape {given.shape}"
                raise ValueError(f"an array must be uint8 of shape (height, width, 3), not {found}")
            yield fromarray(given)
        elif isinstance(given, Iterable) and not isinstance(given, bytes | Tensor | io.IOBase):
            yield from unpack(given, seen)
        else:
            raise TypeError(f"predict takes paths, PIL images and RGB arrays, not {type(given).__name__}")


def read(source: Path | Image, size: int) -> tuple[Path | None, Image | str]:
    """Its path if it has one, and its picture or else why that cannot be read."""
    path = source if isinstance(source, Path) else None
    try:
        if path:
            return path, episodes.load_image(path, size)
        copy: Any = cast(Image, source).copy()  # since showing it may turn it in place
        copy.tag_v2 = getattr(source, "tag_v2", {})  # a TIFF's, which say how its values are meant
        return None, episodes.as_shown(copy).resize((size, size), Resampling.BILINEAR)
    except (ValueError, OSError, SyntaxError) as error:
        return path, str(error) if path else f"cannot read a picture ({error})"
