import json
from pathlib import Path

import pytest

from conftest import refusal
from experiments import claims
from helpers import write_run

pytestmark = pytest.mark.usefixtures("elsewhere")


def write_arm(folder, accuracies, gain=3, **flags):
    """Skipping block 1 costs a point, and skipping block 2 adds `gain`."""
    file = write_run(Path("records", folder), accuracies, **flags) / "episodes.jsonl"
    records = [json.loads(line) for line in file.read_text().splitlines()]
    for record in records:
        record["without_layer"] = record["with_emphasis"] = [record["accuracy"] + x for x in (-1, gain)]
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_the_best_block_is_scored_on_the_other_half_of_the_episodes():
    skipped = {12: [60, 50], 13: [40, 58], 14: [62, 51], 15: [44, 57]}
    records = [{"episode": index, "accuracy": 50, "without_layer": x} for index, x in skipped.items()]
    assert claims.held_out_gain(records) == ([1, 2], [-10, -6, 0, 1])


def test_a_tie_goes_to_the_earlier_block_whatever_the_rounding():
    # Both blocks get 25 of 150 queries right, but the second's mean is larger in its last bit.
    rights = [(6, 5), (19, 20)]
    rows = [[100 * right / 75 for right in pair] for pair in rights for _ in range(2)]
    records = [{"episode": i, "accuracy": 0, "without_layer": row} for i, row in enumerate(rows)]
    assert claims.held_out_gain(records)[0] == [1, 1]


def test_the_tables_by_hand_use_only_the_episodes_that_all_arms_have(capsys):
    # Three values 2 apart have a deviation of 2, and with Student's t, 4.303 * 2 / sqrt(3) = 4.97.
    write_arm("fast/eurosat-b32/lora", [50, 52, 54, 0], gain=1)
    write_arm("fast/eurosat-b32/vtt", [52, 56, 60])
    write_arm("fast/eurosat-b32/constant", [51, 53, 55], gain=-2)
    write_arm("fast/cropdisease-b32/lora", [70, 72])
    write_arm("fast/cropdisease-b32/vtt", [71, 73], gain=4)
    write_arm("fast/isic-b32/lora", [30])
    write_arm("fast/isic-b32/vtt", [31])
    write_arm("fast/development-b32/lora", [40, 42, 44])
    write_arm("fast/development-b32/vtt", [60, 62, 64])
    write_arm("pairs-clip-b32/lora", [45, 47, 49, 0])
    write_arm("pairs-clip-b32/vtt", [58, 60, 62, 0])
    claims.main(["--records", "records"])
    assert set(capsys.readouterr().out.splitlines()) >= {
        "| ViT-B/32, EuroSAT | 3 of 40 | 52.00 ± 4.97 | 56.00 ± 9.94 | +4.00 ± 4.97 |",
        "| ViT-B/16, EuroSAT | 0 of 16 |  |  |  |",
        "| Constant token | 53.00 ± 4.97 | +1.00 ± 0.00 | -3.00 ± 4.97 |",
        "| ViT-B/32, EuroSAT | +1.00 ± 0.00 (2, 2) | +3.00 ± 0.00 (2, 2) | -1.00 ± 0.00 (1, 1) |",
        "| ViT-B/32, the CropDisease sample | +3.00 ± 0.00 (2, 2) | +4.00 ± 0.00 (2, 2) |  |",
        "| ViT-B/32, the ISIC sample |  |  |  |",  # one episode has no other half
        "| LoRA | 42.00 ± 4.97 | -5.00 ± 0.00 |",
        "| VtT | 62.00 ± 4.97 | +2.00 ± 0.00 |",
        "| VtT minus LoRA | +20.00 ± 0.00 | +7.00 ± 0.00 |",
    }
    assert json.loads(Path("records/fast/figure1.json").read_text())["vtt"]["without_layer"] == [55, 59]


def test_arms_that_saw_other_episodes_are_refused():
    assert "fewer than two episodes" in refusal(claims.main, ["--records", "records"])
    write_arm("fast/eurosat-b32/lora", [50, 52])
    write_arm("fast/eurosat-b32/vtt", [52, 56], seed=1)
    assert "did not see the same episodes" in refusal(claims.main, ["--records", "records"])
