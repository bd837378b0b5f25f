"""PE-Core and the ResNets against open_clip, and towers of unequal depth."""

import json

import open_clip
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from timm.models import eva
from torch.testing import assert_close

import backbones
import episodes
import predict
import train
from conftest import argv, make_images, refusal, shake
from harness.datasets import DEMO
from test_clip import CLOSE, PROMPTS, THEIRS
from test_train import tuned


def write(folder, oracle, config):
    save_file(oracle.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return str(folder), oracle


@pytest.fixture(scope="module")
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
    return write(tmp_path_factory.mktemp("pe_core"), shake(oracle), config)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    vision = {"image_size": 64, "layers": [1, 2, 3, 1], "width": 4, "patch_size": None}
    text = {"width": 32, "heads": 2, "layers": 3}
    config = {"embed_dim": 24, "quick_gelu": True, "vision_cfg": vision, "text_cfg": text}
    oracle = shake(open_clip.CLIP(**config)).train()
    oracle.visual(torch.randn(4, 3, 64, 64))  # so the batch norms have statistics
    return write(tmp_path_factory.mktemp("resnet"), oracle.eval(), config)


@pytest.mark.parametrize("family", ["pe_core", "resnet"])
@torch.no_grad()
def test_features_match_open_clip(request, family):
    folder, oracle = request.getfixturevalue(family)
    model = backbones.load(folder)
    images, ids = (
        torch.randn(3, 3, model.image_size, model.image_size),
        THEIRS(PROMPTS, oracle.context_length),
    )
    assert_close(model.encode_image(images).final, oracle.encode_image(images), **CLOSE)
    assert_close(model.encode_text(model.tokenize(PROMPTS)).final, oracle.encode_text(ids), **CLOSE)


@torch.no_grad()
def test_pe_cores_layer_token_is_its_head_on_that_block(pe_core):
    model, trunk, images = backbones.load(pe_core[0]), pe_core[1].visual.trunk, torch.randn(2, 3, 48, 48)
    outputs = []
    with trunk.blocks[0].register_forward_hook(lambda _, args, out: outputs.append(out)):
        trunk(images)
    assert_close(model.encode_image(images).layers[:, 0], trunk.forward_head(trunk.norm(outputs[0])), **CLOSE)


@pytest.mark.parametrize(
    "family, name, tag", [("pe_core", "PE-Core-B-16", "meta"), ("resnet", "RN50", "openai")]
)
def test_preprocessing_matches_open_clips_for_the_real_weights(request, family, name, tag):
    """Its mean and deviation. The recipe squashes bilinearly on every backbone, as PE-Core itself does."""
    model, theirs = (
        backbones.load(request.getfixturevalue(family)[0]),
        open_clip.get_pretrained_cfg(name, tag),
    )
    resize = {"resize_mode": "squash", "interpolation": "bilinear"}
    assert (theirs.items() >= resize.items()) == (family == "pe_core")
    transform = open_clip.image_transform(model.image_size, False, theirs["mean"], theirs["std"], **resize)
    path = next((DEMO / "bag").iterdir())
    ours = episodes.to_tensor([episodes.load_image(path, model.image_size)], model.mean, model.std)
    assert_close(ours[0], transform(Image.open(path)))


def test_vtt_tunes_pe_core_and_its_adapter_reloads(flags, pe_core, tmp_path):
    steps = tuned(flags, model=pe_core[0], steps=25, stop=False)[2]
    assert steps[-1].loss_vtt < steps[0].loss_vtt - 0.1 and steps[-1].loss_ce < steps[0].loss_ce
    data = make_images(tmp_path / "data", {"red": 2, "blue": 2})
    config = train.configure(**flags | {"model": pe_core[0], "data": str(data), "steps": 25})
    with pytest.raises(ValueError, match="transformers has no such class"):
        train.save(config, tmp_path / "adapter", merge=True)
    train.save(config, tmp_path / "adapter")
    found = predict.Classifier.load(tmp_path / "adapter", device="cpu").predict(data)
    assert [[*one.probabilities] for one in found] == [["blue"], ["blue"], ["red"], ["red"]]


def test_a_resnet_runs_zero_shot_and_refuses_tuning(flags, resnet, server, tmp_path):
    for method in ("lora", "probe"):
        saving = flags | {"model": resnet[0], "method": method, "save": tmp_path / "kept"}
        assert "pass --method zeroshot" in refusal(train.main, argv(saving))
    assert "pass --method zeroshot" in refusal(train.main, argv(flags | {"model": resnet[0]}))
    assert "pass --method zeroshot" in refusal(train.main, argv(flags | {"model": "clip-rn101"}))
    assert not server.requests
    assert train.run(train.configure(**flags | {"model": resnet[0], "method": "zeroshot"}))["episodes"] == 3


def test_a_model_with_no_known_hash_says_so_and_is_known_by_its_file(pe_core, server, capsys):
    pin, file = backbones.MODELS["pe-core"].weights, backbones.local_weights(pe_core[0])
    server.routes[f"/{pin.repo}/resolve/{pin.commit}/{pin.name}"] = file.read_bytes()
    assert (
        backbones.fingerprint("pe-core")
        == backbones.weights_hash("pe-core")
        == backbones.weights_hash(str(file))
    )
    assert len(server.requests) == 1 and "no hash is known" in capsys.readouterr().err
