"""A figure as a PNG, with its numbers as JSON beside it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness import cli
from harness.team import TEAM
from plumbing.files import atomic, write_json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#555555"


def new(width: float, height: float) -> "Figure":
    """Call it before the work, so that a missing matplotlib costs nothing."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError('figures need matplotlib: pip install -e ".[plots]"') from None
    # A class or folder name with $ in it is text, not a formula.
    matplotlib.rcParams.update(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    )
    return Figure((width, height), dpi=130, layout="constrained")


def title(config: Any, method: str | None = None, episodes: int = 0) -> str:
    data, model = (Path(path).absolute().name for path in (config.data, config.model))
    count = f": {episodes} episode{'s' * (episodes > 1)}" if episodes else ""
    return f"{data}, {model}" + (f", {method}" if method else "") + count


def save(figure: "Figure", numbers: dict[str, Any], folder: str | Path, name: str) -> None:
    if TEAM.get().rank == 0:
        write_json(Path(folder, f"{name}.json"), {"format": FORMAT, **numbers})
        with atomic(Path(folder, f"{name}.png")) as partial:
            figure.savefig(partial)
        cli.answer(f"wrote {Path(folder, name)}.png and .json")
