import pytest
import torch
import torch.nn.functional as F

from experiments.bench import first_run
from helpers import CPU


def test_the_gpus_tour_begins_with_the_default_command(tiny_clip, monkeypatch, capsys):
    monkeypatch.setattr(first_run, "write_random", lambda *args: tiny_clip)
    monkeypatch.delattr(torch, "compile")
    first_run.default_command("clip", CPU, "--steps=2")
    out, err = capsys.readouterr()
    assert "(1 episode, so no interval)" in out and "5 ways, 5 shots, 2 steps" in err


def test_the_check_of_attention_notices_a_kernel_that_misreads_one_query(monkeypatch, capsys):
    first_run.attention(CPU, 1)
    out, attend = capsys.readouterr().out, F.scaled_dot_product_attention
    assert (
        out.count("flash_attention against the math backend") == 2 and "cudnn_attention does not run" in out
    )

    def wrong(q, k, v):
        if q.shape[2] == 1 and torch.backends.cuda.flash_sdp_enabled():
            q.register_hook(lambda gradient: gradient.flip(1))
        return attend(q, k, v)

    monkeypatch.setattr(F, "scaled_dot_product_attention", wrong)
    with pytest.raises(FloatingPointError, match="PyTorch's choice against the math backend"):
        first_run.attention(CPU, 1)
