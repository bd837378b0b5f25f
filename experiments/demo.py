"""Zero-shot, the probe and a short VtT on one episode of the bundled images. It takes train.py's flags."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import train
from experiments import frozen
from experiments.command import command, load
from harness import cli, hardware, probing
from harness.hardware.speed import FastFit
from harness.progress import Progress
from harness.runner import new_learner
from plumbing.console import say, table


def main(argv: Sequence[str] | None = None) -> None:
    with command(train.Config, __doc__, argv, preset="quick", model="clip-b32", shots=1) as config:
        config, dataset, model = load(config)
        dataset = dataset.for_episodes(config.ways, config.shots + config.queries)
        say(f"{config.model} on {hardware.describe(model.device, config.precision)}")
        shared = train.find_method("probe").learner(
            model, config
        )  # so that the first two encode the images once
        methods = [
            train.Method("zero-shot", lambda *_: shared, None, frozen.zero_shot),
            train.Method("probe (ours, no tuning)", lambda *_: shared, None, probing.classify),
            replace(train.METHODS["vtt"], name=f"VtT, {config.steps} steps"),  # last: it changes the model
        ]
        rows = []
        with Progress(None, config, [], model.device) as progress:
            for method in methods:
                progress.note(f"running {method.name}")
                learner = new_learner(method, model, config)
                fit = partial(FastFit(train.fit, train.gradients), on_step=lambda i, _: progress.step(i))
                record = train.run_episode(method, learner, dataset, 0, fit)
                rows.append([method.name, f"{record['accuracy']:.2f}"])
        cli.answer(table([f"One {config.ways}-way {config.shots}-shot episode", "Accuracy, %"], rows))
        say("This shows that the code runs. One short episode cannot rank the methods.")


if __name__ == "__main__":
    main()
