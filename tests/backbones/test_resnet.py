import train
from conftest import argv, refusal


def test_a_resnet_runs_zero_shot_and_refuses_tuning(flags, resnet, server, tmp_path):
    for method in ("lora", "probe"):
        saving = flags | {"model": resnet[0], "method": method, "save": tmp_path / "kept"}
        assert "pass --method zeroshot" in refusal(train.main, argv(saving))
    assert "pass --method zeroshot" in refusal(train.main, argv(flags | {"model": resnet[0]}))
    assert "pass --method zeroshot" in refusal(train.main, argv(flags | {"model": "clip-rn101"}))
    assert not server.requests
    assert train.run(train.configure(**flags | {"model": resnet[0], "method": "zeroshot"}))["episodes"] == 3
