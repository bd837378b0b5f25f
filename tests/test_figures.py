"""The lost-layer sweep and the other figures: their numbers against transformers, or by hand."""

import json
import random
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch.testing import assert_close

import backbones
import episodes
import train
from conftest import COLOURS, argv, make_images, real, refusal
from experiments import alignment, attention, episode, lost_layers, maple, name_attention, text_layers
from harness import datasets, results
from harness.datasets import DEMO
from test_train import tuned


def numbers(folder, name):
    assert Image.open(Path(folder, f"{name}.png")).entropy() > 1
    return json.loads(Path(folder, f"{name}.json").read_text())


def their_features(folder, record, data, skip=None):
    ours, oracle = backbones.load(folder), transformers.AutoModel.from_pretrained(folder)
    if skip:
        del oracle.text_model.encoder.layers[skip - 1]
    images = [episodes.load_image(Path(data, path), 32) for path in record["query"]]
    ids = ours.tokenize([f"a photo of a {datasets.readable(name)}." for name in record["classes"]])
    out = oracle(ids, episodes.to_tensor(images, ours.mean, ours.std))
    return out.image_embeds @ out.text_embeds.T, torch.arange(3).repeat_interleave(4)


def test_the_sweep_equals_deleting_each_block_in_transformers(flags, tiny_model, monkeypatch):
    encode, read = train.Learner.encode_files, []
    monkeypatch.setattr(
        train.Learner, "encode_files", lambda self, paths: read.extend(paths) or encode(self, paths)
    )
    flags |= {"model": tiny_model, "episodes": 2, "data": str(DEMO)}
    lost_layers.main(argv(flags))
    found, records = numbers(flags["out"], "lost_layers"), results.read_records(Path(flags["out"])).values()

    def accuracy(skip):
        scored = (their_features(tiny_model, record, flags["data"], skip) for record in records)
        return fmean(100 * (cosines.argmax(1) == labels).float().mean() for cosines, labels in scored)

    full, *skipped = map(accuracy, range(len(found["without_layer"]) + 1))
    assert [found["full"], *found["without_layer"]] == pytest.approx([full, *skipped])
    assert set(skipped) != {full} and len(read) == len(set(read))
    for record in records:
        for skip, right in enumerate(record["right_without_layer"], 1):
            cosines, labels = their_features(tiny_model, record, flags["data"], skip)
            assert list(map(int, right)) == (cosines.argmax(1) == labels).tolist()
    assert (found["images"], len(found["without_layer_sample_ci95"])) == (len(read), len(skipped))


@pytest.mark.parametrize("block", [1, 2])
def test_the_sweeps_emphasis_equals_equation_4_in_transformers(flags, tiny_siglip, block):
    """Each query is labelled with the oracle's answer, so the block in question must score 100."""
    config = text_layers.Config(**flags | {"model": tiny_siglip, "method": "zeroshot"})
    learner, names = train.Learner(backbones.load(tiny_siglip), config), ["bag", "coat", "dress"]
    learner.reset([f"a photo of a {name}." for name in names])
    oracle = transformers.AutoModel.from_pretrained(tiny_siglip).text_model
    whole = F.normalize(oracle(learner.class_ids).pooler_output)
    del oracle.encoder.layers[block:]  # a layer's token is what the tower gives if it ends there
    text = F.normalize(0.8 * whole + 0.2 * F.normalize(oracle(learner.class_ids).pooler_output))
    queries = torch.randn(2000, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        measure = text_layers.measured(train.METHODS["zeroshot"]).measure
        found = measure(learner, queries, (queries @ text.T).argmax(1))["with_emphasis"]
    assert [accuracy == 100 for accuracy in found] == [i == block for i in (1, 2, 3)]


def test_paired_intervals_by_hand():
    rows = [(50, [52, 40]), (70, [74, 60]), (90, [96, 80])]
    records = [{"accuracy": a, "without_layer": x, "with_emphasis": x[::-1]} for a, x in rows]
    found = lost_layers.summarise(records)
    assert (found["full"], found["without_layer"], found["with_emphasis"]) == (70, [74, 60], [60, 74])
    assert found["best_layer_picked_after_the_fact"] == 1
    assert found["without_layer_paired_ci95"] == pytest.approx([4.303 * 2 / 3**0.5, 0], rel=1e-3)


def swept(classes, query, whole, skipped):
    """A record with one text block, from which images are right with that block and without it."""
    names = [name for name in classes for _ in range(len(query) // len(classes))]
    accuracy, without = (100 * fmean(path in right for path in query) for right in (whole, skipped))
    return {
        "classes": classes,
        "query": query,
        "predictions": [name if path in whole else "other" for name, path in zip(names, query, strict=True)],
        "right_without_layer": ["".join(str(int(path in skipped)) for path in query)],
        "accuracy": accuracy,
        "without_layer": [without],
        "with_emphasis": [without],
    }


@pytest.mark.parametrize("repeats", [2, 800])
def test_repeating_the_same_images_does_not_narrow_their_interval(repeats):
    # Class a gains 1 and 0, a standard error of 1/2, and is half of the queries. Class b gains 1 and 1.
    record = swept(["a", "b"], ["a1", "a2", "b1", "b2"], {"a2"}, {"a1", "a2", "b1", "b2"})
    found = lost_layers.summarise([record] * repeats)
    assert (found["images"], found["without_layer_paired_ci95"]) == (4, [0])
    assert found["without_layer_sample_ci95"] == pytest.approx([1.96 * 25])


@pytest.mark.parametrize(("size", "count"), [(20, 100), (200, 30)])
def test_the_sample_interval_covers_the_true_gain_95_times_in_100(size, count):
    """Skipping turns a wrong answer right in a share of each class's images: 0, 0.1, ..., 0.5."""
    rng, covered = random.Random(0), []
    classes = {name: [f"{name}{i}" for i in range(size)] for name in "abcdef"}
    for trial in range(300):
        helped = {x for i, paths in enumerate(classes.values()) for x in paths if rng.random() < i / 10}
        drawn = (episodes.sample(classes, 3, 1, 10, trial, index) for index in range(count))
        found = lost_layers.summarise([swept(one.classes, one.query, (), helped) for one in drawn])
        covered.append(abs(found["without_layer"][0] - 25) <= found["without_layer_sample_ci95"][0])
    assert 0.92 <= fmean(covered) <= 0.995


def test_a_sweep_stored_without_its_right_answers_extends_and_draws_no_band(flags):
    lost_layers.main(argv(flags | {"episodes": 2}))
    before, file = numbers(flags["out"], "lost_layers"), Path(flags["out"], "episodes.jsonl")
    file.write_text(file.read_text().replace("right_without_layer", "unknown"))
    lost_layers.main(argv(flags | {"episodes": 3}))
    after = numbers(flags["out"], "lost_layers")
    assert (after["episodes"], before.keys() - after.keys()) == (3, {"images", "without_layer_sample_ci95"})


@pytest.mark.parametrize("tune", ["vision", "both"])
def test_the_sweep_after_tuning_leaves_the_episodes_as_they_are(flags, tune):
    flags |= {"method": "vtt", "tune": tune, "data": str(DEMO)}
    records = lost_layers.run(text_layers.Config(**flags))[1]
    assert (records[2] | {"seconds": 0}).items() > tuned(flags, 2)[0].items()
    assert records[2]["with_emphasis"][-1] == records[2]["accuracy"]  # the last layer is t itself


@pytest.mark.parametrize(
    "change", [{"remove": 1}, {"emphasize": 1}, {"remove": 2, "tune": "text", "lora_blocks": 1}]
)
def test_remove_and_emphasize_act_from_the_first_step(flags, change):
    config = text_layers.Config(**flags | change | {"steps": 1, "batch_size": 2})
    learner = text_layers.altered(train.METHODS["vtt"], config).learner(backbones.load(config.model), config)
    module = train.begin(train.METHODS["vtt"], learner, ["a cat", "a dog"], 0)
    oracle, images, steps = (
        transformers.CLIPModel.from_pretrained(config.model),
        torch.randn(2, 3, 32, 32),
        [],
    )
    if config.remove:
        del oracle.text_model.encoder.layers[config.remove - 1]
    out = oracle(learner.class_ids, images, output_hidden_states=True)
    text = out.text_embeds
    if config.emphasize:
        first = oracle.text_model.final_layer_norm(out.text_model_output.hidden_states[1][:, -1])
        text = F.normalize(0.8 * text + 0.2 * F.normalize(oracle.text_projection(first)))
    support = train.Support(learner.model.prefix(images), torch.tensor([0, 1]))
    train.fit(learner, module, support, random.Random(0), steps.append)
    expected = F.cross_entropy(100 * out.image_embeds @ text.T, support.labels)
    assert_close(steps[0].loss_ce, expected, atol=1e-3, rtol=0)


def test_a_removed_block_scores_as_the_sweep_said(flags, tmp_path, capsys):
    lost_layers.main(argv(flags := flags | {"data": str(DEMO)}))
    lost_layers.main(argv(flags | {"remove": 1, "out": tmp_path / "removed"}))
    expected = numbers(flags["out"], "lost_layers")["without_layer"][0]
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"accuracy {expected:.2f} +- ")


def test_bad_blocks_and_a_missing_matplotlib_are_named(flags, monkeypatch):
    assert "are 1 to 2" in refusal(lost_layers.main, argv(flags | {"remove": 3}))
    assert "are 1 to 2" in refusal(maple.main, argv(flags | {"emphasize": 3}))
    assert "pass one" in refusal(lost_layers.main, argv(flags | {"remove": 1, "emphasize": 1}))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delattr("backbones.load")
    assert "[plots]" in refusal(lost_layers.main, argv(flags))


def test_the_episodes_curves_by_hand():
    cosines = torch.tensor([[1, 1], [0.5, -0.1], [-0.6, -0.2]])
    steps = [train.Step(1, torch.ones(()), torch.zeros(()), row) for row in cosines]
    found = episode.curves([*steps, train.Step(4, torch.ones(()), None, None)], window=2)
    assert found["c"] == pytest.approx([1, 0.2, -0.4])
    assert found["c_windowed"] == pytest.approx([1, 0.6, -0.1])
    assert found["share_projected"] == [0, 0.5, 1]
    assert (len(found["loss_ce"]), len(found["loss_vtt"])) == (4, 3)


def test_the_episode_plot_stops_where_its_mean_turns_negative(flags):
    flags |= {"window": 2, "steps": 25, "beta": 1000.0}
    episode.main(argv(flags | {"index": 1}))
    found, record = numbers(flags["out"], "episode"), tuned(flags, 1)[0]
    assert found["stop_step"] == record["stop_step"] == len(found["c"]) and len(found["loss_ce"]) == 25
    assert found["c_windowed"][-1] < 0 <= min(found["c_windowed"][:-1])


def test_alignment_before_tuning_matches_transformers_and_tuning_widens_the_gap(flags):
    alignment.main(argv(flags | {"episodes": 1, "steps": 20}))
    found, record = (
        numbers(flags["out"], "alignment"),
        results.read_records(Path(flags["out"], "zeroshot"))[0],
    )
    cosines, labels = their_features(flags["model"], record, flags["data"])
    own = cosines[range(12), labels]
    expected = own.mean().item(), (cosines.sum() - own.sum()).item() / 24
    assert (found["zeroshot"]["own_cosine"], found["zeroshot"]["other_cosine"]) == pytest.approx(
        expected, abs=1e-5
    )
    before, *after = (found[m]["own_cosine"] - found[m]["other_cosine"] for m in alignment.ORDER)
    assert min(after) > before


@pytest.mark.parametrize(
    "name, slot, words",
    [("tiny_clip", slice(2, 4), slice(1, 5)), ("tiny_siglip", slice(2, 10), slice(0, 11))],
)
def test_attention_on_the_name_matches_transformers(request, name, slot, words):
    model = backbones.load(folder := request.getfixturevalue(name))
    oracle = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager").text_model
    weights = torch.cat(oracle(model.tokenize(["a sea lion."]), output_attentions=True).attentions)[
        :, :, -1
    ].mean(1)
    found, on_name = name_attention.shares(model, "a {}.", ["a sea lion."]), weights[:, slot].sum(1)
    assert_close(torch.tensor(found["of_all"]), on_name)
    assert_close(torch.tensor(found["of_words"]), on_name / weights[:, words].sum(1))


def test_the_name_attention_command(flags):
    name_attention.main(argv(flags))
    found = numbers(flags["out"], "name_attention")
    assert len(found["prompts"]) == 6 and 0 < found["of_all"][1] < found["of_words"][1] < 1


def test_grad_cam_matches_transformers_and_each_column_differs(flags, tiny_model, tmp_path):
    train.save(train.configure(**flags | {"model": tiny_model}), folder := tmp_path / "$mine$")
    paths = [Path(flags["data"], name, "0.png") for name in COLOURS]
    attention.main(list(map(str, ["--images", *paths, "--adapter", folder, "--remove=1", "--out", tmp_path])))
    columns = numbers(tmp_path, "attention")["columns"]
    assert [column["title"] for column in columns] == ["untuned", "without text block 1", "$mine$"]
    assert len({column["maps"][0]["similarity"] for column in columns}) == 3

    ours, oracle, seen = backbones.load(tiny_model), transformers.AutoModel.from_pretrained(tiny_model), []
    vision = oracle.vision_model
    norm = vision.post_layernorm if hasattr(vision, "head") else vision.encoder.layers[-1].layer_norm1
    norm.register_forward_hook(lambda _, args, out: seen.append(out))
    pixels = episodes.to_tensor([episodes.load_image(path, 32) for path in paths], ours.mean, ours.std)
    out = oracle(ours.tokenize([f"a photo of a {name}." for name in COLOURS]), pixels)
    similarity = (out.image_embeds * out.text_embeds).sum(1)
    A, slope = (
        x[:, -16:].mT.unflatten(2, (4, 4)) for x in (*seen, *torch.autograd.grad(similarity.sum(), seen))
    )
    expected = (slope.mean((2, 3), keepdim=True) * A).sum(1).relu()
    found = [torch.tensor([one[key] for one in columns[0]["maps"]]) for key in ("similarity", "map")]
    assert_close(found, [similarity, expected], atol=1e-6, rtol=1e-3)
    assert expected.max() > 1e-4


def test_a_baseline_adapter_is_drawn_whole_and_without_a_block(flags, tmp_path):
    train.save(train.configure(**flags | {"method": "lora"}), folder := tmp_path / "lora", merge=True)
    path, merged = Path(flags["data"], "red", "0.png"), str(folder / "merged")
    attention.main(argv({"images": path, "baseline": folder, "remove": 1, "out": tmp_path}))
    columns = numbers(tmp_path, "attention")["columns"]
    assert [column["title"] for column in columns] == ["lora", "without text block 1"]
    record = {"query": ["red/0.png"], "classes": ["red"]}
    expected = [their_features(merged, record, flags["data"], skip)[0].item() for skip in (None, 1)]
    assert [column["maps"][0]["similarity"] for column in columns] == pytest.approx(expected, abs=1e-5)


def test_the_map_of_a_eurosat_image_has_trainings_prompt(tiny_clip, tmp_path):
    root = make_images(tmp_path / "set", dict.fromkeys(datasets.layouts.EUROSAT, 1))
    attention.main(argv({"images": root / "SeaLake", "model": tiny_clip, "out": tmp_path}))
    assert numbers(tmp_path, "attention")["columns"][0]["maps"][0]["prompt"] == "a photo of a Sea or Lake."


def test_a_real_map_finds_the_object():
    image = Image.new("RGB", (224, 224))
    image.paste(episodes.load_image(min((DEMO / "bag").iterdir()), 96))
    heat = torch.tensor(attention.grad_cam(real("clip-b32"), image, "a photo of a bag.")["map"])
    bag, *empty = (heat[y : y + 3, x : x + 3].sum() for y in (0, 4) for x in (0, 4))
    assert bag > max(empty)
