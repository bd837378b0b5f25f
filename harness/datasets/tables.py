"""Label and name files as spreadsheets save them and people type them."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

TABLES = (".csv", ".tsv", ".tab", ".txt")
# Another first line that names no class is more likely a typo than a header.
HEADING = re.compile(r"(folder|class|label|dir|directory)([ _]?name)?", re.IGNORECASE)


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
        if any(row[len(header) :]):
            raise ValueError(
                f"{file}, line {line}: more cells than the header; put text with a comma in quotes"
            )
        cells = [row[i] if i < len(row) else "" for i in places]
        if any(cells) and not all(cells):
            raise ValueError(f"{file}, line {line}: the column {columns[cells.index('')]} is empty")
        if any(cells) and [cell.lower() for cell in cells] != wanted:  # joined files repeat the header
            yield line, cells


def find_tables(folders: Iterable[Path], columns: list[str]) -> Iterator[Path]:
    """The files in these folders that have a header with these columns, whatever they are called."""
    wanted = {name.lower() for name in columns}
    for folder in folders:
        names = [x for x in os.listdir(folder) if x.lower().endswith(TABLES) or "." not in x]
        files = sorted(folder / x for x in names if not x.startswith(".") and (folder / x).is_file())
        for file in files[:50]:  # more are notes on single images
            with suppress(OSError), file.open(errors="ignore", encoding="utf-8-sig") as stream:
                lines = stream.read(4096).replace("\0", "").lower().splitlines()
                if any(wanted <= {x.strip('" ') for x in re.split("[,;\t]", line)} for line in lines):
                    yield file


def read_names(file: Path, classes: list[str]) -> dict[str, str]:
    """Lines of `folder,name`. Under a header of those two words, the columns can stand anywhere."""
    folders = {unicodedata.normalize("NFC", name).strip(): name for name in classes}
    rows = list(read_rows(file, {"folder", *(name.lower() for name in folders)}))
    if any({"folder", "name"} <= {cell.lower() for cell in row} for _, row in rows):
        rows = list(read_columns(file, ["folder", "name"]))
    elif rows and rows[0][1][0] not in folders and HEADING.fullmatch(rows[0][1][0]):
        del rows[0]

    names: dict[str, str] = {}
    for line, (folder, *rest) in rows:
        words, known = [cell for cell in rest if cell], folders.get(unicodedata.normalize("NFC", folder))
        if known is None:
            raise ValueError(
                f"{file}, line {line}: there is no class {folder!r}. "
                f"Each line reads folder,name, with a folder out of: {', '.join(classes)}"
            )
        if len(words) != 1:
            raise ValueError(
                f"{file}, line {line}: expected one name after {folder}. Quote one with a comma; with more "
                "columns, start the file with a header that has folder and name"
            )
        if names.setdefault(known, name := " ".join(words[0].split())) != name:
            raise ValueError(f"{file}, line {line}: {folder} already has the name {names[known]!r}")
    if not names:
        raise ValueError(f"{file} names no class: each line reads folder,name")
    return names


def read_class_list(file: Path, classes: list[str]) -> set[str]:
    """A class a line, or several with separators between. Alone on its line, a name may hold a comma."""
    folders = {unicodedata.normalize("NFC", name).strip(): name for name in classes}
    whole = {re.sub(r"\s*,\s*", ",", name): folder for name, folder in folders.items()}
    chosen = set()
    rows = list(read_rows(file, {name.lower() for name in folders}))
    is_table = len(rows) > 1 and len({len(cells) for _, cells in rows}) == 1
    for row, (line, cells) in enumerate(rows):
        cells = [unicodedata.normalize("NFC", cell) for cell in cells if cell]
        if joined := whole.get(",".join(cells)):
            chosen.add(joined)
            continue
        # In a table, a number or a repeated class is more likely a count or a parent class.
        doubtful = is_table and any(cell.isdecimal() or folders.get(cell) in chosen for cell in cells)
        if len(cells) > 1 and (doubtful or not folders.keys() >= set(cells)):
            raise ValueError(
                f"{file}, line {line}: {', '.join(cells)!r:.80} has several columns, "
                "which are not all plainly classes: keep only one class on each line"
            )
        for cell in cells:
            if cell in folders:
                chosen.add(folders[cell])
            elif row > 0 or not HEADING.fullmatch(cell):
                raise ValueError(
                    f"{file}, line {line}: there is no class {cell!r}. "
                    f"Each line holds a class, such as {', '.join(classes[:5])}"
                )
    if not chosen:
        raise ValueError(f"{file} names no class: put one on each line")
    return chosen
