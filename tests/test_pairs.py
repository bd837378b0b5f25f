"""The paired run, and the figures that the docs take from committed records."""

import json
import re
from pathlib import Path

import pytest

import train
from conftest import ROOT, argv
from experiments import compare, lost_layers, pairs, paper
from harness import results


def test_measuring_changes_no_result_and_the_table_is_rebuilt_from_records(flags, tmp_path, capsys):
    flags |= {"data": "demo", "episodes": 2, "shots": 1}
    pairs.main(argv(flags | {"episodes": 1}))
    pairs.main(argv(flags))
    printed = capsys.readouterr().out
    found = json.loads(Path(flags["out"], "pairs.json").read_text())
    rows = {"lora": "LoRA", "vtt": "LoRA + VtT", "probe": "Probe, frozen tower", "zeroshot": "Zero-shot"}
    for method, row in rows.items():
        train.run(train.configure(**flags | {"method": method, "out": tmp_path / method}))
        assert found[row] == [x["accuracy"] for x in results.read_records(tmp_path / method).values()]
    gains = [x - y for x, y in zip(found["LoRA + VtT"], found["LoRA"], strict=True)]
    assert found["VtT minus LoRA"] == pytest.approx(gains)
    pairs.main(["--stored", "--out", flags["out"]])
    assert printed.endswith(capsys.readouterr().out)


def test_the_probe_on_a_tower_that_did_not_move_is_the_frozen_one(flags):
    pairs.main(argv(flags | {"data": "demo", "episodes": 2, "lr": 1e-12, "steps": 1}))
    found = json.loads(Path(flags["out"], "pairs.json").read_text())
    assert found["Probe on LoRA's tower"] == found["Probe, frozen tower"] != found["Zero-shot"]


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
    assert len(records) == 800 and all(x in printed for x in re.findall(r"(?:[\d.]+ )?± [\d.]+", row))
    assert " / ".join(paper.full_and_masked(run.settings, run.summary)) in row and "seeded draw" in printed


@pytest.mark.parametrize("page, rows", [("README.md", 3), ("docs/results.md", 9)])
def test_the_docs_pairs_are_what_the_records_give(page, rows):
    runs = {name: compare.Run(ROOT / "docs/records/pairs-clip-b32" / name) for name in pairs.METHODS}
    printed = pairs.report(pairs.summarise(runs), runs["lora"]).splitlines()
    lines = (ROOT / page).read_text("utf-8").splitlines()
    shown = lines[lines.index(printed[0]) :][: rows + 2]
    assert set(shown) <= set(printed) and any(line.startswith("| VtT minus LoRA") for line in shown)


def test_the_docs_episode_in_both_precisions_is_what_the_records_give():
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    runs = {
        x: compare.Run(ROOT / "docs" / x)
        for x in ("records/pairs-clip-b32/vtt", "records/precision-clip-b32")
    }
    for link, run in runs.items():
        figures = "{accuracy:.1f} | {stop_step} | {seconds:,.0f}".format(**run.records[0])
        assert f"| [{run.source('precision')}]({link}) | {figures} |" in page
    full, half = runs.values()
    assert full.settings == half.settings and full.differences(half)  # the same recipe and images
    labels = zip(full.records[0]["predictions"], half.records[0]["predictions"], strict=True)
    assert f"{sum(x != y for x, y in labels)} of the 500 labels differ" in page
