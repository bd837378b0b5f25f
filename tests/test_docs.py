"""The docs' examples run, and their figures are those of the committed records."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import backbones
import train
from conftest import ROOT, examples, make_images
from experiments import claims, compare, lost_layers, pairs, paper
from harness import datasets


def test_the_documented_python_runs(tiny_siglip, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_images(Path("my_images"), {"red": 2, "blue": 2}), make_images(Path("new_images"), {".": 3})
    exec(examples("own-images.md")[0].replace('"siglip2"', repr(tiny_siglip)), {})
    assert capsys.readouterr().out.count("new_images") == 3


@pytest.mark.usefixtures("elsewhere")
def test_the_examples_of_extending_run(tiny_clip, monkeypatch, capsys):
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
    loss, sweep, watching, backbone, data = scopes = [{}, {}, {}, {}, {}]
    for script, scope in zip(examples("extending.md")[: len(scopes)], scopes, strict=True):
        exec(script.replace('"clip-b32"', repr(tiny_clip)), scope)
    out = capsys.readouterr().out
    assert [f"pull, temperature = {t}" in out for t in (0.1, 0.5, 2.0)] == [
        True
    ] * 3 and "\\end{tabular}" in out
    assert out.count("gain over LoRA") == 3 and Path("sweep.pdf").is_file() and len(watching["curve"]) == 1
    assert loss["summary"]["config"]["method"] == "pull" and backbone["summary"]["episodes"] == 1
    assert backbones.load("my_checkpoint").vision.projection.bias.eq(1).all()
    record = json.loads(Path(data["summary"]["folder"], "episodes.jsonl").read_text())
    assert sorted(record["classes"]) == ["beagle", "great_dane"]


@pytest.mark.parametrize("model", ["clip", "clip-rn50", "clip-l14"])
def test_the_docs_table_8_is_what_the_records_give(model):
    run = compare.Run(ROOT / f"docs/records/table8-{model}")
    records = list(run.records.values())
    printed = lost_layers.report(run, records, lost_layers.summarise(records))
    (row,) = (
        x
        for x in (ROOT / "docs/results.md").read_text("utf-8").splitlines()
        if x.startswith(f"| [`{model}`]")
    )
    full, masked, emphasized, gain, band = re.findall(r"(?:\+?[\d.]+ )?± [\d.]+", row)
    first, second = re.findall(r"\((\d+)\)", row)
    assert f"| Full |  | {full} |" in printed and f"| Masked | {first} | {masked} | {gain} |" in printed
    assert f"| Emphasize | {second} | {emphasized} |" in printed and f"gain is {band}." in printed
    assert len(records) == 800
    assert " / ".join(paper.full_and_masked(run.settings, run.summary)) in row and "seeded draw" in printed


def test_the_docs_pairs_are_what_the_records_give():
    runs = {name: compare.Run(ROOT / "docs/records/pairs-clip-b32" / name) for name in pairs.ARMS}
    table = pairs.report(pairs.summarise(runs), runs["lora"]).split("\n\n")[0]
    assert "| VtT minus LoRA" in table and table in (ROOT / "docs/results.md").read_text("utf-8")


def test_the_docs_claims_are_what_the_records_give(tmp_path, capsys):
    claims.main(["--records", str(ROOT / "docs/records"), "--plot", str(tmp_path / "figure1.png")])
    *tables, _ = capsys.readouterr().out.split("\n\n")
    page, readme = ((ROOT / name).read_text("utf-8") for name in ("docs/results.md", "README.md"))
    assert len(tables) >= 2 and all(table in page for table in tables)
    drawn = [json.loads((x / "figure1.json").read_text()) for x in (tmp_path, ROOT / "docs/records/fast")]
    assert drawn[0]["vtt"]["without_layer"] == pytest.approx(drawn[1]["vtt"]["without_layer"])
    headlines = re.findall(
        r"[+-][\d.]+ ± [\d.]+", readme[readme.index("| The paper's claim") :].split("\n\n")[0]
    )
    assert headlines and all(figure in page for figure in headlines)


@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_the_docs_time_to_accuracy_is_what_the_records_give(preset):
    run = compare.Run(ROOT / "docs" / (link := f"records/recipe-times/{preset}"))
    figures = "{accuracy:.1f} | {seconds:,.0f}".format(**run.records[0])
    assert f"| [`{preset}`]({link}) | {figures} |" in (ROOT / "docs/results.md").read_text("utf-8")


def test_the_docs_episode_in_both_precisions_is_what_the_records_give():
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    runs = {
        x: compare.Run(ROOT / "docs" / x)
        for x in ("records/pairs-clip-b32/vtt", "records/precision-clip-b32")
    }
    for link, run in runs.items():
        figures = "{accuracy:.1f} | {stop_step} | {seconds:,.0f}".format(**run.records[0])
        assert f"| [{run.origin.precision}]({link}) | {figures} |" in page
    full, half = runs.values()
    assert full.settings == half.settings and full.differences(half)  # the same recipe and images
    labels = zip(full.records[0]["predictions"], half.records[0]["predictions"], strict=True)
    assert f"{sum(x != y for x, y in labels)} of the 500 labels differ" in page
