from pathlib import Path

import train
from conftest import argv
from experiments import demo, frozen
from harness import results


def test_the_experiments_agree_with_train(flags, tmp_path, capsys):
    flags |= {"data": "demo", "episodes": 1, "shots": 1}
    expected = {
        name: train.run(train.configure("quick", **flags | {"method": name, "out": str(tmp_path / name)}))[
            "accuracy"
        ]
        for name in ("zeroshot", "probe", "vtt")
    }
    demo.main(argv(flags))
    assert [line.split()[-2] for line in capsys.readouterr().out.splitlines()[2:]] == [
        f"{x:.2f}" for x in expected.values()
    ]
    frozen.main(argv(flags))
    for name in ("zeroshot", "probe"):
        assert results.read_records(Path(flags["out"], f"{name}-1shot"))[0]["accuracy"] == expected[name]
