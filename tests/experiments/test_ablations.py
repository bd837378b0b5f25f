import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import train
from conftest import argv, refusal
from experiments import ablations
from experiments.bench.step import Views
from harness import datasets, results
from helpers import collect, shaped, variant


def test_every_listed_variant_runs_and_no_two_compute_the_same(flags, tmp_path, capsys, monkeypatch):
    scores, accuracy = [], train.accuracy
    monkeypatch.setattr(
        train, "accuracy", lambda found, labels: scores.append(found) or accuracy(found, labels)
    )
    ablations.main(["--list"])
    names, seen = capsys.readouterr().out.split(), {}
    assert len(names) == 23
    for name in [name for name in names if "sweep" not in name]:
        ablations.main(argv(flags | {"variant": name, "episodes": 1, "steps": 6, "out": tmp_path / name}))
        seen[name] = str(scores[-2].tolist())  # the last are the support's
    assert seen.pop("no-stop") == seen["full"]  # the rule has not acted yet
    assert len(set(seen.values())) == 20 and capsys.readouterr().out.count("accuracy") == 21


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
    support, steps = Views(learner, learner.model.prefix(torch.randn(2, 3, 32, 32)), torch.tensor([0, 1])), []
    stop = train.fit(learner, module, support, collect(steps))
    found = steps[0].loss_vtt, getattr(module, "fusion", None), steps[0].cosines, stop
    assert [x is not None for x in found] == [absorbs, fuses, projects, stops]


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
    support, text = train.Support(learner, paths, [0, 1, 1, 0], random.Random(0)), learner.encode_text()
    layers = learner.model.encode_image(
        learner.pixels([learner.load_image(path, 32) for path in paths])
    ).layers
    A = F.normalize(module.absorbed(layers, text.layers[[0, 1, 1, 0]]))
    classes = F.normalize(torch.stack([A[0] + A[3], A[1] + A[2]])) + weight * F.normalize(text.final)
    expected = 100 * F.cosine_similarity(queries[:, None], classes[None], dim=2)
    assert_close(method.classifier(learner, module, support, queries), expected, atol=1e-3, rtol=0)


def test_the_released_variant_absorbs_mu_itself():
    module = ablations.Unadapted(shaped((768, 12), (512, 12), 197, 512), train.Config())
    module.absorb, layers = lambda A: A, torch.randn(2, 1, 12, 512)
    assert_close(module.absorbed(*layers), module.fusion(*layers))
    assert module.fusion.m1[3].bias is None
    # Eq. 7's MLP, Eq. 6's map, the positions and the Mamba block.
    assert sum(p.numel() for p in module.parameters()) == 1_100_800 + 512**2 + 25 * 512 + 1_445_376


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
