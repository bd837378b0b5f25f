import pytest
import torch
import torch.nn.functional as F
from mambapy.mamba import MambaConfig, ResidualBlock
from torch.testing import assert_close

import backbones
import train
import vtt
from conftest import real, real_models, shake
from test_ssm_scan import BACKENDS, DEVICE


def numbered(depth, sign):
    return sign * torch.arange(1.0, depth + 1).view(1, depth, 1)


@pytest.mark.parametrize(
    "vision, text, expected",
    [
        (3, 3, [3, -3, 2, -2, 1, -1]),
        (6, 3, [6, -3, 4, -2, 2, -1]),
        (2, 4, [2, -4, 1, -2]),
        (2, 3, [2, -3, 1, -1]),
    ],
)
def test_cross_scan_alternates_from_deep_to_shallow(vision, text, expected):
    assert vtt.cross_scan(numbered(vision, 1), numbered(text, -1)).flatten().tolist() == expected


def outside_block(block):
    oracle = ResidualBlock(MambaConfig(d_model=len(block.D), n_layers=1, expand_factor=1))
    names = {
        key: key if key == "norm.weight" else "mixer." + key.replace("conv", "conv1d")
        for key in block.state_dict()
    }
    oracle.load_state_dict({names[key]: tensor for key, tensor in block.state_dict().items()})
    return oracle.to(block.D.device), names


@pytest.mark.parametrize("backend", BACKENDS)
def test_mamba_block_matches_mambapy(backend):
    torch.manual_seed(0)
    block = shake(vtt.MambaBlock(40, backend=backend)).to(DEVICE)
    oracle, names = outside_block(block)
    x = torch.randn(2, 7, 40, device=DEVICE)
    ours, theirs = block(x), oracle(x)
    assert_close(ours, theirs)
    (ours.square().sum() + theirs.square().sum()).backward()
    for name, tensor in block.named_parameters():
        assert_close(tensor.grad, oracle.get_parameter(names[name]).grad, atol=1e-4, rtol=1e-4)


def test_mamba_starts_as_usual():
    torch.manual_seed(0)
    block = vtt.MambaBlock(512)
    assert_close(block.A_log.exp(), torch.arange(1.0, 17).expand(512, 16))
    delta = F.softplus(block.dt_proj.bias)
    assert 0.00099 < delta.min() < 0.002 and 0.05 < delta.max() < 0.101
    assert 0.007 < delta.median() < 0.014  # log-uniform: the geometric middle, 0.01
    assert block.dt_proj.in_features == 32 and block.D.eq(1).all()


def test_the_loss_is_equations_5_to_14():
    torch.manual_seed(0)
    fusion = vtt.Fusion(8, depth=2)
    module = shake(vtt.VtT(fusion, torch.sin, 8, 8))
    f, t = torch.randn(3, 2, 8, requires_grad=True), torch.randn(3, 2, 8)
    H = torch.stack([f[:, 1], t[:, 1], f[:, 0], t[:, 0]], 1)
    first, norm, _, second = fusion.m1
    H_hat = second(F.leaky_relu(norm(first(H)), 0.1)) + fusion.positions
    lower, upper = (outside_block(block)[0] for block in fusion.ssm)
    A_prime = module.m3(fusion.m2(H.sum(1) / 4) + upper(lower(H_hat)).sum(1) / 4).clamp(min=0).sin()
    expected = -sum(a @ b / a.norm() / b.norm() for a, b in zip(A_prime, f[:, 1], strict=True)) / 3
    loss = module(f, t)
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, f), torch.autograd.grad(expected, f))


def test_without_fusion_the_final_image_feature_is_absorbed():
    module, f = vtt.VtT(None, lambda A: A, 8, 5), torch.randn(3, 2, 8)
    assert_close(module.absorbed(f, torch.full_like(f, torch.nan)), module.m3(f[:, 1]).relu())


def test_size_on_clip_b16():
    # Two Mamba blocks of 847,872; four linear layers of 262,656; a norm; 24 positions.
    module = vtt.VtT(vtt.Fusion(512, 12), lambda A: A, 512, 512)
    assert sum(p.numel() for p in module.parameters()) == 2 * 847_872 + 4 * 262_656 + 1024 + 24 * 512


@pytest.mark.parametrize("name", ["tiny", *(x for x in real_models() if x not in backbones.RESNETS)])
def test_absorbing_a_real_word_gives_its_prompts_feature(tiny_clip, name):
    model = backbones.load(tiny_clip) if name == "tiny" else real(name)
    ids = model.tokenize([f"a photo of a {word}." for word in ("cat", "river")])
    slot = 4 if name == "siglip2" else 5  # which has no start token
    absorb = train.vtt_loss(model, train.Config()).absorb
    assert_close(absorb(model.text.words(ids[:, slot])), model.encode_text(ids).final)


def test_a_template_with_no_token_for_the_slot_is_refused(tiny_clip):
    with pytest.raises(ValueError, match="word of its own"):
        train.vtt_loss(backbones.load(tiny_clip), train.Config(template="a bo{}ing match"))


@pytest.mark.parametrize(
    "image, text, message",
    [
        ((3, 8), (3, 2, 8), r"\(batch, layers, 8\).*got \(3, 8\)"),
        ((3, 2, 8), (5, 2, 8), "each image's own class"),
        ((3, 2, 12), (3, 2, 8), r"\(batch, layers, 8\).*got \(3, 2, 12\)"),
        ((3, 3, 8), (3, 3, 8), "expected 2 layers in the shallower tower, got 3"),
    ],
)
def test_wrong_shapes_name_the_expected_ones(image, text, message):
    with pytest.raises(ValueError, match=message):
        vtt.VtT(vtt.Fusion(8, depth=2), torch.sin, 8, 8)(torch.ones(image), torch.ones(text))
