"""Decoded images in a temporary file, so that a fit needs none of the user's files once it has begun."""

import tempfile
from pathlib import Path

from PIL import Image

from harness.datasets.images import load


class Store:
    """`load` that decodes a file once, and keeps its pixels in a temporary file: 150 kB at size 224."""

    def __init__(self, size: int) -> None:
        self.size, self.offsets = size, dict[Path, int]()
        self.file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the store)

    def __call__(self, path: Path) -> Image.Image:
        if path not in self.offsets:
            pixels = load(path, self.size).tobytes()
            offset = self.file.seek(0, 2)
            try:
                self.file.write(pixels)
                self.file.flush()
            except OSError as error:
                raise OSError(
                    f"no room for the images in {tempfile.gettempdir()}; set TMPDIR: {error}"
                ) from None
            self.offsets[path] = offset
        self.file.seek(self.offsets[path])
        return Image.frombytes("RGB", (self.size, self.size), self.file.read(3 * self.size**2))
