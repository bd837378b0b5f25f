"""A classifier on a frozen vision tower's middle layers. It trains nothing. It is ours, not the paper's.

    x = parts(patches, tokens)                  # from the tower's top blocks
    probe = fit(x_support, labels, text)        # kernel ridge regression on what the prompts get wrong
    predicted = scores(probe, x_query).argmax(1)

The constants were chosen by query accuracy on small samples; docs/probe.md says which.
Shapes: n images, p parts, d a part's width, c classes, e the embedding that the towers share.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PRIOR = 8.0  # the weight of the prompts' cosines
RIDGE = 0.1


def parts(patches: Sequence[Tensor], tokens: Sequence[Tensor]) -> Tensor:
    """(n, p, d) unit vectors, three per block. The last one is the final image feature.

    Per block, lowest first: its output (n, patches, width) with no class token, and its layer token (n, e).
    """
    found = []
    for x, token in zip(patches, tokens, strict=True):
        x = F.layer_norm(x.float(), x.shape[-1:])
        found += [x.mean(1), x.std(1, correction=0), token.float()]
    d = max(x.shape[1] for x in found)
    padded = [F.pad(x, (0, d - x.shape[1])) for x in found]  # zeros change no dot product
    return F.normalize(torch.stack(padded, 1), dim=2)


class Probe(NamedTuple):
    centre: Tensor  # (p, d): the support set's mean of each part
    text: Tensor  # (c, e): the prompts' unit features
    prior_mean: Tensor  # (c,)
    weights: Tensor  # (p d, c)


def centred(x: Tensor, centre: Tensor) -> Tensor:
    """(n, p d) rows whose dot product is the kernel: the mean cosine of the centred parts."""
    return F.normalize(x - centre, dim=2).flatten(1) / len(centre) ** 0.5


def prior(x: Tensor, text: Tensor) -> Tensor:
    """(n, c): the zero-shot scores."""
    return PRIOR * x[:, -1, : text.shape[1]] @ text.T


def fit(x: Tensor, labels: Tensor, text: Tensor) -> Probe:
    """From the support's parts (n, p, d), their labels (n,) and the prompts' features (c, e)."""
    text = F.normalize(text.to(x.dtype), dim=1)
    Y = F.one_hot(labels, len(text)).to(x.dtype)
    sizes = Y.sum(0)
    weight = len(x) / (sizes.count_nonzero() * sizes[labels])  # so that classes count alike; 1 if balanced

    def mean(values: Tensor) -> Tensor:
        return (weight.view(-1, *[1] * (values.ndim - 1)) * values).mean(0)

    centre = mean(x)
    S = centred(x, centre)
    P = prior(x, text)
    missed = (Y - mean(Y)) - (P - mean(P))  # what the prompts get wrong
    alpha = torch.linalg.solve(S @ S.T + torch.diag(RIDGE * weight.reciprocal()), missed)  # (n, c)
    return Probe(centre, text, mean(P), S.T @ alpha)


def scores(probe: Probe, x: Tensor) -> Tensor:
    """(n, c). No image affects another's scores."""
    return prior(x, probe.text) - probe.prior_mean + centred(x, probe.centre) @ probe.weights


# ---- For a classifier that is kept ----


def cross_validate(x: Tensor, labels: Tensor, text: Tensor, folds: Tensor) -> Tensor:
    """Each image's scores from a fit on the other folds. Fold -1 is in every fit, and its scores are NaN."""
    found = x.new_full((len(x), len(text)), torch.nan)
    for fold in folds[folds >= 0].unique():
        held = folds == fold
        found[held] = scores(fit(x[~held], labels[~held], text), x[held])
    return found


def calibrate(scores: Tensor, labels: Tensor) -> float:
    """The factor for which softmax(factor * scores) best predicts the labels."""
    smoothing = 1 / (len(labels) + 2)  # or a perfect fit would drive the factor to infinity
    factors = torch.logspace(-1, 3, 401).tolist()
    return min(factors, key=lambda x: float(F.cross_entropy(x * scores, labels, label_smoothing=smoothing)))


def distances(x: Tensor, known: Tensor) -> Tensor:
    """(n, known images): 1 minus the mean cosine of the parts, not centred."""
    return 1 - x.flatten(1) @ known.flatten(1).T / x.shape[1]


def familiar_radius(x: Tensor, groups: Tensor, labels: Tensor) -> float:
    """How far training images lie from their nearest: the most, or past 100 images the 99th percentile.

    Images of one subject share a number in `groups`, and do not count as each other's nearest. But where a
    class is one group, as from a fixed camera, only its own spread shows how it varies: it gets twice that.
    """
    apart, together = distances(x, x), groups[:, None] == groups
    nearest = apart.masked_fill(together, 2).amin(1)  # no distance is above 2
    spread = apart.masked_fill(~together, 0).amax(1)
    alone = (together | (labels[:, None] != labels)).all(1)
    nearest = torch.where(alone & ((spread > 1e-5) | together.all(1)), (2 * spread).minimum(nearest), nearest)
    return float(nearest.quantile(0.99, interpolation="higher"))
