"""Runs as a table in the paper's shape: methods by data sets for each task, in Markdown or LaTeX."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from harness.origin import ADDED
from harness.results import interval
from harness.survey import digest
from plumbing import console

# In the order of Table 2.
SETS = {"isic": "ISIC", "eurosat": "EuroSAT", "cropdisease": "CropDisease", "chestx": "ChestX"}
METHODS = {"lora": "LoRA", "vtt": "LoRA + VtT", "zeroshot": "Zero-shot", "probe": "Probe"}
METHODS |= {"maple": "MaPLe", "maple+vtt": "MaPLe + VtT"}
BY_COLUMN = {"lr", "fusion_lr", "data", "names", "precision"}  # these may change with the data set
LATEX = {c: "\\" + c for c in "&%$#_{}"} | {c: f"{{{c}}}" for c in "[]*"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def markdown(words: object) -> str:
    """As Markdown that shows exactly these words."""
    return re.sub(r"[\\`*_~|<>\[\]&$]", r"\\\g<0>", " ".join(str(words).split()))


def latex(words: object) -> str:
    return " ".join(str(words).split()).translate(str.maketrans(LATEX))


class Estimate(NamedTuple):
    mean: float
    half: float | None  # of its 95% interval

    def text(self, sign: str = "", bold: str = "{}", plus_minus: str = "±") -> str:
        spread = "" if self.half is None else f" {plus_minus} {self.half:.2f}"
        return bold.format(f"{self.mean:{sign}.2f}") + spread


def estimate(values: list[float], sign: str = "") -> str:
    return Estimate(fmean(values), interval(values)).text(sign)


def with_average(cells: list[list[float]]) -> list[Estimate | None]:
    """The sets' episodes are independent, so their intervals add as squares. It needs every set."""
    found = [Estimate(fmean(values), interval(values)) if values else None for values in cells]
    if len(cells) == 1 or not all(cells):
        return found + [None] * (len(cells) > 1)
    halves = [x.half for x in found if x and x.half is not None]
    half = math.hypot(*halves) / len(cells) if len(halves) == len(cells) else None
    return [*found, Estimate(fmean(map(fmean, cells)), half)]


def varying(described: Iterable[dict[str, Any]]) -> set[str]:
    values = defaultdict(list)
    for one in described:
        for key, value in one.items():
            values[key].append(value)
    return {key for key, found in values.items() if found.count(found[0]) < len(found)}


def grouped(runs: Sequence[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def data_set(run: Any) -> str:
    name = run.summary.get("data", {}).get("benchmark") or run.source("data")
    return SETS.get(name, name)


def task(run: Any) -> tuple[int, int]:
    return run.settings.get("ways"), run.settings["shots"]


def distinctions(runs: Sequence[Any]) -> dict[Any, dict[str, Any]]:
    """For each of compare.py's runs, what sets it apart, besides its method, task and data set."""
    unset = {key: None for run in runs for key in run.settings}
    described = {run: unset | ADDED | run.settings | {"precision": run.origin.precision} for run in runs}
    for run, values in described.items():
        values |= {"names": digest(str(values.get("names")))[:6], "data": values["data"][:6]}
        if run.format < max(other.format for other in runs):  # which hashes the same data differently
            del values["data"]
    keys = varying(described.values()) - BY_COLUMN
    for column in grouped(runs, lambda run: (task(run), data_set(run))).values():
        keys |= varying(described[run] for run in column)
    keys -= {"method", "ways", "shots"}
    found = {}
    for alike in grouped(runs, lambda run: (run.settings["method"], run.settings["model"])).values():
        codes = [run.origin.code for run in alike if run.origin.code]
        parts = {key for key in set().union(*codes) if any(x.get(key) != codes[0].get(key) for x in codes)}
        numbers = {key for key in parts if all(isinstance(x.get(key), int | float) for x in codes)}
        short = {key: key.rpartition(": ")[2] for key in sorted(numbers)}
        labels = short if len(set(short.values())) == len(short) else {x: x.replace(": ", ".") for x in short}
        for run in alike:
            values = described[run] | {"model": run.source("model")}
            found[run] = {key: values[key] for key in sorted(keys) if values.get(key) is not None}
            if code := run.origin.code:
                found[run] |= {label: code[key] for key, label in labels.items()}
                found[run] |= {"code": run.origin.stamp()["code"][:6]} if parts - numbers else {}
    return found


def title(run: Any, distinct: dict[str, Any]) -> str:
    name = METHODS.get(method := run.settings["method"], method)
    if method.startswith("vtt:"):
        name = f"{METHODS['vtt']} ({method.removeprefix('vtt:')})"
    return ", ".join([name, *(f"{key.replace('_', ' ')} = {value}" for key, value in distinct.items())])


def find_baseline(run: Any, others: list[Any], baseline: str, distinct: dict[Any, dict[str, Any]]) -> Any:
    """The run beside `run` that `baseline` names, by method, folder or row; of several, the most alike."""
    named = [x for x in others if baseline in (x.settings["method"], title(x, distinct[x]))]
    named = named or [x for x in others if x.folder.resolve() == Path(baseline).resolve()]
    if run in named or not named:
        return None
    likeness = [sum(distinct[run].get(key) == value for key, value in distinct[x].items()) for x in named]
    if likeness.count(max(likeness)) > 1:
        raise ValueError(
            f"--baseline {baseline} fits several rows, such as {title(named[0], distinct[named[0]])!r}"
        )
    return named[likeness.index(max(likeness))]


class Row(NamedTuple):
    title: str
    cells: list[Estimate | None]
    is_gain: bool = False


def task_rows(
    runs: list[Any], sets: list[str], baseline: str | None, distinct: dict[Any, Any]
) -> Iterator[Row]:
    """A row for each method of one task, and under it its gain over the baseline."""
    columns = grouped(runs, data_set)
    for name, members in grouped(runs, lambda run: title(run, distinct[run])).items():
        cells = grouped(members, data_set)
        for first, *others in cells.values():
            if others:
                raise ValueError(f"{first.folder} and {others[0].folder} would share a cell: leave one out")
        yield Row(name, with_average([cells[x][0].accuracies if x in cells else [] for x in sets]))
        gains = {}
        for column, (run,) in cells.items():
            if baseline and (against := find_baseline(run, columns[column], baseline, distinct)):
                gains[column] = run.differences(against)
                name = f"gain over {title(against, distinct[against])}"
                if not gains[column]:
                    raise ValueError(f"{run.folder} shares no episodes with {against.folder}, so has no gain")
        if gains:
            yield Row(name, with_average([gains.get(x, []) for x in sets]), is_gain=True)


def written(rows: list[Row], is_latex: bool) -> Iterator[list[str]]:
    """As text, with the best accuracy of each column in bold."""
    bold, plus_minus = (r"\textbf{{{}}}", r"$\pm$") if is_latex else ("**{}**", "±")
    columns = zip(*(row.cells for row in rows if not row.is_gain), strict=True)
    best = [max((round(x.mean, 2) for x in column if x), default=0) for column in columns]
    for row in rows:
        line = [(latex if is_latex else markdown)(row.title)]
        for cell, top in zip(row.cells, best, strict=True):
            is_best = cell and not row.is_gain and round(cell.mean, 2) == top
            line.append(cell.text("+" * row.is_gain, bold if is_best else "{}", plus_minus) if cell else "")
        yield line


def table(runs: Sequence[Any], style: str, baseline: str | None = None) -> str:
    is_latex = style == "latex"
    escape = latex if is_latex else markdown
    distinct = distinctions(runs)
    present = grouped(runs, data_set)
    sets = [name for name in dict.fromkeys([*SETS.values(), *present]) if name in present]
    by_task = sorted(grouped(runs, task).items())
    tasks = {key: list(task_rows(members, sets, baseline, distinct)) for key, members in by_task}
    if baseline and not any(row.is_gain for rows in tasks.values() for row in rows):
        raise ValueError(
            f"--baseline {baseline} is the method or folder of no run that has another beside it"
        )
    blocks = []
    for (ways, shots), rows in tasks.items():
        first, *rest = written(rows, is_latex)
        blocks.append([[f"{ways}-way {shots}-shot", *first], *(["", *line] for line in rest)])

    header = ["Task", "Method", *map(escape, sets), *["Avg"] * (len(sets) > 1)]
    if not is_latex:
        return f"{console.table(header, sum(blocks, []))}\n\n{note(runs)}"
    text = [f"% {note(runs)}", rf"\begin{{tabular}}{{ll{'c' * (len(header) - 2)}}}", r"\hline"]
    for block in [[header], *blocks]:
        text += [*(" & ".join(line) + r" \\" for line in block), r"\hline"]
    return "\n".join([*text, r"\end{tabular}"])


def note(runs: Sequence[Any]) -> str:
    counts = " to ".join(map(str, sorted({pick(len(run.records) for run in runs) for pick in (min, max)})))
    precisions = sorted({run.origin.precision for run in runs} - {None})
    mixed = f" The runs differ in precision: {', '.join(precisions)}." * (len(precisions) > 1)
    if changed := sum(run.has_accepted for run in runs):
        mixed += f" {changed} run(s) went on after an accepted change of code or images."
    return f"Accuracy in percent over {counts} episodes, with 95% intervals (Student's t).{mixed}"
