"""Each learner and ablation has the property that defines it."""

import copy
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import backbones
import clip
import lora
import train
from conftest import argv, refusal, shake
from experiments import ablations, fusions, maple
from harness import datasets, results
from test_train import tuned


def variant(flags, name, **changes):
    ((config, method),) = ablations.runs(name, train.configure(**flags | changes))
    learner = method.learner(backbones.load(config.model), config)
    torch.manual_seed(0)
    learner.reset(["a photo of a cat.", "a photo of a sea lion."])
    return method, learner, method.auxiliary and shake(method.auxiliary(learner.model, config))


def tokens():
    return torch.randn(3, 2, 24), torch.randn(3, 2, 24)


@pytest.mark.parametrize("tune", ["vision", "text", "both"])
def test_only_the_chosen_towers_learn(flags, tiny_model, tune):
    config = train.configure(**flags | {"model": tiny_model, "tune": tune})
    learner, plain = train.LoRALearner(backbones.load(tiny_model), config), backbones.load(tiny_model)
    train.run_episode(train.METHODS["vtt"], learner, datasets.load(config.data), 0)
    images = torch.randn(2, 3, 32, 32)
    shifts = {
        "vision": learner.encode_image(images, False).final - plain.encode_image(images).final,
        "text": learner.encode_text().final - plain.encode_text(learner.class_ids).final,
    }
    # A frozen tower's shift is rounding: the text cache was filled a prompt at a time.
    for tower, shift in shifts.items():
        assert shift.abs().max() > 1e-2 if tune in (tower, "both") else shift.abs().max() < 1e-5
    assert all(adapter.B.any() for name, adapter in lora.adapters(learner.model).items() if name[-1] == "v")


def test_a_tuned_text_tower_does_not_leak_into_the_next_episode(flags):
    train.run(train.configure(**flags | {"tune": "both"}))
    assert results.read_records(Path(flags["out"]))[2] | {"seconds": 0} == tuned(flags, 2, tune="both")[0]
    assert "tune is 'both' there and 'vision' here" in refusal(train.main, argv(flags))


def test_every_listed_variant_runs_and_no_two_compute_the_same(flags, tmp_path, capsys, monkeypatch):
    scores, accuracy = [], train.accuracy
    monkeypatch.setattr(
        train, "accuracy", lambda found, labels: scores.append(found) or accuracy(found, labels)
    )
    ablations.main(["--list"])
    names, seen = capsys.readouterr().out.split(), {}
    assert len(names) == 22
    for name in [name for name in names if "sweep" not in name]:
        ablations.main(argv(flags | {"variant": name, "episodes": 1, "steps": 6, "out": tmp_path / name}))
        seen[name] = str(scores[-1].tolist())
    assert seen.pop("no-stop") == seen["full"]  # the rule has not acted yet
    assert len(set(seen.values())) == 19 and capsys.readouterr().out.count("accuracy") == 20


@pytest.mark.parametrize(
    "name, absorbs, fuses, projects, stops",
    [
        ("baseline", False, False, False, False),
        ("tia", True, False, False, False),
        ("tia-fusion", True, True, False, False),
        ("tia-dgso", True, False, True, True),
        ("full", True, True, True, True),
        ("no-stop", True, True, True, False),
    ],
)
def test_tables_3_and_6(flags, monkeypatch, name, absorbs, fuses, projects, stops):
    monkeypatch.setattr("dgso.project", lambda ce, comb: (comb, -torch.ones(len(ce))))
    _, learner, module = variant(flags, name)
    support, steps = train.Support(learner.model.prefix(torch.randn(2, 3, 32, 32)), torch.tensor([0, 1])), []
    stop = train.fit(learner, module, support, random.Random(0), steps.append)
    found = steps[0].loss_vtt, getattr(module, "fusion", None), steps[0].cosines, stop
    assert [x is not None for x in found] == [absorbs, fuses, projects, stops]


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


def test_append_joins_the_absorb_token_to_the_class_name(flags):
    _, learner, module = variant(flags, "append")
    model, f, t = learner.model, torch.randn(2, 4, 24), learner.encode_text().layers
    names = torch.stack([model.text.words(model.tokenize([x])[0, 1:-1]).mean(0) for x in ("cat", "sea lion")])
    A = module.m3(module.fusion(f, model.encode_text(learner.class_ids).layers)).relu()
    assert_close(module.absorbed(f, t), module.absorb(module.join(torch.cat([A, names], 1))))


@pytest.mark.parametrize("name, weight", [("infer-absorbed", 0), ("infer-absorbed-plus-text", 1)])
def test_inference_with_a_prime_is_built_from_the_support_alone(flags, name, weight):
    method, learner, module = variant(flags, name)
    paths, queries = datasets.load(flags["data"]).labelled()[0][:4], torch.randn(5, 24)
    support, text = learner.support(paths, [0, 1, 1, 0], random.Random(0)), learner.encode_text()
    layers = learner.model.encode_image(learner.pixels(list(map(learner.image_loader, paths)))).layers
    A = F.normalize(module.absorbed(layers, text.layers[[0, 1, 1, 0]]))
    classes = F.normalize(torch.stack([A[0] + A[3], A[1] + A[2]])) + weight * F.normalize(text.final)
    expected = 100 * F.cosine_similarity(queries[:, None], classes[None], dim=2)
    assert_close(method.classifier(learner, module, support, queries), expected, atol=1e-3, rtol=0)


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


def shaped(vision, text, tokens, embed_dim):
    towers = [clip.Shape(width, depth, width // 64, 4 * width, "gelu") for width, depth in (vision, text)]
    with torch.device("meta"):
        model = (
            clip.VisionTower(towers[0], tokens, 16, embed_dim),
            clip.TextTower(towers[1], 77, 49408, embed_dim),
        )
    return clip.CLIP(*model, clip.Tokenizer(backbones.MERGES))


def test_the_released_variant_absorbs_mu_itself():
    module = ablations.Unadapted(shaped((768, 12), (512, 12), 197, 512), train.Config())
    module.absorb, layers = lambda A: A, torch.randn(2, 1, 12, 512)
    assert_close(module.absorbed(*layers), module.fusion(*layers))
    assert module.fusion.m1[3].bias is None
    # Eq. 7's MLP, Eq. 6's map, the positions and the Mamba block.
    assert sum(p.numel() for p in module.parameters()) == 1_100_800 + 512**2 + 25 * 512 + 1_445_376


def test_vtt_takes_vit_l14s_shape():
    model = shaped((1024, 24), (768, 12), 257, 768)
    learner, module = (
        train.LoRALearner(model, train.Config()),
        train.vtt_loss(model, train.Config()).to("meta"),
    )
    learner.reset(["a cat", "a dog"])
    with torch.device("meta"):
        batch = train.Support(model.prefix(torch.empty(2, 3, 256, 256)), torch.tensor([0, 1]))
        cosines = train.gradients(learner, module, batch, learner.parameters(), None, torch.ones(()))[3]
    assert cosines.shape == (24 * 6,) and module.fusion.positions.shape == (24, 768)


@pytest.mark.parametrize("name, key", [("beta-sweep", "beta"), ("window-sweep", "window")])
def test_a_sweep_changes_one_setting_and_pairs_its_runs(flags, capsys, name, key):
    ablations.main(argv(flags | {"variant": name, "values": "2, 3", "episodes": 1, "steps": 1}))
    first, second = map(results.read_settings, sorted(Path(flags["out"]).iterdir()))
    assert first[key] == 2 and first | {key: 3} == second and " against " in capsys.readouterr().out


@pytest.mark.parametrize(
    "changes, message",
    [
        ({}, "--variant must be one of"),
        ({"variant": "rnn", "method": "lora"}, "drop --method"),
        ({"variant": "window-sweep", "values": "1.5"}, "--values must read like"),
        ({"variant": "window-sweep", "values": "5,0"}, "--window must be at least 1"),
    ],
)
def test_bad_variants_are_refused(flags, monkeypatch, changes, message):
    monkeypatch.delattr("backbones.load")
    assert message in refusal(ablations.main, argv(flags | changes))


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
    record = train.run_episode(maple.METHODS[method], learner, datasets.load(config.data), 1, steps.append)
    assert record | {"seconds": 0} == results.read_records(Path(config.out))[1] | {"seconds": 0}
    assert steps[-1].loss_ce < steps[0].loss_ce / 2 and (steps[0].cosines is None) == (method == "maple")
    assert_close(learner.model.state_dict(), before, atol=0, rtol=0)


def test_maple_refuses_what_it_is_not_defined_for(flags, tiny_siglip):
    assert "CLIP's ViTs only" in refusal(maple.main, argv(flags | {"model": tiny_siglip}))
    assert "must come after" in refusal(maple.main, argv(flags | {"template": "a {} here"}))
