"""The paper's own figures, and whether a run is one of its experiments. None of these is our measurement."""

from dataclasses import asdict
from typing import Any, NamedTuple

import backbones
import train
from experiments import maple
from harness.origin import ADDED

# The sets in the order of each row's figures: their classes, and how many images the whole set has.
SETS = {
    "cropdisease": (38, range(43_000, 44_000)),  # the train folder, whose exact size we have not seen
    "eurosat": (10, [27_000]),
    "isic": (7, [10_015]),
    "chestx": (7, [25_848, 25_859]),  # by the two releases of its CSV
}


class Row(NamedTuple):
    table: int
    method: str
    figures: str
    flags: dict[str, Any]


def row(table: int, method: str, figures: str, **flags: Any) -> Row:
    return Row(table, method, figures, {"model": "clip", "shots": 1} | flags)


ROWS = [
    row(2, "lora", "84.22 81.72 36.40 21.86"),
    row(2, "vtt", "87.00 85.01 38.20 22.70"),
    row(2, "lora", "95.88 93.31 52.22 24.61", shots=5),
    row(2, "vtt", "97.21 94.58 56.20 26.42", shots=5),
    row(2, "lora", "87.50 74.16 33.47 21.44", model="siglip2"),
    row(2, "vtt", "89.72 76.10 35.34 22.00", model="siglip2"),
    row(2, "lora", "96.43 91.39 51.79 24.24", model="siglip2", shots=5),
    row(2, "vtt", "97.63 92.70 55.11 25.54", model="siglip2", shots=5),
    row(2, "lora", "91.75 84.49 40.89 22.02", model="pe-core"),
    row(2, "vtt", "92.61 86.16 42.20 23.04", model="pe-core"),
    row(2, "lora", "97.25 94.07 58.81 24.44", model="pe-core", shots=5),
    row(2, "vtt", "98.36 94.67 60.03 27.05", model="pe-core", shots=5),
    row(2, "maple", "81.78 76.05 33.38 21.09", **maple.RECIPE),
    row(2, "maple+vtt", "82.66 82.25 34.06 21.64", **maple.RECIPE),
    row(2, "maple", "93.50 89.04 48.35 22.96", shots=5, **maple.RECIPE),
    row(2, "maple+vtt", "94.62 92.24 49.81 24.04", shots=5, **maple.RECIPE),
    row(2, "vtt:released", "87.00 85.01 38.20 22.70"),
    row(2, "vtt:released", "97.21 94.58 56.20 26.42", shots=5),
    row(3, "vtt", "85.2 82.9 37.5 22.0", fusion=False, dgso=False),
    row(3, "vtt", "85.7 84.1 38.0 22.5", dgso=False),
    row(3, "vtt", "86.3 84.0 37.6 22.3", fusion=False),
    row(4, "vtt:reversed", "86.2 84.5 38.1 22.2"),
    row(4, "vtt:both-directions", "86.9 84.7 38.4 22.7"),
    row(4, "vtt:vision-only", "86.0 83.4 37.3 21.8"),
    row(4, "vtt:text-only", "86.2 83.9 37.9 22.1"),
    row(4, "vtt:mean", "85.9 83.5 36.9 21.6"),
    row(4, "vtt:text-mean", "85.7 83.5 37.5 21.7"),
    row(4, "vtt:vision-mean", "85.8 83.6 37.3 21.5"),
    row(5, "vtt:infer-absorbed", "84.7 81.6 36.5 21.5"),
    row(5, "vtt:infer-absorbed-plus-text", "86.2 84.1 38.1 22.3"),
    row(5, "vtt:append", "86.5 83.2 37.6 22.4"),
    row(6, "vtt", "85.2 83.4 37.7 22.5", stop=False),
    row(8, "zeroshot", "34.7 38.0 24.7 19.9", model="clip-rn50"),
    row(8, "zeroshot", "34.1 38.1 27.6 19.6", model="clip-rn101"),
    row(8, "zeroshot", "39.8 54.8 27.3 21.8"),
    row(8, "zeroshot", "52.2 69.7 27.0 21.7", model="clip-l14"),
    row(9, "lora", "83.1 74.1 34.4 21.4", tune="text"),
    row(9, "lora", "84.3 81.4 33.6 22.4", tune="both"),
    row(11, "vtt:attention", "85.3 84.2 37.3 22.1"),
    row(11, "vtt:rnn", "85.9 83.9 36.9 22.2"),
    row(11, "vtt:lstm", "85.8 84.3 37.6 22.1"),
]
# Table 8's Masked rows. Its Full rows are above.
MASKED = {
    "clip-rn50": "37.8 39.4 28.1 20.1",
    "clip-rn101": "35.6 40.3 27.7 20.0",
    "clip": "44.0 63.2 29.2 21.9",
    "clip-l14": "55.2 71.2 29.8 22.5",
}


def find_row(settings: dict[str, Any], summary: dict[str, Any]) -> Row | None:
    """The experiment with this run's weights, recipe and classes, whichever of their images it used."""
    data, config, settings = summary.get("data", {}), summary.get("config", {}), ADDED | settings
    if (name := data.get("benchmark")) not in SETS or config.get("names") or data["classes"] != SETS[name][0]:
        return None
    hashes = {named.weights.sha256: key for key, named in backbones.MODELS.items()}
    model = hashes.get(settings["model"], config.get("model"))
    for row in ROWS:
        if (row.method, row.flags["model"]) != (settings["method"].removesuffix("+measures"), model):
            continue
        recipe = asdict(train.Config()) | train.recipe(data=name, **row.flags)
        keys = settings.keys() - {"data", "names", "model", "method", "seed", "activation"}
        if row.method == "zeroshot":  # which has no use for the rest
            keys &= {"ways", "queries", "template", "remove", "emphasize"}
        usual = settings["activation"] in (None, backbones.MODELS[row.flags["model"]].activation)
        if usual and all(settings[key] == recipe.get(key) for key in keys):
            return row
    return None


def column(figures: str, summary: dict[str, Any]) -> str:
    return figures.split()[list(SETS).index(summary["data"]["benchmark"])]


def figure(settings: dict[str, Any], summary: dict[str, Any]) -> str:
    """The paper's figure for a run on a whole set with its recipe; otherwise nothing."""
    row = find_row(settings, summary)
    if not row or summary["data"]["images"] not in SETS[summary["data"]["benchmark"]][1]:
        return ""
    return f"{column(row.figures, summary)} (Table {row.table})"


def full_and_masked(settings: dict[str, Any], summary: dict[str, Any]) -> list[str]:
    """Table 8's two figures for a zero-shot sweep; otherwise nothing."""
    row = find_row(settings, summary)
    if not row or row.table != 8:
        return []
    return [column(figures, summary) for figures in (row.figures, MASKED[row.flags["model"]])]


def lora_and_vtt(settings: dict[str, Any], summary: dict[str, Any]) -> dict[str, str]:
    """Table 2's figures on ViT-B/16, for a LoRA run with the paper's recipe on any of CLIP's ViTs."""
    is_clip = summary.get("config", {}).get("model") in ("clip", "clip-b32", "clip-l14")
    usual = settings | {"model": backbones.MODELS["clip"].weights.sha256, "queries": train.Config.queries}
    rows = [find_row(usual | {"method": method}, summary) for method in ("lora", "vtt")]
    if not (is_clip and rows[0] and rows[1]):
        return {}
    lora, vtt = column(rows[0].figures, summary), column(rows[1].figures, summary)
    return {"LoRA": lora, "LoRA + VtT": vtt, "VtT minus LoRA": f"{float(vtt) - float(lora):+.2f}"}
