import torch

from experiments.bench import precision
from helpers import CPU


def test_the_precision_benchmark_compares_two_different_computations(tiny_siglip):
    exact, half = precision.both(tiny_siglip, CPU, batch_size=5)
    assert len(exact.cosines) == 3 * 3 * 2 and not torch.equal(exact.tuned, half.tuned)
    assert torch.cosine_similarity(exact.tuned, half.tuned, dim=0) > 0.99
    assert (exact.tuned - half.tuned).norm() > 1e-3 * exact.tuned.norm()  # more than float32's rounding
