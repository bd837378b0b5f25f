from functools import partial

import pytest
import torch

from experiments.bench import measure
from helpers import CPU


def test_contenders_alternate_after_a_warm_up_and_peaks_are_counted(capsys):
    order = []

    def work(name, floats):
        order.append(name)
        for _ in range(3):
            torch.ones(floats)

    measure.race({"a": partial(work, "a", 2_000_000), "b": partial(work, "b", 500_000)}, CPU, 3, 1)
    assert "".join(order) == "ab" + "abbaab"
    assert [line.split("|")[-2].strip() for line in capsys.readouterr().out.splitlines()[2:]] == ["8", "2"]


def test_a_contender_that_does_not_fit_is_a_row(capsys):
    def too_large():
        raise torch.OutOfMemoryError

    measure.race({"peer": too_large, "ours": lambda: torch.ones(9)}, CPU, 1, 1)
    peer, ours = capsys.readouterr().out.splitlines()[2:]
    assert peer.startswith("| peer | does not fit in memory |") and "| 1.00 x |" in ours


def test_the_speeds_in_a_race_are_against_the_first(monkeypatch, capsys):
    now, costs = [0], {"slow": iter([9, 6, 8, 10]), "fast": iter([9, 2, 1, 3])}  # the first is the warm-up
    monkeypatch.setattr(measure, "clock", lambda device: now[-1])
    measure.race({name: lambda x=x: now.append(now[-1] + next(x)) for name, x in costs.items()}, CPU, 3, 1000)
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| slow | 8.00 | 6.00 to 10.00 | 1.00 x | 0 |",
        "| fast | 2.00 | 1.00 to 3.00 | 4.00 x | 0 |",
    ]


def test_a_wrong_answer_is_not_timed(capsys):
    exact, near = torch.tensor([3.0, 4.0]), torch.tensor([3.0, 4.5])  # 0.5 away, at a length of 5
    measure.agree("ours", [exact, near], [exact, exact], 0.11)
    assert capsys.readouterr().out == "ours: relative error 1.0e-01\n"
    for wrong in (near, exact * torch.nan):
        with pytest.raises(FloatingPointError, match="above the 9e-02 allowed"):
            measure.agree("ours", [exact, wrong], [exact, exact], 0.09)
