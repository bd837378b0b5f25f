import json
from pathlib import Path

import pytest

from conftest import argv, refusal
from experiments import ablations, compare
from helpers import write_run

pytestmark = pytest.mark.usefixtures("elsewhere")


@pytest.mark.parametrize("suffix, start", [("pdf", b"%PDF"), ("svg", b"<?xml"), ("PNG", b"\x89PNG")])
def test_figure_6_averages_the_sets_and_takes_its_format_from_the_suffix(suffix, start):
    points = {(1, 50): 10, (7, 50): 30, (7, 25): 20}
    folders = [
        str(
            write_run(
                f"{name}-{beta}-{window}",
                [x + shift],
                {"benchmark": name, "classes": 0},
                beta=beta,
                window=window,
            )
        )
        for (beta, window), x in points.items()
        for name, shift in (("isic", 0), ("chestx", 4))
    ]
    Path("six.json").write_text("mine")
    compare.main([*folders, "--plot", f"six.{suffix}"])
    assert Path(f"six.{suffix}").read_bytes().startswith(start) and Path("six.json").read_text() == "mine"
    assert json.loads(Path(f"six.{suffix}.json").read_text())["sweeps"] == {
        "beta": {"LoRA + VtT, window = 50, 5-shot": [[1, 12, None], [7, 32, None]]},
        "window": {"LoRA + VtT, beta = 7, 5-shot": [[25, 22, None], [50, 32, None]]},
    }
    assert "differ in one number" in refusal(compare.main, [folders[0], "--plot", "x.png"])


def test_a_sweep_draws_itself_and_a_wrong_suffix_costs_no_work(flags):
    flags |= {"variant": "beta-sweep", "values": "1,2", "episodes": 1, "steps": 1}
    assert "picture's suffix" in refusal(ablations.main, argv(flags | {"plot": "x.doc"}))
    assert not Path(flags["out"]).exists()
    ablations.main(argv(flags | {"plot": "beta.svg"}))
    assert [
        x[0] for x in json.loads(Path("beta.json").read_text())["sweeps"]["beta"]["LoRA + VtT, 2-shot"]
    ] == [1, 2]
