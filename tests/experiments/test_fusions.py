import pytest
import torch
from torch import nn
from torch.testing import assert_close

from experiments import fusions
from helpers import tokens, variant


@pytest.mark.parametrize(
    "name, orders",
    [
        ("reversed", ["t0 f0 t1 f1"]),
        ("both-directions", ["f1 t1 f0 t0", "t0 f0 t1 f1"]),
        ("vision-only", ["f1 f0"]),
        ("text-only", ["t1 t0"]),
    ],
)
def test_table_4s_sequences(flags, name, orders):
    fusion, (f, t) = variant(flags, name)[2].fusion, tokens()
    named = {f"{tower}{i}": x[:, i] for tower, x in (("f", f), ("t", t)) for i in range(2)}
    sequences = [torch.stack([named[token] for token in order.split()], 1) for order in orders]
    scanned = sum(fusion.ssm(fusion.m1(H) + fusion.positions).mean(1) for H in sequences) / len(orders)
    assert_close(fusion(f, t), fusion.m2(sequences[0].mean(1)) + scanned)


@pytest.mark.parametrize("name, share", [("mean", 0.5), ("vision-mean", 1), ("text-mean", 0)])
def test_table_4s_means(flags, name, share):
    f, t = tokens()
    assert_close(variant(flags, name)[2].fusion(f, t), share * f.mean(1) + (1 - share) * t.mean(1))


@pytest.mark.parametrize(
    "name, kind", [("attention", nn.MultiheadAttention), ("rnn", nn.RNN), ("lstm", nn.LSTM)]
)
def test_table_11s_layers_mix_along_the_sequence_and_not_the_batch(flags, name, kind):
    mixer, x = variant(flags, name)[2].fusion.ssm, torch.randn(3, 4, 24, requires_grad=True)
    assert [type(block.layer) for block in mixer] == [kind, kind]
    reach = torch.autograd.grad(mixer(x)[1, 2].sum(), x)[0].any(2)
    assert reach[1].tolist() == [True, True, True, name == "attention"] and not reach[[0, 2]].any()


def test_the_released_fusion_scans_a_5x5_grid_four_ways():
    torch.manual_seed(0)
    fusion, f, t = fusions.Released(8, 12, "torch"), torch.randn(2, 12, 8), torch.randn(2, 12, 8)
    H = torch.stack([f[:, 11], *(x[:, i] for i in range(11, -1, -1) for x in (t, f))], 1)
    grid, total = (fusion.m1(H) + fusion.positions).view(2, 5, 5, 8), 0
    for turn in (lambda x: x, lambda x: x.transpose(1, 2)):
        for flip in (lambda x: x, lambda x: x.flip(1)):
            total = total + turn(flip(fusion.ssm.mix(flip(turn(grid).flatten(1, 2)))).view(2, 5, 5, 8))
    assert_close(fusion(f, t), H.mean(1) @ fusion.m2.weight.T + total.mean((1, 2)))
    assert fusion.ssm.A_log.shape == (8, 256) and fusion.ssm.dt_proj.in_features == 256
    assert fusion.m1[1].normalized_shape == (25, 1024)


def test_the_constant_token_is_learnt_and_ignores_both_towers(flags):
    module, (f, t) = variant(flags, "constant")[2], tokens()
    assert_close(module.absorbed(f, t), module.absorbed(*tokens())[:1].expand(3, -1))
    f.requires_grad_()
    pull, learnt = torch.autograd.grad(module(f, t), [f, module.fusion.mu])
    assert learnt.any() and pull[:, -1].any() and not pull[:, :-1].any()
