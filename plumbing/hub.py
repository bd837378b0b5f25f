"""Pinned files from the Hugging Face hub, kept in its own cache."""

import os
from dataclasses import dataclass
from pathlib import Path

from plumbing.console import say
from plumbing.download import download, is_whole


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
            if cached.is_file() and (cached.stat().st_size == self.size if self.size else is_whole(cached)):
                return cached
        endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        repo = self.repo if self.kind == "model" else f"{self.kind}s/{self.repo}"
        url = f"{endpoint}/{repo}/resolve/{self.commit}/{self.name}"
        if not self.sha256:
            say(f"no hash is known for {url}, so only its length and format are checked")
        checksum = self.sha256 and f"sha256:{self.sha256}"
        return download(url, target, self.size, checksum, os.environ.get("HF_TOKEN", "").strip())
