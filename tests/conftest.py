"""Tiny random checkpoints, written by the outside libraries, and small folders of images."""

import http.server
import json
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports triton

import backbones
from plumbing.download import DownloadError

torch.backends.cudnn.allow_tf32 = False  # on a GPU, keep float32 comparisons in float32

pytest.register_assert_rewrite("helpers")
pytest_plugins = ["shared_fixtures"]
ROOT = Path(__file__).resolve().parents[1]
COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]


def shake(model):
    """The libraries start biases at 0 and norms at 1, which would hide a swapped or dropped tensor."""
    with torch.no_grad():
        for tensor in model.parameters():
            tensor += 0.1 * torch.randn_like(tensor)
    return model.eval()


def tower(width, depth, heads, **more):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth}
    return sizes | {"num_attention_heads": heads} | more


def make_transformers_clip(folder, activation="quick_gelu", seed=0):
    """Widths, depths and the embedding all differ, so that nothing passes by being square."""
    import transformers

    torch.manual_seed(seed)
    config = transformers.CLIPConfig(
        vision_config=tower(48, 4, 3, image_size=32, patch_size=8, hidden_act=activation),
        text_config=tower(32, 2, 2, hidden_act=activation),
        projection_dim=24,
    )
    model = shake(transformers.CLIPModel(config))
    model.save_pretrained(folder)
    return model


def make_siglip(folder):
    import transformers

    torch.manual_seed(0)
    words = [
        "<pad>",
        "<eos>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *"abcdefghijklmnopqrstuvwxyz.",
    ]
    config = transformers.SiglipConfig(
        vision_config=tower(32, 3, 2, image_size=32, patch_size=8),
        text_config=tower(24, 3, 2, vocab_size=len(words), max_position_embeddings=32, projection_size=32),
    )
    model = shake(transformers.SiglipModel(config))
    model.save_pretrained(folder)
    bpe = {"type": "BPE", "vocab": {word: i for i, word in enumerate(words)}, "merges": []}
    added = [{"id": 0, "content": "<pad>"}, {"id": 1, "content": "<eos>"}]
    (folder / "tokenizer.json").write_text(json.dumps({"model": bpe, "added_tokens": added}))
    return model


def make_images(root, counts, seed=0):
    """Noisy squares of each class's colour."""
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        colour = np.array(Image.new("RGB", (20, 20), name if name in COLOURS else "grey"))
        for i in range(count):
            pixels = (colour + rng.normal(0, 40, colour.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{i}.png")
    return root


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny_clip")
    make_transformers_clip(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny_siglip")
    make_siglip(folder)
    return str(folder)


@pytest.fixture(params=["tiny_clip", "tiny_siglip"])
def tiny_model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return str(make_images(tmp_path_factory.mktemp("colours"), dict.fromkeys(COLOURS, 8)))


@pytest.fixture
def flags(tiny_clip, colours, tmp_path):
    """A run that takes a moment."""
    sizes = {"ways": 3, "shots": 2, "queries": 4, "episodes": 3, "steps": 4, "batch_size": 6, "lr": 1e-2}
    machine = {"device": "cpu", "precision": "float32"}
    return sizes | machine | {"data": colours, "model": tiny_clip, "out": str(tmp_path / "out")}


@pytest.fixture(autouse=True)
def plain_cpu(monkeypatch):
    """So that "auto" is float32, whichever CPU runs the tests."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)


def argv(flags):
    return [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]


def real_models():
    return os.environ.get("VTT_MODELS", "clip-b32").split()


def real(name):
    try:
        return backbones.load(name)
    except DownloadError as error:
        pytest.skip(f"{name}'s weights are out of reach: {error}")


@pytest.fixture
def samples():
    folder = Path(os.environ.get("VTT_SAMPLES", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no samples of the real data sets; VTT_SAMPLES names their folder")
    return folder


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A loopback hub with an empty cache. `routes` maps a path to a body, to a function of the handler, or to
    a list of those, used in turn."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            hub.requests.append(self.path)
            hub.headers.append(self.headers)
            route = hub.routes.get(self.path)
            route = route.pop(0) if isinstance(route, list) else route
            if callable(route):
                route(self)
            elif route is None:
                self.send_error(403)
            else:
                self.reply(route, len(route))

        def reply(self, body, length, status=200, headers=()):
            self.send_response(status)
            for name, value in dict(headers).items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.routes, hub.requests, hub.url = {}, [], f"http://127.0.0.1:{hub.server_port}"
    hub.headers, hub.waits = [], []
    for variable in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for variable in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("harness.datasets.ISIC_URL", hub.url)
    monkeypatch.setattr("harness.datasets.EUROSAT_URL", hub.url)
    monkeypatch.setattr("plumbing.download.sleep", hub.waits.append)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    yield hub
    hub.shutdown()
    hub.server_close()


def refusal(main, arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    return str(exit.value)


def examples(page):
    """A page's Python blocks."""
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
