"""Figure 5: where in an image its similarity to a text comes from, by Grad-CAM (Selvaraju et al., 2017).

    python -m experiments.attention --images River/1.jpg --remove 2 --adapter my_adapter

The columns are the image, the untuned model or --baseline, that without one text block, and each adapter.
"""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

import backbones
import episodes
import train
from clip import ACTIVATIONS, CLIP
from experiments import figures
from experiments.text_layers import without
from harness import cli, datasets, hardware
from own_images import adapter
from own_images.inputs import find_images

MAX_IMAGES = 24


def grad_cam(model: CLIP, image: Image, prompt: str) -> dict[str, Any]:
    """The cosine, and its map over the patches as they enter the last attention that reads them."""
    seen = []

    def watch(layer: object, args: object, tokens: Tensor) -> Tensor:
        seen.append(tokens.detach().requires_grad_())
        return seen[0]

    text = model.encode_text(model.tokenize([prompt]), layers=False).final
    norm = model.vision.norm if hasattr(model.vision, "head") else model.vision.blocks[-1].norm1
    with norm.register_forward_hook(watch):
        pixels = episodes.to_tensor([image], model.mean, model.std, model.device)
        similarity = F.cosine_similarity(model.encode_image(pixels, layers=False).final, text)[0]
    side = model.image_size // model.vision.patches.stride[0]
    tokens, gradient = (x[0, -side * side :] for x in (seen[0], *torch.autograd.grad(similarity, seen)))
    heat = (tokens.detach() @ gradient.mean(0)).relu()  # channels weighted by their mean gradient
    return {"prompt": prompt, "similarity": similarity.item(), "map": heat.view(side, side).tolist()}


def parse(argv: Sequence[str] | None) -> Any:
    add = (parser := cli.new_parser(__doc__)).add_argument
    add("--images", type=cli.path, nargs="+", required=True, metavar="PATH", help="files and folders")
    add("--classes", nargs="+", metavar="NAME", help="one for all images, or one each (default: its folder)")
    add("--adapter", type=cli.path, nargs="+", action="extend", default=[], metavar="DIR")
    add("--baseline", type=cli.path, metavar="DIR", help="an adapter, in the untuned model's place")
    add("--remove", type=cli.count, help="the text block to remove, from 1 (default: the middle one)")
    add("--model", type=cli.path, help="the backbone (default: the first adapter's, or clip)")
    add("--template", help=f"default: the first adapter's, or {train.Config.template}")
    add("--activation", choices=ACTIVATIONS, help="for weights with no config beside them")
    add("--device", default="auto", help="cpu, cuda, cuda:1, ...")
    add("--out", type=cli.path, default="runs/figures", metavar="DIR", help="default: runs/figures")
    add("--plot", type=cli.path, metavar="FILE", help=figures.PLOT)
    return parser.parse_args(argv)


def columns(args: Any, name: str, activation: str | None) -> Iterator[tuple[str, CLIP]]:
    """One model at a time, since each adapter needs its own copy of the backbone."""
    device = hardware.find_device(args.device)

    def tuned(folder: str) -> tuple[str, CLIP]:
        return Path(folder).absolute().name, adapter.load(Path(folder), name)[0].to(device)

    title, model = tuned(args.baseline) if args.baseline else ("untuned", backbones.load(name, activation))
    yield title, model.to(device)
    with without(model, block := args.remove or (len(model.text.blocks) + 1) // 2):
        yield f"without text block {block}", model
    yield from map(tuned, args.adapter)


def is_eurosat(file: Path) -> bool:
    return datasets.layouts.recognise(file.absolute().parent.parent) == "eurosat"


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    with cli.plain_errors("interrupted"):
        if len(files := find_images(args.images)) > MAX_IMAGES:
            raise ValueError(f"one figure holds {MAX_IMAGES} images at most, and --images has {len(files):,}")
        labels = args.classes or [file.absolute().parent.name for file in files]
        if len(labels := labels * len(files) if len(labels) == 1 else labels) != len(files):
            raise ValueError(f"--classes needs one name, or one for each of the {len(files)} images")
        cards = [adapter.read_card(Path(folder)) for folder in (*args.adapter, args.baseline) if folder]
        card = cards[0] if cards else None
        config = train.configure(template=args.template or (card.template if card else train.Config.template))
        known = datasets.layouts.EUROSAT if any(map(is_eurosat, files)) and not args.classes else {}
        known = known | (card.classes if card else {})  # as in training
        words = [known.get(label) or datasets.readable(label) for label in labels]
        prompts = [config.template.replace("{}", name) for name in words]
        figure = figures.new(2.1 * (3 + len(args.adapter)), 2.5 * len(files) + 0.2, args.plot)
        pictures = [episodes.load_image(file, 224) for file in files]

        name, maps = args.model or (card.model if card else config.model), []
        for title, model in columns(args, name, args.activation or (card.activation if card else None)):
            images = (episodes.load_image(file, model.image_size) for file in files)
            maps.append((title, [grad_cam(model, *pair) for pair in zip(images, prompts, strict=True)]))

        for row, panels in enumerate(figure.subplots(len(files), 1 + len(maps), squeeze=False)):
            for axes in panels:
                axes.imshow(pictures[row], extent=(0, 1, 0, 1))
                axes.set_axis_off()
            panels[0].set_title(textwrap.fill(words[row], 26), fontsize="small")
            for axes, (title, found) in zip(panels[1:], maps, strict=True):
                style = {"cmap": "inferno", "alpha": 0.6, "interpolation": "bilinear", "vmin": 0}
                axes.imshow(found[row]["map"], extent=(0, 1, 0, 1), **style)
                axes.set_title(f"{title}\nsimilarity {found[row]['similarity']:.3f}", fontsize="small")
        numbers = {"method": "Grad-CAM", "images": list(map(str, files))}
        listed = [{"title": title, "maps": found} for title, found in maps]
        figures.save(figure, {**numbers, "columns": listed}, args.plot or Path(args.out, "attention.png"))


if __name__ == "__main__":
    main()
