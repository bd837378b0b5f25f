import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import dgso
from dgso import StopRule, project, project_tensor

CASES = [  # G_ce, G_comb, G_final, C
    ([1, 0], [3, 4], [3, 4], 0.6),
    ([2, 0], [-3, 4], [0, 4], -0.6),
    ([1, 1], [-3, 1], [-2, 2], -1 / math.sqrt(5)),
    ([1, 0], [0, 5], [0, 5], 0),
    ([1, 2], [-2, -4], [0, 0], -1),
    ([0, 0], [1, 2], [1, 2], 1),
    ([1, 2], [0, 0], [0, 0], 1),
    ([0, 0], [0, 0], [0, 0], 1),
    ([2e-30, 0], [-3, 4], [0, 4], -0.6),
    ([2e30, 0], [-3, 4], [0, 4], -0.6),
]


def test_equation_17_by_hand_each_tensor_on_its_own():
    ce, comb, final, cosines = (
        [torch.tensor(x, dtype=torch.float32) for x in column] for column in zip(*CASES, strict=True)
    )
    ours, our_cosines = project(ce, comb)
    assert_close(ours, final)
    assert_close(our_cosines, torch.stack(cosines))


@pytest.mark.parametrize("case", CASES)
def test_the_plain_form_by_hand(case):
    ce, comb, *expected = (torch.tensor(x, dtype=torch.float64) for x in case)
    assert_close(project_tensor(ce, comb), expected)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, 2**31), st.integers(-25, 15), st.integers(-15, 15), st.floats(-3, 3))
def test_the_result_never_opposes_g_ce(seed, ce_power, comb_power, lean):
    a, b = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(seed))
    ce, comb = a * 10.0**ce_power, (b + lean * a) * 10.0**comb_power
    (final,), (cosine,) = project([ce], [comb])
    ce, comb, final = ce.double(), comb.double(), final.double()
    assert abs(cosine - (ce * comb).sum() / ce.norm() / comb.norm()) <= 1e-5
    assert (final * ce).sum() >= -1e-5 * ce.norm() * comb.norm()
    as_printed = comb if cosine >= 0 else comb - comb.norm() / ce.norm() * cosine * ce
    assert (final - as_printed).norm() <= 1e-5 * comb.norm()


def test_an_overflow_stays_visible_to_the_loss_scaler():
    (final,), _ = project([torch.tensor([math.inf, 1])], [torch.ones(2)])
    assert not final.isfinite().all()


@pytest.mark.parametrize(
    "window, values, first_stopped",
    [
        (50, [0.5, -0.4, -0.2], 2),  # the mean of all so far
        (2, [1, 1, -0.1, -0.1], 3),  # the early ones have left the window
        (3, [1, 1, -0.1, -0.1, -0.1], 4),
        (2, [0.5, -0.5, -0.5], 2),  # a mean of zero goes on
        (3, [0.1, math.nan, -0.5], 2),
    ],
)
def test_the_stop_comes_on_time_and_is_permanent(window, values, first_stopped):
    rule = StopRule(window)
    stopped = [rule.update(c) for c in [*values, *[1.0] * 60]]
    assert stopped == [False] * first_stopped + [True] * (len(stopped) - first_stopped)


def test_projecting_at_once_equals_the_plain_form():
    torch.manual_seed(0)
    shapes = [(2, 6), (5,), (6, 2), (), (3, 4), (5,)] * 3
    ce, comb = ([torch.randn(shape) * 10.0 ** (i - 9) for i, shape in enumerate(shapes)] for _ in range(2))
    ce[0].zero_(), comb[1].zero_()
    g_final, cosines = dgso.project(ce, comb)
    assert 3 < (cosines < 0).sum() < 15
    for i, (plain, cosine) in enumerate(map(dgso.project_tensor, ce, comb)):
        assert (g_final[i] - plain).norm() <= 1e-5 * comb[i].norm() and abs(cosines[i] - cosine) < 1e-5


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([1, 1, 1, 0.5, 0.25, 0, -0.25, -1, torch.nan]), max_size=60), st.integers(1, 12)
)
def test_reading_late_stops_at_the_same_step(values, window):
    late, prompt = dgso.StopRule(window), dgso.StopRule(window)
    assert [late.observe(torch.tensor(float(c))) for c in values] == [prompt.update(c) for c in values]
