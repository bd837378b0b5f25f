"""Checked downloads that try again, and continue a file that was cut."""

import hashlib
import http.client
import os
import re
import ssl
import urllib.request
import zipfile
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from time import sleep, time
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit

from safetensors import SafetensorError, safe_open

from plumbing.console import StatusLine, say
from plumbing.files import atomic

WAITS = (1, 2, 4, 8)  # seconds before each new try, unless the server names its own
LONGEST_WAIT = 301  # the hub limits requests in windows of 5 minutes
DROPPED = (ConnectionError, TimeoutError, ssl.SSLEOFError, http.client.IncompleteRead)


class DownloadError(OSError):
    pass


class Untrusted(DownloadError):
    """Any other download would fail in the same way."""


class SameHostToken(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: urllib.request.Request, *args: Any) -> Any:
        new = super().redirect_request(request, *args)
        if new and urlsplit(new.full_url)[:2] != urlsplit(request.full_url)[:2]:
            new.remove_header("Authorization")
        return new


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").upper() in ("1", "ON", "YES", "TRUE")


def is_whole(file: Path) -> bool:
    """As far as its format shows, for a file with no known hash."""
    if file.suffix != ".safetensors":
        return file.suffix != ".zip" or zipfile.is_zipfile(file)
    with suppress(SafetensorError), safe_open(file, "numpy"):
        return True
    return False


def receive(url: str, file: Path, size: int | None, token: str | None) -> None:
    """One try: add to `file` what it lacks."""
    have = file.stat().st_size
    headers = {"User-Agent": "vtt-fewshot"}  # some mirrors refuse Python's own
    if token:
        headers["Authorization"] = f"Bearer {token}"
    if have:
        headers["Range"] = f"bytes={have}-"
    timeout = float(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or 30)
    opener = urllib.request.build_opener(SameHostToken)
    with opener.open(urllib.request.Request(url, headers=headers), timeout=timeout) as reply:
        if reply.headers.get_content_type() == "text/html":
            raise DownloadError("a web page came instead; does this network need a login?")
        part = re.match(r"bytes (\d+)-", reply.headers.get("Content-Range", ""))
        have = min(have, int(part[1])) if part else 0  # a server may send the whole file again
        declared = None if reply.length is None else have + reply.length
        if size and declared not in (None, size):
            raise DownloadError(f"the server has {declared:,} bytes, not the expected {size:,}")
        size = size or declared
        os.truncate(file, have)
        with file.open("ab") as out, StatusLine() as status:
            while chunk := reply.read1(1 << 20):
                have += out.write(chunk)
                if size and have > size:
                    raise DownloadError(f"it is larger than the expected {size:,} bytes")
                bar = f"[{'#' * (20 * have // size):20}] " if size else ""
                status.show(f"{file.name} {bar}{have / 1e6:,.0f} MB", keep=have == size)
        if size and have < size:  # urllib takes a short body for a whole one
            raise ConnectionError(f"it was cut short at {have:,} of {size:,} bytes")


def wait_after(error: Exception, usual: float) -> float | None:
    """Seconds until another try, or None if one would not help."""
    if not isinstance(error, HTTPError):
        cause = error.reason if isinstance(error, URLError) else error
        return usual if isinstance(cause, DROPPED) and not isinstance(cause, ConnectionRefusedError) else None
    if error.code == 401:
        raise DownloadError(f"{error}; set HF_TOKEN to a valid token, or run `hf auth login`")
    if error.code not in (408, 429) and error.code < 500:
        return None
    wait, asked = usual, error.headers.get("Retry-After", "")  # seconds, or a date
    if error.code == 429 and (reset := re.search(r";\s*t\s*=\s*(\d+)", error.headers.get("RateLimit", ""))):
        wait = int(reset[1]) + 1  # the hub's own header; its window may end a moment later
    with suppress(ValueError):
        wait = int(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time()
    if wait > LONGEST_WAIT:
        raise DownloadError(f"{error}; the server asks for a wait of {wait:,.0f} s")
    return max(wait, 0)


def receive_all(url: str, file: Path, size: int | None, token: str | None) -> None:
    for usual in WAITS:
        try:
            return receive(url, file, size, token)
        except (OSError, http.client.HTTPException) as error:
            if (wait := wait_after(error, usual)) is None:
                raise
            say(f"{file.name}: {error}; trying again in {wait:.0f} s")
            sleep(wait)
    receive(url, file, size, token)


def check(file: Path, checksum: str | None) -> None:
    if checksum:
        algorithm, _, expected = checksum.partition(":")
        with file.open("rb") as data:
            found = hashlib.file_digest(data, lambda: hashlib.new(algorithm, usedforsecurity=False))
        if found.hexdigest() != expected:
            raise DownloadError(f"its {algorithm} hash is {found.hexdigest()}, not {expected}")
    elif not is_whole(file):
        raise DownloadError(f"it is not a whole {file.suffix} file")


def download(
    url: str, target: Path, size: int | None = None, checksum: str | None = None, token: str | None = None
) -> Path:
    """Fetch `url` as `target`. `checksum` reads "sha256:..." or "md5:...". Only `url`'s host gets `token`."""
    for variable in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        if is_on(variable):
            raise DownloadError(f"{target} is not on disk, and {variable} forbids downloading it")
    if token and not re.fullmatch(r"[!-~]+", token):  # urllib's own message would show it
        raise DownloadError("HF_TOKEN holds a character that no token has")
    kept = target.with_name(f".{target.name}.part")
    try:
        with atomic(target, rescue=False) as partial:
            with suppress(FileNotFoundError):
                kept.replace(partial)  # of several processes, only one gets it
            partial.touch()
            try:
                receive_all(url, partial, size, token)
            except BaseException:
                if checksum and 0 < partial.stat().st_size < (size or 0):  # the hash will check the join
                    partial.replace(kept)
                raise
            check(partial, checksum)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError):
            advice = "If your network signs its own traffic, set SSL_CERT_FILE to its certificate's .pem file"
            raise Untrusted(f"could not download {url}: {error}\n{advice}") from None
        raise DownloadError(f"could not download {url}: {error}") from None
    return target
