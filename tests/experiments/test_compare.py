from pathlib import Path

import pytest

from conftest import refusal
from experiments import compare
from helpers import write_run

pytestmark = pytest.mark.usefixtures("elsewhere")


def test_the_table_by_hand(capsys):
    # The differences are 2, 4, 6: their deviation is 2, and with Student's t, 4.303 * 2 / sqrt(3) = 4.97.
    (
        write_run("lora", [50, 70, 90], method="lora"),
        write_run("a|b", [52, 74, 96, 98]),
        write_run("other", [60], seed=1),
    )
    Path("other/summary.json").unlink()
    compare.main(["lora", "a|b", "other"])
    out, err = capsys.readouterr()
    assert out.splitlines()[2:] == [
        "| lora | lora, seed 0 | 5 | 3 | 70.00 ± 49.68 |  | 93.31 (Table 2) |",
        "| a\\|b | vtt, seed 0 | 5 | 4 | 80.00 ± 34.37 | +4.00 ± 4.97 against lora, on 3 | 94.58 (Table 2) |",
        "| other | vtt, seed 1 | 5 | 1 | 60.00 | refused: different episodes |  |",
    ]
    assert "other is not paired" in err and "no run's folder" in refusal(compare.main, ["absent"])


@pytest.mark.parametrize("key", ["classes", "support", "query"])
def test_runs_are_paired_only_on_the_very_same_images(key):
    first, second = (compare.Run(write_run(name, [50, 60])) for name in "ab")
    assert second.differences(first) == [0, 0]
    second.records[1][key] = ["another"]
    assert not second.differences(first)
