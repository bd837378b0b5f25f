"""The workers of a torchrun launch. They exchange no tensors, only share a folder and wait for each other."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from plumbing.console import QUIET


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    local_rank: int | None = None  # which of its node's GPUs is this worker's

    def wait(self) -> None:
        """Until every worker has come this far."""
        if self.size > 1:
            try:
                dist.barrier()
            except RuntimeError:
                raise ConnectionError(
                    "another worker has stopped; the same command resumes the run"
                ) from None

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """Worker 0 runs the block, and only then the others."""
        if self.rank > 0:
            self.wait()
        yield
        if self.rank == 0:
            self.wait()


ALONE = Team()
TEAM = ContextVar("team", default=ALONE)


@contextmanager
def join() -> Iterator[Team]:
    """Inside the block, the workers of a torchrun launch share each run. Any other process stays alone."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield ALONE
        return
    dist.init_process_group("gloo", timeout=timedelta(days=365))  # a resumed share can be empty, another days
    token = TEAM.set(Team(dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"])))
    quiet = QUIET.set(dist.get_rank() > 0)
    try:
        yield TEAM.get()
    finally:
        QUIET.reset(quiet)
        TEAM.reset(token)
        dist.destroy_process_group()
