import copy
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import backbones
import clip
import dgso
import lora
import train
from conftest import argv, refusal
from experiments.bench import step
from experiments.bench.step import Views
from harness import datasets, results
from harness.progress import Progress
from harness.steps import History
from helpers import CPU, Named, collect, setup, shaped, tuned
from test_ssm_scan import DEVICE, needs_triton


def fit_in_float16(flags, monkeypatch, first_scale):
    """The rates at each try, what the stop rule saw, and the tuned tensors."""
    _, learner, _ = setup(flags, precision="float16", dropout=0.0, steps=3)
    monkeypatch.setattr(train, "LOSS_SCALE", first_scale)
    module = train.begin(train.METHODS["vtt"], learner, ["a cat", "a dog"], 0)
    support = Views(learner, learner.model.prefix(torch.randn(4, 3, 32, 32)), torch.tensor([0, 1, 1, 0]))
    rates, observed, steps = [], [], []
    monkeypatch.setattr(dgso.StopRule, "observe", lambda _, c: observed.append(float(c)))
    with register_optimizer_step_post_hook(lambda adam, *_: rates.append(adam.param_groups[0]["lr"])):
        train.fit(learner, module, support, lambda number, _: steps.append(number))
    assert steps == [1, 2, 3]
    return rates, observed, torch.cat([p.detach().flatten() for p in learner.parameters()])


class Optional(torch.nn.Module):
    def forward(self, image, text, weight=30):
        return 0 * image.sum() + weight


class Contrary(torch.nn.Module):
    """A loss that undoes L_ce from its third call on."""

    calls = 0

    def forward(self, image_layers, text_layers):
        self.calls += 1
        labels = (text_layers[:, None, -1] == self.classes).all(2).int().argmax(1)
        return -F.cross_entropy(train.logits(image_layers[:, -1], self.classes), labels) * (self.calls > 2)


def test_the_defaults_are_the_recipe():
    recipe = {
        **{"model": "clip", "method": "vtt", "ways": 5, "queries": 15, "episodes": 800, "steps": 250},
        **{"batch_size": 25, "rank": 16, "alpha": 8, "dropout": 0.25, "lora_blocks": None, "lr": 2e-4},
        **{"fusion_lr": 5e-4, "weight_decay": 0.01, "template": "a photo of a {}.", "beta": 7, "window": 50},
        **{"fusion": True, "dgso": True, "stop": True},
    }
    quick = {"lora_blocks": 3, "steps": 30, "batch_size": 5, "lr": 5e-4, "fusion_lr": 5e-4, "episodes": 2}
    for data in ("eurosat", "cropdisease", "isic", "chestx"):
        rates = {"lr": 4e-4, "fusion_lr": 1e-3} if data in ("isic", "chestx") else {}
        assert asdict(train.configure(data=data)).items() >= (recipe | rates).items()
        assert asdict(train.configure("quick", data=data)).items() >= (recipe | quick).items()
    assert train.configure("quick", data="isic", lr=2e-4, steps=250).lr == 2e-4


def test_lora_has_884736_values_on_vit_b16():
    with torch.device("meta"):
        vision = clip.VisionTower(clip.Shape(768, 12, 12, 3072, "gelu"), 197, 16, 512)
        text = clip.TextTower(clip.Shape(512, 12, 8, 2048, "gelu"), 77, 49408, 512)
    learner = train.LoRALearner(clip.CLIP(vision, text, list), train.Config())
    assert sum(p.numel() for p in learner.parameters()) == 884_736
    assert {adapter.scale for adapter in lora.adapters(learner.model).values()} == {2}


@pytest.mark.parametrize("dgso", [True, False])
def test_fit_equals_the_papers_equations_written_out(flags, dgso):
    """In float64 below the losses, since Adam turns the rounding of a tiny gradient into a whole step."""
    _, learner, _ = setup(flags, dropout=0.0, dgso=dgso, stop=False, steps=6, batch_size=4, fusion_lr=3e-3)
    model = learner.model.double()
    torch.manual_seed(0)
    learner.reset(["a cat", "a dog"])
    module, images, labels = (
        train.vtt_loss(model, learner.config).double(),
        torch.randn(4, 3, 32, 32).double(),
        torch.tensor([0, 1, 1, 0]),
    )
    plain, plain_module = copy.deepcopy(model), copy.deepcopy(module)
    train.fit(learner, module, Views(learner, model.prefix(images), labels))

    theta, phi = lora.parameters(plain), list(plain_module.parameters())
    optimizer = torch.optim.AdamW([{"params": theta}, {"params": phi, "lr": 3e-3}], 1e-2, weight_decay=0.01)
    schedule, projected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 48, eta_min=1e-6), 0
    for _ in range(6):
        f, t = plain.encode_image(images), plain.encode_text(plain.tokenize(["a cat", "a dog"]))
        ce = F.cross_entropy(100 * F.cosine_similarity(f.final[:, None], t.final[None], dim=2), labels)
        g_ce = torch.autograd.grad(ce, theta, retain_graph=True)
        g_comb = torch.autograd.grad(ce + 7 * plain_module(f.layers, t.layers[labels]), theta + phi)
        for p, g in zip(theta + phi, g_comb, strict=True):
            p.grad = g
        for p, g in zip(theta, g_ce, strict=True):
            if dgso and g.norm() > 0 and (C := (g * p.grad).sum() / g.norm() / p.grad.norm()) < 0:
                p.grad, projected = p.grad - p.grad.norm() / g.norm() * C * g, projected + 1
        optimizer.step()
        schedule.step()
    assert bool(projected) == dgso
    assert_close([*learner.parameters(), *module.parameters()], theta + phi, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["vtt", "lora"])
def test_every_lora_tensor_moves_and_no_base_tensor(flags, tiny_model, method):
    method, learner, dataset = setup(flags, model=tiny_model, method=method, weight_decay=0.0)
    before, reset = {}, learner.reset
    learner.reset = lambda prompts: (reset(prompts), before.update(copy.deepcopy(learner.model.state_dict())))
    train.run_episode(method, learner, dataset, 0)
    moved = {name for name, p in learner.model.named_parameters() if not torch.equal(p, before[name])}
    depth = len(learner.model.vision.blocks)
    assert moved == {f"vision.blocks.{i}.attn.{x}.{m}" for i in range(depth) for x in "qkv" for m in "AB"}
    assert {name for name, p in learner.model.named_parameters() if p.requires_grad} == moved


def test_dropout_acts_in_every_step_and_on_no_query(flags):
    method, learner, dataset = setup(flags)
    modes, adapter = [], next(iter(lora.adapters(learner.model).values()))
    adapter.register_forward_hook(lambda layer, args, out: modes.append(layer.training))
    for index in range(2):
        train.run_episode(method, learner, dataset, index)
    assert modes == ([True] * 4 + [False] * 3) * 2  # 4 steps, then 12 queries and 6 support images
    assert tuned(flags)[2][-1].loss_ce != tuned(flags, dropout=0.0)[2][-1].loss_ce


def test_no_episode_inherits_from_the_last(flags):
    method, learner, dataset = setup(flags)
    records = [train.run_episode(method, learner, dataset, index) for index in range(3)]
    record, tensors, _ = tuned(flags, 2)
    assert record == records[2]
    assert all(map(torch.equal, tensors, learner.parameters()))


def test_every_method_sees_the_same_images(flags):
    records = [tuned(flags, 1, method=method)[0] for method in [*train.METHODS, "probe"]]
    assert len({(*r["classes"], *r["support"], *r["query"]) for r in records}) == 1


def test_vtt_differs_from_lora_by_its_loss_alone(flags):
    baseline = tuned(flags, method="lora")[1]
    assert all(map(torch.equal, tuned(flags, beta=0.0)[1], baseline))
    variants = [baseline, *(tuned(flags, steps=4, **c)[1] for c in ({}, {"fusion": False}))]
    assert len({float(tensors[-1].sum()) for tensors in variants}) == 3


def test_caching_frozen_blocks_changes_nothing(flags, tiny_model):
    _, expected, _ = tuned(flags, model=tiny_model, lora_blocks=2)
    method, learner, dataset = setup(flags, model=tiny_model, lora_blocks=2)
    assert learner.frozen_blocks == len(learner.model.vision.blocks) - 2
    learner.frozen_blocks = 0
    train.run_episode(method, learner, dataset, 0)
    assert_close(learner.parameters(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "changes, stop_step", [({}, 4), ({"window": 1}, 3), ({"stop": False}, None), ({"dgso": False}, None)]
)
def test_after_the_stop_the_branch_is_never_computed(flags, changes, stop_step):
    # C is 1, 1, -1, -1, so the mean of three is first negative at step 4.
    _, learner, _ = setup(flags, **{"steps": 8, "window": 3, "lr": 1e-5} | changes)
    learner.reset(["a cat", "a dog"])
    loss, steps = Contrary(), []
    loss.classes = learner.encode_text().final
    support = Views(learner, learner.model.prefix(torch.randn(4, 3, 32, 32)), torch.tensor([0, 1, 1, 0]))
    assert train.fit(learner, loss, support, collect(steps)) == stop_step
    assert loss.calls == sum(step.loss_vtt is not None for step in steps) == (stop_step or 8)
    assert len(steps) == 8


def test_tuning_learns_what_random_weights_do_not_know(flags, tiny_model):
    before = [tuned(flags, i, model=tiny_model, method="zeroshot") for i in range(4)]
    after = [tuned(flags, i, model=tiny_model, steps=40, stop=False) for i in range(4)]
    assert fmean(r["accuracy"] for r, _, _ in before) < 50 and fmean(r["accuracy"] for r, _, _ in after) > 85
    assert all(steps[-1].loss_vtt < steps[0].loss_vtt - 0.1 for _, _, steps in after)


def test_a_querys_scores_do_not_depend_on_the_other_queries(flags, tiny_model):
    method, learner, dataset = setup(flags, model=tiny_model)
    record = train.run_episode(method, learner, dataset, 0)
    for path, predicted in zip(record["query"], record["predictions"], strict=True):
        alone = method.classifier(learner, None, None, learner.encode_queries([dataset.root / path]))
        assert record["classes"][alone.argmax()] == predicted
    paths = [dataset.root / path for path in record["query"]]
    assert_close(learner.encode_queries(paths[::-3]).flip(0), learner.encode_queries(paths)[2::3])


def test_zero_shot_encodes_each_image_and_prompt_once(flags):
    method, learner, dataset = setup(flags, method="zeroshot")
    images, prompts = [], []
    learner.model.vision.register_forward_hook(lambda _, args, out: images.append(len(args[0])))
    learner.model.text.register_forward_hook(lambda _, args, out: prompts.append(len(args[0])))
    records = [train.run_episode(method, learner, dataset, index) for index in range(20)]
    assert sum(images) == len({path for record in records for path in record["query"]}) <= 48
    assert sum(prompts) == 6


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_mixed_precision_path_tracks_float32(flags, tiny_model, dtype):
    changes = {"model": tiny_model, "steps": 40, "stop": False, "dropout": 0.0, "device": DEVICE}
    exact = tuned(flags, **changes | {"steps": 1})[2][0]
    _, tensors, steps = tuned(flags, precision=dtype, **changes)
    assert steps[0].loss_vtt != exact.loss_vtt
    assert_close((steps[0].loss_ce, steps[0].loss_vtt), (exact.loss_ce, exact.loss_vtt), atol=0.02, rtol=0.05)
    assert fmean(step.loss_ce for step in steps[-10:]) < steps[0].loss_ce / 4
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


@needs_triton
def test_training_through_the_kernels_equals_training_through_the_loop(flags):
    kernels, loop = (tuned(flags, scan=scan, steps=3, device=DEVICE)[2] for scan in ("triton", "torch"))
    assert_close(kernels, loop, atol=1e-3, rtol=1e-3)


def test_gradients_reach_the_optimizer_in_their_parameters_layout():
    """Fused AdamW reads a gradient's memory as if it were laid out like the parameter's."""
    p, weights = torch.nn.Parameter(torch.zeros(3, 4)), torch.arange(12.0).view(4, 3) - 5.5
    (p.grad,) = train.grad((p.T * weights).sum(), [p])
    torch.optim.AdamW([p], 1.0, fused=True).step()
    assert_close(p.detach(), -weights.T.sign())


def test_a_subclasss_overrides_are_used(flags):
    class Mine(train.LoRALearner):
        def optimizer(self):
            return torch.optim.SGD(self.parameters(), 0.0)

        def autocast(self):
            entered.append(self.model.training)
            return super().autocast()

    entered, (_, plain, dataset) = [], setup(flags, method="zeroshot")
    learner = Mine(plain.model, plain.config)
    train.run_episode(train.METHODS["lora"], learner, dataset, 0)
    assert entered.count(False) == 3 and entered.count(True) >= 4
    assert all(adapter.B.abs().max() < 1e-4 for adapter in lora.adapters(learner.model).values())


def test_an_overflow_costs_no_step_and_moves_neither_the_stop_rule_nor_the_schedule(flags, monkeypatch):
    rates, observed, tensors = fit_in_float16(flags, monkeypatch, 2.0**8)
    tries, observed_too, tensors_too = fit_in_float16(flags, monkeypatch, 2.0**30)
    assert len(rates) == 3 and len(tries) > 10 and list(dict.fromkeys(tries)) == rates
    assert observed_too == pytest.approx(observed, abs=0.02) and len(observed) == 3
    assert torch.cosine_similarity(tensors, tensors_too, dim=0) > 0.999


def test_gradients_that_overflow_at_every_scale_end_the_fit(flags):
    _, learner, dataset = setup(flags, precision="float16")
    learner.model.vision.class_token.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="not finite in float16 at any scale"):
        train.run_episode(train.METHODS["vtt"], learner, dataset, 0)


@pytest.mark.parametrize("loss, compile", [(Named, False), (Optional, False), (Named, True)])
def test_a_loss_gets_the_labels_if_it_asks(flags, graphs, loss, compile):
    config = train.configure(
        **flags | {"batch_size": 30, "episodes": 1, "lora_blocks": 1}, curves=True, compile=compile
    )
    train.run(config, train.Method("mine", train.LoRALearner, lambda *_: loss()))
    assert results.read_records(Path(config.out))[0]["curves"]["loss_vtt"] == [10 * (0 + 1 + 2)] * 4


def test_an_untuned_classifier_gets_the_support(flags):
    def nearest(learner, auxiliary, support, queries):
        assert support.labels.tolist() == support.image_labels.repeat_interleave(5).tolist()
        features = learner.encode_queries(support.paths)
        assert_close(
            learner.encode_image(support.views, layers=False).final[::5], features, atol=1e-4, rtol=0
        )
        return train.logits(queries, F.one_hot(support.image_labels).T.float() @ features)

    assert (
        train.run(train.configure(**flags), train.Method("mine", train.Learner, None, nearest))["accuracy"]
        > 80
    )


def test_a_healthy_episode_seldom_reads_from_the_device(flags, monkeypatch):
    _, learner, _ = setup(flags, steps=100, beta=0.0)  # every cosine is 1
    learner.reset(["a cat", "a dog"])
    support = Views(learner, learner.model.prefix(torch.randn(2, 3, 32, 32)), torch.tensor([0, 1]))
    module, reads = train.vtt_loss(learner.model, learner.config), []
    for name in ("item", "tolist", "__bool__", "__float__"):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, real=real: reads.append(1) or real(x))
    train.fit(learner, module, support, History(Progress(None, learner.config, [], CPU)).add)
    # C is read when the unread values could outweigh the rest: at steps 1, 2, 4, 8, 16, 32, 57 and 82.
    assert len(reads) == 8 + 100 // 25  # and the losses every 25 steps


def test_a_step_runs_on_the_meta_device(tiny_model):
    """Which has no values, so nothing in the step can be waiting for one."""
    case = step.Case(tiny_model, torch.device("meta"), batch_size=4)
    _, _, cosines, *gradients = case.gradients()
    parameters = [*case.learner.parameters(), *case.module.parameters()]
    assert cosines.is_meta and [g.shape for g in gradients] == [p.shape for p in parameters]


def test_loss_scaling_leaves_the_projection_alone(tiny_clip):
    case = step.Case(tiny_clip, CPU, batch_size=7, dropout=0.0, beta=1000.0)
    assert_close(case.gradients(scale=2**14), case.gradients())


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
    assert results.read_records(Path(flags["out"]))[2].items() > tuned(flags, 2, tune="both")[0].items()
    assert "tune is 'both' there and 'vision' here" in refusal(train.main, argv(flags))


def test_vtt_takes_vit_l14s_shape():
    model = shaped((1024, 24), (768, 12), 257, 768)
    learner, module = (
        train.LoRALearner(model, train.Config()),
        train.vtt_loss(model, train.Config()).to("meta"),
    )
    learner.reset(["a cat", "a dog"])
    with torch.device("meta"):
        batch = model.prefix(torch.empty(2, 3, 256, 256)), torch.tensor([0, 1])
        cosines = train.gradients(learner, module, batch, learner.parameters(), [], torch.ones(()))[1].cosines
    assert cosines.shape == (24 * 6,) and module.fusion.positions.shape == (24, 768)


def test_a_querys_position_says_nothing_of_its_label(flags):
    def by_position(learner, auxiliary, support, queries):
        return torch.eye(3).repeat_interleave(4, 0)

    _, learner, dataset = setup(flags, method="zeroshot")
    method = train.Method("position", train.Learner, None, by_position)
    found = [train.run_episode(method, learner, dataset, index)["accuracy"] for index in range(60)]
    assert fmean(found) == pytest.approx(100 / 3, abs=5)
    assert found[7] == train.run_episode(method, learner, dataset, 7)["accuracy"]
