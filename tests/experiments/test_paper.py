import re

import pytest

from experiments import ablations, compare, maple, paper
from helpers import EUROSAT, write_run


@pytest.mark.usefixtures("elsewhere")
@pytest.mark.parametrize(
    "flags, expected",
    [
        ({"shots": 1, "model": "siglip2", "seed": 3}, "76.10 (Table 2)"),
        ({"shots": 1, "stop": False}, "83.4 (Table 6)"),
        ({"shots": 1, "name": "vtt:lstm"}, "84.3 (Table 11)"),
        ({"shots": 1, "method": "lora", "tune": "text"}, "74.1 (Table 9)"),
        ({"method": "zeroshot", "model": "clip-l14", "name": "zeroshot+measures"}, "69.7 (Table 8)"),
        ({"kind": maple.Config, "name": "maple+vtt", **maple.RECIPE}, "92.24 (Table 2)"),
        ({"kind": maple.Config, "name": "maple+vtt", "remove": 3, **maple.RECIPE}, ""),
        ({"steps": 249}, ""),
        ({"shots": 2}, ""),
        ({"activation": "gelu"}, ""),
        ({"names": "mine.csv"}, ""),
        ({"data": EUROSAT | {"images": 1000}}, ""),
    ],
)
def test_the_papers_figure_stands_only_beside_its_own_experiment(flags, expected):
    run = compare.Run(write_run("run", [1], **flags))
    assert paper.figure(run.settings, run.summary) == expected


def test_every_figure_is_in_the_paper(samples):
    if not (file := samples.parent / "paper.txt").is_file():
        pytest.skip("the paper's text is not beside the samples")
    text = re.sub(r"±[\d.]+| [\d.]+\+[\d.]+", "", file.read_text()).replace(" 27 ", " 27.0 ")
    for row in paper.ROWS:
        crop, eurosat, isic, chestx = row.figures.split()
        assert (f"{isic} {eurosat} {crop} {chestx}" if row.table == 2 else row.figures) in text, row
    assert {row.method[4:] for row in paper.ROWS if ":" in row.method} == set(ablations.PARTS) - {"constant"}
