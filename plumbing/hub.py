"""Pinned files from the Hugging Face hub, kept in its own cache."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from plumbing.console import say
from plumbing.download import download, is_on, is_whole


def place(default: Path | str, *variables: str) -> Path:
    """The path in the first of these variables that is set, expanded as huggingface_hub does."""
    chosen = next(filter(None, map(os.environ.get, variables)), default)
    return Path(os.path.expandvars(os.path.expanduser(chosen)))


def hub_home() -> Path:
    return place(place("~/.cache", "XDG_CACHE_HOME") / "huggingface", "HF_HOME")


def hub_cache() -> Path:
    return place(hub_home() / "hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")


def hub_token() -> str:
    """From HF_TOKEN, or as `hf auth login` saved it."""
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return ""
    token = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN") or ""
    with suppress(OSError):
        token = token or place(hub_home() / "token", "HF_TOKEN_PATH").read_text()
    return token.strip()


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
        found = [target, blob]
        with suppress(OSError):  # for a branch, huggingface_hub notes which commit it fetched
            commit = (folder / "refs" / self.commit).read_text().strip()
            found.append(folder / "snapshots" / commit / self.name)
        for cached in found:
            if cached.is_file() and (cached.stat().st_size == self.size if self.size else is_whole(cached)):
                return cached
        endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        repo = self.repo if self.kind == "model" else f"{self.kind}s/{self.repo}"
        url = f"{endpoint}/{repo}/resolve/{self.commit}/{self.name}"
        if not self.sha256:
            say(f"no hash is known for {url}, so only its length and format are checked")
        checksum = self.sha256 and f"sha256:{self.sha256}"
        return download(url, target, self.size, checksum, hub_token())
