"""`train.save`: one fit on all of the images, written first and reported afterwards."""

import hashlib
import json
import random
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import backbones
import episodes
import lora
import probe
import train
from backbones import export
from episodes import VIEWS
from harness import hardware, origin, probing, settings, survey
from harness.datasets import Dataset
from harness.hardware.speed import FastFit
from harness.progress import Progress
from harness.runner import load_model
from harness.steps import History
from harness.team import TEAM
from own_images import adapter, checkpoint, checks, groups, kept_probe, report, seen
from own_images.report import answer
from own_images.store import Store
from own_images.support import EvenSupport, StreamedSupport
from plumbing.console import say
from plumbing.files import atomic

HELD = 300  # images whose views are kept in memory; more are streamed
IDENTITY = (  # the settings whose hash a fit's state in format 1 holds, in this order
    "data model method ways shots queries seed template names steps batch_size lr fusion_lr weight_decay "
    "rank alpha dropout lora_blocks fusion dgso stop beta window activation tune"
)


@dataclass
class Job:
    """The arguments of `train.save`. Whatever can be refused is, before the model loads."""

    config: train.Config
    method: train.Method
    folder: Path
    val: str | None
    merge: bool
    overwrite: bool

    def __post_init__(self) -> None:
        config, method, folder, merge = self.config, self.method, self.folder, self.merge
        self.is_probe = method.classifier is probing.classify
        if not self.is_probe and method.classifier is not train.nearest_text:
            raise ValueError(f"predict.py classifies by Eq. 1 or the probe, so {method.name} cannot be saved")
        if method.name == "zeroshot":
            raise ValueError("--method zeroshot tunes nothing to save: use predict.py --classes")
        if TEAM.get().size > 1:
            raise ValueError("--save is one fit on one device: run it without torchrun")
        if merge and (self.is_probe or config.model == "pe-core"):
            raise ValueError("a probe changes no weights to --merge" if self.is_probe else export.NO_LAYOUT)
        may_be_ours = merge and bool(checkpoint.files_for(folder.resolve()))  # if the merge was cut short
        adapter.check_target(folder, config.model, self.overwrite or may_be_ours)
        device = hardware.find_device(config.device)
        scan = hardware.find_scan(device, config.scan)
        report.KEPT.set([])
        self.images = Store(checks.USUAL_SIZE)
        self.read_images(self.val)
        self.config = config = settings.grown(config, self.dataset.size)
        if not self.is_probe:
            config = self.find_checkpoint(device)
        self.config = config = hardware.settled(config, device)
        where = hardware.describe(device, config.precision)
        say(f"{method.name} with {config.model} on {where}; scan backend: {scan}; adapter: {folder}")
        sha256 = backbones.weights_hash(config.model)  # now, since the file may change during the fit
        self.model = load_model(config, self.dataset, device)
        if merge:
            export.their_config(self.model)  # refuses a model that transformers has no class for
        if self.model.image_size != self.images.size:
            paths, self.images = list(self.images.offsets), Store(self.model.image_size)
            for path in paths:  # from here on, no image file is needed
                self.images(path)
        if not self.is_probe:  # what predict.py will add the LoRA to
            self.plain = self.first_features(train.Learner(self.model, config))
        self.learner = method.learner(self.model, config)
        self.learner.load_image = lambda path, size: self.images(path)
        self.card = adapter.new_card(self.model, sha256, config, method.name, self.dataset.names)
        self.status = Progress(None, config, [], device)
        self.misplaced = ""

    @torch.no_grad()
    def first_features(self, learner: train.Learner) -> Tensor:
        """Of the first image and the classes, before any tuning."""
        learner.load_image = lambda path, size: self.images(path)
        if not hasattr(learner, "class_prompts"):
            learner.reset(self.dataset.prompts(self.config.template, self.dataset.classes))
        return torch.cat([learner.encode_files(self.dataset.labelled()[0][:1]), learner.encode_text().final])

    def find_checkpoint(self, device: torch.device) -> train.Config:
        """Returns the config in the precision of the fit that goes on, if one does."""
        config, dataset = self.config, self.dataset
        code = {"begin": train.begin, "fit": train.fit, "views": StreamedSupport, "words": episodes.Dataset}
        here = origin.of_command(config, self.method, dataset, device, **code)
        hashes = origin.Contents(dataset.root)(path for paths in dataset.classes.values() for path in paths)
        here = replace(here, settings=here.settings | {"device": device.type}, images=hashes)
        self.checkpoint = checkpoint.Checkpoint(self.folder.resolve(), here, config)
        self.tuned_already = self.merge and self.checkpoint.done == config.steps
        adapter.check_target(self.folder, config.model, self.overwrite or self.tuned_already)
        precision = str(self.checkpoint.origin.precision)
        hardware.check_kept(device, precision, config.precision, f"the fit in {self.checkpoint.file}")
        return replace(config, precision=precision)

    def read_images(self, val: str | None) -> None:
        self.dataset = dataset = checks.training_set(self.config)
        if self.is_probe and dataset.size > kept_probe.MAX_IMAGES:
            raise ValueError(
                f"a probe takes at most {kept_probe.MAX_IMAGES:,} images, and {dataset.root} has "
                f"{dataset.size:,}: use fewer, or --method lora"
            )
        self.held_out = checks.held_out_set(val, dataset.names, bool(self.config.class_list)) if val else None
        self.thumbnails = checks.check_images(dataset, self.images)
        if self.held_out:
            thumbnails = checks.check_images(self.held_out, self.images)
            known = checks.are_known(self.held_out, thumbnails, dataset, self.thumbnails)
            scored = checks.without_known(self.held_out, thumbnails, known, "held-out")
            self.held_out, self.val_groups, self.kind = scored
        prompts = dataset.prompts(self.config.template, dataset.classes)
        for (name, paths), prompt in zip(dataset.classes.items(), prompts, strict=True):
            answer(f"{name}: {len(paths):,} image(s), {prompt!r}")
        copied, subjects = groups.of_copies(self.thumbnails), groups.subjects(dataset)
        checks.note_copies(dataset, copied)
        self.groups = groups.joined(copied, subjects)
        self.seen = seen.describe(self.thumbnails, dataset.labelled()[1], subjects, copied)

    def run(self) -> dict[str, Any]:
        rng = random.Random(self.config.seed)
        auxiliary = train.begin(self.method, self.learner, self.card.prompts, rng.getrandbits(62))
        with self.status:
            figures = self.fit_probe() if self.is_probe else self.tune(auxiliary, rng)
        with atomic(self.folder / adapter.REPORT, room=self.folder.resolve().parent) as partial:
            partial.write_text("\n".join(report.KEPT.get()) + "\n", "utf-8", "backslashreplace")
        survey.remember_logs()
        if self.merge:
            adapter.write_merged(self.folder, self.model)
        if not self.is_probe:
            self.checkpoint.file.unlink(missing_ok=True)
        if self.misplaced:
            raise OSError(self.misplaced)
        return figures

    @torch.no_grad()
    def each_batch(self, dataset: Dataset, use: Callable[[Tensor], Tensor]) -> Tensor:
        """`use` of the images' features."""
        paths, size, found = dataset.labelled()[0], min(self.config.batch_size, 8), []
        for i in range(0, len(paths), size):
            self.status.show(f"encoding {dataset.root.name}: {i:,}/{len(paths):,}")
            found.append(use(self.learner.encode_files(paths[i : i + size])).cpu())
        return torch.cat(found)

    def write(self, files: Callable[[Path], None]) -> None:
        """Into --save's folder, or else beside it, or else among the temporary files."""

        def write_at(folder: Path) -> None:
            with atomic(folder.resolve(), replace=True, rescue=False) as partial:
                adapter.write_shapes(partial, self.model)
                seen.write(partial, self.seen)
                files(partial)
            self.folder = folder
            self.status.note(f"wrote {folder}")

        try:
            adapter.check_target(self.folder, self.config.model, self.overwrite)  # time has passed
            write_at(self.folder)
        except (OSError, ValueError) as error:
            for parent in (self.folder.resolve().parent, None):
                spare = None
                with suppress(OSError):
                    write_at(spare := Path(tempfile.mkdtemp(prefix=f"{self.folder.name}-", dir=parent)))
                    self.misplaced = f"the classifier is in {spare} instead, because {error}"
                    return
                if spare:
                    shutil.rmtree(spare, ignore_errors=True)
            raise

    def show_held_out(self, logits: Tensor, untuned: Tensor | None, change: str) -> dict[str, Any]:
        assert self.held_out
        figures = report.show(self.kind, self.held_out, logits, untuned, change, self.val_groups)
        return {f"val_{key}": value for key, value in figures.items()}

    # ---- The probe ----

    def fit_probe(self) -> dict[str, Any]:
        dataset, change = self.dataset, ", zero-shot -> probe"
        x = self.each_batch(dataset, lambda parts: parts)
        labels = torch.tensor(dataset.labelled()[1])
        text = self.learner.encode_text().final.cpu()
        kept, scores, held = kept_probe.fit(x, labels, text, self.groups, self.config.seed)
        self.write(partial(kept_probe.write, kept=kept, card=self.card))

        def both(parts: Tensor) -> Tensor:  # (images, 2, classes): the probe's logits, and zero-shot's
            return torch.stack([kept.logits(parts.cpu()), probe.prior(parts.cpu(), kept.fitted.text)], 1)

        figures = {"train_accuracy": report.accuracy(dataset, kept.logits(x))}
        if self.held_out:
            logits, untuned = self.each_batch(self.held_out, both).unbind(1)
            figures |= self.show_held_out(logits, untuned, change)
        if held.any():
            scored = checks.keep(dataset, held.tolist())
            logits, untuned = kept.factor * scores[held], both(x[held])[:, 1]
            found = report.show(
                "cross-validated", scored, logits, untuned, change, self.groups[held], kept_probe.INFLATION
            )
            figures |= {f"cv_{key}": value for key, value in found.items()}
        if few := [name for i, name in enumerate(dataset.classes) if not held[labels == i].any()]:
            answer(f"these classes have one group of images each, so they are not scored: {', '.join(few)}")
        if not held.any():
            answer("so there is no estimate of the accuracy, and the probabilities are not calibrated")
        return figures

    # ---- Tuning ----

    @torch.no_grad()
    def logits(self, dataset: Dataset) -> Tensor:
        text = self.learner.encode_text().final
        return train.finite(self.each_batch(dataset, lambda image: train.logits(image, text)))

    def support(self, rng: random.Random) -> train.Support:
        paths, labels = self.dataset.labelled()
        if (seen := self.config.steps * self.config.batch_size) < VIEWS * len(paths):
            say(f"the steps see only {seen:,} of the {VIEWS * len(paths):,} views: raise --steps")
        if len(paths) > HELD:
            return StreamedSupport(self.learner, paths, labels, rng)
        self.status.show(f"preparing {VIEWS * len(paths):,} views", keep=True)
        return EvenSupport(self.learner, paths, labels, rng)

    def identity(self, auxiliary: torch.nn.Module | None) -> str:
        flags = {name: getattr(self.config, name) for name in IDENTITY.split()}
        described = [flags, asdict(self.card), self.dataset.classes, self.model.device.type, auxiliary]
        identity = hashlib.sha256(json.dumps(described, default=str).encode())
        identity.update(torch.stack(self.thumbnails).numpy().tobytes())
        return identity.hexdigest()

    def tune(self, auxiliary: Any, rng: random.Random) -> dict[str, Any]:
        tuned = self.learner.parameters()
        if not tuned or set(tuned) != set(lora.parameters(self.model)):
            raise ValueError(f"an adapter holds LoRA alone, so what {self.method.name} tunes cannot be saved")
        ours = self.first_features(self.learner)
        if ours.shape != self.plain.shape or (ours - self.plain).norm() > 0.03 * ours.norm():
            raise ValueError(
                f"{self.method.name} changes the features by more than LoRA, so it cannot be saved"
            )
        untuned = self.logits(self.held_out) if self.held_out else None
        state = self.checkpoint
        state.adopt(self.identity(auxiliary))
        if accepted := state.notes["accepted"]:
            self.card.training["accepted"] = accepted
        history = History(self.status)

        def on_step(number: int, step: train.Step) -> None:
            history.add(number, step)
            state.add(step)

        with tempfile.TemporaryFile(dir=self.folder.resolve().parent) as room:  # held free for the adapter
            room.write(bytes(sum(p.nbytes for p in tuned) + 2**20))
            room.flush()
            fit = FastFit(train.fit, train.gradients)
            resume = partial(state.resume, auxiliary)
            fit(self.learner, auxiliary, self.support(rng), on_step=on_step, resume=resume)
        first_image = checks.keep(self.dataset, [i == 0 for i in range(self.dataset.size)])
        self.logits(first_image)  # so that a fit which diverged is never written
        if self.merge:  # so that the same command finishes a merge that is cut short
            state.write()
        if not (self.tuned_already and adapter.is_written(self.folder, self.model)):
            self.write(partial(adapter.write, model=self.model, config=self.config, card=self.card))

        figures = {}
        if self.held_out:
            figures = self.show_held_out(self.logits(self.held_out), untuned, ", before -> after tuning")
        else:
            answer("there is no estimate of the accuracy on new images: use --val, here or in predict.py")
        logits = self.logits(self.dataset)
        report.warn_of_lost_classes("training", self.dataset, logits)
        accuracy = report.accuracy(self.dataset, logits)
        answer(f"accuracy on the training images: {accuracy:.2f}% of {self.dataset.size:,}")
        return figures | {"train_accuracy": accuracy}
