"""Label and name files, as spreadsheets save them and people type them."""

import csv
import io
from collections.abc import Collection, Iterator
from pathlib import Path


def read_rows(file: Path, landmarks: Collection[str]) -> Iterator[tuple[int, list[str]]]:
    """(line number, stripped cells) of each row that is not empty.

    `landmarks` are lower-case cells that the caller expects. The separator is the one that reveals most.
    """
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text: save it as 'CSV UTF-8'") from None

    def split(text: str, separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise ValueError(f"{file}, line {reader.line_num}: {error}; check its quotation marks") from None

    def found(separator: str) -> int:
        return sum(cell.lower() in landmarks for _, row in split(text[:20_000], separator) for cell in row)

    separator = max(",;\t", key=found)
    return split(text, separator, strict=True)


def read_columns(file: Path, columns: list[str]) -> Iterator[tuple[int, list[str]]]:
    """(line number, the named columns' cells) of each row below the header, wherever those columns stand."""
    wanted = [name.lower() for name in columns]
    rows = read_rows(file, wanted)
    for _, row in rows:  # past any title above the header
        header = [cell.lower() for cell in row]
        if set(wanted) <= set(header):
            break
    else:
        raise ValueError(f"{file} has no header row with the columns {', '.join(columns)}")
    for name in columns:
        if header.count(name.lower()) > 1:
            raise ValueError(f"{file} has two columns named {name}")
    places = [header.index(name) for name in wanted]
    for line, row in rows:
        cells = [row[i] if i < len(row) else "" for i in places]
        if any(cells) and [cell.lower() for cell in cells] != wanted:  # joined files repeat the header
            yield line, cells
