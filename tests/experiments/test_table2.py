import subprocess
from pathlib import Path

import pytest

from conftest import ROOT, argv, make_images
from experiments import table2
from harness import results


@pytest.mark.usefixtures("elsewhere")
def test_the_sets_that_are_present_make_the_table_and_it_resumes(tiny_clip, monkeypatch, capsys):
    make_images(Path("data/eurosat"), {"Forest": 7, "River": 7})
    make_images(Path("data/cropdisease"), {"Apple___healthy": 7, "Apple___Black_rot": 7})
    command = argv({"model": tiny_clip, "ways": 2, "queries": 2, "steps": 1, "episodes": 2, "table": "latex"})
    table2.main([*command, "--data=eurosat", "--shots=5"])
    assert sorted(map(str, Path("runs/table2").glob("*/*"))) == [
        f"runs/table2/eurosat-5shot/{x}" for x in ("lora", "vtt")
    ]
    capsys.readouterr()
    table2.main(command)
    out, err = capsys.readouterr()
    assert r"Task & Method & EuroSAT & CropDisease & Avg \\" in out and "not in data: isic, chestx" in err
    assert out.startswith("% ") and out.count("gain over LoRA") == 2 and err.count("nothing is left") == 2
    assert results.read_settings(Path("runs/table2/cropdisease-1shot/vtt"))["shots"] == 1
    monkeypatch.delattr("backbones.load")
    table2.main(command)
    assert capsys.readouterr().out == out


def test_make_passes_a_cell_on():
    command = ["make", "-n", "-o", ".venv/.run", "table2"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).count("--") == 0
    cell = subprocess.check_output([*command, "DATA=isic", "SHOTS=1"], cwd=ROOT, text=True)
    assert "-m experiments.table2 --data isic --shots 1" in cell
