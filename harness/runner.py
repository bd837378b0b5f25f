"""A run of episodes: resumed, shared among workers, read ahead and recorded."""

import time
from collections.abc import Callable
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

import backbones
from clip import CLIP
from episodes import Episode
from harness import datasets, hardware
from harness.progress import Progress
from harness.results import Record, Results
from harness.team import TEAM
from plumbing.progress import say


def record(
    index: int, episode: Episode, scores: Tensor, accuracy: float, stop: int | None, start: float
) -> Record:
    if not scores.isfinite().all():
        raise FloatingPointError(f"episode {index}'s scores are not finite; check the weights, or lower --lr")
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


def run(config: Any, method: Any, draw: Callable[..., Episode], run_episode: Callable[..., Record]) -> Record:
    """The arguments are train.py's. Returns the summary."""
    team = TEAM.get()
    device = hardware.find_device(config.device, team.local_rank)
    scan = hardware.find_scan(device, config.scan)
    with team.leader_first():  # so that one worker downloads, and makes the folder
        dataset = datasets.named_by(config).for_episodes(config.ways, config.shots + config.queries)
        identity = dataset.identity() | {"model": backbones.fingerprint(config.model)}
        store = Results(asdict(config) | {"method": method.name}, identity, team)
        where = hardware.describe(device, config.precision)
        say(f"{method.name} with {config.model} on {where}; scan backend: {scan}; results: {store.folder}")
        if pending := store.pending():
            model = load_model(config, dataset, device)

    if pending:
        learner = method.learner(model, config)
        with Progress(len(store.share), config.steps, store.accuracies(store.share), device) as progress:
            for index, following in zip_longest(pending, pending[1:]):
                if following is not None and learner.parameters():  # untuned, a file is read once per run
                    ahead = draw(dataset, config, following)
                    learner.image_loader.prefetch(dataset.paths(ahead.support + ahead.query))
                done = run_episode(method, learner, dataset, index, lambda step: progress.step(step.number))
                store.append(done)
                progress.episode(done["accuracy"])
    precision = hardware.find_precision(device, config.precision)
    return store.summarise(device, scan, precision, data=dataset.describe())
