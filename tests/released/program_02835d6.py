"""A researcher's program, as commit 02835d6 ran it. `main` takes Config's fields."""

import random

import torch

import episodes
import train


class Mine(train.LoRALearner):
    def reset(self, prompts):
        super().reset(prompts)
        self.tuned, self.autocast = False, "off"

    def encode_once(self):
        raise AssertionError("a helper of the program's own")


def classify(learner, auxiliary, support, queries):
    views, labels = support
    assert isinstance(support, train.Support) and support._replace(labels=labels).views is views
    return train.nearest_text(learner, auxiliary, support, queries)


def main(flags):
    config = train.configure("paper", **flags)
    summary = train.run(config, train.Method("mine", Mine, train.vtt_loss, classify))

    learner = train.LoRALearner(train.backbones.load(config.model), config)
    module = train.begin(train.METHODS["vtt"], learner, ["a cat", "a dog"], 0)
    with train.autocast(learner.model.device):
        batch = train.Support(learner.model.prefix(torch.ones(2, 3, 32, 32)), torch.tensor([0, 1]))
    parameters, half = learner.parameters(), train.half_type(learner.model.device)
    g_final, loss_ce, _, _ = train.gradients(learner, module, batch, parameters, half, torch.ones(()))
    train.check_finite([loss_ce])
    train.fit(learner, module, batch, random.Random(0), lambda step: train.Step(*step))
    assert len(g_final) == len(parameters) and train.StreamedSupport and episodes.VIEWS == 5
    return summary["accuracy"]
