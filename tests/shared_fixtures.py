"""Fixtures that need the project's own code or helpers.py. conftest.py loads them."""

import shutil

import open_clip
import pytest
import timm
import torch
from timm.models import eva
from torch.optim.optimizer import register_optimizer_step_post_hook

from conftest import make_images, shake
from helpers import write_open_clip


@pytest.fixture
def job(tiny_clip, tmp_path):
    data = make_images(tmp_path / "images", {"red": 1, "green": 2, "blue": 4})
    sizes = {"steps": 3, "batch_size": 6, "lr": 1e-2, "device": "cpu"}
    return sizes | {"data": data, "model": tiny_clip, "save": tmp_path / "adapter"}


@pytest.fixture(scope="session")
def pe_core(tmp_path_factory):
    """open_clip's own PE-Core-B-16, shrunk."""
    torch.manual_seed(0)
    config = open_clip.get_model_config("PE-Core-B-16") | {"embed_dim": 24}
    config["vision_cfg"] |= {"image_size": 48}
    config["text_cfg"] |= {"width": 32, "heads": 2, "layers": 4}
    small = {"embed_dim": 128, "num_heads": 2, "depth": 2, "img_size": 48, "ref_feat_shape": (3, 3)}
    with pytest.MonkeyPatch.context() as patch:
        create = eva._create_eva
        patch.setattr(eva, "_create_eva", lambda *args, **options: create(*args, **options | small))
        oracle = open_clip.CustomTextCLIP(24, config["vision_cfg"], config["text_cfg"])
    assert isinstance(oracle.visual.trunk, timm.models.eva.Eva)
    return write_open_clip(tmp_path_factory.mktemp("pe_core"), shake(oracle), config)


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    vision = {"image_size": 64, "layers": [1, 2, 3, 1], "width": 4, "patch_size": None}
    text = {"width": 32, "heads": 2, "layers": 3}
    config = {"embed_dim": 24, "quick_gelu": True, "vision_cfg": vision, "text_cfg": text}
    oracle = shake(open_clip.CLIP(**config)).train()
    oracle.visual(torch.randn(4, 3, 64, 64))  # so the batch norms have statistics
    return write_open_clip(tmp_path_factory.mktemp("resnet"), oracle.eval(), config)


@pytest.fixture
def at_step():
    """Call an action after that many optimizer steps. `at_step.count` holds all steps so far."""

    def register(number, action):
        actions[number] = action

    def hook(*_):
        register.count += 1
        actions.get(register.count, list)()

    actions, register.count = {}, 0
    with register_optimizer_step_post_hook(hook):
        yield register


@pytest.fixture
def probe_job(tiny_clip, tmp_path):
    data = make_images(tmp_path / "images", {"red": 8, "green": 8, "blue": 8})
    return {"data": data, "model": tiny_clip, "method": "probe", "device": "cpu", "save": tmp_path / "kept"}


@pytest.fixture
def graphs(monkeypatch):
    """Trace as --compile does, but skip Inductor. For each graph, where its fixed inputs lay at each call."""
    found = []

    def backend(graph, examples):
        nodes = graph.graph.find_nodes(op="placeholder")
        fixed = [
            i for i, node in enumerate(nodes) if node.meta["tensor_dict"].get("_dynamo_static_input_type")
        ]
        function = torch._dynamo.lookup_backend("aot_eager")(graph, examples)
        found.append(calls := [])
        return lambda *args: calls.append(tuple(args[i].data_ptr() for i in fixed)) or function(*args)

    torch.compiler.reset()
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, fullgraph, mode: real(f, fullgraph=fullgraph, backend=backend)
    )
    return found


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model_folder(tiny_clip, tmp_path):
    return shutil.copytree(tiny_clip, tmp_path / "model")
