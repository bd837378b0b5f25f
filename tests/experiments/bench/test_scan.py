import pytest

import ssm_scan
from experiments.bench import scan
from helpers import CPU


def test_the_scan_benchmark_checks_its_peers(monkeypatch, capsys):
    monkeypatch.setattr(scan, "SHAPES", [(2, 5, 8, 4)])
    scan.compare(CPU, 1, compile_loop=False)
    assert "mambapy against float64" in capsys.readouterr().out
    peers = scan.peers
    wrong = {"wrong": lambda *inputs: 1.001 * ssm_scan.scan_loop(*inputs)}
    monkeypatch.setattr(scan, "peers", lambda *args: peers(*args) | wrong)
    with pytest.raises(FloatingPointError, match="wrong against float64: relative error 1.0e-03"):
        scan.compare(CPU, 1, compile_loop=False)
