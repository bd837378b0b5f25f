"""What surrounds a run's loop over episodes: workers, reading ahead, progress and records."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import backbones
import episodes
from clip import CLIP
from harness import datasets, hardware, origin, results, settings, survey
from harness.datasets import images
from harness.progress import Progress
from harness.results import Record, Stored
from harness.resuming import Claim
from harness.steps import History, Moment, aside
from harness.team import TEAM
from plumbing.console import say
from plumbing.files import append_line, atomic, locked, write_json

if TYPE_CHECKING:
    from train import Config

SHARED = "every node needs the same data and model, and an --out on a disk that all share"


def load_model(config: "Config", dataset: datasets.Dataset, device: torch.device) -> CLIP:
    model = backbones.load(config.model, config.activation).to(device)
    prompts = dataset.prompts(config.template, dataset.classes)
    datasets.check_prompts(dict(zip(dataset.classes, prompts, strict=True)), model.tokenize)
    return model


def new_learner(method: Any, model: CLIP, config: "Config") -> Any:
    """Unless it has a way of its own to read images, it gets one that knows boxes and arrays too."""
    learner = method.learner(model, config)
    if learner.load_image is episodes.load_image:
        learner.load_image = images.Loader()
    return learner


def describe(config: "Config", method: str) -> str:
    steps = 0 if {config.method, method} & {"zeroshot", "probe"} else config.steps
    counts = {"way": config.ways, "shot": config.shots, "step": steps, "episode": config.episodes}
    sizes = ", ".join(f"{count:,} {word}{'s' * (count != 1)}" for word, count in counts.items())
    return f"{method} with {config.model}: {sizes}"


class Run:
    """One worker's part in a run: every so-many-th episode, unless it is in any of the folder's files."""

    def __init__(
        self, config: "Config", method: Any, first: int, code: dict[str, Any], stack: ExitStack
    ) -> None:
        self.config = config = settings.grown(config, config.ways * config.shots)
        self.method = method
        self.stack = stack
        team = TEAM.get()
        self.device = hardware.find_device(config.device, team.local_rank)
        say(describe(config, method.name))
        self.scan = hardware.find_scan(self.device, config.scan)
        shard, shards = map(int, (config.shard or "0/1").split("/"))
        worker = shard + shards * team.rank
        self.wanted = range(first, first + config.episodes)
        self.share = [index for index in self.wanted if index % (shards * team.size) == worker]
        with team.leader_first():  # so that one worker downloads, and makes the folder
            self.dataset = datasets.named_by(config).for_episodes(config.ways, config.shots + config.queries)
            here = origin.of_command(config, method, self.dataset, self.device, **code)
            self.claim = Claim(config, self.dataset, here)
            self.open_folder(f"-{worker}" if worker else "", leads=team.rank == 0)
            self.todo = [index for index in self.share if index not in self.stored.records]
            mine = [index for index in self.wanted if index % shards == shard]
            self.ran = not self.stored.records.keys() >= set(mine)
            if self.todo:
                self.prepare()
            elif not self.ran:
                say(f"nothing is left to run: {self.folder} holds these results")

    def open_folder(self, suffix: str, leads: bool) -> None:
        self.folder = folder = Path(self.config.out) if self.config.out else self.claim.default_folder()
        if not leads and not results.is_used(folder):
            raise ValueError(f"worker {TEAM.get().rank} does not see worker 0's run in {folder}: {SHARED}")
        self.stack.enter_context(locked(folder / f".lock{suffix}"))
        self.file = folder / f"episodes{suffix}.jsonl"
        self.stored = self.claim.settle(folder, leads)
        self.precision = str(self.stored.origin.precision)
        for stray in sorted(set(folder.glob("episodes*.jsonl")) - set(results.record_files(folder))):
            say(f"{stray} is no part of the run, and is not read")

    def prepare(self) -> None:
        config = self.config
        hardware.check_kept(self.device, self.precision, config.precision, f"the run in {self.folder}")
        where = hardware.describe(self.device, self.precision)
        say(f"running on {where}; scan backend: {self.scan}; results: {self.folder}")
        model = load_model(config, self.dataset, self.device)
        self.learner = new_learner(self.method, model, replace(config, precision=self.precision))

    def hashes(self, paths: list[str]) -> str:
        """Of these images, none of which may have changed since the run first met it."""
        now = replace(self.stored.origin, images=self.claim.contents(paths))
        met = {path: self.stored.images.setdefault(path, x) for path, x in now.images.items()}
        before = replace(now, images=met)
        if changes := now.changes(before):
            raise ValueError(f"while the run went on, {changes['images']}: run the command again")
        return " ".join(now.images.values())

    def pending(self) -> Iterator[int]:
        """The episodes to run. While one trains, the next one's images are read."""
        if not self.todo:
            return
        config, records, loader = self.config, self.stored.records, self.learner.load_image
        accuracies = [records[index]["accuracy"] for index in self.share if index in records]
        progress = self.stack.enter_context(Progress(len(self.share), config, accuracies, self.device))
        tunes = bool(self.learner.parameters())  # if not, each file is read only once
        if not tunes:
            progress.share_encoded = config.ways * config.queries / self.dataset.size
        if reads_ahead := tunes and isinstance(loader, images.Loader):
            self.stack.callback(loader.cancel)
        for index, following in zip_longest(self.todo, self.todo[1:]):
            self.index = index
            self.episode = self.claim.episode(index)
            self.hashes(self.episode.support + self.episode.query)
            if reads_ahead and following is not None:
                ahead = self.claim.episode(following)
                self.hashes(paths := ahead.support + ahead.query)
                loader.prefetch(self.dataset.paths(paths), self.learner.model.image_size)
            self.began = time.perf_counter()
            self.history = History(progress)
            yield index

    def watched(
        self, fit: Callable[..., Any], classify: Callable[..., Any], on_step: Any
    ) -> Callable[..., Any]:
        """`fit`, which reports each step to the progress line, and to the caller's `on_step` if any."""

        def accuracy(learner: Any, auxiliary: Any, support: Any) -> float:
            queries = learner.encode_queries(self.dataset.paths(self.episode.query))
            scores = classify(self.method, learner, auxiliary, support, queries, self.episode.seed)
            right = scores.argmax(1).cpu() == torch.tensor(self.episode.query_labels)
            return 100 * int(right.sum()) / len(right)

        def report(parts: Any, number: int, step: Any) -> None:
            self.history.add(number, step)
            if on_step:
                with aside(self.learner.model):
                    on_step(Moment(self.index, number, self.learner, partial(accuracy, *parts), *step))

        return lambda *parts, **options: fit(*parts, on_step=partial(report, parts), **options)

    def record(self, record: Record) -> None:
        record["seconds"] = round(time.perf_counter() - self.began, 3)
        if self.config.curves and self.history.steps:
            record["curves"] = self.history.curves()
        # Another run may have taken the folder while it was empty.
        if changes := self.stored.origin.changes(Stored(self.folder).origin):
            raise self.claim.refusal(self.folder, changes)
        record["origin"] = self.stamp | {"images": self.hashes(results.images_of(record))}
        append_line(self.file, json.dumps(record))
        (self.folder / results.STOPPED).unlink(missing_ok=True)
        self.history.progress.episode(record["accuracy"])

    @cached_property
    def stamp(self) -> dict[str, Any]:
        return self.stored.origin.stamp()

    def summary(self) -> dict[str, Any]:
        team = TEAM.get()
        team.wait()
        stored = Stored(self.folder)  # with the other workers' episodes
        if changes := stored.mixture():
            raise self.claim.refusal(self.folder, changes)
        figures = results.figures(stored.records, self.wanted)
        if figures["missing"] and not self.config.shard:
            raise ValueError(
                f"{len(figures['missing'])} of the workers' episodes are not in {self.folder}: {SHARED}"
            )
        if unfit := figures["unfit_episodes"]:
            say(f"{unfit} of {figures['episodes']} episodes misclassify a support image: try more --steps")
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else str(self.device)
        machine = {"versions": results.versions(), "device": name, "scan_backend": self.scan}
        if not self.ran:  # looking at a finished run elsewhere does not change where it ran
            machine = {key: stored.summary.get(key, value) for key, value in machine.items()}
        data = {
            "benchmark": self.dataset.benchmark,
            "classes": len(self.dataset.classes),
            "images": self.dataset.size,
        }
        flags = asdict(self.config) | {"method": self.method.name}
        summary = {"format": results.FORMAT, **figures, "config": flags}
        summary |= {**machine, "precision": self.precision, "data": data}
        summary["accepted"] = [one.get("changes") for one in stored.accepted]
        if team.rank == 0:
            write_json(self.folder / "summary.json", summary)
        team.wait()  # so that the others can read it
        return summary | {"folder": str(self.folder)}


@contextmanager
def start(config: "Config", method: Any, first: int, **code: Any) -> Iterator[Run]:
    """`code` names train.py's functions that run the method."""
    with ExitStack() as stack:
        stack.enter_context(hardware.own_random_state_and_gradients(config.device))
        stack.callback(survey.remember_logs)
        run = Run(config, method, first, code, stack)
        try:
            yield run
        except ValueError as error:  # such as a broken image, which a later message may need to name
            with suppress(OSError), atomic(run.folder / results.STOPPED, rescue=False) as partial_file:
                partial_file.write_text(str(error), "utf-8", "backslashreplace")
            raise
