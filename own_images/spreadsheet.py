"""predict.py's CSV, in which a spreadsheet finds every name as it is."""

import csv
import filecmp
import glob
import io
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from plumbing.files import atomic, beside

COLUMNS = ["path", "label", "probability", "unfamiliar"]
# What a spreadsheet would run, or turn into a number, a date or a truth value. A plain whole number survives.
MONTH = "jan|feb|march|mar|april|apr|may|june|jun|july|jul|aug|sept|sep|oct|nov|dec"
NOT_TEXT = re.compile(
    rf"\s*[=+\-@'\t\r].*|true|false|(?!(0|[1-9]\d{{0,10}})$)(?=.*\d)({MONTH}|[\d\s.,:/%$()e+-])+",
    re.IGNORECASE | re.DOTALL,
)
# Where a spreadsheet that splits on semicolons or tabs would begin a formula, in the middle of our cell.
INNER_FORMULA = re.compile(r"""(?<=[;\t\r\n])(?=[\s"]*[=+\-@'])""")


def as_text(cell: str) -> str:
    """With an apostrophe where a spreadsheet would not keep the cell as it is."""
    cell = cell.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
    return "'" * bool(NOT_TEXT.fullmatch(cell)) + INNER_FORMULA.sub("'", cell)


def is_ours(file: Path) -> bool:
    """Empty, or with our columns and no others, in which someone might have kept their own work."""
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        return not file.stat().st_size or re.findall(r"\w+", stream.readline(1000)) in (COLUMNS[:3], COLUMNS)


@contextmanager
def write_rows(file: str | None) -> Iterator[Callable[..., object]]:
    """Yield a function that writes a row: to standard output, or to a file that appears once it is whole."""
    with ExitStack() as stack:
        stream = sys.stdout
        if file is None and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", newline="")
        if file is not None:
            if (target := Path(file).resolve()).exists() and not target.is_file():
                raise ValueError(f"--out {file} is not a plain file")
            if target.is_file() and not is_ours(target):
                raise ValueError(
                    f"--out {file} holds something other than predict.py's labels: name a new file"
                )
            stream = stack.enter_context(
                stack.enter_context(atomic(target)).open("w", encoding="utf-8", newline="")
            )
        writer = csv.writer(stream)
        yield lambda *cells: writer.writerow(as_text(x) if isinstance(x, str) else x for x in cells)


def keep_earlier(file: str | None) -> Path | None:
    """A copy of the labels that a run with failures is about to replace. One that is there serves again."""
    if file is None or not (target := Path(file).resolve()).is_file():
        return None
    for copy in target.parent.glob(f"{glob.escape(target.stem)}-earlier*"):
        if copy.is_file() and filecmp.cmp(copy, target, shallow=False):
            return copy
    with atomic(copy := beside(target, "earlier")) as partial:
        shutil.copyfile(target, partial)
        with suppress(OSError):
            shutil.copymode(target, partial)
    return copy
