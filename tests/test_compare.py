"""experiments.compare, and the examples in docs/extending.md."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import scipy.stats
import torch
from safetensors.torch import load_file, save_file

import backbones
import train
from conftest import examples, make_images, refusal
from experiments import ablations, compare, maple, paper
from harness import datasets, results

EUROSAT = {"benchmark": "eurosat", "classes": 10, "images": 27_000}


def write(folder, accuracies, data=EUROSAT, kind=train.Config, name=None, **flags):
    config = kind(**train.recipe(**{"data": "eurosat", "out": folder, "episodes": len(accuracies)} | flags))
    identity = {"data": "hash", "names": {}, "model": backbones.MODELS[config.model].weights.sha256}
    store = results.Results(asdict(config) | {"method": name or config.method}, identity)
    for index, accuracy in enumerate(accuracies):
        images = {"classes": ["a"], "support": [f"{config.seed}/{index}"], "query": []}
        store.append({"episode": index, "accuracy": accuracy, **images})
    store.summarise(torch.device("cpu"), "torch", "float32", data=data)
    return Path(folder)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_table_by_hand(capsys):
    # The differences are 2, 4, 6: their deviation is 2, and with Student's t, 4.303 * 2 / sqrt(3) = 4.97.
    write("lora", [50, 70, 90], method="lora"), write("a|b", [52, 74, 96, 98]), write("other", [60], seed=1)
    Path("other/summary.json").unlink()
    compare.main(["lora", "a|b", "other"])
    out, err = capsys.readouterr()
    assert out.splitlines()[2:] == [
        "| lora | lora | 5 | 3 | 70.00 ± 49.68 |  | 93.31 (Table 2) |",
        "| a\\|b | vtt | 5 | 4 | 80.00 ± 34.37 | +4.00 ± 4.97 against lora, on 3 | 94.58 (Table 2) |",
        "| other | vtt | 5 | 1 | 60.00 | refused: different episodes |  |",
    ]
    assert "other is not paired" in err and "no run's folder" in refusal(compare.main, ["absent"])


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
    run = compare.Run(write("run", [1], **flags))
    assert paper.figure(run.settings, run.summary) == expected


def test_every_figure_is_in_the_paper(samples):
    if not (file := samples.parent / "paper.txt").is_file():
        pytest.skip("the paper's text is not beside the samples")
    text = re.sub(r"±[\d.]+| [\d.]+\+[\d.]+", "", file.read_text()).replace(" 27 ", " 27.0 ")
    for row in paper.ROWS:
        crop, eurosat, isic, chestx = row.figures.split()
        assert (f"{isic} {eurosat} {crop} {chestx}" if row.table == 2 else row.figures) in text, row
    assert {row.method[4:] for row in paper.ROWS if ":" in row.method} == set(ablations.PARTS)


def test_the_three_examples_run(tiny_clip, monkeypatch):
    monkeypatch.setattr(backbones, "FAMILIES", dict(backbones.FAMILIES))
    monkeypatch.setattr(datasets, "BENCHMARKS", dict(datasets.BENCHMARKS))
    monkeypatch.setitem(
        train.PRESETS, "quick", {"steps": 2, "episodes": 1, "ways": 2, "shots": 1, "queries": 1}
    )
    weights = load_file(f"{tiny_clip}/model.safetensors") | {"visual_projection.bias": torch.ones(24)}
    save_file(weights, shutil.copytree(tiny_clip, Path("my_checkpoint")) / "model.safetensors")
    Path("data/pets").mkdir(parents=True)
    for path in make_images(Path("raw"), {"beagle": 2, "great_dane": 2}).glob("*/*"):
        path.rename(f"data/pets/{path.parent.name}_{path.name}")
    loss, backbone, data = scopes = [{}, {}, {}]
    for script, scope in zip(examples("extending.md")[: len(scopes)], scopes, strict=True):
        exec(script.replace('"clip-b32"', repr(tiny_clip)), scope)
    assert loss["summary"]["config"]["method"] == "pull" and backbone["summary"]["episodes"] == 1
    assert backbones.load("my_checkpoint").vision.projection.bias.eq(1).all()
    record = json.loads(Path(data["summary"]["folder"], "episodes.jsonl").read_text())
    assert sorted(record["classes"]) == ["beagle", "great_dane"]


@pytest.mark.parametrize("freedom", [1, 2, 4, 11, 29, 98])
def test_students_t_matches_scipy(freedom):
    assert results.student(freedom) == pytest.approx(scipy.stats.t.ppf(0.975, freedom), rel=1e-5)


def test_methods_by_data_sets_by_hand(capsys):
    # 50, 52, 54 have a deviation of 2, and t is 4.303: 4.303 * 2 / sqrt(3) = 4.97.
    write("a", [50, 52, 54], method="lora"), write("b", [60, 62, 64], name="my_loss|50%")
    write("c", [40], method="lora", shots=1), write("d", [30], shots=1, beta=3.0)
    compare.main(["a", "b", "c", "--table", "markdown"])
    assert capsys.readouterr().out.splitlines()[:4] == [
        "| Method | eurosat, 5-way 5-shot | eurosat, 5-way 1-shot |",
        "| --- | --- | --- |",
        "| lora | 52.00 ± 4.97 | **40.00** |",
        "| my\\_loss\\|50% | **62.00** ± 4.97 |  |",
    ]
    compare.main(["b", "d", "--table", "latex"])
    assert capsys.readouterr().out.splitlines()[5:7] == [
        r"my\_loss\textbar{}50\%, beta 7.0 & \textbf{62.00} $\pm$ 4.97 &  \\",
        r"vtt, beta 3.0 &  & \textbf{30.00} \\",
    ]
    assert "would share a cell" in refusal(compare.main, ["a", "a", "--table", "latex"])
