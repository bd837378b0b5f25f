import pytest
from PIL import ImageEnhance, ImageOps

import predict
import train
from helpers import photo, put_photos


@pytest.mark.parametrize("method", ["probe", "lora"])
def test_a_saved_classifier_leaves_its_training_images_out_of_val(tiny_clip, tmp_path, capsys, method):
    ours = {f"{name}/p{c}{i // 2}/{i}.png": photo(c, i) for c, name in enumerate("ab") for i in range(6)}
    config = train.configure(data=put_photos(tmp_path / "fit", ours), model=tiny_clip, method=method, steps=1)
    train.save(config, tmp_path / "kept")
    known = {"a/small.jpg": photo(0, 0).resize((50, 50)), "a/mirrored.png": ImageOps.mirror(photo(0, 1))}
    known |= {
        "b/bright.png": ImageEnhance.Brightness(photo(1, 2)).enhance(1.2),
        "b/p10/scans/new.png": photo(9),
    }
    new = {f"{name}/{i}.png": photo(c, i, 7) for c, name in enumerate("ab") for i in range(20)}
    classifier = predict.Classifier.load(tmp_path / "kept")
    capsys.readouterr()
    classifier.score(put_photos(tmp_path / "val", known | new))
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert first.startswith("4 of --val's images are training images") and second.endswith("of 40 images")
    classifier.score(tmp_path / "fit")
    assert "none is held out\ntraining images' accuracy" in capsys.readouterr().out
    assert (tmp_path / "kept/seen.safetensors").stat().st_size < 400 + 60 * len(
        ours
    )  # too little for pictures
