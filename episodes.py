"""From class folders to few-shot episodes: listing, sampling, image loading and the five views.

    classes = read_folders(root)                    # {"Forest": ["Forest/1.jpg", ...], ...}
    episode = sample(classes, ways=5, shots=1, queries=15, seed=0, index=7)
    image = load_image(root / episode.support[0], 224)
    pixels = to_tensor(views(image, random.Random(episode.seed)), mean, std)

Only paths are kept in memory. An image is read when an episode needs it.
"""

import os
import random
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps, PngImagePlugin
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile
from torch import Tensor

# HEIC is listed although Pillow cannot read it, so that such a photo is reported and not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".avif", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif"),
)
DAMAGED = "it may be cut off or damaged: copy it again, to the same name"
ADVICE = {
    **dict.fromkeys((".heic", ".heif"), "convert HEIC photos to JPEG"),
    **dict.fromkeys((".tif", ".tiff"), f"if it is multi-band, export three bands as RGB; or {DAMAGED}"),
}
VIEWS = 5
LARGE = 8_000_000  # pixels; the benchmarks' images are smaller, so they are decoded in full
PngImagePlugin.MAX_TEXT_CHUNK = 64 << 20  # Pillow refuses a PNG with over 1 MB of profile or text


class Unscaled(ValueError):
    """An image that does not say which of its values is white."""


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's contents without what systems and editors leave there, in the same order everywhere."""
    with os.scandir(folder) as found:
        kept = [entry for entry in found if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(kept, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def list_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The files at any depth, as paths relative to `folder`. Links are followed, but not round a loop."""
    if (real := folder.resolve()) in above:
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from (f"{entry.name}/{path}" for path in list_files(Path(entry), (*above, real)))
        else:
            yield entry.name


def list_images(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    return (path for path in list_files(folder, above) if path.lower().endswith(SUFFIXES))


def read_folders(root: Path) -> dict[str, list[str]]:
    """Each subfolder is a class. Its images' paths are relative to `root`."""
    return {
        entry.name: [f"{entry.name}/{path}" for path in list_images(Path(entry), (root.resolve(),))]
        for entry in entries(root)
        if not entry.is_file()  # so a dangling link is an error, not a class quietly missing
    }


@dataclass(frozen=True)
class Dataset:
    root: Path
    classes: dict[str, list[str]]  # class: its images, relative to root
    names: dict[str, str]  # class: the words for it in a prompt

    def prompts(self, template: str, classes: Iterable[str]) -> list[str]:
        return [template.replace("{}", self.names[name]) for name in classes]

    def paths(self, files: Iterable[str]) -> list[Path]:
        return [self.root / file for file in files]

    def episode(self, ways: int, shots: int, queries: int, seed: int, index: int) -> "Episode":
        return sample(self.classes, ways, shots, queries, seed, index)


@dataclass(frozen=True)
class Episode:
    classes: list[str]
    support: list[str]
    support_labels: list[int]  # indices into `classes`
    query: list[str]
    query_labels: list[int]
    seed: int  # for all else that is random in this episode


def sample(
    classes: Mapping[str, Sequence[str]], ways: int, shots: int, queries: int, seed: int, index: int
) -> Episode:
    """Episode `index`. It depends on (seed, index) alone, so runs can be resumed and methods paired."""
    rng = random.Random(f"{seed}/{index}")
    if len(classes) < ways:
        raise ValueError(f"an episode takes {ways} classes, and there are {len(classes)}")
    chosen = rng.sample(list(classes), ways)
    if small := [name for name in chosen if len(classes[name]) < shots + queries]:
        raise ValueError(f"an episode takes {shots + queries} images of each class, and {small[0]} has fewer")
    drawn = [rng.sample(classes[name], shots + queries) for name in chosen]  # one draw, so no overlap
    return Episode(
        classes=chosen,
        support=[path for paths in drawn for path in paths[:shots]],
        support_labels=[label for label in range(ways) for _ in range(shots)],
        query=[path for paths in drawn for path in paths[shots:]],
        query_labels=[label for label in range(ways) for _ in range(queries)],
        seed=rng.getrandbits(62),
    )


def has_more_bands(file: Image.Image) -> bool:
    """Pillow opens some multi-band TIFFs without a word, as their first three bands or their first page."""
    if not isinstance(file, TiffImageFile):
        return False
    tags = file.tag_v2
    if tags.get(Tag.SamplesPerPixel, 1) > len(file.getbands()) or 0 in tags.get(Tag.ExtraSamples, ()):
        return True  # an extra sample of kind 0 is data, not alpha
    if tags.next:  # a second page of the same size, unless it is a mask
        assert file.fp
        file.fp.seek(0)
        pages = TiffImageFile(file.fp)
        with suppress(SyntaxError):  # Pillow cannot decode a mask, but has read its tags by then
            pages.seek(1)
        is_mask = pages.tag_v2.get(Tag.NewSubfileType, 0) & 4
        if pages.tag_v2.get(Tag.ImageWidth) == tags[Tag.ImageWidth] and not is_mask:
            return True
    if file.mode not in ("RGBA", "LA"):
        return False
    alpha = np.asarray(file)[..., -1]
    return bool((alpha == 255).sum() < (alpha > 0).sum() / 2)  # true alpha is mostly opaque; infrared is not


def as_shown(file: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, with white behind what is transparent."""
    tags = dict(getattr(file, "tag_v2", {}))  # a TIFF's
    deep = ";16" in str(getattr(file, "tile", ""))  # only known before decoding
    if (
        tags.get(Tag.PlanarConfiguration) == 2
        and tags.get(Tag.SamplesPerPixel, 1) > 1
        and max(tags[Tag.BitsPerSample]) > 8
    ):
        raise ValueError("its 16-bit bands are planar, not interleaved")
    if has_more_bands(file):
        raise ValueError("it has more bands or pages than one picture")
    file.load()
    with suppress(Exception):  # a viewer shows a photo whose EXIF is damaged
        ImageOps.exif_transpose(file, in_place=True)
    image = file
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips at 255
        if not image.mode.startswith("I;16") and (image.mode, file.format) != ("I", "PPM"):
            raise Unscaled("its values have no fixed range")
        bits = tags.get(Tag.BitsPerSample, [16])[0]
        deep = bits == 16 and bool((np.asarray(image) % 257).any())  # or it is 8 bits, stretched to fill 16
        grey = np.asarray(image) / (2**bits - 1) * 255
        white_is_zero = tags.get(Tag.PhotometricInterpretation) == 0
        grey = 255 - grey if white_is_zero else grey
        grey[np.asarray(image) == image.info.get("transparency")] = 255  # a PNG's one transparent value
        image = Image.fromarray(grey.round().astype(np.uint8))
    unused_alpha = file.format == "BMP" and image.mode == "RGBA" and not image.getbbox()
    if image.has_transparency_data and not unused_alpha:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    stored = 255 - np.asarray(image) if tags.get(Tag.PhotometricInterpretation) == 0 else np.asarray(image)
    if deep and np.percentile(stored, 99) <= 64:  # the file does not say if it is 12 bits, 14, or just dark
        raise Unscaled("it fills under a quarter of its 16-bit range, as 12-bit data does")
    return image


def load_image(path: Path, size: int, box: tuple[int, int, int, int] | None = None) -> Image.Image:
    """The image as a viewer shows it, or a `box` of it, in RGB, squashed to size x size with no crop."""
    try:
        with open(path, "rb") as stream, Image.open(stream) as file:  # by path, a turned TIFF is garbled
            if box is None and file.width * file.height > LARGE:
                file.draft(None, (2 * size, 2 * size))  # a JPEG is then decoded at a fraction of its size
            image = as_shown(file)
        return image.crop(box).resize((size, size), Image.Resampling.BILINEAR)
    except Image.DecompressionBombError as error:
        raise ValueError(f"cannot read {path} ({error}): shrink it, or cut it into tiles") from None
    except Unscaled as error:
        raise ValueError(f"cannot read {path} ({error}): rescale such images to 8 bits, all alike") from None
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        reason = (
            "it is no image of a known kind" if isinstance(error, Image.UnidentifiedImageError) else error
        )
        advice = ADVICE.get(Path(path).suffix.lower(), DAMAGED)
        raise ValueError(f"cannot read {path} ({reason}): {advice}") from None


def views(image: Image.Image, rng: random.Random) -> list[Image.Image]:
    """A support image's five views, with the release's ranges."""

    def rotate(x: Image.Image) -> Image.Image:
        return x.rotate(rng.uniform(-45, 45))  # nearest neighbour, black corners

    def jitter(x: Image.Image) -> Image.Image:
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            x = enhancer(x).enhance(rng.uniform(0.6, 1.4))
        return x

    def flip(x: Image.Image) -> Image.Image:
        return ImageOps.mirror(x) if rng.random() < 0.5 else x

    return [image, flip(jitter(rotate(image))), rotate(image), jitter(image), flip(image)]


def to_tensor(
    images: Sequence[Image.Image],
    mean: Sequence[float],
    std: Sequence[float],
    device: torch.device | None = None,
) -> Tensor:
    """(b, 3, size, size). The bytes go to `device` first, so that a GPU does the arithmetic."""
    pixels = torch.from_numpy(np.stack([np.asarray(image) for image in images])).to(device)
    pixels = pixels.permute(0, 3, 1, 2).contiguous() / 255
    centre, spread = pixels.new_tensor([mean, std])[..., None, None]
    return (pixels - centre) / spread


def batches(count: int, size: int, steps: int, rng: random.Random) -> Tensor:
    """(steps, size) indices that walk reshuffled permutations of `count` views. `size` is at most that."""
    size = min(size, count)
    order = list[int]()
    while len(order) < steps * size:
        order += rng.sample(range(count), count)
    return torch.tensor(order[: steps * size]).view(steps, size)
