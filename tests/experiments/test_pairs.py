import json
from pathlib import Path

import pytest

import train
from conftest import argv, refusal
from experiments import ablations, pairs
from harness import results
from helpers import Named


def test_measuring_changes_no_result_and_the_table_is_rebuilt_from_records(flags, tmp_path, capsys):
    flags |= {"data": "demo", "episodes": 2, "shots": 1, "queries": 20}
    pairs.main(argv(flags | {"episodes": 1}))
    pairs.main(argv(flags))
    printed = capsys.readouterr().out
    found = json.loads(Path(flags["out"], "pairs.json").read_text())
    rows = {"lora": "LoRA", "vtt": "LoRA + VtT", "probe": "Probe, frozen tower", "zeroshot": "Zero-shot"}
    for method, row in rows.items():
        train.run(train.configure(**flags | {"method": method, "out": tmp_path / method}))
        assert found[row] == [x["accuracy"] for x in results.read_records(tmp_path / method).values()]
    assert found["LoRA + VtT"] != found["LoRA"]  # or a swap of the two would pass
    gains = [x - y for x, y in zip(found["LoRA + VtT"], found["LoRA"], strict=True)]
    assert found["VtT minus LoRA"] == pytest.approx(gains)
    pairs.main(["--stored", "--out", flags["out"]])
    assert "VtT minus LoRA" in (again := capsys.readouterr().out) and printed.endswith(again)


def test_the_probe_on_a_tower_that_did_not_move_is_the_frozen_one(flags):
    pairs.main(argv(flags | {"data": "demo", "episodes": 2, "lr": 1e-12, "steps": 1}))
    found = json.loads(Path(flags["out"], "pairs.json").read_text())
    assert found["Probe on LoRA's tower"] == found["Probe, frozen tower"] != found["Zero-shot"]


def test_any_variant_or_a_users_method_is_an_arm_from_a_given_episode(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(pairs.ARMS, "mine", train.Method("mine", train.LoRALearner, lambda *_: Named()))
    flags |= {"data": "demo", "episodes": 2, "shots": 1, "queries": 20}
    pairs.main(argv(flags | {"arms": "lora,mine,constant", "first": 12}))
    found = json.loads(Path(flags["out"], "pairs.json").read_text())
    assert (
        found["episodes"] == [12, 13] and found["mine minus LoRA"] == [0, 0] != found["constant minus LoRA"]
    )
    ((config, method),) = ablations.runs("constant", train.configure(**flags | {"out": tmp_path / "alone"}))
    assert train.run(config, method, first=12)["accuracy"] == pytest.approx(sum(found["constant"]) / 2)
    printed = capsys.readouterr().out
    pairs.main(["--stored", "--out", flags["out"]])
    assert capsys.readouterr().out == printed and "| constant minus LoRA | " in printed
    assert "not 'typo'" in refusal(pairs.main, argv(flags | {"arms": "lora,typo"}))
