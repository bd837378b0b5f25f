import pytest

from conftest import refusal
from experiments import compare
from helpers import write_run


@pytest.mark.usefixtures("elsewhere")
def test_methods_by_data_sets_by_hand(capsys):
    # 50, 52, 54 have a deviation of 2, and t is 4.303: 4.303 * 2 / sqrt(3) = 4.97.
    write_run("a", [50, 52, 54], method="lora"), write_run("b", [60, 62, 64], name="my_loss|50%")
    write_run("c", [40], method="lora", shots=1), write_run("d", [30], shots=1, beta=3.0)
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
