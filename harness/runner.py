"""What surrounds a run's loop over episodes: resuming, workers, reading ahead, progress and records."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch

import backbones
import episodes
from clip import CLIP
from harness import datasets, hardware, results
from harness.datasets import copies, images
from harness.progress import Progress
from harness.results import Record
from harness.steps import History
from harness.team import TEAM
from plumbing.console import say
from plumbing.files import locked

if TYPE_CHECKING:
    from train import Config


def load_model(config: "Config", dataset: datasets.Dataset, device: torch.device) -> CLIP:
    model = backbones.load(config.model, config.activation).to(device)
    dataset.check_prompts(config.template, model.tokenize)
    return model


def new_learner(method: Any, model: CLIP, config: "Config") -> Any:
    """Unless it has a way of its own to read images, it gets one that knows boxes and arrays too."""
    learner = method.learner(model, config)
    if learner.load_image is episodes.load_image:
        learner.load_image = images.Loader()
    return learner


def draw(dataset: datasets.Dataset, config: "Config", index: int) -> episodes.Episode:
    return episodes.sample(dataset.classes, config.ways, config.shots, config.queries, config.seed, index)


def identify(flags: dict[str, Any], dataset: datasets.Dataset) -> dict[str, Any]:
    """What stands for the data and the model. Of equivalent hashes, one that a stored run has is taken."""
    data = dataset.identity()
    identities = [data | {"model": found} for found in backbones.fingerprints(flags["model"])]
    for identity in identities:
        with suppress(ValueError):
            if results.read_settings(results.locate(flags, identity)[1]).get("model") == identity["model"]:
                return identity
    return identities[0]


def describe(config: "Config", method: str) -> str:
    steps = 0 if {config.method, method} & {"zeroshot", "probe"} else config.steps
    counts = {"way": config.ways, "shot": config.shots, "step": steps, "episode": config.episodes}
    sizes = ", ".join(f"{count:,} {word}{'s' * (count != 1)}" for word, count in counts.items())
    return f"{method} with {config.model}: {sizes}"


class Run:
    """One process's part in a run. `stack` closes what it opens."""

    def __init__(self, config: "Config", method: Any, first: int, stack: ExitStack) -> None:
        team = TEAM.get()
        self.device = hardware.find_device(config.device, team.local_rank)
        say(describe(config, method.name))
        self.scan = hardware.find_scan(self.device, config.scan)
        self.config = hardware.settled(config, self.device)
        self.stack = stack
        with team.leader_first():  # so that one worker downloads, and makes the folder
            dataset = datasets.named_by(config).for_episodes(config.ways, config.shots + config.queries)
            flags = asdict(config) | {"method": method.name}
            identity = identify(flags, dataset)
            if team.rank == 0:
                stack.enter_context(locked(results.locate(flags, identity)[1]))
            store = results.Results(flags, identity, team, first, precision=self.config.precision)
            where = hardware.describe(self.device, self.config.precision)
            say(f"running on {where}; scan backend: {self.scan}; results: {store.folder}")
            store.say_if_stored()
            if not store.records:
                dataset.check_fingerprinted()
                if config.method != "zeroshot" and not dataset.benchmark and dataset.root != datasets.DEMO:
                    copies.note_in_episodes(dataset, map(partial(draw, dataset, config), store.share))
            if store.pending():
                self.learner = new_learner(method, load_model(config, dataset, self.device), self.config)
        self.dataset = dataset
        self.store = store

    def pending(self) -> Iterator[int]:
        """The episodes that this process is to run. While one trains, the next one's images are read."""
        if not (indices := self.store.pending()):
            return
        config, store, loader = self.config, self.store, self.learner.load_image
        progress = Progress(len(store.share), config, store.accuracies(store.share), self.device)
        self.stack.enter_context(progress)
        tunes = bool(self.learner.parameters())  # if not, each file is read only once
        if not tunes:
            progress.share_encoded = config.ways * config.queries / self.dataset.size
        if reads_ahead := tunes and isinstance(loader, images.Loader):
            self.stack.callback(loader.cancel)
        for index, following in zip_longest(indices, indices[1:]):
            if reads_ahead and following is not None:
                ahead = draw(self.dataset, config, following)
                paths = self.dataset.paths(ahead.support + ahead.query)
                loader.prefetch(paths, self.learner.model.image_size)
            self.began = time.perf_counter()
            self.history = History(progress)
            yield index

    def watched(self, fit: Callable[..., int | None]) -> Callable[..., int | None]:
        return partial(fit, on_step=self.history.add)

    def record(self, record: Record) -> None:
        record["seconds"] = round(time.perf_counter() - self.began, 3)
        if self.config.curves and self.history.steps:
            record["curves"] = self.history.curves()
        self.store.append(record)
        self.history.progress.episode(record["accuracy"])

    def summary(self) -> dict[str, Any]:
        return self.store.summarise(
            self.device, self.scan, self.config.precision, data=self.dataset.describe()
        )


@contextmanager
def start(config: "Config", method: Any, first: int) -> Iterator[Run]:
    with ExitStack() as stack:
        stack.enter_context(hardware.own_random_state_and_gradients(config.device))
        run = Run(config, method, first, stack)
        try:
            yield run
        except ValueError as error:  # such as a broken image, which a later message may need to name
            (run.store.folder / results.STOPPED).write_text(str(error), "utf-8", "backslashreplace")
            raise
