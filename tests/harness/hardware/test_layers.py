import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import backbones
import clip
import train
from experiments.bench import step
from harness.hardware import layers
from helpers import CPU, fast_fit, setup


@pytest.mark.parametrize("p", [0.1, 0.25, 0.9])
def test_dropout_in_float32_is_pytorchs_to_the_last_bit(p):
    x, outcomes = torch.randn(7, 31, 13).mT.requires_grad_(), []
    for dropout in (partial(layers.bulk_dropout, torch.nn.Dropout(p)), lambda x: F.dropout(x, p)):
        torch.manual_seed(0)
        y = dropout(x)
        outcomes.append([y, *torch.autograd.grad(y, x, x), torch.rand(1)])
    assert all(map(torch.equal, *outcomes))


def test_dropout_in_half_precision_keeps_each_value_independently():
    torch.manual_seed(0)
    with torch.autocast("cpu"):
        y = layers.bulk_dropout(torch.nn.Dropout(0.25), torch.full((50_001, 5), 3.0).bfloat16())
        assert layers.bulk_dropout(torch.nn.Dropout(0.25).eval(), y) is y
    assert y.unique().tolist() == [0, 4]
    lanes = y.flatten()[:250_000].view(-1, 4).T.float() / 4  # the four parts of a random word
    assert (lanes.mean(1) - 0.75).abs().max() < 0.01 and (lanes.corrcoef() - torch.eye(4)).abs().max() < 0.02


@pytest.mark.parametrize("causal, queries", [(False, 9), (False, 1), (True, 9)])
def test_plain_attention_equals_the_fused_kernel_in_float32(causal, queries):
    torch.manual_seed(0)
    attn = clip.Attention(clip.Shape(24, 1, 3, 8, "gelu"), causal)
    qkv = [torch.randn(2, 3, n, 8).bfloat16().requires_grad_() for n in (queries, 9, 9)]
    exact = attn.attend(*(x.float() for x in qkv))
    with torch.autocast("cpu"):
        plain = layers.plain_attention(attn, *qkv)
    dy = torch.randn_like(exact)
    ours, theirs = ([y, *torch.autograd.grad(y, qkv, dy.to(y))] for y in (plain, exact))
    assert max((x - y).float().norm() / y.norm() for x, y in zip(ours, theirs, strict=True)) < 0.02


@pytest.mark.parametrize("precision, tolerance", [("bfloat16", 0.08), ("float16", 0.01)])
@pytest.mark.parametrize("tune", ["vision", "both"])
def test_the_fast_step_gives_float32s_gradients(tiny_model, tune, precision, tolerance):
    flags = {"batch_size": 6, "dropout": 0.0, "dgso": False, "tune": tune}
    exact, fast = (
        torch.cat([g.flatten() for g in step.Case(tiny_model, CPU, precision=x, **flags).gradients(scale=64)])
        for x in ("float32", precision)
    )
    assert 0 < (fast - exact).norm() < tolerance * exact.norm()


def test_q_k_and_v_have_a_dropout_mask_each(flags):
    learner = setup(flags, precision="bfloat16")[1]
    attn = learner.model.train().vision.blocks[0].attn
    for layer in (attn.q, attn.k, attn.v):
        torch.nn.init.normal_(layer.B)
        layer.load_state_dict(attn.q.state_dict())
    with layers.swap_in_fast_layers(learner.model, learner.half), torch.autocast("cpu"):
        q, k, v = attn.split(x := torch.randn(2, 5, 48))
        assert not (torch.equal(q, k) or torch.equal(k, v)) and torch.equal(*attn.eval().split(x)[:2])


def test_the_fast_layers_halve_the_casts(tiny_clip):
    case = step.Case(tiny_clip, CPU, batch_size=2, precision="bfloat16", fusion=False)
    plain, fast = (step.operators(case, fast) for fast in (False, True))
    assert fast.casts < plain.casts / 2 and fast.total < 0.7 * plain.total


def test_a_fit_leaves_the_model_plain_and_keeps_hooks_and_float32_calls(flags):
    method, learner, dataset = setup(flags, precision="bfloat16")
    model, pixels, hooked, seen = learner.model, torch.randn(1, 3, 32, 32), [], []
    model.vision.blocks[1].attn.k.register_forward_hook(lambda layer, *_: hooked.append(layer.training))

    def watch(*_):
        seen.append((model.eval().encode_image(pixels).final, copy.deepcopy(model)))
        model.train()

    train.run_episode(method, learner, dataset, 0, fast_fit(watch))
    assert not any(vars(x).keys() & {"forward", "split", "attend"} for x in model.modules())
    assert sum(hooked) == 4 and torch.equal(seen[-1][0], model.encode_image(pixels).final)
    assert_close(seen[0][0], seen[0][1].encode_image(pixels).final)  # a copy has its own values


def test_the_fast_layers_follow_a_change_to_a_frozen_weight(flags):
    learner, pixels = setup(flags, precision="bfloat16")[1], torch.randn(1, 3, 32, 32)
    with layers.swap_in_fast_layers(model := learner.model, learner.half), torch.autocast("cpu"):
        with torch.inference_mode():
            before = model.encode_image(pixels).final
        model.encode_image(pixels).final.sum().backward()
        model.vision.projection.weight.neg_()
        assert_close(model.encode_image(pixels).final, -before, atol=0.1, rtol=0)


@pytest.mark.parametrize("watched", [False, True])
def test_quick_gelus_factor_is_folded_into_an_mlp_that_nothing_watches(tiny_clip, watched):
    model, x = backbones.load(tiny_clip), torch.randn(9, 48, requires_grad=True)
    mlp, seen = model.vision.blocks[0].mlp, []
    exact = mlp.fc2((h := mlp.fc1(x)) * torch.sigmoid(1.702 * h))
    if watched:
        mlp.fc1.register_forward_hook(lambda _, args, out: seen.append(out))
    with layers.swap_in_fast_layers(model, torch.float16), torch.autocast("cpu", torch.float16):
        assert ("forward" in vars(mlp)) != watched
        fast = mlp(x).float()
    ours, theirs = ([y, *torch.autograd.grad(y.square().sum(), x)] for y in (fast, exact))
    assert_close(ours + [one.float() for one in seen], theirs + [h] * watched, atol=0.03, rtol=0.01)
