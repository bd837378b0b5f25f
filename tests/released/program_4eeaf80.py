"""A researcher's program, as commit 4eeaf80 ran it. `main` takes Config's fields."""

import random
from pathlib import Path

import torch

import train


class Counting(train.Stepper):
    updates = 0

    def update(self, g_final):
        Counting.updates += 1
        super().update(g_final)


class TopOnly(train.LoRALearner):
    def tuned(self):
        return super().tuned()[-2:]


def main(flags):
    config, tensors = train.configure(**flags, precision="float32"), []
    paths = [Path(config.data, name, "0.png") for name in ("red", "blue")]
    for options in ({}, {"new_stepper": Counting}):
        learner, steps = TopOnly(train.backbones.load(config.model), config), []
        module = train.begin(train.METHODS["vtt"], learner, ["red", "blue"], 0)
        support = train.SupportSet(learner, paths, [0, 1], random.Random(0))
        train.fit(learner, module, support, random.Random(0), steps.append, **options)
        tensors.append(learner.parameters())
    assert all(map(torch.equal, *tensors)) and Counting.updates == config.steps and len(steps[0].cosines) == 2
    assert support.paths == paths and support.image_labels.tolist() == [0, 1] and len(support.labels) == 10

    with train.compute_in(None, learner.model.device), learner.autocast():
        image = learner.encode_image(support.views, layers=True).layers
        loss = train.call_auxiliary(train.reuse(module, learner, "vtt"), image, image[:, -2:], support.labels)
    assert len(train.scaled_grad(2.0)(loss, learner.tuned())) == 2
    return train.run(config)["accuracy"]
