"""A figure in the format that its file's suffix names, with its numbers as JSON beside it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import train
from clip import read_json
from harness import cli
from harness.team import TEAM
from plumbing.files import atomic, beside, write_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#555555"
COLOURS = BLUE, ORANGE, GREEN, GREY, "#cc79a7", "#e69f00"
PLOT = "the figure's file, such as a .pdf or .svg (default: a .png in --out)"


@dataclass(frozen=True)
class Config(train.Config):
    plot: str | None = train.flag(None, PLOT)


def new(width: float, height: float, file: str | None = None) -> "Figure":
    """Call it before the work, so that a missing matplotlib or a wrong suffix costs nothing."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError('figures need matplotlib: pip install -e ".[plots]"') from None
    # A class or folder name with $ in it is text, not a formula.
    matplotlib.rcParams.update(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    )
    figure = Figure((width, height), dpi=130, layout="constrained")
    if file and Path(file).suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"--plot {file} must end in a picture's suffix, such as .png, .pdf or .svg")
    return figure


def title(config: Any, method: str | None = None, episodes: int = 0) -> str:
    data, model = (Path(path).absolute().name for path in (config.data, config.model))
    count = f": {episodes} episode{'s' * (episodes > 1)}" if episodes else ""
    return f"{data}, {model}" + (f", {method}" if method else "") + count


def save(
    figure: "Figure", numbers: dict[str, Any], file: str | Path, tell: Callable[[str], None] = cli.answer
) -> None:
    if TEAM.get().rank == 0:
        notes = Path(file).with_suffix(".json")
        if notes.exists() and not is_ours(notes):
            notes = Path(f"{file}.json")
        if Path(file).exists() and not notes.exists():  # so it is no figure of ours
            file = beside(Path(file), "new")
            notes = file.with_suffix(".json")
        write_json(notes, {"format": FORMAT, **numbers})
        with atomic(Path(file)) as partial:
            figure.savefig(partial)
        tell(f"wrote {file} and {notes}")


def is_ours(notes: Path) -> bool:
    """Whether it holds a figure's numbers, and so may be replaced."""
    try:
        found = read_json(notes)
    except ValueError:
        return False
    return next(iter(found), None) == "format" and not found.keys() & {"settings", "config", "model_sha256"}
