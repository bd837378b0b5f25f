import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import backbones
import train
from experiments import text_layers
from experiments.bench.step import Views
from helpers import collect


@pytest.mark.parametrize("block", [1, 2])
def test_the_sweeps_emphasis_equals_equation_4_in_transformers(flags, tiny_siglip, block):
    """Each query is labelled with the oracle's answer, so the block in question must score 100."""
    config = text_layers.Config(**flags | {"model": tiny_siglip, "method": "zeroshot"})
    learner, names = train.Learner(backbones.load(tiny_siglip), config), ["bag", "coat", "dress"]
    learner.reset([f"a photo of a {name}." for name in names])
    oracle = transformers.AutoModel.from_pretrained(tiny_siglip).text_model
    whole = F.normalize(oracle(learner.class_ids).pooler_output)
    del oracle.encoder.layers[block:]  # a layer's token is what the tower gives if it ends there
    text = F.normalize(0.8 * whole + 0.2 * F.normalize(oracle(learner.class_ids).pooler_output))
    queries = torch.randn(2000, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        measure = text_layers.measured(train.METHODS["zeroshot"]).measure
        found = measure(learner, queries, (queries @ text.T).argmax(1))["with_emphasis"]
    assert [accuracy == 100 for accuracy in found] == [i == block for i in (1, 2, 3)]


@pytest.mark.parametrize(
    "change", [{"remove": 1}, {"emphasize": 1}, {"remove": 2, "tune": "text", "lora_blocks": 1}]
)
def test_remove_and_emphasize_act_from_the_first_step(flags, change):
    config = text_layers.Config(**flags | change | {"steps": 1, "batch_size": 2})
    learner = text_layers.altered(train.METHODS["vtt"]).learner(backbones.load(config.model), config)
    module = train.begin(train.METHODS["vtt"], learner, ["a cat", "a dog"], 0)
    oracle, images, steps = (
        transformers.CLIPModel.from_pretrained(config.model),
        torch.randn(2, 3, 32, 32),
        [],
    )
    if config.remove:
        del oracle.text_model.encoder.layers[config.remove - 1]
    out = oracle(learner.class_ids, images, output_hidden_states=True)
    text = out.text_embeds
    if config.emphasize:
        first = oracle.text_model.final_layer_norm(out.text_model_output.hidden_states[1][:, -1])
        text = F.normalize(0.8 * text + 0.2 * F.normalize(oracle.text_projection(first)))
    support = Views(learner, learner.model.prefix(images), torch.tensor([0, 1]))
    train.fit(learner, module, support, collect(steps))
    expected = F.cross_entropy(100 * out.image_embeds @ text.T, support.labels)
    assert_close(steps[0].loss_ce, expected, atol=1e-3, rtol=0)
