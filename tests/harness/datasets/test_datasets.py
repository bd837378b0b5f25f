import pytest

import train
from conftest import make_images
from episodes import load_image
from harness import datasets
from helpers import build, refused


@pytest.mark.parametrize("name, source", [("cropdisease", "kaggle.com"), ("chestx", "nihcc")])
def test_a_missing_set_says_where_it_looked_and_where_to_get_it(tmp_path, name, source):
    with pytest.raises(FileNotFoundError, match=f"(?s){tmp_path / name}.*{source}"):
        datasets.load(name, str(tmp_path))


def test_small_classes_are_left_out_and_named(tmp_path, capsys):
    build(tmp_path, ["a/1.jpg", "a/2.jpg", "b/1.jpg", "c/1.jpg", "c/2.jpg", "d/notes.txt"])
    assert list(datasets.load(str(tmp_path)).for_episodes(2, 2).classes) == ["a", "c"]
    assert "b (1), d (0)" in capsys.readouterr().err


@pytest.mark.parametrize(
    "paths, message",
    [
        (["1.jpg"], "no class folders"),
        (["train/a/1.jpg", "val/a/1.jpg"], "splits"),
        (["a/1.HEIC"], "1.HEIC.*JPEG"),
    ],
)
def test_an_unusable_folder_is_explained(tmp_path, paths, message):
    with pytest.raises(ValueError, match=message):
        datasets.load(str(build(tmp_path, paths)))


def test_the_demo_set_is_small_and_readable():
    demo = datasets.load("demo")
    files = [demo.root / path for paths in demo.classes.values() for path in paths]
    assert [len(paths) for paths in demo.classes.values()] == [40] * 10
    assert sum(file.stat().st_size for file in files) < 300_000
    assert len({load_image(file, 28).tobytes() for file in files}) == 400


@pytest.mark.parametrize(
    "name, counts",
    [
        ("eurosat", [100] * 10),
        ("cropdisease", [9] * 11 + [20] * 27),
        ("isic", [40] * 7),
        ("chestx", [12, 17, 23, 24, 25, 27, 34]),
    ],
)
def test_real_samples_read_the_same_by_name_and_by_path(samples, name, counts):
    dataset = datasets.load(name, str(samples))
    assert sorted(map(len, dataset.classes.values())) == counts
    assert dataset == datasets.load(str(samples / name))


def test_a_draw_from_each_class_is_seeded_nested_and_kept_apart(flags):
    def drawn(count, seed=0):
        return datasets.named_by(train.Config(per_class=count, seed=seed)).classes

    assert {len(paths) for paths in drawn(7).values()} == {7} and drawn(99) == drawn(None)
    assert drawn(7) == drawn(7) != drawn(7, seed=1) and set(drawn(7)["bag"]) < set(drawn(8)["bag"])
    assert train.run(train.configure(**flags, per_class=6))["data"]["images"] == 36
    assert "data differs" in refused(flags, per_class=7)


def test_a_folder_of_ones_own_called_demo_is_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    assert datasets.load("demo").root == datasets.DEMO
    make_images(tmp_path / "demo", {"red": 1, "blue": 1})
    assert list(datasets.load("demo").classes) == ["blue", "red"]


def test_every_run_shows_its_prompts(tmp_path, capsys):
    build(tmp_path, [f"n{i:02}_kind/1.jpg" for i in range(12)])
    datasets.named_by(train.configure(data=tmp_path, template="a {}!"))
    err = capsys.readouterr().err
    assert "--names" in err and "'a n00 kind!', " in err and err.endswith("'a n09 kind!' and 2 more\n")


@pytest.mark.usefixtures("elsewhere")
def test_a_sets_name_that_is_also_a_folder_of_images_here_is_refused(tmp_path):
    build(tmp_path, ["data/eurosat/Forest/1.jpg", "data/eurosat/River/1.jpg", "eurosat/notes/1.txt"])
    assert datasets.load("eurosat").size == 2
    build(tmp_path, ["eurosat/mine/1.jpg"])
    with pytest.raises(ValueError, match="pass ./eurosat"):
        datasets.load("eurosat")
    assert datasets.load("./eurosat").size == 1
