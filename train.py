"""Few-shot episodes with VtT: tune on the support images, then classify the queries.

    python train.py --data eurosat --shots 5                    # the paper's protocol
    python train.py --data eurosat --shots 5 --method lora      # its baseline, on the same episodes
    python train.py --shots 1 --preset fast --episodes 1        # our short recipe, for a CPU
    torchrun --nproc-per-node 8 train.py --data eurosat         # the episodes shared over 8 GPUs
    python train.py --data my_images --save my_adapter          # no episodes: a classifier for predict.py

Run a command again to resume it, or with more --episodes to extend it.

VtT tunes CLIP's image encoder with LoRA, and adds a loss that teaches it to "think like the text encoder".
Eq. 1, 2 and 15 are here, Eq. 5-14 in vtt.py and Eq. 16-20 in dgso.py. Eq. 3 and 4 are analysis, not method.
Read from the top: the recipe, one step (`gradients`), the loop (`fit`) and an episode (`run_episode`).
Only the last section needs more than the six files that are imported here.

    episode     one task: `ways` classes, with `shots` support images each to tune on, and queries to classify
    tower       one of CLIP's two encoders, vision or text: a stack of blocks
    learner     CLIP with LoRA in it: what is tuned, and what gives the image and text features f and t
    auxiliary   the VtT module, whose output is L_VtT; None for plain LoRA
    view        a support image as it is, or one of four augmentations that are drawn once per episode
    b, l, e     views in a batch, layers of a tower, and the embedding that the towers share
"""

import inspect
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn

import dgso
import episodes
import lora
import vtt
from clip import CLIP, Features, Prefix
from ssm_scan import choose_backend

TAU = 0.01  # Eq. 1's temperature, on every backbone
LOSS_SCALE = 2.0**12  # the first loss scale in float16. At PyTorch's own 2^16, CLIP's gradients can overflow.
HALF_TYPES = {"auto": None, "float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}
T = TypeVar("T")


# ---- The recipe ----


def flag(default: T, help: str, **rules: Any) -> T:
    """A field of `Config`, with its text for --help."""
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True, kw_only=True)
class Config:
    """Each field is a flag. The defaults are the paper's or, where it is silent, the authors' code's."""

    # Episodes
    ways: int = flag(5, "classes per episode")
    shots: int = flag(5, "support images per class")
    queries: int = flag(15, "query images per class")
    episodes: int = flag(800, "episodes to average over")
    seed: int = flag(0, "with its index, all that an episode depends on")
    template: str = flag("a photo of a {}.", "the prompt; {} stands for the class")
    # Tuning
    steps: int = flag(250, "optimizer steps: the paper's epochs, as the authors' code counts them")
    batch_size: int = flag(25, "views per step")
    lr: float = flag(2e-4, "LoRA's learning rate; 4e-4 on isic and chestx")
    fusion_lr: float = flag(5e-4, "the VtT module's; 1e-3 on isic and chestx")
    weight_decay: float = flag(0.01, "AdamW's")
    tune: str = flag("vision", "the towers that get LoRA (Table 9)", choices=("vision", "text", "both"))
    rank: int = flag(16, "LoRA's rank")
    alpha: float = flag(8.0, "LoRA's scale is alpha / sqrt(rank)")
    dropout: float = flag(0.25, "on LoRA's input")
    lora_blocks: int | None = flag(None, "adapt only this many blocks of a tower, from the top")
    # VtT
    beta: float = flag(7.0, "the weight of L_VtT")
    window: int = flag(50, "lambda: the steps that the stop rule averages over")
    fusion: bool = flag(True, "V-T Fusion; without it the final image feature is absorbed (Table 3)")
    dgso: bool = flag(True, "gradient projection and the stop rule (Table 3)")
    stop: bool = flag(True, "without it, gradients are projected but L_VtT never stops (Table 6)")
    # Arithmetic
    precision: str = flag("auto", "auto: float32, but the commands take 16 bits where the hardware has them")
    scan: str = flag("auto", "the scan's backend", choices=("auto", "triton", "torch"))
    # Only the commands read the rest
    grow_steps: bool = flag(False, "multiply --steps by the square root of (support images / 5)")
    method: str = flag("vtt", "lora: vtt without L_VtT; probe: ours, with no tuning")
    data: str = flag("demo", "a folder of class folders, or a data set's name")
    data_root: str = flag("data", "a named data set is looked for in DATA_ROOT/<name>")
    names: str | None = flag(None, "a file of folder,name lines: the words for each class")
    class_list: str | None = flag(None, "a file with one class per line: use only those")
    per_class: int | None = flag(None, "use only this many images of each class, drawn by --seed")
    model: str = flag("clip", "a folder, a safetensors file, or a model's name")
    activation: str | None = flag(None, "for weights with no config beside them")
    device: str = flag("auto", "cpu, cuda, cuda:1, mps, ...")
    compile: bool = flag(False, "compile the step, once per run; on a GPU, with CUDA graphs")
    out: str | None = flag(None, "the results' folder (default: runs/, then the settings)")
    accept_changes: bool = flag(False, "go on with stored work whose code or images changed harmlessly")
    shard: str | None = flag(None, "i/N, with i from 0: run only the episodes whose index is i modulo N")
    curves: bool = flag(False, "record each step's losses, mean cosine and share of projected tensors")


MEDICAL = {"lr": 4e-4, "fusion_lr": 1e-3}  # the recipe's rates on ISIC and ChestX
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "fast": {"steps": 60, "batch_size": 10, "lr": 4e-4, "fusion_lr": 1e-3, "window": 25},  # ours, as is quick
    "quick": {"lora_blocks": 3, "steps": 30, "batch_size": 5, "lr": 5e-4, "fusion_lr": 5e-4, "episodes": 2},
}


# ---- The step, the loop and the episode ----


class Step(NamedTuple):
    loss_ce: Tensor
    loss_vtt: Tensor | None = None
    cosines: Tensor | None = None  # Eq. 16, one per LoRA tensor


def logits(image: Tensor, text: Tensor) -> Tensor:
    return F.normalize(image.float(), dim=-1) @ F.normalize(text.float(), dim=-1).T / TAU  # Eq. 1: (b, ways)


def gradients(
    learner: "Learner",
    auxiliary: nn.Module | None,
    batch: tuple[Prefix, Tensor],  # views, as they enter the first tuned block, and their labels
    theta: list[nn.Parameter],  # LoRA's tensors
    phi: list[nn.Parameter],  # the VtT module's
    scale: Tensor,  # 1, except in float16. One scale on both losses changes no cosine and no projection.
) -> tuple[list[Tensor], Step]:
    """One step, up to the update: the gradient to apply (G_final) for each tensor of theta + phi."""
    views, labels = batch
    with learner.autocast():
        image = learner.encode_image(views, layers=auxiliary is not None)  # f^1 ... f^l: (b, l, e)
        text = learner.encode_text()  # t^1 ... t^l of each class: (ways, l, e)
        if auxiliary is not None:
            loss_vtt = auxiliary_loss(auxiliary, image.layers, text.layers[labels], labels)  # vtt.VtT.forward
    loss_ce = F.cross_entropy(logits(image.final, text.final), labels)  # Eq. 1, 2

    if auxiliary is None:  # plain LoRA, or Eq. 20 after the stop
        return grad(scale * loss_ce, theta + phi), Step(loss_ce.detach())

    loss_comb = loss_ce + learner.config.beta * loss_vtt  # Eq. 15
    if not learner.config.dgso:
        return grad(scale * loss_comb, theta + phi), Step(loss_ce.detach(), loss_vtt.detach())

    g_ce = grad(scale * loss_ce, theta, retain_graph=True)
    g_comb = grad(scale * loss_comb, theta + phi)
    g_final, cosines = dgso.project(g_ce, g_comb[: len(theta)])  # Eq. 16, 17, for each tensor on its own
    g_final += g_comb[len(theta) :]  # L_ce does not reach the VtT module, so nothing there can conflict
    return g_final, Step(loss_ce.detach(), loss_vtt.detach(), cosines)


def fit(
    learner: "Learner",
    auxiliary: nn.Module | None,
    support: "Support",
    on_step: Callable[[int, Step], None] | None = None,  # called after each update, with its number from 1
    compute: Callable[..., tuple[list[Tensor], Step]] = gradients,  # --compile passes it compiled
    resume: Callable[..., int] | None = None,  # --save passes what restores a killed fit
) -> int | None:
    """Tune the learner. Returns the last step that used L_VtT, if the stop rule ended it."""
    config = learner.config
    device = learner.model.device
    theta = [p for p in learner.parameters() if p.requires_grad]
    phi = [] if auxiliary is None else [p for p in auxiliary.parameters() if p.requires_grad]
    optimizer = learner.optimizer()  # AdamW on theta
    optimizer.add_param_group({"params": phi, "lr": config.fusion_lr})
    # As in the authors' release, the cosine spans 8 times the steps taken, so the rates hardly fall.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8 * config.steps, eta_min=1e-6)
    scaler = torch.amp.GradScaler(device.type, LOSS_SCALE, enabled=learner.half == torch.float16)
    rule = dgso.StopRule(config.window)
    done = resume(theta + phi, optimizer, schedule, scaler, rule) if resume else 0
    stop_step = None

    learner.model.train()
    for number, batch in enumerate(support.batches(skip=done), done + 1):
        if rule.stopped:
            auxiliary = None  # Eq. 20: from here on, L_ce alone
        while True:  # once, unless float16 overflows: then again, at half the scale
            scale = scaler.scale(torch.ones((), device=device))  # the loss scale: 1 outside float16
            g_final, step = compute(learner, auxiliary, batch, theta, phi, scale)
            for parameter, gradient in zip(theta + phi, g_final, strict=True):
                parameter.grad = gradient
            scaler.step(optimizer)  # divides the scale out, then optimizer.step()
            scaler.update()
            optimizer.zero_grad()
            if not overflowed(scaler, scale):
                break
        schedule.step()
        if config.stop and step.cosines is not None:
            C = step.cosines.mean()  # over all LoRA tensors
            if rule.observe(C):  # Eq. 18, 19: C is negative on average over up to `window` steps
                stop_step = number
        if on_step:
            on_step(number, step)
    learner.model.eval()
    return stop_step


def begin(method: "Method", learner: "Learner", prompts: list[str], seed: int) -> nn.Module | None:
    """Reset LoRA for these classes, and return a new VtT module."""
    torch.manual_seed(seed)
    model = learner.model
    auxiliary = method.auxiliary(model, learner.config).to(model.device) if method.auxiliary else None
    torch.manual_seed(seed + 1)  # so that LoRA starts and drops out alike with or without VtT
    learner.reset(prompts)
    return auxiliary


def run_episode(
    method: "Method",
    learner: "Learner",
    dataset: episodes.Dataset,
    index: int,
    fit: Callable[..., int | None] = fit,  # the commands pass this same `fit`, with progress and speed added
) -> dict[str, Any]:
    """Tune on episode `index`'s support images, and classify its queries. Returns the episode's record."""
    config = learner.config
    episode = dataset.episode(config.ways, config.shots, config.queries, config.seed, index)
    auxiliary = begin(method, learner, dataset.prompts(config.template, episode.classes), episode.seed)
    rng = random.Random(episode.seed)
    support = Support(learner, dataset.paths(episode.support), episode.support_labels, rng)
    stop_step = fit(learner, auxiliary, support) if learner.parameters() else None

    with torch.no_grad():
        queries = learner.encode_queries(dataset.paths(episode.query))  # (queries, e)
        labels = torch.tensor(episode.query_labels, device=queries.device)
        scores = classify(method, learner, auxiliary, support, queries, episode.seed)  # (queries, ways)
        record = {
            "episode": index,
            "classes": episode.classes,
            "support": episode.support,
            "query": episode.query,
            "predictions": [episode.classes[label] for label in scores.argmax(1).tolist()],
            "accuracy": accuracy(scores, labels),
            "stop_step": stop_step,
        }
        measured = method.measure(learner, queries, labels) if method.measure else {}
        if learner.parameters():  # did the fit work?
            fitted = nearest_text(learner, auxiliary, support, learner.encode_queries(support.paths))
            record["support_accuracy"] = accuracy(fitted, support.image_labels)
    return record | measured


def classify(
    method: "Method", learner: "Learner", auxiliary: Any, support: "Support", queries: Tensor, seed: int
) -> Tensor:
    """The queries stand class by class, so the classifier gets them shuffled. The scores are put back."""
    order = torch.randperm(len(queries), generator=torch.Generator().manual_seed(seed))
    scores = method.classifier(learner, auxiliary, support, queries[order])
    return finite(scores)[order.argsort()]


# ---- A method has three parts: a learner, an auxiliary loss and a classifier ----


class Learner:
    """Owns what is tuned, and gives image and text features. This base tunes nothing: it is zero-shot."""

    frozen_blocks = 0  # the lowest vision blocks, which run once per view and not once per step

    def __init__(self, model: CLIP, config: Config, features: Callable[..., Tensor] | None = None) -> None:
        self.model = model
        self.config = config
        self.features = features  # optional: (model, pixels) to what a classifier gets in f's place
        self.half = HALF_TYPES[config.precision]  # the 16-bit type that the towers compute in, if any
        self.load_image: Callable[[Path, int], Image] = episodes.load_image
        # One at a time, so that a cached feature does not depend on the episode that first needed it.
        self.frozen_text = cache(lambda prompt: model.encode_text(model.tokenize([prompt])).layers)
        self.frozen_image = cache(lambda path: self.encode_files([path]))

    def parameters(self) -> list[nn.Parameter]:
        return []

    def optimizer(self) -> torch.optim.Optimizer:
        config = self.config
        fused = self.model.device.type in ("cpu", "cuda")
        return torch.optim.AdamW(self.parameters(), config.lr, weight_decay=config.weight_decay, fused=fused)

    @torch.no_grad()
    def reset(self, prompts: list[str]) -> None:
        """Begin an episode with these classes."""
        self.class_prompts = prompts
        self.class_ids = self.model.tokenize(prompts)
        self.class_layers = torch.cat([self.frozen_text(prompt) for prompt in prompts])  # (ways, l, e)

    def encode_text(self) -> Features:
        return Features(self.class_layers[:, -1], self.class_layers)

    def encode_image(self, images: Tensor | Prefix, layers: bool = True) -> Features:
        return self.model.encode_image(images, layers)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.model.device.type, self.half) if self.half else nullcontext()

    def pixels(self, images: Sequence[Image]) -> Tensor:
        return episodes.to_tensor(images, self.model.mean, self.model.std, self.model.device)

    @torch.no_grad()
    def encode_files(self, paths: Sequence[Path]) -> Tensor:
        """f for one batch of images, as they are."""
        pixels = self.pixels([self.load_image(path, self.model.image_size) for path in paths])
        with self.autocast():
            if self.features:
                return self.features(self.model, pixels)
            return self.encode_image(pixels, layers=False).final.float()

    def encode_queries(self, paths: Sequence[Path]) -> Tensor:
        if not self.parameters():  # nothing changes, so once per image serves the whole run
            return torch.cat([self.frozen_image(path) for path in paths])
        size = self.config.batch_size
        return torch.cat([self.encode_files(paths[i : i + size]) for i in range(0, len(paths), size)])


class LoRALearner(Learner):
    """LoRA on q, k and v of the vision blocks, the text blocks or both."""

    def __init__(self, model: CLIP, config: Config) -> None:
        super().__init__(model, config)
        self.frozen_blocks = len(model.vision.blocks)
        towers = ["vision", "text"] if config.tune == "both" else [config.tune]
        for tower in towers:
            # An experiment on Eq. 3 puts an identity in a block's place, which has no attention to adapt.
            blocks = [i for i, block in enumerate(getattr(model, tower).blocks) if hasattr(block, "attn")]
            if config.lora_blocks:
                blocks = blocks[-config.lora_blocks :]
            names = [f"{tower}.blocks.{i}.attn.{layer}" for i in blocks for layer in "qkv"]
            lora.inject(model, names, config.rank, config.alpha, config.dropout)
            if tower == "vision":
                self.frozen_blocks = blocks[0]

    def parameters(self) -> list[nn.Parameter]:
        return lora.parameters(self.model)

    def reset(self, prompts: list[str]) -> None:
        lora.reset(self.model)
        super().reset(prompts)

    def encode_text(self) -> Features:
        if self.config.tune == "vision":
            return super().encode_text()  # computed once, since the text tower is frozen
        return self.model.encode_text(self.class_ids)


class Support:
    """An episode's support images. Their views are made when first used, which zero-shot never does."""

    def __init__(self, learner: Learner, paths: list[Path], labels: list[int], rng: random.Random) -> None:
        self.learner = learner
        self.paths = paths
        self.rng = rng
        self.image_labels = torch.tensor(labels, device=learner.model.device)  # one per path
        self.labels = self.image_labels.repeat_interleave(episodes.VIEWS)  # one per view

    @cached_property
    def views(self) -> Prefix:
        """Five per image, kept as they enter the first tuned block: by default, just embedded."""
        images = (self.learner.load_image(path, self.learner.model.image_size) for path in self.paths)
        parts = [self.through_frozen_blocks(episodes.views(image, self.rng)) for image in images]
        return Prefix(torch.cat([x.hidden for x in parts]), torch.cat([x.layers for x in parts]))

    @torch.no_grad()
    def through_frozen_blocks(self, views: Sequence[Image]) -> Prefix:
        learner = self.learner
        with learner.autocast():
            return learner.model.prefix(learner.pixels(views), learner.frozen_blocks)

    def order(self) -> Tensor:
        """Which views each step takes: (steps, b). They are reshuffled in every pass."""
        config = self.learner.config
        return episodes.batches(len(self.labels), config.batch_size, config.steps, self.rng)

    def batches(self, skip: int = 0) -> Iterator[tuple[Prefix, Tensor]]:
        """Views and labels for each step."""
        hidden, layers = self.views  # first, since the views and the order draw from one generator
        for rows in self.order()[skip:].to(self.labels.device):
            yield Prefix(hidden[rows], layers[rows]), self.labels[rows]


def vtt_loss(model: CLIP, config: Config, fusion: Callable[..., nn.Module] = vtt.Fusion) -> nn.Module:
    """A new VtT module for this model. Calling it gives L_VtT."""

    def encode(ids: Tensor, embeddings: Tensor) -> Tensor:
        return model.encode_text(ids, embeddings, layers=False).final

    absorb = vtt.absorbing_prompt(config.template, model.tokenize, model.text.words, encode)
    depth = min(len(model.vision.blocks), len(model.text.blocks))
    scan = choose_backend(model.device, config.scan)
    fuse = fusion(model.embed_dim, depth, scan) if config.fusion else None
    return vtt.VtT(fuse, absorb, model.embed_dim, model.text.words.embedding_dim)


def nearest_text(learner: Learner, auxiliary: nn.Module | None, support: Support, queries: Tensor) -> Tensor:
    """Eq. 1 alone: the VtT module and the support are there for other classifiers."""
    return logits(queries, learner.encode_text().final)


@dataclass(frozen=True)
class Method:
    name: str
    learner: Callable[[CLIP, Config], Learner]  # built once per run
    auxiliary: Callable[[CLIP, Config], nn.Module] | None = None  # built anew in every episode
    classifier: Callable[[Learner, nn.Module | None, Support, Tensor], Tensor] = nearest_text
    measure: Callable[[Learner, Tensor, Tensor], dict[str, Any]] | None = None  # more fields for the record


METHODS = {
    "vtt": Method("vtt", LoRALearner, vtt_loss),
    "lora": Method("lora", LoRALearner),
    "zeroshot": Method("zeroshot", Learner),
}


# ---- Small helpers ----


def accuracy(scores: Tensor, labels: Tensor) -> float:
    return 100 * int((scores.argmax(1) == labels).sum()) / len(labels)


def finite(scores: Tensor) -> Tensor:
    if not scores.isfinite().all():
        raise FloatingPointError("the scores are not finite; check the weights, or if tuning, lower --lr")
    return scores


def grad(loss: Tensor, tensors: list[nn.Parameter], retain_graph: bool = False) -> list[Any]:
    """None for a tensor that `loss` does not depend on. The optimizer then leaves it alone."""
    found = torch.autograd.grad(loss, tensors, retain_graph=retain_graph, allow_unused=True)
    return [g if g is None else g.contiguous() for g in found]  # fused AdamW misreads any other layout


def auxiliary_loss(auxiliary: nn.Module, image: Tensor, text: Tensor, labels: Tensor) -> Tensor:
    if "labels" in inspect.signature(auxiliary.forward).parameters:  # VtT does not ask for them; yours may
        return auxiliary(image, text, labels=labels)
    return auxiliary(image, text)


def overflowed(scaler: torch.amp.GradScaler, scale: Tensor) -> bool:
    """Whether `scaler` has just skipped an update that was computed at `scale`, and halved its own."""
    if not scaler.is_enabled():
        return False
    if scaler.get_scale() < 2**-12:
        raise FloatingPointError(
            "the gradients are not finite in float16 at any scale; lower --lr, or pass --precision float32"
        )
    return scaler.get_scale() < float(scale)


# ---- Commands. These add harness/: downloads, checks, result files, resuming, speed and several GPUs ----


def recipe(preset: str = "paper", **flags: Any) -> dict[str, Any]:
    """The rates for the data, under the preset, under `flags`."""
    from harness import settings

    rates = MEDICAL if settings.is_medical(flags.get("data", Config.data)) else {}
    grow = {"grow_steps": preset == "fast" and "steps" not in flags}
    return rates | PRESETS[preset] | grow | flags


def configure(preset: str = "paper", **flags: Any) -> Config:
    """A `Config` from the recipe, checked as the command line is."""
    from harness import settings

    return settings.checked(Config(**recipe(preset, **flags)))


def find_method(name: str) -> Method:
    """One of METHODS, or the probe, which is not the paper's."""
    from harness import probing

    def probe_learner(model: CLIP, config: Config) -> Learner:
        return Learner(model, config, probing.paged_parts(model))

    if name == "probe":
        return Method(name, probe_learner, None, probing.classify)
    return METHODS[name]


def run(
    config: Config, method: Method | None = None, on_step: Callable[[Any], None] | None = None, first: int = 0
) -> dict[str, Any]:
    """Run the episodes that the results folder lacks, from index `first`, and return the summary.

    `method` replaces --method. `on_step` gets a `harness.steps.Moment` after each update.
    """
    from harness import runner, settings
    from harness.hardware.speed import FastFit

    config = settings.checked(config)
    method = method or find_method(config.method)
    with runner.start(config, method, first, episode=run_episode, prompts=episodes.Dataset) as job:
        fast_fit = FastFit(job.watched(fit, classify, on_step), gradients)
        for index in job.pending():
            job.record(run_episode(method, job.learner, job.dataset, index, fast_fit))
        return job.summary()


def save(
    config: Config,
    folder: str | Path,
    val: str | None = None,
    merge: bool = False,
    overwrite: bool = False,
    method: Method | None = None,
) -> dict[str, Any]:
    """Not the paper's: fit on all of the images, write a classifier, and return the report's figures."""
    from harness import hardware, settings
    from own_images.fitting import Job

    config = settings.checked(config)
    method = method or find_method(config.method)
    with hardware.own_random_state_and_gradients(config.device):
        return Job(config, method, Path(folder).expanduser(), val, merge, overwrite).run()


@dataclass(frozen=True, kw_only=True)
class Flags(Config):
    save: str | None = flag(None, "no episodes: fit on all the images and write the classifier here")
    val: str | None = flag(None, "with --save: held-out class folders, scored before and after")
    merge: bool = flag(False, "with --save: also write one merged checkpoint")
    overwrite: bool = flag(False, "with --save: replace a classifier that is there")


def main(argv: Sequence[str] | None = None) -> None:
    from harness import cli, hardware, results, team

    flags = cli.parse(Flags, list(PRESETS), __doc__, argv)
    hardware.keep_freed_memory()
    with cli.plain_errors(), team.join():
        if options := cli.take_save_options(flags):
            save(configure(**flags), **options)
        else:
            cli.answer(results.headline(run(configure(**flags))))


if __name__ == "__main__":
    sys.modules["train"] = sys.modules[__name__]  # so that own_images/ imports this module, not a second one
    main()
