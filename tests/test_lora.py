import copy

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lora


@pytest.fixture
def models():
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(100, 7), nn.Tanh(), nn.Linear(7, 3))
    tuned = copy.deepcopy(base)
    lora.inject(tuned, ["0", "2"])
    return base, tuned, torch.randn(4, 100)


def disturb(model):
    for tensor in lora.parameters(model):
        nn.init.normal_(tensor, std=0.1)
    return model.eval()


def test_a_fresh_or_reset_adapter_changes_nothing(models):
    base, tuned, x = models
    assert torch.equal(tuned(x), base(x))
    assert not torch.allclose(disturb(tuned)(x), base(x))
    lora.reset(tuned)
    assert torch.equal(tuned(x), base(x))
    assert 0.099 < tuned[0].A.abs().max() <= 0.1


def test_matches_peft_before_and_after_merging(models):
    base, tuned, x = models
    oracle = peft.get_peft_model(
        base, peft.LoraConfig(r=16, lora_alpha=8, use_rslora=True, target_modules=["0", "2"])
    )
    for name, adapter in lora.adapters(disturb(tuned)).items():
        theirs = oracle.base_model.model.get_submodule(name)
        theirs.lora_A.default.weight, theirs.lora_B.default.weight = adapter.A, adapter.B
    assert_close(tuned(x), oracle(x))
    lora.merge(tuned)
    assert type(tuned[0]) is nn.Linear
    assert_close(tuned(x), oracle(x))


def test_dropout_touches_the_update_only_and_only_in_training():
    layer = nn.Linear(1, 1)
    adapter = lora.LoRA(layer, rank=1, alpha=3, dropout=0.25)
    nn.init.ones_(adapter.A), nn.init.ones_(adapter.B)
    torch.manual_seed(0)
    x = torch.ones(4000, 1)
    update = (adapter(x) - layer(x)).round()
    assert update.unique().tolist() == [0, 4] and update.eq(0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert_close(adapter.eval()(x), layer(x) + 3)


def test_trainable_values_are_float32_on_a_half_model():
    model = nn.Sequential(nn.Linear(2, 2)).bfloat16()
    lora.inject(model, ["0"])
    assert [p.dtype for p in model.parameters() if p.requires_grad] == [torch.float32] * 2


def test_a_layer_is_not_wrapped_twice(models):
    with pytest.raises(TypeError, match="0 is a LoRA"):
        lora.inject(models[1], ["0"])
