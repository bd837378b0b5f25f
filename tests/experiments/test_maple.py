import copy
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import backbones
import train
from conftest import argv, refusal
from experiments import maple
from harness import datasets, results
from helpers import collect, fast_fit, shaped


def test_maple_has_3555072_values_on_vit_b16():
    learner = maple.MaPLe(shaped((768, 12), (512, 12), 197, 512), maple.Config())
    assert sum(p.numel() for p in learner.parameters()) == 3_555_072
    assert (
        learner.optimizer().defaults.items() >= {"lr": 0.0035, "momentum": 0.9, "weight_decay": 5e-4}.items()
    )


def test_maple_equals_its_prompts_written_out_on_transformers(tiny_clip):
    learner, images = maple.MaPLe(backbones.load(tiny_clip), maple.Config()), torch.randn(2, 3, 32, 32)
    learner.reset(["a photo of a cat.", "a photo of a dog."])
    oracle = transformers.CLIPModel.from_pretrained(tiny_clip)
    text, vision = oracle.text_model, oracle.vision_model
    assert_close(learner.tokens[0], text.embeddings.token_embedding.weight[[320, 1125]])  # "a photo"
    learner.tokens[0].data += 0.3 * torch.randn(2, 32)

    words = text.embeddings.token_embedding(learner.class_ids)
    words[:, 1:3] = learner.tokens[0]
    x, mask = text.embeddings(inputs_embeds=words), torch.full((1, 1, 8, 8), -torch.inf).triu(1)
    x = text.encoder.layers[0](x, mask).clone()
    x[:, 1:3] = learner.tokens[1]
    expected = oracle.text_projection(text.final_layer_norm(text.encoder.layers[1](x, mask)[:, -1]))
    assert_close(learner.encode_text().final, expected, atol=1e-4, rtol=0)

    first, second = (
        layer(x).expand(2, -1, -1) for layer, x in zip(learner.maps, learner.tokens, strict=True)
    )
    x = vision.encoder.layers[0](vision.pre_layrnorm(torch.cat([vision.embeddings(images), first], 1)), None)
    x = torch.cat([x[:, :-2], second], 1)
    for layer in vision.encoder.layers[1:]:
        x = layer(x, None)
    expected = oracle.visual_projection(vision.post_layernorm(x[:, 0]))
    assert_close(learner.encode_image(images, layers=False).final, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["maple", "vtt"])
def test_maple_learns_its_prompts_and_starts_each_episode_anew(flags, method):
    flags |= {"method": method, "steps": 20, "episodes": 2, "batch_size": 30, "lr": 1e-3}
    maple.main(argv(flags))
    config, steps = maple.Config(**flags), []
    learner = maple.MaPLe(backbones.load(config.model), config)
    before = copy.deepcopy(learner.model.state_dict())
    record = train.run_episode(
        maple.METHODS[method], learner, datasets.load(config.data), 1, fast_fit(collect(steps))
    )
    assert record.items() < results.read_records(Path(config.out))[1].items()
    assert steps[-1].loss_ce < steps[0].loss_ce / 2 and (steps[0].cosines is None) == (method == "maple")
    assert_close(learner.model.state_dict(), before, atol=0, rtol=0)


def test_maple_refuses_what_it_is_not_defined_for(flags, tiny_siglip):
    assert "CLIP's ViTs only" in refusal(maple.main, argv(flags | {"model": tiny_siglip}))
    assert "must come after" in refusal(maple.main, argv(flags | {"template": "a {} here"}))
