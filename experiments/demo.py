"""Zero-shot, the probe and a short VtT on one episode of the bundled images. It takes train.py's flags."""

from collections.abc import Sequence

import train
from experiments.command import command, load, run_alone
from harness import cli, hardware
from plumbing.console import say, table


def main(argv: Sequence[str] | None = None) -> None:
    with command(train.Config, __doc__, argv, preset="quick", model="clip-b32", shots=1) as config:
        config, dataset, model = load(config)
        dataset = dataset.for_episodes(config.ways, config.shots + config.queries)
        say(f"{config.model} on {hardware.describe(model.device, config.precision)}")
        titles = {"zeroshot": "zero-shot", "probe": "probe (ours)", "vtt": f"VtT, {config.steps} steps"}
        rows = []
        for name, title in titles.items():  # VtT last: it changes the model
            say(f"running {title}")
            record = run_alone(train.find_method(name), model, config, dataset, 0)
            rows.append([title, f"{record['accuracy']:.2f}"])
        cli.answer(table([f"One {config.ways}-way {config.shots}-shot episode", "Accuracy, %"], rows))
        say("This shows that the code runs. One short episode cannot rank the methods.")


if __name__ == "__main__":
    main()
