"""Pinned, checked downloads, from plain URLs and from the Hugging Face hub into its own cache."""

import hashlib
import http.client
import os
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from harness.files import atomic
from harness.progress import StatusLine, say


class DownloadError(OSError):
    pass


def download(url: str, target: Path, size: int | None = None, checksum: str | None = None) -> Path:
    """Fetch `url` as `target`. `checksum` reads "sha256:..." or "md5:...". A failure leaves no file."""
    for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        if os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE"):
            raise DownloadError(f"{target} is not on disk, and {variable} forbids downloading it")
    algorithm, _, expected = (checksum or "sha256:").partition(":")
    digest, received = hashlib.new(algorithm, usedforsecurity=False), 0
    try:
        with (
            urllib.request.urlopen(
                url, timeout=float(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or 30)
            ) as reply,
            atomic(target) as partial,
            partial.open("wb") as file,
            StatusLine() as status,
        ):
            size = size or int(reply.headers.get("Content-Length", 0))
            while chunk := reply.read(1 << 20):
                file.write(chunk)
                digest.update(chunk)
                received += len(chunk)
                if size and received > size:
                    raise DownloadError(f"it is larger than the expected {size:,} bytes")
                bar = f"[{'#' * (20 * received // size):20}] " if size else ""
                status.show(f"{target.name} {bar}{received / 1e6:,.0f} MB", keep=received == size)
            if received < size:  # urllib takes a short body for a whole one
                raise DownloadError(f"it was cut short at {received:,} of {size:,} bytes")
            if expected and digest.hexdigest() != expected:
                raise DownloadError(f"its {algorithm} hash is {digest.hexdigest()}, not {expected}")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DownloadError(f"could not download {url}: {error}") from None
    return target


def hub_cache() -> Path:
    get = os.environ.get
    home = get("HF_HOME") or Path(get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")).expanduser()


@dataclass(frozen=True)
class HubFile:
    repo: str
    commit: str
    name: str
    size: int | None  # None for the few files with no known pin
    sha256: str | None
    kind: str = "model"  # or "dataset"

    def fetch(self) -> Path:
        """The file's place in the cache that huggingface_hub uses, downloaded unless it is there."""
        folder = hub_cache() / f"{self.kind}s--{self.repo.replace('/', '--')}"
        target = folder / "snapshots" / self.commit / self.name
        blob = folder / "blobs" / str(self.sha256)  # another commit may have brought it
        for cached in (target, blob):
            if cached.is_file() and self.size in (None, cached.stat().st_size):
                return cached
        endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        repo = self.repo if self.kind == "model" else f"{self.kind}s/{self.repo}"
        url = f"{endpoint}/{repo}/resolve/{self.commit}/{self.name}"
        if not self.sha256:
            say(f"no hash is known for {url}, so only its length is checked")
        return download(url, target, self.size, f"sha256:{self.sha256 or ''}")
