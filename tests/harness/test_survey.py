import cProfile
import random
import subprocess
import sys

import numpy as np
import pytest

import train
from conftest import ROOT
from harness import origin
from harness.survey import survey

PROGRAM = """
import argparse, functools, os, sys
from random import shuffle
from numpy.random import rand
import numpy as np, torch
import train

SCALE, NAME, log = 2.0, "mean", []
args = argparse.Namespace(t=0.5, episodes=3)
table = {"t": 0.5, "episodes": 3}
config = train.Config(beta=3.0, episodes=3, out="here")
weights, array = torch.ones(2), np.ones(2)
smoothed = torch.nn.CrossEntropyLoss(label_smoothing=0.1)

def helper(x, power=2):
    return x**power

@functools.cache
def cached():
    return 10

class Base(torch.nn.Module):
    margin = 0.2

class Loss(Base):
    @torch.no_grad()
    def shift(self):
        return 11

    @property
    def offset(self):
        return 12

    def forward(self, image, text):
        log.append(image)
        try:
            return helper(image, **{}) * SCALE + sum(x + 13 for x in text) + cached()
        finally:
            print(NAME, args.t, table["t"], config, weights, array, smoothed)
            print(os.environ.get("MY_T"), dict(key=1), sys.argv[0], shuffle, rand)

def unused():
    return 14

def maker(value):
    return lambda model, config, more: Loss(value)

root = functools.partial(maker(0.25), more=[15])
"""


def surveyed(program):
    exec(program, scope := {"__name__": "__main__"})
    return survey(origin.settings_of, root=scope["root"])


@pytest.mark.parametrize(
    "old, new",
    [
        ("2.0", "3.0"),
        ('"mean"', '"max"'),
        ("(t=0.5", "(t=0.6"),
        ('"t": 0.5', '"t": 0.6'),
        ("beta=3.0", "beta=4.0"),
        ("torch.ones(2)", "torch.zeros(2)"),
        ("np.ones(2)", "np.zeros(2)"),
        ("smoothing=0.1", "smoothing=0.2"),
        ("power=2", "power=3"),
        ("x**power", "x*power"),
        ("margin = 0.2", "margin = 0.3"),
        *((f"{number}", "99") for number in (10, 11, 12, 13, 15)),
        ("0.25", "0.75"),
        ("key=1", "other=1"),
        ("* SCALE", "/ SCALE"),
    ],
)
def test_whatever_computes_the_result_counts(old, new):
    assert old in PROGRAM and surveyed(PROGRAM.replace(old, new)) != surveyed(PROGRAM)


@pytest.mark.parametrize(
    "old, new",
    [
        ("def helper(x, power=2):", '# A comment\n\ndef helper(x: float, power: int = 2):\n    """Words."""'),
        ("class Loss(Base):", 'class Loss(Base):\n    """Words."""'),
        ("print(NAME, ", "print(\nNAME,\n"),
        ("14", "99"),
        ("episodes=3", "episodes=9"),
        ('"episodes": 3', '"episodes": 9'),
        ('"here"', '"there"'),
        ('"mean", []', '"mean", [1, 2]'),
    ],
)
def test_what_computes_nothing_of_it_does_not(old, new):
    assert old in PROGRAM and surveyed(PROGRAM.replace(old, new)) == surveyed(PROGRAM)


def test_a_named_variable_counts_and_its_text_is_not_stored(monkeypatch):
    before = surveyed(PROGRAM)
    monkeypatch.setenv("ANOTHER", "1")
    assert surveyed(PROGRAM) == before
    random.random(), np.random.rand()
    assert surveyed(PROGRAM) == before
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", ["0.5"])
        assert surveyed(PROGRAM) != before
    monkeypatch.setenv("MY_T", "secret")
    assert (after := surveyed(PROGRAM)) != before and "secret" not in str(after)
    assert after["Loss.forward: SCALE"] == 2.0


def test_a_module_of_the_users_own_counts_however_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "my_losses.py").write_text("T = 1\ndef loss():\n    return T")
    monkeypatch.syspath_prepend(tmp_path)
    for program in (
        "import my_losses\nroot = lambda: my_losses.loss()",
        "def root():\n    from my_losses import loss",
    ):
        before = surveyed(program)
        sys.modules["my_losses"].T += 1
        assert surveyed(program) != before


def test_lora_does_not_depend_on_vtts_code():
    found = {
        name: survey(origin.settings_of, run=train.run_episode, **vars(x))
        for name, x in train.METHODS.items()
    }
    assert {"VtT.forward", "scan_loop", "forward_kernel", "project_rows"} <= found["vtt"].keys()
    assert "LoRA.forward" in found["lora"] and not {"VtT.forward", "merge", "save"} & found["lora"].keys()


def test_another_process_without_triton_finds_the_same():
    script = "import sys; sys.modules['triton'] = None; import train; from harness import origin; "
    call = "origin.survey(origin.settings_of, run=train.run_episode, fast=origin.FastFit, "
    call += "**vars(train.METHODS['vtt']))"
    theirs = subprocess.check_output(
        [sys.executable, "-c", f"{script}print({call}); assert 'torch._dynamo' not in sys.modules"],
        cwd=ROOT,
        text=True,
    )
    assert theirs.strip() == str(eval(call))


def test_a_program_counts_under_a_profiler_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", cProfile)
    assert surveyed(PROGRAM)["Base: margin"] == 0.2


@pytest.mark.parametrize(
    "held, read",
    [
        ("os.environ['MY_T'] = 'VALUE'; NAME = 'MY_T'", "(lambda name: os.getenv(name))(NAME)"),
        ("x = types.ModuleType('mine'); x.t = VALUE; KEY = 't'", "getattr(x, KEY)"),
        ("x = types.MappingProxyType({'t': VALUE})", "max(x.items())"),
        ("x = {'t': VALUE}.values()", "max(x)"),
        ("x = (t for t in [VALUE])", "next(x)"),
        ("x = torch.jit.trace(lambda y: VALUE * y, torch.ones(1))", "x"),
        ("x = argparse.Namespace(t=VALUE, episodes=EPISODES)", "print(x)"),
    ],
)
def test_other_ways_to_hold_a_constant(monkeypatch, held, read):
    monkeypatch.setenv("MY_T", "")
    program = f"import argparse, os, types, torch\n{held}\nroot = lambda: {read}"
    first, again, other = (
        surveyed(program.replace("VALUE", t).replace("EPISODES", n)) for t, n in ("12", "13", "42")
    )
    assert first == again != other


@pytest.mark.parametrize(
    "held", ["(1, T)", "{'a': 1, 'b': T}", "namedtuple('P', 'a b')(1, T)", "torch.tensor(T)"]
)
def test_a_swept_number_in_a_container_is_the_only_difference(held):
    program = f"import torch\nfrom collections import namedtuple\nx = {held}\nroot = lambda: print(x)"
    first, second = (surveyed(program.replace("T)", f"{t})").replace("T}", f"{t}}}")) for t in (2, 3))
    assert [(first[key], second[key]) for key in first if first[key] != second[key]] == [(2, 3)]
