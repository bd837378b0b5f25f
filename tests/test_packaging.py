"""Copied files and the installed command."""

import ast
import gzip
import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import transformers

import backbones
import clip
import train
from conftest import ROOT, argv, examples
from harness import results
from harness.datasets import DEMO

USES = {
    "clip": """
model = clip.load("model")
assert model.tokenize(["a photo of a cat."]).tolist() == [[49406, 320, 1125, 539, 320, 2368, 269, 49407]]
assert model.encode_image(torch.zeros(1, 3, 32, 32)).layers.shape == (1, 4, 24)""",
    "lora": """
model = torch.nn.Sequential(torch.nn.Linear(3, 2))
lora.inject(model, ["0"], rank=4)
assert [p.shape for p in lora.parameters(model)] == [(4, 3), (2, 4)]""",
    "dgso": """
assert dgso.project([torch.tensor([2.0, 0])], [torch.tensor([-3.0, 4])])[0][0].tolist() == [0, 4]""",
    "ssm_scan": """
x = torch.ones(1, 2, 1)
assert ssm_scan.selective_scan(x, x, torch.zeros(1, 1), x, x, torch.ones(1)).flatten().tolist() == [2, 3]""",
    "episodes": """
root = pathlib.Path(sys.argv[1])
episode = episodes.sample(episodes.read_folders(root), 2, 1, 1, seed=0, index=0)
assert episodes.load_image(root / episode.query[0], 8).size == (8, 8)""",
}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("leaf", USES)
def test_a_leaf_works_alone_and_without_triton(tmp_path, tiny_clip, colours, leaf):
    shutil.copy(ROOT / f"{leaf}.py", tmp_path)
    shutil.copytree(tiny_clip, tmp_path / "model")
    (tmp_path / "model/merges.txt").write_bytes(gzip.decompress(backbones.MERGES.read_bytes()))
    script = f"import pathlib, sys; sys.modules['triton'] = None\nimport torch, {leaf}\n{USES[leaf]}"
    run(sys.executable, "-E", "-c", script, colours, cwd=tmp_path)


def test_the_wheel_runs_the_demo_beside_another_clip(tmp_path, flags):
    junk = shutil.ignore_patterns(".*", "build", "data", "runs", "*.egg-info")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=junk), tmp_path / "site"
    pip = (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", tmp_path, source)
    wheel = next(tmp_path.glob("*.whl"))
    with zipfile.ZipFile(wheel) as contents:
        assert {name.split("/")[0].split("-")[0] for name in contents.namelist()} == {"vtt_fewshot"}
    run(*pip, "install", "--no-deps", "--no-index", "--target", site, wheel)
    (site / "clip").mkdir()
    (site / "clip/__init__.py").write_text("OTHER = True")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(site / "bin/vtt-train", *argv(flags | {"data": "demo"}), **options).startswith("accuracy ")
    labelling = ["--model", flags["model"], "--classes", "a", "b", "--images", flags["data"]]
    assert run(site / "bin/vtt-predict", *labelling, **options).count(".png,") == 48
    imports = "from vtt_fewshot import vtt, dgso, lora, ssm_scan, clip, episodes; print(vtt.__file__)"
    assert run(sys.executable, "-c", imports, **options).startswith(str(site))
    assert run(sys.executable, "-c", "import clip; print(clip.OTHER)", **options) == "True\n"


CHECK_EXAMPLE = """
with torch.no_grad():
    theirs = model.eval()(**tokenizer(prompts, padding=True, return_tensors="pt"), pixel_values=pixels)
    for ours, unit in ((encode_image(pixels), theirs.image_embeds), (class_layers, theirs.text_embeds)):
        torch.testing.assert_close(F.normalize(ours[:, -1]), unit)
    words = model.text_model.embeddings.token_embedding(tokenize(prompts)[:, 5])
    torch.testing.assert_close(module.absorb(words), class_layers[:, -1])
assert theirs.logits_per_image.argmax(1).tolist() == labels.tolist() and loss_vtt < -0.5, loss_vtt
assert vtt.__name__ == "mine.vtt" and "ssm_scan" not in sys.modules
"""


def test_the_documented_example_tunes_transformers_clip_with_four_copied_files(tmp_path, tiny_clip):
    (tmp_path / "mine").mkdir()
    for name in ("vtt", "ssm_scan", "dgso", "lora"):
        shutil.copy(ROOT / f"{name}.py", tmp_path / "mine")
    ours = clip.Tokenizer(backbones.MERGES)
    vocabulary = ours.ids | {"<|startoftext|>": 49406, "<|endoftext|>": 49407}
    folder = shutil.copytree(tiny_clip, tmp_path / "model")
    transformers.CLIPTokenizer(vocabulary, list(ours.ranks)).save_pretrained(folder)
    example = examples("extending.md")[-1].replace("openai/clip-vit-base-patch16", "model")
    script = f"import sys, torch\ntorch.manual_seed(0)\n{example}{CHECK_EXAMPLE}"
    run(sys.executable, "-E", "-c", script, cwd=tmp_path)


AS_A_TYPE = "if TYPE_CHECKING:\n    from train import Config\n"


@pytest.mark.parametrize(
    "folder, above",
    [
        ("harness", {"train", "predict", "experiments", "own_images"}),
        ("own_images", {"predict", "experiments"}),
        ("backbones", {"train", "predict", "experiments", "harness", "own_images"}),
        (
            "plumbing",
            {"experiments", "harness", "own_images", "backbones", *(file.stem for file in ROOT.glob("*.py"))},
        ),
    ],
)
def test_imports_run_one_way(folder, above):
    nodes = [
        node
        for file in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text().replace(AS_A_TYPE, "")))
    ]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert names and not above & {name.split(".")[0] for name in names}


SEVEN = ["train", "vtt", "dgso", "ssm_scan", "lora", "clip", "episodes"]


def test_the_seven_files_alone_run_the_readmes_example_as_the_command_does(tmp_path, tiny_clip):
    for name in SEVEN:
        shutil.copy(ROOT / f"{name}.py", tmp_path)
    checkpoint = shutil.copytree(tiny_clip, tmp_path / "checkpoint")
    (checkpoint / "merges.txt").write_bytes(gzip.decompress(backbones.MERGES.read_bytes()))
    data = shutil.copytree(DEMO, tmp_path / "my_images")
    example = examples("../README.md")[0].replace("shots=1", "shots=1, steps=20")
    script = f"{example}\nimport json; print(json.dumps(record))"
    alone = json.loads(
        run(
            sys.executable, "-I", "-c", f"import sys; sys.path.insert(0, '.')\n{script}", cwd=tmp_path
        ).splitlines()[-1]
    )
    flags = {"shots": 1, "steps": 20, "episodes": 1, "precision": "float32", "device": "cpu"}
    train.run(train.configure(data=data, model=checkpoint, out=tmp_path / "out", **flags))
    assert len(set(alone["predictions"])) > 1
    assert alone.items() < results.read_records(tmp_path / "out")[0].items()


def test_a_run_never_imports_own_images_and_a_fit_has_one_train(flags, tmp_path):
    script = "import runpy, sys; runpy.run_path('train.py', run_name='__main__'); print(*sys.modules)"
    script += "; print(sys.modules['train'].Config.__module__)"
    *_, modules, _ = run(sys.executable, "-c", script, *argv(flags), cwd=ROOT).splitlines()
    assert "harness.runner" in modules.split() and "own_images" not in modules.split()
    saving = argv(flags | {"save": tmp_path / "adapter"})
    assert run(sys.executable, "-c", script, *saving, cwd=ROOT).endswith("__main__\n")
