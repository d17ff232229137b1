"""The processes that share a run: one, or the ranks that an MPI launcher started."""

from __future__ import annotations

import os
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from harness.contracts import Backend, Options
from harness.errors import BackendError
from harness.system.control_groups import available_bytes, cpu_quotas
from harness.system.cores import allowed_cores, thread_count
from harness.trainer import Trainer
from harness.training.passes import Work


@dataclass(frozen=True)
class Rank:
    """What one process has to work with."""

    host: str
    cores: frozenset[int]  # that it may run on; a launcher may bind each rank to its own
    host_threads: int  # for all the ranks there, by --threads and any CPU quota
    free_bytes: int

    @classmethod
    def here(cls, threads: int | None) -> Rank:
        most = round(min([threads or os.cpu_count() or 1, *cpu_quotas()]))
        return cls(socket.gethostname(), frozenset(allowed_cores()), most, available_bytes())

    def threads(self, ranks: Sequence[Rank]) -> int:
        """Its share of its host. ``ranks`` includes it."""
        neighbours = [rank for rank in ranks if rank.host == self.host]
        claims = Counter(core for rank in neighbours for core in rank.cores)
        own_cores = len(self.cores) // max(claims[core] for core in self.cores)
        return max(1, min(own_cores, self.host_threads // len(neighbours)))


class ProcessGroup:
    """A process on its own. Under MPI, rank 0 holds the subclass that leads the others."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self.ranks = ranks
        self.threads = thread_count(ranks[0].threads(ranks))
        self.asked_to_stop = False  # by a signal to another rank

    def start(self, trainer: Trainer, backend: Backend, options: Options) -> None:
        """Give every rank a trainer like this one."""

    def run(self, trainer: Trainer, work: Work) -> float:
        """The batch's mean loss. Going backward, its whole gradient is added to ``trainer``'s."""
        return work.run(trainer)


def require_precision(backend: Backend, options: Options) -> None:
    if options.training_precision not in backend.training_precisions():
        raise BackendError(
            f"{backend.name} cannot train in {options.training_precision} here. bf16 needs the "
            "backend c_ref, on a CPU with AVX-512 BF16. Use --precision float32."
        )
