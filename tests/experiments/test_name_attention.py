import pytest
import torch
import transformers
from torch.testing import assert_close

import backbones
from conftest import argv
from experiments import name_attention
from helpers import numbers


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
