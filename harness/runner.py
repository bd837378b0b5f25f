"""A run of episodes: resumed, shared among workers, read ahead and recorded."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

import backbones
from clip import CLIP
from episodes import Episode
from harness import datasets, hardware, results
from harness.datasets import copies
from harness.hardware.finite import finite
from harness.progress import Progress
from harness.results import Record
from harness.team import TEAM
from plumbing.console import say
from plumbing.files import locked


def record(
    index: int, episode: Episode, scores: Tensor, accuracy: float, stop: int | None, start: float
) -> Record:
    finite(scores, f"episode {index}'s scores")
    return {
        "episode": index,
        "classes": episode.classes,
        "support": episode.support,
        "query": episode.query,
        "predictions": [episode.classes[label] for label in scores.argmax(1).tolist()],
        "accuracy": accuracy,
        "stop_step": stop,
        "seconds": round(time.perf_counter() - start, 3),
    }


def load_model(config: Any, dataset: datasets.Dataset, device: torch.device) -> CLIP:
    model = backbones.load(config.model, config.activation).to(device)
    dataset.check_prompts(config.template, model.tokenize)
    return model


def curves(steps: list[Any]) -> dict[str, list[float]]:
    """From `train.Step`s, one value per step. All but loss_ce end with L_VtT."""
    cosines = [step.cosines for step in steps if step.cosines is not None]
    return {
        "loss_ce": [float(step.loss_ce) for step in steps],
        "loss_vtt": [float(step.loss_vtt) for step in steps if step.loss_vtt is not None],
        "c": [float(x.mean()) for x in cosines],
        "share_projected": [float((x < 0).float().mean()) for x in cosines],
    }


def identify(flags: dict[str, Any], dataset: datasets.Dataset) -> dict[str, Any]:
    """What stands for the data and the model. Of equivalent hashes, one that a stored run has is taken."""
    data = dataset.identity()
    identities = [data | {"model": found} for found in backbones.fingerprints(flags["model"])]
    for identity in identities:
        with suppress(ValueError):
            if results.read_settings(results.locate(flags, identity)[1]).get("model") == identity["model"]:
                return identity
    return identities[0]


def describe(config: Any, method: str) -> str:
    steps = 0 if {config.method, method} & {"zeroshot", "probe"} else config.steps
    counts = {"way": config.ways, "shot": config.shots, "step": steps, "episode": config.episodes}
    sizes = ", ".join(f"{count:,} {word}{'s' * (count != 1)}" for word, count in counts.items())
    return f"{method} with {config.model}: {sizes}"


def run(config: Any, method: Any, draw: Callable[..., Episode], run_episode: Callable[..., Record]) -> Record:
    """The arguments are train.py's. Returns the summary."""
    team = TEAM.get()
    device = hardware.find_device(config.device, team.local_rank)
    say(describe(config, method.name))
    scan = hardware.find_scan(device, config.scan)
    precision = hardware.find_precision(device, config.precision)
    with ExitStack() as stack:
        with team.leader_first():  # so that one worker downloads, and makes the folder
            dataset = datasets.named_by(config).for_episodes(config.ways, config.shots + config.queries)
            flags = asdict(config) | {"method": method.name}
            identity = identify(flags, dataset)
            if team.rank == 0:
                stack.enter_context(locked(results.locate(flags, identity)[1]))
            store = results.Results(flags, identity, team, precision=precision)
            where = hardware.describe(device, config.precision)
            say(f"running on {where}; scan backend: {scan}; results: {store.folder}")
            store.say_if_stored()
            if not store.records:
                dataset.check_fingerprinted()
                if config.method != "zeroshot" and not dataset.benchmark and dataset.root != datasets.DEMO:
                    copies.note_in_episodes(dataset, map(partial(draw, dataset, config), store.share))
            if pending := store.pending():
                model = load_model(config, dataset, device)

        if pending:
            learner = method.learner(model, config)
            loader = learner.image_loader  # a learner's own may be a plain function
            reads_ahead = learner.parameters() and hasattr(loader, "prefetch")  # untuned, files are read once
            stack.callback(getattr(loader, "cancel", list))
            with Progress(len(store.share), config, store.accuracies(store.share), device) as progress:
                if not learner.parameters():
                    progress.share_encoded = config.ways * config.queries / dataset.size
                for index, following in zip_longest(pending, pending[1:]):
                    if following is not None and reads_ahead:
                        ahead = draw(dataset, config, following)
                        loader.prefetch(dataset.paths(ahead.support + ahead.query))
                    record_one(partial(run_episode, method, learner, dataset, index), store, progress)
        return store.summarise(device, scan, precision, data=dataset.describe())


def record_one(run_episode: Callable[..., Record], store: results.Results, progress: Progress) -> None:
    steps = []

    def on_step(step: Any) -> None:
        steps.append(step)
        progress.step(step.number)

    try:
        done = run_episode(on_step)
    except ValueError as error:  # such as a broken image, which a later message may need to name
        (store.folder / results.STOPPED).write_text(str(error), "utf-8", "backslashreplace")
        raise
    store.append(done | {"curves": curves(steps)} if store.config["curves"] and steps else done)
    progress.episode(done["accuracy"])
