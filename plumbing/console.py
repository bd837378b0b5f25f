"""What a program tells the user: notes and progress on standard error, and tables as text."""

import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Self

QUIET = ContextVar("quiet", default=False)  # so that only one of several workers speaks


def say(text: str, end: str = "\n") -> None:
    if not QUIET.get():
        print(text, end=end, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """In Markdown. The cells are not escaped."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


class StatusLine:
    """A line that a terminal rewrites in place. A log gets the kept ones, and one more every 20 seconds."""

    def __init__(self) -> None:
        self.shown, self.open = time.monotonic(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.open:
            say("")

    def note(self, text: str) -> None:
        """A line that stays, below the one being rewritten."""
        say("\n" * self.open + text)
        self.open = False

    def show(self, text: str, keep: bool = False) -> None:
        if sys.stderr.isatty():
            width = shutil.get_terminal_size().columns - 1
            say(f"\r{text[:width]:{width}}", end="")
            self.open = True
        elif keep or time.monotonic() - self.shown > 20:
            self.shown = time.monotonic()
            say(text)
