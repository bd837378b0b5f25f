"""The paper's claims with the fast recipe: the tables and Figure 1, from stored runs of experiments.pairs.

    python -m experiments.claims

docs/reproduce.md has the protocol. A row appears once it has episodes.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments import compare, figures, lost_layers
from experiments.grid import estimate
from harness import cli, results
from plumbing.console import table

ROWS = {  # the folder: its title, and the episodes that the protocol gives it
    "eurosat-b32": ("ViT-B/32, EuroSAT", 40),
    "eurosat-b16": ("ViT-B/16, EuroSAT", 16),
    "cropdisease-b32": ("ViT-B/32, the CropDisease sample", 20),
    "isic-b32": ("ViT-B/32, the ISIC sample", 20),
}
ARMS = {"lora": "LoRA", "vtt": "VtT", "constant": "Constant token"}
Arms = dict[str, list[results.Record]]


def read(folder: Path) -> Arms:
    """Each arm's records, of the episodes that all arms have."""
    runs = {arm: compare.Run(folder / arm) for arm in ARMS if results.record_files(folder / arm)}
    if not {"lora", "vtt"} <= runs.keys():
        return {}
    if not all(run.differences(runs["lora"]) for run in runs.values()):
        raise ValueError(f"the arms in {folder} did not see the same episodes")
    shared = sorted(set.intersection(*(set(run.records) for run in runs.values())))
    return {arm: [run.records[index] for index in shared] for arm, run in runs.items()}


def mean(records: list[results.Record]) -> str:
    return estimate([record["accuracy"] for record in records])


def paired(ours: list[results.Record], theirs: list[results.Record]) -> list[results.Record]:
    """Our records of the episodes that both have, each with the difference in the accuracy's place."""
    other = {record["episode"]: record["accuracy"] for record in theirs}
    return [x | {"accuracy": x["accuracy"] - other[x["episode"]]} for x in ours if x["episode"] in other]


def minus(ours: list[results.Record], theirs: list[results.Record]) -> str:
    return estimate([record["accuracy"] for record in paired(ours, theirs)], "+")


def held_out_gain(records: list[results.Record]) -> tuple[list[int], list[float]]:
    """The best block to skip by the even episodes and by the odd ones, and its gain in each of the others."""
    blocks, gains = [], []
    for parity in (0, 1):
        choosing = [x["without_layer"] for x in records if x["episode"] % 2 == parity]
        means = list(map(fmean, zip(*choosing, strict=True)))
        blocks.append(best := lost_layers.best_block(means))
        gains += [x["without_layer"][best - 1] - x["accuracy"] for x in records if x["episode"] % 2 != parity]
    return blocks, gains


def gains_table(found: dict[str, Arms]) -> str:
    rows = []
    for name, (title, planned) in ROWS.items():
        arms = found[name]
        lora, vtt = arms.get("lora", []), arms.get("vtt", [])
        cells = [mean(lora), mean(vtt), minus(vtt, lora)] if arms else [""] * 3
        rows.append([title, f"{len(vtt)} of {planned}", *cells])
    return table(["Model and data", "Episodes", "LoRA", "VtT", "VtT minus LoRA"], rows)


def constant_table(arms: Arms) -> str:
    records = arms["constant"]
    row = [ARMS["constant"], mean(records), minus(records, arms["lora"]), minus(records, arms["vtt"])]
    return table([f"{len(records)} episodes", "Accuracy", "Minus LoRA", "Minus VtT"], [row])


def skipping_table(found: dict[str, Arms]) -> str:
    def cell(records: list[results.Record]) -> str:
        if len({record["episode"] % 2 for record in records}) < 2:  # no other half to score on
            return ""
        (even, odd), gains = held_out_gain(records)
        return f"{estimate(gains, '+')} ({even}, {odd})"

    rows = [[ROWS[name][0], *(cell(arms.get(x, [])) for x in ARMS)] for name, arms in found.items() if arms]
    return table(["Gain from the best skip (blocks)", *ARMS.values()], rows)


def recipes_table(fast: Arms, paper: Arms) -> str:
    """Its last cell says whether the fast recipe flatters VtT."""
    rows = [[ARMS[arm], mean(fast[arm]), minus(fast[arm], paper[arm])] for arm in ("lora", "vtt")]
    gains = [paired(arms["vtt"], arms["lora"]) for arms in (fast, paper)]
    rows.append(["VtT minus LoRA", minus(fast["vtt"], fast["lora"]), minus(*gains)])
    return table([f"The first {len(fast['vtt'])} episodes", "Fast recipe", "Minus the paper's recipe"], rows)


def draw(figure: Any, arms: Arms) -> dict[str, Any]:
    numbers = {arm: lost_layers.summarise(arms[arm]) for arm in ("lora", "vtt")}
    for axes, (arm, found) in zip(figure.subplots(1, 2, sharey=True), numbers.items(), strict=True):
        lost_layers.draw(axes, found)
        axes.set_title(f"after {ARMS[arm]}: {found['episodes']} episodes")
    return numbers


def main(argv: Sequence[str] | None = None) -> None:
    add = (parser := cli.new_parser(__doc__)).add_argument
    add("--records", type=cli.path, default="docs/records", metavar="DIR", help="default: docs/records")
    add("--plot", type=cli.path, metavar="FILE", help="default: fast/figure1.png in --records")
    args = parser.parse_args(argv)
    with cli.plain_errors("interrupted"):
        root, figure = Path(args.records), figures.new(10, 3.8, args.plot)
        found = {name: read(root / "fast" / name) for name in ROWS}
        if len((first := found["eurosat-b32"]).get("vtt", [])) < 2:
            raise FileNotFoundError(f"{root / 'fast/eurosat-b32'} holds fewer than two episodes")
        cli.answer(gains_table(found) + "\n")
        if "constant" in first:
            cli.answer(constant_table(first) + "\n")
        cli.answer(skipping_table(found) + "\n")
        if development := read(root / "fast/development-b32"):
            cli.answer(recipes_table(development, read(root / "pairs-clip-b32")) + "\n")
        figures.save(figure, draw(figure, first), args.plot or root / "fast/figure1.png")


if __name__ == "__main__":
    main()
