"""Few-shot episodes with VtT: tune on the support images, then classify the queries.

    python train.py --data eurosat --shots 5                    # the paper's protocol
    python train.py --data eurosat --shots 5 --method lora      # its baseline, on the same episodes
    python train.py --data demo --model siglip2 --preset quick  # minutes on a CPU
    torchrun --nproc-per-node 8 train.py --data eurosat         # the episodes shared over 8 GPUs
    python train.py --data my_images --save my_adapter          # no episodes: a classifier for predict.py

Run a command again to resume it, or with more --episodes to extend it.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, asdict, dataclass
from itertools import zip_longest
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
from harness import cli, compiler, cpu, datasets, hardware, own, results
from harness.cli import flag
from harness.hardware import autocast as autocast
from harness.hardware import half_type
from harness.learner import Learner, StreamedSupport, Support, check_finite
from harness.progress import Progress, say
from harness.team import TEAM, join
from ssm_scan import choose_backend

TAU = 0.01  # Eq. 1's temperature, on every backbone


@dataclass(frozen=True)
class Config:
    """The defaults are the paper's recipe. `configure` adds presets and the rates that depend on the data."""

    data: str = flag("demo", f"{', '.join(datasets.NAMES)}, or a folder of class folders", path=True)
    model: str = flag("clip", f"{', '.join(backbones.MODELS)}, or a folder or safetensors file", path=True)
    method: str = flag("vtt", "lora is vtt without L_VtT", choices=("vtt", "lora", "zeroshot"))
    # Episodes
    ways: int = flag(5, "classes an episode", least=2, below=datasets.MAX_CLASSES + 1)
    shots: int = flag(5, "support images a class", least=1)
    queries: int = flag(15, "query images a class", least=1)
    episodes: int = flag(800, "episodes to average over", least=1)
    seed: int = flag(0, "with its index, all that an episode depends on")
    template: str = flag("a photo of a {}.", "the prompt; {} stands for the class")
    names: str | None = flag(None, "a file of folder,name lines: the words for each class", path=True)
    # Tuning
    steps: int = flag(250, "optimizer steps an episode; the paper calls them epochs", least=1)
    batch_size: int = flag(25, "views a step", least=1)
    lr: float = flag(2e-4, "LoRA's learning rate; 4e-4 on isic and chestx", above=0)
    fusion_lr: float = flag(5e-4, "the VtT module's learning rate; 1e-3 on isic and chestx", above=0)
    weight_decay: float = flag(0.01, "AdamW's", least=0)
    rank: int = flag(16, "LoRA's rank", least=1)
    alpha: float = flag(8.0, "LoRA's scale is alpha / sqrt(rank)", above=0)
    dropout: float = flag(0.25, "on LoRA's input", least=0, below=1)
    lora_blocks: int | None = flag(None, "adapt only this many blocks of a tower, from the top", least=1)
    # VtT
    fusion: bool = flag(True, "V-T Fusion; without it the final image feature is absorbed (Table 3)")
    dgso: bool = flag(True, "gradient projection and the stop rule (Table 3)")
    stop: bool = flag(True, "the stop rule alone (Table 6)")
    beta: float = flag(7.0, "the weight of L_VtT", least=0)
    window: int = flag(50, "the steps that the stop rule averages over; the paper's lambda", least=1)
    # Files and hardware
    activation: str | None = flag(None, "for weights with no config beside them", choices=tuple(ACTIVATIONS))
    data_root: str = flag("data", "a named data set is looked for in DATA_ROOT/<name>", path=True)
    out: str | None = flag(None, "the results' folder (default: runs/, then the settings)", path=True)
    device: str = flag("auto", "cpu, cuda, cuda:1, ...")
    scan: str = flag("auto", "the scan's backend", choices=("auto", "triton", "torch"))
    compile: bool = flag(False, "compile the step, once a run; on a GPU, with CUDA graphs")
    # Last, so that the fields above keep their positions
    tune: str = flag("vision", "the towers that get LoRA (Table 9)", choices=("vision", "text", "both"))
    class_list: str | None = flag(None, "a file with a class a line: use only those", path=True)
    _: KW_ONLY
    precision: str = flag("auto", "auto: 16 bits where the hardware has them", choices=hardware.PRECISIONS)

    def __post_init__(self) -> None:
        cli.check(self)
        if self.template.count("{}") != 1:
            raise ValueError(f"--template needs one {{}} for the class name, not {self.template!r}")
        if self.model in backbones.RESNETS and self.method != "zeroshot":
            raise ValueError(backbones.NOT_TUNABLE)


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {"lora_blocks": 3, "steps": 30, "batch_size": 5, "lr": 5e-4, "fusion_lr": 5e-4, "episodes": 2},
}


def recipe(preset: str = "paper", **flags: Any) -> dict[str, Any]:
    medical = datasets.identify(flags.get("data", Config.data)) in ("isic", "chestx")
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
            names = [f"{tower}.blocks.{i}.attn.{x}" for i in blocks for x in "qkv"]
            lora.inject(model, names, config.rank, config.alpha, config.dropout)
            if tower == "vision":
                self.frozen_blocks = blocks[0]

    def parameters(self) -> list[nn.Parameter]:
        return lora.parameters(self.model)

    def reset(self, prompts: list[str]) -> None:
        lora.reset(self.model)
        super().reset(prompts)

    def encode_text(self) -> Features:
        return (
            super().encode_text() if self.config.tune == "vision" else self.model.encode_text(self.class_ids)
        )


def vtt_loss(model: CLIP, config: Config, fusion: Callable[..., nn.Module] = vtt.Fusion) -> nn.Module:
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


def nearest_text(
    learner: Learner, auxiliary: nn.Module | None, support: Support | None, queries: Tensor
) -> Tensor:
    """Eq. 1 alone: the VtT module has no part in inference."""
    return logits(queries, learner.encode_text().final)


@dataclass(frozen=True)
class Method:
    name: str
    learner: Callable[[CLIP, Config], Learner]  # built once a run
    auxiliary: Callable[[CLIP, Config], nn.Module] | None = None  # built anew in every episode
    classifier: Callable[[Learner, nn.Module | None, Support | None, Tensor], Tensor] = nearest_text
    measure: Callable[[Learner, Tensor, Tensor], dict[str, Any]] | None = None  # more fields for the record


METHODS = {
    "vtt": Method("vtt", LoRALearner, vtt_loss),
    "lora": Method("lora", LoRALearner),
    "zeroshot": Method("zeroshot", Learner),
}


# ---- Training ----


class Step(NamedTuple):
    number: int  # from 1
    loss_ce: Tensor
    loss_vtt: Tensor | None
    cosines: Tensor | None  # Eq. 16, one a tuned tensor


def gradients(
    learner: Learner,
    auxiliary: nn.Module | None,
    batch: Support,
    parameters: list[nn.Parameter],
    half: torch.dtype | None,
    scale: Tensor,
) -> tuple[Any, ...]:
    """All of a step but the update: G_final for `parameters`, of which the learner's come first; L_ce; L_VtT;
    and the cosines. It never reads a value back, so --compile can make it a single graph."""
    config, tuned = learner.config, [p for p in learner.parameters() if p.requires_grad]
    with torch.autocast(batch.labels.device.type, half, enabled=True) if half else nullcontext():
        image, text = learner.encode_image(batch.views, layers=auxiliary is not None), learner.encode_text()
        loss_vtt = None if auxiliary is None else auxiliary(image.layers, text.layers[batch.labels])  # Eq. 14
    loss_ce = F.cross_entropy(logits(image.final, text.final), batch.labels)  # Eq. 2
    loss = loss_ce if loss_vtt is None else loss_ce + config.beta * loss_vtt  # Eq. 15, 20

    # `scale` is 1 except in float16. On both losses alike, it changes neither the cosines nor the projection.
    project, cosines = loss_vtt is not None and config.dgso, None
    g_ce = torch.autograd.grad(scale * loss_ce, tuned, retain_graph=True) if project else ()
    g = list(torch.autograd.grad(scale * loss, parameters, allow_unused=True))  # G_comb
    if project:  # the auxiliary module takes G_comb as it is
        g[: len(tuned)], cosines = dgso.project(g_ce, g[: len(tuned)])  # Eq. 16, 17
    g_final = [x if x is None else x.contiguous() for x in g]  # as a fused optimizer needs them
    return g_final, loss_ce.detach(), None if loss_vtt is None else loss_vtt.detach(), cosines


def fit(
    learner: Learner,
    auxiliary: nn.Module | None,
    support: Support | StreamedSupport,
    rng: random.Random,
    on_step: Callable[[Step], None] | None = None,
) -> int | None:
    """Tune the learner. Returns the last step that used the auxiliary loss, if the stop rule ended it."""
    config, device, optimizer = learner.config, learner.model.device, learner.optimizer()
    if auxiliary is not None:
        optimizer.add_param_group({"params": list(auxiliary.parameters()), "lr": config.fusion_lr})
    rates = [group["lr"] for group in optimizer.param_groups]
    updated = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    parameters = list(dict.fromkeys([*(p for p in learner.parameters() if p.requires_grad), *updated]))
    half, one = half_type(device, config.precision), torch.ones((), device=device)
    scaler = torch.amp.GradScaler(device.type, enabled=half == torch.float16)
    compute = compiler.compiled(gradients, device) if config.compile else gradients
    if device.type == "cpu" and not config.compile:
        cpu.speed_up(learner.model)
    rule, stop_step, losses = dgso.StopRule(config.window), None, []
    learner.model.train()

    order = episodes.batches(len(support.labels), config.batch_size, config.steps, rng).to(device)
    for step, rows in enumerate(order, 1):
        batch = support.take(rows)
        g_final, *values = compute(learner, auxiliary, batch, parameters, half, scaler.scale(one))
        for p, g in zip(parameters, g_final, strict=True):
            p.grad = g
        # The release's cosine schedule spans 8 times the steps that it takes, so the rates hardly fall.
        decay = (1 + math.cos(math.pi * (step - 1) / (8 * config.steps))) / 2
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = decay * rate + (1 - decay) * 1e-6
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

        kept = (x if x is None else x.clone() for x in values)  # a CUDA graph overwrites its outputs
        report = Step._make([step, *kept])
        if report.cosines is not None and config.stop and rule.observe(report.cosines.mean()):  # Eq. 18-20
            auxiliary, stop_step = None, step
        losses.append(report.loss_ce if report.loss_vtt is None else report.loss_ce + report.loss_vtt)
        if step % 25 == 0 or step == config.steps:  # not every step, since reading a loss stalls a GPU
            check_finite(losses)
        if on_step:
            on_step(report)

    learner.model.eval()
    return stop_step


def begin(method: Method, learner: Learner, prompts: list[str], seed: int) -> nn.Module | None:
    """Reset the learner for these classes, and return a new auxiliary loss."""
    config, model = learner.config, learner.model
    torch.manual_seed(seed)
    auxiliary = method.auxiliary(model, config).to(model.device) if method.auxiliary else None
    if auxiliary is not None and config.compile:  # a graph is tied to one module's memory: refill that one
        fresh, auxiliary = auxiliary, learner.auxiliaries.setdefault(method.name, auxiliary)
        auxiliary.load_state_dict(fresh.state_dict())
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
    config, start, episode = learner.config, time.perf_counter(), draw(dataset, learner.config, index)
    prompts = [dataset.prompt(name, config.template) for name in episode.classes]
    auxiliary = begin(method, learner, prompts, episode.seed)
    support, stop_step, rng = None, None, random.Random(episode.seed)
    if learner.parameters():
        paths = [dataset.root / path for path in episode.support]
        support = learner.support(paths, episode.support_labels, rng)
        stop_step = fit(learner, auxiliary, support, rng, on_step)
    with torch.no_grad():
        queries = learner.encode_queries([dataset.root / path for path in episode.query])
        scores = method.classifier(learner, auxiliary, support, queries)  # (queries, ways)
        labels = torch.tensor(episode.query_labels, device=queries.device)
        measured = method.measure(learner, queries, labels) if method.measure else {}
    if not scores.isfinite().all():
        raise FloatingPointError(f"episode {index}'s scores are not finite; check the weights, or lower --lr")

    return {
        "episode": index,
        "classes": episode.classes,
        "support": episode.support,
        "query": episode.query,
        "predictions": [episode.classes[label] for label in scores.argmax(1).tolist()],
        "accuracy": accuracy(scores, labels),
        "stop_step": stop_step,
        "seconds": round(time.perf_counter() - start, 3),
    } | measured


def run(config: Config, method: Method | None = None) -> dict[str, Any]:
    """Run the episodes that the results folder lacks, and return the summary. `method` replaces --method."""
    method, team = method or METHODS[config.method], TEAM.get()
    device = hardware.find_device(config.device, team.local_rank)
    scan = hardware.find_scan(device, config.scan)
    with team.leader_first():  # so that one worker downloads, and makes the folder
        dataset = datasets.load(config.data, config.data_root, config.names, config.class_list)
        dataset = dataset.for_episodes(config.ways, config.shots + config.queries)
        identity = dataset.identity() | {"model": backbones.fingerprint(config.model)}
        store = results.Results(asdict(config) | {"method": method.name}, identity, team)
        where = hardware.describe(device, config.precision)
        say(f"{method.name} with {config.model} on {where}; scan backend: {scan}; results: {store.folder}")
        if pending := store.pending():
            model = backbones.load(config.model, config.activation).to(device)

    if pending:
        dataset.check_prompts(config.template, model.tokenize)
        learner = method.learner(model, config)
        with Progress(len(store.share), config.steps, store.accuracies(store.share), device) as progress:
            for index, following in zip_longest(pending, pending[1:]):
                if following is not None and learner.parameters():  # zero-shot reads a file once a run
                    ahead = draw(dataset, config, following)
                    learner.image_loader.prefetch(
                        [dataset.root / path for path in ahead.support + ahead.query]
                    )
                record = run_episode(method, learner, dataset, index, lambda step: progress.step(step.number))
                store.append(record)
                progress.episode(record["accuracy"])
    return store.summarise(
        device, scan, hardware.find_precision(device, config.precision), data=dataset.describe()
    )


def save(
    config: Config, folder: str | Path, val: str | None = None, merge: bool = False, overwrite: bool = False
) -> dict[str, Any]:
    """No episodes: fit on all of the images, write an adapter, and return the accuracies that it printed."""
    method, job = METHODS[config.method], own.Job(config, Path(folder), val, merge, overwrite)
    learner, rng = method.learner(job.model, config), random.Random(config.seed)
    auxiliary = begin(method, learner, job.prompts, rng.getrandbits(62))

    def scores(paths: list[Path]) -> Tensor:
        return logits(learner.encode_files(paths), learner.encode_text().final)

    job.before(scores)
    fit(learner, auxiliary, job.support(learner, rng), rng, lambda step: job.status.step(step.number))
    return job.finish(scores)


@dataclass(frozen=True)
class Flags(Config):
    save: str | None = flag(None, "no episodes: fit on all the images and write an adapter here", path=True)
    val: str | None = flag(None, "with --save: held-out class folders, scored before and after", path=True)
    merge: bool = flag(False, "with --save: also write one merged checkpoint")
    overwrite: bool = flag(False, "with --save: replace an adapter that is there")


def main(argv: Sequence[str] | None = None) -> None:
    flags = cli.parse(Flags, list(PRESETS), __doc__, argv)
    with cli.plain_errors("interrupted") if "save" in flags else cli.plain_errors(), join():
        if options := own.save_options(flags):
            save(configure(**flags), **options)
        else:
            cli.answer(results.headline(run(configure(**flags))))


if __name__ == "__main__":
    main()
