"""Few-shot episodes with VtT: tune on the support images, then classify the queries.

    python train.py --data eurosat --shots 5                    # the paper's protocol
    python train.py --data eurosat --shots 5 --method lora      # its baseline, on the same episodes
    python train.py --data demo --model siglip2 --preset quick  # minutes on a CPU
    torchrun --nproc-per-node 8 train.py --data eurosat         # the episodes shared over 8 GPUs
    python train.py --data my_images --save my_adapter          # no episodes: a classifier for predict.py

Run a command again to resume it, or with more --episodes to extend it.
To read the method, start at `gradients` (one step), then `fit` (the loop) and `run_episode`.
Eq. 3 and 4 belong to the paper's analysis, not to the method: see experiments/text_layers.py.
"""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import backbones
import dgso
import episodes
import lora
import vtt
from clip import ACTIVATIONS, CLIP, Features
from harness import cli, datasets, hardware, probing, released, results, runner
from harness.cli import flag
from harness.hardware import half_type
from harness.hardware.compiling import compiled, reuse
from harness.hardware.finite import CHECK_EVERY, LOSS_SCALE, check_finite, overflowed
from harness.hardware.layers import keep_freed_memory, swap_in_fast_layers
from harness.learner import Learner, Step, Support, call_auxiliary, tuned_tensors
from harness.released import *  # noqa: F403 (only for programs written against our earlier versions)
from harness.saved.fit import Job, save_options
from harness.team import join
from ssm_scan import choose_backend

TAU = 0.01  # Eq. 1's temperature, on every backbone
METHOD_NAMES = ("vtt", "lora", "zeroshot", "probe")


@dataclass(frozen=True)
class Config:
    """The defaults are the paper's recipe. `configure` adds presets and the rates that depend on the data."""

    data: str = flag("demo", f"{', '.join(datasets.NAMES)}, or a folder of class folders", path=True)
    model: str = flag("clip", f"{', '.join(backbones.MODELS)}, or a folder or safetensors file", path=True)
    method: str = flag("vtt", "lora: vtt without L_VtT; probe: ours, with no tuning", choices=METHOD_NAMES)
    # Episodes
    ways: int = flag(5, "classes per episode", least=2, below=datasets.MAX_CLASSES + 1)
    shots: int = flag(5, "support images per class", least=1)
    queries: int = flag(15, "query images per class", least=1)
    episodes: int = flag(800, "episodes to average over", least=1, most=10**6)
    seed: int = flag(0, "with its index, all that an episode depends on")
    template: str = flag("a photo of a {}.", "the prompt; {} stands for the class")
    names: str | None = flag(None, "a file of folder,name lines: the words for each class", path=True)
    # Tuning
    steps: int = flag(250, "optimizer steps; the paper calls them epochs", least=1, most=10**6)
    batch_size: int = flag(25, "views per step", least=1)
    lr: float = flag(2e-4, "LoRA's learning rate; 4e-4 on isic and chestx", above=0, most=10**6)
    fusion_lr: float = flag(5e-4, "the VtT module's; 1e-3 on isic and chestx", above=0, most=10**6)
    weight_decay: float = flag(0.01, "AdamW's", least=0, most=10**6)
    rank: int = flag(16, "LoRA's rank", least=1, most=4096)
    alpha: float = flag(8.0, "LoRA's scale is alpha / sqrt(rank)", above=0, most=10**9)
    dropout: float = flag(0.25, "on LoRA's input", least=0, below=1)
    lora_blocks: int | None = flag(None, "adapt only this many blocks of a tower, from the top", least=1)
    # VtT
    fusion: bool = flag(True, "V-T Fusion; without it the final image feature is absorbed (Table 3)")
    dgso: bool = flag(True, "gradient projection and the stop rule (Table 3)")
    stop: bool = flag(True, "the stop rule alone (Table 6)")
    beta: float = flag(7.0, "the weight of L_VtT", least=0, most=10**9)
    window: int = flag(50, "lambda: the steps that the stop rule averages over", least=1, most=10**9)
    # Files and hardware
    activation: str | None = flag(None, "for weights with no config beside them", choices=tuple(ACTIVATIONS))
    data_root: str = flag("data", "a named data set is looked for in DATA_ROOT/<name>", path=True)
    out: str | None = flag(None, "the results' folder (default: runs/, then the settings)", path=True)
    device: str = flag("auto", "cpu, cuda, cuda:1, ...")
    scan: str = flag("auto", "the scan's backend", choices=("auto", "triton", "torch"))
    compile: bool = flag(False, "compile the step, once per run; on a GPU, with CUDA graphs")
    # These come last, so that positional arguments keep their places
    tune: str = flag("vision", "the towers that get LoRA (Table 9)", choices=("vision", "text", "both"))
    class_list: str | None = flag(None, "a file with one class per line: use only those", path=True)
    _: KW_ONLY
    precision: str = flag("auto", "auto: 16 bits where the hardware has them", choices=hardware.PRECISIONS)
    curves: bool = flag(False, "record each step's losses, C and share of projected tensors")
    per_class: int | None = flag(None, "use only this many images of each class, drawn by --seed", least=1)

    def __post_init__(self) -> None:
        cli.check(self)
        if self.template.count("{}") != 1:
            raise ValueError(f"--template needs one {{}} for the class name, not {self.template!r}")
        if self.model in backbones.RESNETS and self.method != "zeroshot":
            raise ValueError(probing.NO_BLOCKS if self.method == "probe" else backbones.NOT_TUNABLE)


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {"lora_blocks": 3, "steps": 30, "batch_size": 5, "lr": 5e-4, "fusion_lr": 5e-4, "episodes": 2},
}


def recipe(preset: str = "paper", **flags: Any) -> dict[str, Any]:
    medical = datasets.identify(Config(data=flags.get("data", Config.data)).data) in ("isic", "chestx")
    rates: dict[str, Any] = {"lr": 4e-4, "fusion_lr": 1e-3} if medical else {}
    return rates | PRESETS[preset] | flags


def configure(preset: str = "paper", **flags: Any) -> Config:
    return Config(**recipe(preset, **flags))


# ---- A method has three parts: a learner, an auxiliary loss and a classifier ----


class LoRALearner(Learner):
    """LoRA on q, k and v of the vision blocks, the text blocks or both."""

    def __init__(self, model: CLIP, config: Config) -> None:
        super().__init__(model, config)
        if not len(model.vision.blocks):
            raise ValueError(backbones.NOT_TUNABLE)
        self.frozen_blocks = len(model.vision.blocks)
        for tower in ("vision", "text") if config.tune == "both" else (config.tune,):
            blocks = [i for i, block in enumerate(getattr(model, tower).blocks) if hasattr(block, "attn")]
            blocks = blocks[-config.lora_blocks :] if config.lora_blocks else blocks
            names = [f"{tower}.blocks.{i}.attn.{layer}" for i in blocks for layer in "qkv"]
            lora.inject(model, names, config.rank, config.alpha, config.dropout)
            if tower == "vision":
                self.frozen_blocks = blocks[0]  # those below never change, so they run once per view

    def parameters(self) -> list[nn.Parameter]:
        return lora.parameters(self.model)

    @released.unless_mixed_in
    def optimizer(self) -> torch.optim.Optimizer:
        config = self.config
        fused = self.model.device.type in ("cpu", "cuda")
        return torch.optim.AdamW(self.parameters(), config.lr, weight_decay=config.weight_decay, fused=fused)

    def reset(self, prompts: list[str]) -> None:
        lora.reset(self.model)
        super().reset(prompts)

    def encode_text(self) -> Features:
        if self.config.tune == "vision":
            return super().encode_text()  # computed once, since the text tower is frozen
        return self.model.encode_text(self.class_ids)


def vtt_loss(model: CLIP, config: Config, fusion: Callable[..., nn.Module] = vtt.Fusion) -> nn.Module:
    """A new VtT module for this model. Calling it gives L_VtT."""

    def encode(ids: Tensor, embeddings: Tensor) -> Tensor:
        return model.encode_text(ids, embeddings, layers=False).final

    absorb = vtt.absorbing_prompt(config.template, model.tokenize, model.text.words, encode)
    depth = min(len(model.vision.blocks), len(model.text.blocks))
    scan = choose_backend(model.device, config.scan) if config.compile else config.scan  # not inside a graph
    fuse = fusion(model.embed_dim, depth, scan) if config.fusion else None
    return vtt.VtT(fuse, absorb, model.embed_dim, model.text.words.embedding_dim)


def logits(image: Tensor, text: Tensor) -> Tensor:
    return F.normalize(image.float(), dim=-1) @ F.normalize(text.float(), dim=-1).T / TAU  # Eq. 1: (b, ways)


def accuracy(scores: Tensor, labels: Tensor) -> float:
    return 100 * int((scores.argmax(1) == labels).sum()) / len(labels)


def nearest_text(learner: Learner, auxiliary: nn.Module | None, support: Any, queries: Tensor) -> Tensor:
    """Eq. 1 alone: the VtT module and the support are there for other classifiers."""
    return logits(queries, learner.encode_text().final)


@dataclass(frozen=True)
class Method:
    name: str
    learner: Callable[[CLIP, Config], Learner]  # built once per run
    auxiliary: Callable[[CLIP, Config], nn.Module] | None = None  # built anew in every episode
    classifier: Callable[[Learner, nn.Module | None, Any, Tensor], Tensor] = nearest_text
    measure: Callable[[Learner, Tensor, Tensor], dict[str, Any]] | None = None  # more fields for the record


METHODS = {
    "vtt": Method("vtt", LoRALearner, vtt_loss),
    "lora": Method("lora", LoRALearner),
    "zeroshot": Method("zeroshot", Learner),
    "probe": Method("probe", probing.ProbeLearner, None, probing.classify),  # not the paper's
}


# ---- Training ----


class Gradients(NamedTuple):
    g_final: list[Tensor]  # one per parameter
    loss_ce: Tensor
    loss_vtt: Tensor | None = None
    cosines: Tensor | None = None  # Eq. 16, one per tuned tensor


def gradients(
    learner: Learner,
    auxiliary: nn.Module | None,
    batch: Support,
    parameters: list[nn.Parameter],
    half: torch.dtype | None = None,
    scale: Tensor | float = 1.0,
) -> Gradients:
    """One step, up to the update, on a batch of views: augmented support images, past any frozen blocks.

    `parameters` are LoRA's tensors, then the VtT module's. `auxiliary` is that module, or another loss.
    `half` is the 16-bit type that the towers compute in, if any. `scale` is 1 except in float16.
    """

    def grad(loss: Tensor, tensors: list[nn.Parameter], retain_graph: bool = False) -> list[Any]:
        # One scale on both losses changes no cosine and no projection.
        found = torch.autograd.grad(scale * loss, tensors, retain_graph=retain_graph, allow_unused=True)
        return [g if g is None else g.contiguous() for g in found]  # as a fused optimizer needs them

    with torch.autocast(learner.model.device.type, half) if half else nullcontext():
        image = learner.encode_image(batch.views, layers=auxiliary is not None)  # f^1 ... f^l, and f = f^l
        text = learner.encode_text()  # t^1 ... t^l, and t = t^l, for each class
        if auxiliary is not None:
            true_class = text.layers[batch.labels]  # (b, l, e), like image.layers
            # auxiliary(image.layers, true_class). The labels go only to a loss that asks for them, not VtT's.
            loss_vtt = call_auxiliary(auxiliary, image.layers, true_class, batch.labels)  # Eq. 5-14
    loss_ce = F.cross_entropy(logits(image.final, text.final), batch.labels)  # Eq. 1, 2
    if auxiliary is None:  # plain LoRA, or Eq. 20 after the stop
        return Gradients(grad(loss_ce, parameters), loss_ce.detach())

    loss_comb = loss_ce + learner.config.beta * loss_vtt  # Eq. 15
    if not learner.config.dgso:
        return Gradients(grad(loss_comb, parameters), loss_ce.detach(), loss_vtt.detach())

    tuned = tuned_tensors(learner)  # LoRA's A and B of each layer, which come first in `parameters`
    g_ce = grad(loss_ce, tuned, retain_graph=True)
    g_comb = grad(loss_comb, parameters)
    g_final, cosines = dgso.project(g_ce, g_comb[: len(tuned)])  # Eq. 16, 17, for each tensor on its own
    g_final += g_comb[len(tuned) :]  # L_ce does not reach the VtT module, so nothing there can conflict
    return Gradients(g_final, loss_ce.detach(), loss_vtt.detach(), cosines)


def fit(
    learner: Learner,
    auxiliary: nn.Module | None,
    support: Support,
    rng: random.Random,
    on_step: Callable[[Step], None] | None = None,
    new_stepper: Callable[..., Any] | None = None,
    resume: Callable[..., tuple[int, int | None]] | None = None,
) -> int | None:
    """Tune the learner. Returns the last step that used the auxiliary loss, if the stop rule ended it.

    `resume` is for --save: it loads a killed fit's state into the optimizer and the rest.
    """
    config, model, device = learner.config, learner.model, learner.model.device
    optimizer = learner.optimizer()  # AdamW, above
    if auxiliary is not None:
        optimizer.add_param_group({"params": list(auxiliary.parameters()), "lr": config.fusion_lr})
    # As in the authors' release, the cosine spans 8 times the steps taken, so the rates hardly fall.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8 * config.steps, eta_min=1e-6)
    if new_stepper:  # only for programs that bring a step of their own
        stepper = new_stepper(gradients, learner, optimizer)
        return released.fit_with_stepper(stepper, schedule, learner, auxiliary, support, rng, on_step)

    updated = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    parameters = list(dict.fromkeys(tuned_tensors(learner) + updated))  # LoRA's, then the VtT module's
    half = half_type(device, config.precision)  # None in float32
    scaler = torch.amp.GradScaler(device.type, LOSS_SCALE, enabled=half == torch.float16)
    compute = compiled(gradients, device) if config.compile else gradients
    rule = dgso.StopRule(config.window)
    # Each image has five fixed views, each with its label. Batches go through them, reshuffled in every pass.
    batches = episodes.batches(len(support.labels), config.batch_size, config.steps, rng).to(device)
    step, stop_step = resume(parameters, optimizer, schedule, scaler, rule) if resume else (0, None)
    losses = []  # only to notice divergence

    model.train()
    keep_freed_memory(device)  # this and the fast layers are for speed; in float32 they change no value
    with torch.enable_grad(), swap_in_fast_layers(model, config):
        while step < config.steps:
            batch = support.take(batches[step])
            active = auxiliary if stop_step is None else None  # Eq. 20: after the stop, L_ce alone
            scale = scaler.scale(torch.ones((), device=device))  # 1, or float16's loss scale
            g_final, loss_ce, loss_vtt, cosines = compute(learner, active, batch, parameters, half, scale)
            for parameter, gradient in zip(parameters, g_final, strict=True):
                parameter.grad = gradient
            scaler.step(optimizer)  # divides the scale out, then optimizer.step() unless float16 overflowed
            scaler.update()
            optimizer.zero_grad()
            if overflowed(scaler, scale):
                continue  # nothing was updated: take the batch again, at half the scale
            step += 1
            schedule.step()
            # Eq. 18, 19: stop once C, the mean cosine, is negative on average over the last `window` steps.
            if config.stop and cosines is not None and rule.observe(cosines.mean()):
                stop_step = step

            losses.append(loss_ce if loss_vtt is None else loss_ce + loss_vtt)
            if step % CHECK_EVERY == 0 or step == config.steps:
                check_finite(losses, step)
                losses.clear()
            if on_step:
                on_step(Step(step, loss_ce, loss_vtt, cosines))
    model.eval()
    return stop_step


def begin(method: Method, learner: Learner, prompts: list[str], seed: int) -> nn.Module | None:
    """Reset the learner for these classes, and return a new auxiliary loss."""
    torch.manual_seed(seed)
    auxiliary = None
    if method.auxiliary:  # `reuse` moves it to the device
        auxiliary = reuse(method.auxiliary(learner.model, learner.config), learner, method.name)
    torch.manual_seed(seed + 1)  # so that LoRA starts and drops out alike with or without an auxiliary loss
    learner.reset(prompts)
    return auxiliary


def draw(dataset: datasets.Dataset, config: Config, index: int) -> episodes.Episode:
    return episodes.sample(dataset.classes, config.ways, config.shots, config.queries, config.seed, index)


def run_episode(
    method: Method,
    learner: Learner,
    dataset: datasets.Dataset,
    index: int,
    on_step: Callable[[Step], None] | None = None,
) -> results.Record:
    """Tune on episode `index`'s support images, and classify its queries."""
    start = time.perf_counter()
    episode = draw(dataset, learner.config, index)
    prompts = dataset.prompts(learner.config.template, episode.classes)
    auxiliary = begin(method, learner, prompts, episode.seed)
    rng = random.Random(episode.seed)
    support = Support.from_files(learner, dataset.paths(episode.support), episode.support_labels, rng)
    stop_step = fit(learner, auxiliary, support, rng, on_step) if learner.parameters() else None
    with torch.no_grad():
        queries = learner.encode_queries(dataset.paths(episode.query))
        scores = method.classifier(learner, auxiliary, support, queries)  # (queries, ways)
        labels = torch.tensor(episode.query_labels, device=queries.device)
        measured = method.measure(learner, queries, labels) if method.measure else {}
        if learner.parameters():  # did the fit work?
            fitted = logits(learner.encode_queries(support.paths), learner.encode_text().final)
            measured = {"support_accuracy": accuracy(fitted, support.image_labels)} | measured
    return runner.record(index, episode, scores, accuracy(scores, labels), stop_step, start) | measured


# ---- Commands ----


def run(config: Config, method: Method | None = None) -> dict[str, Any]:
    """Run the episodes that the results folder lacks, and return the summary. `method` replaces --method."""
    with hardware.own_random_state_and_gradients(config.device):
        return runner.run(config, method or METHODS[config.method], draw, run_episode)


def save(
    config: Config,
    folder: str | Path,
    val: str | None = None,
    merge: bool = False,
    overwrite: bool = False,
    method: Method | None = None,
) -> dict[str, Any]:
    """No episodes: fit on all of the images, write the classifier, and return the figures that it printed."""
    method = method or METHODS[config.method]
    if method.classifier not in (nearest_text, probing.classify):
        raise ValueError(f"predict.py classifies by Eq. 1 or the probe, so {method.name} cannot be saved")
    with hardware.own_random_state_and_gradients(config.device):
        return Job(config, method, folder, val, merge, overwrite).run(begin, fit)


@dataclass(frozen=True)
class Flags(Config):
    save: str | None = flag(
        None, "no episodes: fit on all the images and write the classifier here", path=True
    )
    val: str | None = flag(None, "with --save: held-out class folders, scored before and after", path=True)
    merge: bool = flag(False, "with --save: also write one merged checkpoint")
    overwrite: bool = flag(False, "with --save: replace a classifier that is there")


def main(argv: Sequence[str] | None = None) -> None:
    flags = cli.parse(Flags, list(PRESETS), __doc__, argv)
    with cli.plain_errors("interrupted") if "save" in flags else cli.plain_errors(), join():
        if options := save_options(flags):
            save(configure(**flags), **options)
        else:
            cli.answer(results.headline(run(configure(**flags))))


if __name__ == "__main__":
    main()
