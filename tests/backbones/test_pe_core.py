import pytest
import torch
from torch.testing import assert_close

import backbones
import predict
import train
from conftest import make_images
from helpers import CLOSE, tuned


@torch.no_grad()
def test_pe_cores_layer_token_is_its_head_on_that_block(pe_core):
    model, trunk, images = backbones.load(pe_core[0]), pe_core[1].visual.trunk, torch.randn(2, 3, 48, 48)
    outputs = []
    with trunk.blocks[0].register_forward_hook(lambda _, args, out: outputs.append(out)):
        trunk(images)
    assert_close(model.encode_image(images).layers[:, 0], trunk.forward_head(trunk.norm(outputs[0])), **CLOSE)


def test_vtt_tunes_pe_core_and_its_adapter_reloads(flags, pe_core, tmp_path):
    steps = tuned(flags, model=pe_core[0], steps=25, stop=False)[2]
    assert steps[-1].loss_vtt < steps[0].loss_vtt - 0.1 and steps[-1].loss_ce < steps[0].loss_ce
    data = make_images(tmp_path / "data", {"red": 2, "blue": 2})
    config = train.configure(**flags | {"model": pe_core[0], "data": str(data), "steps": 25})
    with pytest.raises(ValueError, match="transformers has no such class"):
        train.save(config, tmp_path / "adapter", merge=True)
    train.save(config, tmp_path / "adapter")
    found = predict.Classifier.load(tmp_path / "adapter", device="cpu").predict(data)
    assert [[*one.probabilities] for one in found] == [["blue"], ["blue"], ["red"], ["red"]]
