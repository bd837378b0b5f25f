"""A paper's table of runs: methods by data sets, in Markdown or LaTeX."""

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from harness import results
from harness.results import interval
from plumbing import console

COLUMN = ("data", "names", "ways", "shots")
RATES = ("lr", "fusion_lr")  # the recipe changes these with the data set
LATEX = {c: "\\" + c for c in "&%$#_{}"} | {c: f"{{{c}}}" for c in "[]*"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


def markdown(words: object) -> str:
    """As Markdown that shows exactly these words."""
    return re.sub(r"[\\`*_~|<>\[\]&$]", r"\\\g<0>", " ".join(str(words).split()))


def latex(words: object) -> str:
    return " ".join(str(words).split()).translate(str.maketrans(LATEX))


def estimate(values: list[float], sign: str = "") -> str:
    half = interval(values)
    return f"{fmean(values):{sign}.2f}" + ("" if half is None else f" ± {half:.2f}")


def cell(values: list[float], best: bool, is_latex: bool) -> str:
    mean, space, rest = estimate(values).partition(" ")
    if best:
        mean = rf"\textbf{{{mean}}}" if is_latex else f"**{mean}**"
    return mean + space + (rest.replace("±", r"$\pm$") if is_latex else rest)


def varying(runs: Sequence[Any]) -> set[str]:
    settings = [results.ADDED | run.settings for run in runs]
    return {key for one in settings for key in one if any(one[key] != x.get(key) for x in settings)}


def table(runs: Sequence[Any], style: str) -> str:
    """`runs` are compare.py's. A row is named by its method, and by each setting in which the runs differ."""
    columns = defaultdict(list)
    for run in runs:
        columns[repr([run.settings.get(key) for key in COLUMN])].append(run)
    keys = (varying(runs) - set(RATES)).union(*map(varying, columns.values())) - {"method", *COLUMN}
    rows: dict[str, dict[str, Any]] = defaultdict(dict)
    for column, members in columns.items():
        for run in members:
            shown = results.ADDED | run.settings | {"model": run.source("model")}
            name = ", ".join(
                [shown["method"], *(f"{x} {shown[x]}" for x in sorted(keys) if shown.get(x) is not None)]
            )
            if (other := rows[name].setdefault(column, run)) is not run:
                raise ValueError(f"{other.folder} and {run.folder} would share a cell: leave one out")

    is_latex = style == "latex"
    escape = latex if is_latex else markdown
    titles = [
        f"{x[0].source('data')}, {x[0].settings.get('ways')}-way {x[0].settings['shots']}-shot"
        for x in columns.values()
    ]
    values = {run: [record["accuracy"] for record in run.records.values()] for run in runs}
    best = {
        column: max(round(fmean(values[run]), 2) for run in members) for column, members in columns.items()
    }
    lines = [["Method", *map(escape, titles)]]
    for name, row in rows.items():
        found = [values[row[column]] if column in row else None for column in columns]
        cells = [
            cell(x, round(fmean(x), 2) == top, is_latex) if x else ""
            for x, top in zip(found, best.values(), strict=True)
        ]
        lines.append([escape(name), *cells])

    counts = " to ".join(map(str, sorted({pick(map(len, values.values())) for pick in (min, max)})))
    note = f"Accuracy in percent over {counts} episodes, with 95% intervals (Student's t)."
    if not is_latex:
        return f"{console.table(lines[0], lines[1:])}\n\n{note}"
    header, *body = (" & ".join(line) + r" \\" for line in lines)
    begin = rf"\begin{{tabular}}{{l{'c' * len(columns)}}}"
    return "\n".join([f"% {note}", begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"])
