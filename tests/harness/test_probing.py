from pathlib import Path

import torch
import transformers
from torch.testing import assert_close

import backbones
import probe
import train
from harness import probing, results


@torch.no_grad()
def test_parts_come_from_the_top_blocks_without_the_class_token(tiny_model):
    model, pixels = backbones.load(tiny_model), torch.randn(2, 3, 32, 32)
    oracle = transformers.AutoModel.from_pretrained(tiny_model).vision_model
    hidden = oracle(pixels, output_hidden_states=True).hidden_states[
        2:
    ]  # of 3 or 4 blocks, all but the first
    patches = [x[:, 1:] if x.shape[1] == 17 else x for x in hidden]
    expected = probe.parts(patches, model.encode_image(pixels).layers[:, 1:].unbind(1))
    assert_close(probing.encode(model, pixels), expected)


def test_episodes_encode_each_image_once_and_resume_alike(flags, tiny_model, tmp_path, monkeypatch):
    flags |= {"method": "probe", "model": tiny_model, "episodes": 12}
    encode, encoded = probing.encode, []
    monkeypatch.setattr(probing, "encode", lambda model, x: encoded.append(len(x)) or encode(model, x))
    monkeypatch.setattr(probing, "PAGE", 5)
    assert train.run(train.configure(**flags))["accuracy"] > 85
    records = list(results.read_records(Path(flags["out"])).values())
    assert sum(encoded) == len({path for x in records for path in x["support"] + x["query"]})
    for count in (5, 12):
        train.run(train.configure(**flags | {"out": str(tmp_path / "resumed"), "episodes": count}))
    resumed = results.read_records(tmp_path / "resumed").values()
    assert [x["predictions"] for x in resumed] == [x["predictions"] for x in records]
