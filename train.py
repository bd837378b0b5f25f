"""Few-shot episodes with VtT: tune on the support images, then classify the queries.

    python train.py --data eurosat --shots 5                    # the paper's protocol
    python train.py --data eurosat --shots 5 --method lora      # its baseline, on the same episodes
    python train.py --data demo --model siglip2 --preset quick  # minutes on a CPU

Run a command again to resume it, or with more --episodes to extend it.
"""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn

import backbones
import dgso
import episodes
import lora
import vtt
from clip import ACTIVATIONS, CLIP, Features, Prefix
from harness import cli, datasets, results
from harness.cli import flag
from harness.progress import Progress, cpu_forecast, say

TAU = 0.01  # Eq. 1's temperature, on every backbone


@dataclass(frozen=True)
class Config:
    """The defaults are the paper's recipe. `configure` adds presets and the rates that depend on the data."""

    data: str = flag(
        "demo", f"{', '.join(datasets.BENCHMARKS)}, demo, or a folder of class folders", path=True
    )
    model: str = flag("clip", f"{', '.join(backbones.MODELS)}, or a folder or safetensors file", path=True)
    method: str = flag("vtt", "lora is vtt without L_VtT", choices=("vtt", "lora", "zeroshot"))
    # Episodes
    ways: int = flag(5, "classes an episode", least=2)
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
    lora_blocks: int | None = flag(None, "adapt only this many vision blocks, from the top", least=1)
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

    def __post_init__(self) -> None:
        cli.check(self)
        if self.template.count("{}") != 1:
            raise ValueError(f"--template needs one {{}} for the class name, not {self.template!r}")


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "quick": {"lora_blocks": 3, "steps": 30, "batch_size": 5, "lr": 5e-4, "fusion_lr": 5e-4, "episodes": 2},
}


def configure(preset: str = "paper", **flags: Any) -> Config:
    medical = datasets.identify(flags.get("data", Config.data)) in ("isic", "chestx")
    rates: dict[str, Any] = {"lr": 4e-4, "fusion_lr": 1e-3} if medical else {}
    return Config(**(rates | PRESETS[preset] | flags))


def half_type(device: torch.device) -> torch.dtype | None:
    """Mixed precision is for GPUs only: bfloat16, or float16 on cards without it."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, half_type(device), enabled=half_type(device) is not None)


# ---- A method has three parts: a learner, an auxiliary loss and a classifier ----


class Support(NamedTuple):
    views: Prefix  # five an image, through the blocks that the learner leaves alone
    labels: Tensor  # (views,)


class Learner:
    """Owns what is tuned, and gives image and text features. This base tunes nothing: it is zero-shot."""

    frozen_blocks = 0  # the lowest vision blocks, which run once a view and not once a step

    def __init__(self, model: CLIP, config: Config) -> None:
        self.model, self.config = model, config
        # One at a time, so that a cached feature does not depend on the episode that first needed it.
        self.frozen_text = cache(lambda prompt: model.encode_text(model.tokenize([prompt])).layers)
        self.frozen_image = cache(lambda path: self.encode_files([path]))

    def parameters(self) -> list[nn.Parameter]:
        return []

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.config.lr, weight_decay=self.config.weight_decay)

    def reset(self, prompts: list[str]) -> None:
        """Begin an episode with these classes."""
        self.class_layers = torch.cat([self.frozen_text(prompt) for prompt in prompts])  # (ways, l, e)

    def encode_text(self) -> Features:
        """The classes' features. A learner that changes the text tower computes them here instead."""
        return Features(self.class_layers[:, -1], self.class_layers)

    def encode_image(self, images: Tensor | Prefix, layers: bool) -> Features:
        return self.model.encode_image(images, layers)

    def pixels(self, images: Sequence[Image]) -> Tensor:
        return episodes.to_tensor(images, self.model.mean, self.model.std).to(self.model.device)

    @torch.no_grad()
    def support(self, paths: Sequence[Path], labels: Sequence[int], rng: random.Random) -> Support:
        parts = []
        for path in paths:
            views = episodes.views(episodes.load_image(path, self.model.image_size), rng)
            with autocast(self.model.device):
                parts.append(self.model.prefix(self.pixels(views), self.frozen_blocks))
        views_labels = torch.tensor(labels, device=self.model.device).repeat_interleave(episodes.VIEWS)
        return Support(Prefix(*map(torch.cat, zip(*parts, strict=True))), views_labels)

    @torch.no_grad()
    def encode_files(self, paths: Sequence[Path]) -> Tensor:
        images = self.pixels([episodes.load_image(path, self.model.image_size) for path in paths])
        with autocast(self.model.device):
            return self.encode_image(images, layers=False).final

    def encode_queries(self, paths: Sequence[Path]) -> Tensor:
        if not self.parameters():  # nothing changes, so once an image serves the whole run
            return torch.cat([self.frozen_image(path) for path in paths])
        size = self.config.batch_size
        return torch.cat([self.encode_files(paths[i : i + size]) for i in range(0, len(paths), size)])


class LoRALearner(Learner):
    """LoRA on q, k and v of the vision blocks."""

    def __init__(self, model: CLIP, config: Config) -> None:
        super().__init__(model, config)
        depth = len(model.vision.blocks)
        self.frozen_blocks = max(0, depth - (config.lora_blocks or depth))
        names = [f"vision.blocks.{i}.attn.{x}" for i in range(self.frozen_blocks, depth) for x in "qkv"]
        lora.inject(model, names, config.rank, config.alpha, config.dropout)

    def parameters(self) -> list[nn.Parameter]:
        return lora.parameters(self.model)

    def reset(self, prompts: list[str]) -> None:
        super().reset(prompts)
        lora.reset(self.model)


def vtt_loss(model: CLIP, config: Config) -> nn.Module:
    def encode(ids: Tensor, embeddings: Tensor) -> Tensor:
        return model.encode_text(ids, embeddings, layers=False).final

    absorb = vtt.absorbing_prompt(config.template, model.tokenize, model.text.words, encode)
    depth = min(len(model.vision.blocks), len(model.text.blocks))
    fusion = vtt.Fusion(model.embed_dim, depth, config.scan) if config.fusion else None
    return vtt.VtT(fusion, absorb, model.embed_dim, model.text.words.embedding_dim)


def logits(image: Tensor, text: Tensor) -> Tensor:
    return F.normalize(image.float(), dim=-1) @ F.normalize(text.float(), dim=-1).T / TAU  # Eq. 1: (b, ways)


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


def fit(
    learner: Learner,
    auxiliary: nn.Module | None,
    support: Support,
    rng: random.Random,
    on_step: Callable[[Step], None] | None = None,
) -> int | None:
    """Tune the learner. Returns the last step that used the auxiliary loss, if the stop rule ended it."""
    config, device, tuned = learner.config, learner.model.device, learner.parameters()
    optimizer = learner.optimizer()
    if auxiliary is not None:
        optimizer.add_param_group({"params": list(auxiliary.parameters()), "lr": config.fusion_lr})
    rates = [group["lr"] for group in optimizer.param_groups]
    # For float16 only. Scaling both losses alike changes neither the cosines nor the projection.
    scaler = torch.amp.GradScaler(device.type, enabled=half_type(device) == torch.float16)
    rule, stop_step = dgso.StopRule(config.window), None
    learner.model.train()

    order = episodes.batches(len(support.labels), config.batch_size, config.steps, rng).to(device)
    for step, batch in enumerate(order, 1):
        views, labels = Prefix(*(x[batch] for x in support.views)), support.labels[batch]
        with autocast(device):
            image, text = learner.encode_image(views, layers=auxiliary is not None), learner.encode_text()
            loss_vtt = None if auxiliary is None else auxiliary(image.layers, text.layers[labels])  # Eq. 14
        loss_ce = F.cross_entropy(logits(image.final, text.final), labels)  # Eq. 2
        loss = loss_ce if loss_vtt is None else loss_ce + config.beta * loss_vtt  # Eq. 15, 20
        if not loss.isfinite():
            raise FloatingPointError(
                f"the loss is not finite ({loss:.3g}) at step {step}; lower --lr or --fusion-lr"
            )

        cosines = None
        if auxiliary is not None and config.dgso:
            g_ce = torch.autograd.grad(scaler.scale(loss_ce), tuned, retain_graph=True)
            scaler.scale(loss).backward()  # G_comb, which the auxiliary module takes as it is
            g_final, cosines = dgso.project(g_ce, [cast(Tensor, p.grad) for p in tuned])  # Eq. 16, 17
            for p, g in zip(tuned, g_final, strict=True):
                p.grad = g
            if config.stop and rule.update(cosines.mean().item()):  # Eq. 18-20
                auxiliary, stop_step = None, step
        else:
            scaler.scale(loss).backward()

        # The release's cosine schedule spans 8 times the steps that it takes, so the rates hardly fall.
        decay = (1 + math.cos(math.pi * (step - 1) / (8 * config.steps))) / 2
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = decay * rate + (1 - decay) * 1e-6
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if on_step:
            on_step(Step(step, loss_ce.detach(), None if loss_vtt is None else loss_vtt.detach(), cosines))

    learner.model.eval()
    return stop_step


def run_episode(
    method: Method,
    learner: Learner,
    dataset: datasets.Dataset,
    index: int,
    on_step: Callable[[Step], None] | None = None,
) -> results.Record:
    config, model, start = learner.config, learner.model, time.perf_counter()
    episode = episodes.sample(dataset.classes, config.ways, config.shots, config.queries, config.seed, index)
    torch.manual_seed(episode.seed)
    auxiliary = method.auxiliary(model, config).to(model.device) if method.auxiliary else None
    # Seeded again, so that LoRA starts and drops out alike with or without an auxiliary loss.
    torch.manual_seed(episode.seed + 1)
    learner.reset([dataset.prompt(name, config.template) for name in episode.classes])

    support, stop_step, rng = None, None, random.Random(episode.seed)
    if learner.parameters():
        paths = [dataset.root / path for path in episode.support]
        support = learner.support(paths, episode.support_labels, rng)
        stop_step = fit(learner, auxiliary, support, rng, on_step)
    with torch.no_grad():
        queries = learner.encode_queries([dataset.root / path for path in episode.query])
        scores = method.classifier(learner, auxiliary, support, queries)  # (queries, ways)
    if not scores.isfinite().all():
        raise FloatingPointError(f"episode {index}'s scores are not finite; check the weights, or lower --lr")

    predictions = scores.argmax(1).cpu()
    return {
        "episode": index,
        "classes": episode.classes,
        "support": episode.support,
        "query": episode.query,
        "predictions": [episode.classes[label] for label in predictions],
        "accuracy": 100 * int((predictions == torch.tensor(episode.query_labels)).sum()) / len(predictions),
        "stop_step": stop_step,
        "seconds": round(time.perf_counter() - start, 3),
    }


def run(config: Config, method: Method | None = None) -> dict[str, Any]:
    """Run the episodes that the results folder lacks, and return the summary. `method` replaces --method."""
    method = method or METHODS[config.method]
    device = cli.find_device(config.device)
    scan = cli.find_scan(device, config.scan)
    dataset = datasets.load(config.data, config.data_root, config.names)
    dataset = dataset.for_episodes(config.ways, config.shots + config.queries)
    identity = {
        "data": dataset.fingerprint(),
        "names": dataset.names,
        "model": backbones.fingerprint(config.model),
    }
    store = results.Results(asdict(config) | {"method": method.name}, identity)
    say(f"{method.name} with {config.model} on {device}; scan backend: {scan}; results: {store.folder}")

    if pending := store.pending():
        if device.type == "cpu":
            say(cpu_forecast(config, len(pending), dataset.size))
        model = backbones.load(config.model, config.activation).to(device)
        dataset.check_prompts(config.template, model.tokenize)
        learner = method.learner(model, config)
        with Progress(config.episodes, config.steps, store.accuracies()) as progress:
            for index in pending:
                record = run_episode(method, learner, dataset, index, lambda step: progress.step(step.number))
                store.append(record)
                progress.episode(record["accuracy"])
    return store.summarise(device, scan)


def main(argv: Sequence[str] | None = None) -> None:
    with cli.plain_errors():
        summary = run(configure(**cli.parse(Config, list(PRESETS), __doc__, argv)))
        print(results.headline(summary))


if __name__ == "__main__":
    main()
