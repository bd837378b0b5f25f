import pytest
from PIL import ImageOps

import episodes
from harness import datasets
from helpers import photo, put_photos


def photos(root, changes):
    names = [(name, i, j) for name in range(2) for i in range(8) for j in range(len(changes))]
    return datasets.load(
        str(put_photos(root, {f"{c}/{i}-{j}.png": changes[j](photo(c, i)) for c, i, j in names}))
    )


def test_no_query_is_a_copy_of_a_support_image(tmp_path):
    dataset, replaced = photos(tmp_path, [lambda x: x, ImageOps.mirror]), 0
    for index in range(20):
        plain, screened = (
            episodes.sample(dataset.classes, 2, 2, 5, 0, index),
            dataset.episode(2, 2, 5, 0, index),
        )
        assert not {x[:3] for x in screened.support} & {x[:3] for x in screened.query}
        assert [x[0] for x in screened.query] == [x[0] for x in plain.query] and len(
            set(screened.query)
        ) == 10
        assert screened.support == plain.support and screened == dataset.episode(2, 2, 5, 0, index)
        replaced += screened != plain
    assert replaced > 10
    with pytest.raises(ValueError, match="copies of one another: lower --queries"):
        dataset.episode(2, 1, 15, 0, 0)


def test_distinct_photos_and_benchmarks_keep_their_episodes(tmp_path):
    twice = photos(tmp_path / "twice", [lambda x: x] * 2)
    benchmark = datasets.Dataset(twice.root, twice.classes, twice.names, "eurosat")
    for dataset in (photos(tmp_path / "once", [lambda x: x]), benchmark):
        assert all(
            dataset.episode(2, 2, 5, 0, i) == episodes.sample(dataset.classes, 2, 2, 5, 0, i)
            for i in range(9)
        )
