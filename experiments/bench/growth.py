"""Whole episodes through train.run: their time, whether memory grows, and the start on a large folder."""

import gc
import os
import statistics
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image

import train
from experiments.bench.models import write_random
from harness import results
from harness.cli import answer


def write_images(root: Path, classes: int, each: int) -> str:
    """Distinct paths, as hard links to a few noise images of EuroSAT's size."""
    rng = np.random.default_rng(0)
    for label in range(classes):
        (folder := root / f"kind {label}").mkdir(parents=True)
        for i in range(each):
            if i < 20:
                Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save(folder / f"{i}.jpg")
            else:
                os.link(folder / f"{i % 20}.jpg", folder / f"{i}.jpg")
    return str(root)


def memory(device: torch.device) -> str:
    resident = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) * 1024
    sizes = {}
    for x in gc.get_objects():
        if type(x) in (torch.Tensor, torch.nn.Parameter):
            with suppress(RuntimeError):  # compiling leaves tensors behind that have no memory
                sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
    live = sum(size for address, size in sizes.items() if address)
    host = f"{live / 1e6:,.0f} MB of tensors, {resident / 1e6:,.0f} MB resident"
    on_gpu = device.type == "cuda"
    return host + (
        f", {torch.cuda.max_memory_reserved(device) / 1e6:,.0f} MB at most on the GPU" if on_gpu else ""
    )


def measure(name: str, device: torch.device, compile: bool, short: bool) -> None:
    """A GPU runs the paper's recipe. A CPU runs two blocks a tower for two steps, or it would take a week."""
    on_gpu, count = device.type == "cuda", 10 if short else 100
    small: dict[str, Any] = {} if on_gpu else {"steps": 2, "batch_size": 5, "shots": 1, "queries": 2}
    answer(f"\n{count} episodes on 100,000 images, {name}'s shape{'' if on_gpu else ' at depth 2'}")
    starts: list[float] = []

    def classify(*args: Any) -> torch.Tensor:
        if len(starts) % 10 == 0:
            answer(f"after {len(starts)} episodes: {memory(device)}")
        return train.nearest_text(*args)

    class Timed(train.LoRALearner):
        def reset(self, prompts: list[str]) -> None:
            starts.append(time.perf_counter())
            super().reset(prompts)

    with TemporaryDirectory() as folder:
        at = partial(Path, folder)
        model, data = write_random(name, at("model"), 12 if on_gpu else 2), write_images(at("data"), 20, 5000)
        flags = {"device": str(device), "compile": compile, "episodes": count, "stop": False, **small}
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        start = time.perf_counter()
        method = train.Method("vtt", Timed, train.vtt_loss, classify)
        train.run(train.configure(model=model, data=data, out=str(at("out")), **flags), method)
        first, *rest = (record["seconds"] for record in results.read_records(at("out")).values())
    answer(f"the first episode began after {starts[0] - start:.1f} s, loading the model included")
    answer(f"it took {first:.1f} s; the others {statistics.median(rest):.2f} s ({min(rest)} to {max(rest)})")
