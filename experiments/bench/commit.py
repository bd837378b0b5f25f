"""Another commit's step as a contender. It runs in its own process, with that commit's defaults."""

import subprocess
import sys
from pathlib import Path

WORKER = """
import random, sys, torch, train
from experiments.bench.measure import clock, peak_bytes
from experiments.bench.step import Case

device = torch.device(sys.argv[2])
case = Case(sys.argv[1], device, batch_size=int(sys.argv[3]), steps=int(sys.argv[4]))
work = lambda: (train.fit(case.learner, case.module, case.batch, random.Random(0)), clock(device))
for line in sys.stdin:
    print(peak_bytes(work, device) if line == "peak\\n" else work(), flush=True)
"""


class Commit(subprocess.Popen[str]):
    def __init__(self, commit: str, folder: Path, model: str, device: str, batch: int, steps: int) -> None:
        clone = ["git", "clone", "--quiet", "--no-checkout", str(Path(__file__).parents[2]), str(folder)]
        for command in (clone, ["git", "-C", str(folder), "checkout", "--quiet", commit, "--"]):
            if subprocess.run(command).returncode:
                raise ValueError(f"--against {commit} is no commit of this clone")
        worker = [sys.executable, "-c", WORKER, model, device, str(batch), str(steps)]
        super().__init__(worker, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __call__(self, request: str = "step") -> str:
        assert self.stdin and self.stdout
        print(request, file=self.stdin, flush=True)
        if not (reply := self.stdout.readline()):
            raise ValueError("that commit's step failed")
        return reply

    def peak_bytes(self) -> int:
        return int(self("peak"))
