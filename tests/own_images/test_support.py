import random

import torch
from torch.testing import assert_close

import train
from conftest import argv
from helpers import setup
from own_images.support import EvenSupport, StreamedSupport


def test_streamed_views_are_the_held_ones(flags):
    _, learner, dataset = setup(flags, lora_blocks=2)
    paths, rows = dataset.labelled()[0][::8], torch.tensor([[12, 10, 14, 13, 11]])
    streamed = StreamedSupport(learner, paths, range(6), random.Random(7))
    held = train.Support(learner, paths[2:3], [2], random.Random(f"{random.Random(7).getrandbits(62)}/2"))
    streamed.order, held.order = lambda: rows, lambda: rows - 10
    assert_close(next(streamed.batches()), next(held.batches()))


def test_a_large_set_is_streamed_and_learnt(job, monkeypatch, capsys):
    monkeypatch.setattr("own_images.fitting.HELD", 6)
    monkeypatch.delattr(train.Support, "views")
    train.main(argv(job | {"steps": 30}))
    assert capsys.readouterr().out.endswith("100.00% of 7\n")


def test_classes_of_unequal_size_give_equally_many_views(flags):
    _, learner, _ = setup(flags, steps=50)
    labels = [0] * 40 + [1] * 40 + [2] * 2
    order = (support := EvenSupport(learner, [], labels, random.Random(0))).order()
    assert support.labels[order].flatten().bincount().tolist() == [100] * 3 and len(order.unique()) == 210
    even, plain = (
        kind(learner, [], labels[:80], random.Random(0)).order() for kind in (EvenSupport, train.Support)
    )
    assert torch.equal(even, plain)
