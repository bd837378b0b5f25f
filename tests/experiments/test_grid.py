from pathlib import Path

import pytest

from conftest import refusal
from experiments import compare
from helpers import write_run


@pytest.mark.usefixtures("elsewhere")
def test_the_papers_shape_by_hand(capsys):
    # 50, 52, 54 have a deviation of 2, and t is 4.303: 4.303 * 2 / sqrt(3) = 4.97.
    isic = {"benchmark": "isic", "classes": 7, "images": 10}
    write_run("a", [50, 52, 54], method="lora"), write_run("b", [60, 64, 68])
    write_run("c", [30, 32, 34], isic, method="lora", lr=4e-4), write_run("d", [29, 31, 33], isic, lr=4e-4)
    write_run("e", [40], name="my_loss|50%", shots=1)
    compare.main([*"abcde", "--table", "markdown", "--baseline", "lora"])
    assert capsys.readouterr().out.splitlines()[:6] == [
        "| Task | Method | ISIC | EuroSAT | Avg |",
        "| --- | --- | --- | --- | --- |",
        "| 5-way 1-shot | my\\_loss\\|50% |  | **40.00** |  |",
        "| 5-way 5-shot | LoRA | **32.00** ± 4.97 | 52.00 ± 4.97 | 42.00 ± 3.51 |",
        "|  | LoRA + VtT | 31.00 ± 4.97 | **64.00** ± 9.94 | **47.50** ± 5.55 |",
        "|  | gain over LoRA | -1.00 ± 0.00 | +12.00 ± 4.97 | +5.50 ± 2.48 |",
    ]
    write_run("f", [30], shots=1, beta=3.0)
    compare.main(["e", "f", "--table", "latex"])
    assert capsys.readouterr().out.splitlines()[5:7] == [
        r"5-way 1-shot & my\_loss\textbar{}50\%, beta = 7.0 & \textbf{40.00} \\",
        r" & LoRA + VtT, beta = 3.0 & 30.00 \\",
    ]
    assert "would share a cell" in refusal(compare.main, ["a", "a", "--table", "latex"])
    assert "--baseline probe is the method or folder of no run" in refusal(
        compare.main, ["a", "b", "--baseline=probe"]
    )


@pytest.mark.usefixtures("elsewhere")
def test_rows_show_a_swept_value_other_code_and_another_precision(capsys):
    def rows(*folders):
        compare.main([*folders, "--table", "markdown"])
        return [line.split(" | ")[1] for line in capsys.readouterr().out.splitlines()[2:4]]

    (
        write_run("a", [1], code={"loss: t": 0.5, "loss": "x"}),
        write_run("b", [2], code={"loss: t": 2, "loss": "x"}),
    )
    (
        write_run("c", [3], code={"loss: t": 2, "loss": "y"}),
        write_run("d", [4], method="lora", precision="bfloat16"),
    )
    assert rows("a", "b") == ["LoRA + VtT, t = 0.5", "LoRA + VtT, t = 2"]
    assert len({row.partition(", code = ")[2] for row in rows("b", "c")}) == 2
    assert rows("a", "d") == ["LoRA + VtT, precision = float32", "LoRA, precision = bfloat16"]
    compare.main(["a", "d"])
    assert "| lora, precision bfloat16 |" in capsys.readouterr().out


@pytest.mark.usefixtures("elsewhere")
def test_a_gain_is_never_taken_over_other_images():
    write_run("a", [50], method="lora"), write_run("b", [60], image="1")
    assert "shares no episodes" in refusal(compare.main, ["a", "b", "--baseline", "lora"])


@pytest.mark.usefixtures("elsewhere")
def test_two_constants_of_one_name_a_nested_folder_and_a_baseline_as_a_shell_spells_it(capsys):
    write_run("runs/lora", [1], method="lora"), Path("runs/figures").mkdir()
    for i, (a, b) in enumerate([(1, 10), (1, 20), (2, 10)]):
        write_run(f"runs/sweep/{i}", [2], code={"Pull: weight": a, "Push: weight": b})
    compare.main(["runs/figures", "runs/lora", "runs/sweep", "--baseline", "./runs/lora/"])
    out = capsys.readouterr().out
    assert "Pull.weight = 1, Push.weight = 20" in out and out.count("gain over LoRA | +1.00") == 3
