import threading
from pathlib import Path

import pytest

import episodes
import train
from harness import results
from harness.datasets import images


def test_the_next_episode_is_read_in_the_background(flags, monkeypatch):
    load, here, ahead = episodes.load_image, [], []

    def watched(path, size):
        (here if threading.current_thread() is threading.main_thread() else ahead).append(path)
        return load(path, size)

    monkeypatch.setattr(episodes, "load_image", watched)
    monkeypatch.setattr(
        "harness.datasets.copies.screened", lambda drawn, *_: drawn
    )  # the search for copies reads files too
    learners = []
    method = train.Method("lora", lambda *args: learners.append(train.LoRALearner(*args)) or learners[0])
    train.run(train.configure(**flags | {"episodes": 6}), method)
    records = results.read_records(Path(flags["out"])).values()
    drawn = [{Path(flags["data"], path) for path in x["support"] + x["query"]} for x in records]
    assert set(here) == drawn[0] - drawn[1] and len(ahead) == 5 * 18
    assert set(learners[0].load_image.ahead) == drawn[4] | drawn[5]


def test_a_bad_image_ahead_waits_for_its_own_episode(tmp_path):
    loader = images.Loader()
    loader.prefetch([tmp_path / "gone.jpg"], 8)
    with pytest.raises(ValueError, match="cannot read .*gone.jpg"):
        loader(tmp_path / "gone.jpg", 8)
