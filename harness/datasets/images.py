"""Reading a data set's images: whole files, boxes in them and rows of arrays, ahead of time if asked.

A path that ends in `#xywh=x,y,width,height` is a box of that image. One that ends in `.npy#row=n` is that row
of the array, as a square grey image.
"""

import math
import re
from collections import ChainMap
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import episodes

PART = re.compile(r"(.*)#(xywh=\d+,\d+,\d+,\d+|row=\d+)")


def read_array(file: Path) -> np.ndarray:
    try:
        rows = np.load(file, mmap_mode="r")
        if rows.ndim != 2 or rows.dtype != np.uint8 or math.isqrt(rows.shape[1]) ** 2 != rows.shape[1]:
            raise ValueError(f"it holds {rows.dtype} of shape {rows.shape}")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{file} is not an array of square 8-bit images, one a row: {error}") from None
    return rows


def split(path: Path) -> tuple[Path, str]:
    """The file, and what follows its # if that names a part of it."""
    part = PART.fullmatch(path.name)
    return (path.with_name(part[1]), part[2]) if part else (path, "")


def load(path: Path, size: int) -> Image.Image:
    file, part = split(path)
    if not part:
        return episodes.load_image(path, size)
    numbers = list(map(int, re.findall(r"\d+", part)))
    if len(numbers) == 4:
        x, y, width, height = numbers
        return episodes.load_image(file, size, (x, y, x + width, y + height))
    row = read_array(file)[numbers[0]]
    image = Image.fromarray(np.array(row).reshape(math.isqrt(len(row)), -1))
    return image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR)


class Loader:
    """`load`, which can read the next episode's files in the background while this one trains."""

    def __init__(self) -> None:
        self.ahead = ChainMap[Path, Future[Image.Image]]()

    def prefetch(self, paths: Sequence[Path], size: int) -> None:
        pool = ThreadPoolExecutor(2)
        futures = {path: pool.submit(load, path, size) for path in paths}
        self.ahead = ChainMap(futures, self.ahead.maps[0])  # two episodes' worth, never more
        pool.shutdown(wait=False)

    def cancel(self) -> None:
        """Or Python would read all that is queued before it exits."""
        for futures in self.ahead.maps:
            for future in futures.values():
                future.cancel()

    def __call__(self, path: Path, size: int) -> Image.Image:
        return self.ahead[path].result() if path in self.ahead else load(path, size)
