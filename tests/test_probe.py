import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import probe
import train


def test_a_case_worked_by_hand():
    # Centred, the two images are u and -u, so K = [[1, -1], [-1, 1]]. The centred labels are +-0.5 and the
    # centred prior +-4, which leaves -+3.5. K + 0.1 I has eigenvalue 2.1 there: 4 - 3.5 * 2 / 2.1 = 2 / 3.
    x = torch.eye(2)[:, None]
    fitted = probe.fit(x, torch.tensor([0, 1]), 5 * torch.eye(2))
    assert_close(probe.scores(fitted, x), torch.tensor([[2, -2], [-2, 2]]) / 3)
    assert_close(probe.distances(x, x), 1 - torch.eye(2))


@pytest.mark.parametrize("width, embedding", [(7, 4), (4, 7)])
def test_scores_equal_the_formula_in_float64(width, embedding):
    rng, labels = np.random.default_rng(0), np.array([0, 0, 1, 1, 2, 2])
    patches, tokens = rng.normal(1, 2, (2, 10, 5, width)), rng.normal(size=(2, 10, embedding))
    text = rng.normal(size=(3, embedding))

    def unit(x):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    normed = (patches - patches.mean(-1, keepdims=True)) / np.sqrt(patches.var(-1, keepdims=True) + 1e-5)
    parts = [unit(unit(x) - unit(x)[:6].mean(0)) for x in (*tokens, *normed.mean(2), *normed.std(2))]
    k = np.mean([x @ x[:6].T for x in parts], 0)
    p, Y = 8 * unit(tokens[-1]) @ unit(text).T, np.eye(3)[labels]
    p -= p[:6].mean(0)
    expected = p[6:] + k[6:] @ np.linalg.inv(k[:6] + 0.1 * np.eye(6)) @ (Y - Y.mean(0) - p[:6])

    x = probe.parts(torch.tensor(patches), torch.tensor(tokens))
    found = probe.scores(probe.fit(x[:6], torch.tensor(labels), torch.tensor(text)), x[6:])
    assert_close(found.double(), torch.tensor(expected), atol=1e-4, rtol=0)


def test_an_unbalanced_fit_equals_one_with_the_small_classes_repeated(monkeypatch):
    torch.manual_seed(0)
    x, text = F.normalize(torch.randn(9, 2, 6), dim=2), torch.randn(3, 6)
    labels, repeated = torch.tensor([0, 0, 0, 0, 1, 1, 2]), torch.tensor([0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6])
    weighted = probe.scores(probe.fit(x[:7], labels, text), x)
    monkeypatch.setattr(probe, "RIDGE", 0.1 * 12 / 7)  # the weights add up to 7, and the repeats to 12
    assert_close(weighted, probe.scores(probe.fit(x[repeated], labels[repeated], text), x))


def test_the_factor_makes_the_probability_the_smoothed_accuracy():
    # 6 of 8 are right. Smoothing by 1 / 10 makes that 0.725, and sigmoid(factor) must equal it.
    scores, labels = torch.tensor([[1.0, 0]] * 8), torch.tensor([0] * 6 + [1] * 2)
    assert probe.calibrate(scores, labels) == pytest.approx(math.log(0.725 / 0.275), rel=0.02)


def test_cross_validation_does_not_see_the_held_labels():
    torch.manual_seed(0)
    x, labels, text = F.normalize(torch.randn(200, 3, 300), dim=2), torch.arange(200) % 2, torch.randn(2, 300)
    scores = probe.cross_validate(x, labels, text, torch.arange(200) // 2 % 5)
    assert 35 < train.accuracy(scores, labels) < 65
    assert train.accuracy(probe.scores(probe.fit(x, labels, text), x), labels) == 100


def test_the_radius_passes_over_copies():
    angles = torch.tensor([0, 0, 0.1, 0.5, 0.5])
    x = torch.stack([angles.cos(), angles.sin()], 1)[:, None]
    assert probe.familiar_radius(x, torch.tensor([0, 0, 2, 3, 3]), torch.zeros(5)) == pytest.approx(
        1 - math.cos(0.4)
    )


@pytest.mark.parametrize("groups", [[0, 0, 0, 0], [0, 0, 2, 2]])
def test_a_fixed_cameras_photos_leave_the_radius_small(groups):
    angles = torch.tensor([0, 0.01, 0.02, 0.03] if groups[2] == 0 else [0, 0.03, 1, 1.03])
    x, labels = torch.stack([angles.cos(), angles.sin()], 1)[:, None], torch.tensor([0, 0, 1, 1])
    assert probe.familiar_radius(x, torch.tensor(groups), labels) == pytest.approx(
        2 * (1 - math.cos(0.03)), rel=0.01
    )


def test_one_photo_stored_twice_has_the_radius_of_one_photo():
    x = torch.eye(2)[[0, 0, 1, 1], None]
    assert probe.familiar_radius(x, torch.tensor([0, 0, 2, 2]), torch.tensor([0, 0, 1, 1])) == 1
