"""Running a batch through a Trainer: in one process, or data-parallel across MPI ranks.

For each batch, rank 0 broadcasts the weights, sends each rank a shard of the rows, and gets back
the sum of the gradients. It alone reads files, updates, saves and decides when to stop. So the
ranks need no shared disk, their weights cannot drift apart, and any number can resume a run.
"""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import plugins
from harness.checkpoint import Checkpoint, RowReader, Tensor
from harness.contracts import Backend, Options
from harness.errors import BackendError, HarnessError, UsageError
from harness.formats.gguf import GGML_TYPES, block_tensor
from harness.system.machine import allowed_cores, available_bytes, cpu_quotas, thread_count
from harness.system.terminal import KILL_SIGNALS
from harness.trainer import IGNORED, Buffer, Tokens, Trainer

# A call to the trainer reads every weight and rewrites every gradient, which costs about as much
# as this many tokens. So rows share a micro-batch until their padding would cost more than that.
CALL_COST = 32
# Launchers state the number of ranks here: Open MPI; and MPICH, Intel MPI and Slurm's PMI-2.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
MESSAGE_FLOATS = 1 << 20  # This bounds MPI's own buffers, and keeps counts within a C int.
SPIN_SECONDS, SLEEP_SECONDS = 0.05, 0.001


@contextmanager
def join(
    threads: int | None, backend: plugins.BackendChoice | None
) -> Iterator[ProcessGroup | None]:
    """Give the group to train with. Other ranks serve rank 0, and get None once it has finished."""
    world = _world()
    if world is None:
        yield ProcessGroup([Rank.here(threads)])
        return
    with _aborting_on_error():
        group = _MpiGroup(world, world.allgather(Rank.here(threads)))
        if world.rank:
            group.serve(backend if isinstance(backend, Backend) else None)
    try:
        yield None if world.rank else group
    finally:
        group.dismiss()


@dataclass(frozen=True)
class Shard:
    """Some rows of a batch, as (rows, time). Each row has a target, and padding after its last."""

    tokens: Tokens
    targets: Tokens
    batch_targets: int  # The loss is a mean over this many: those of the whole batch.
    max_rows: int  # in a micro-batch
    backward: bool

    @classmethod
    def of(cls, batch: tuple[Tokens, Tokens], max_rows: int, backward: bool) -> Shard:
        return cls(*batch, int(np.count_nonzero(batch[1] != IGNORED)), max_rows, backward)

    @property
    def lengths(self) -> NDArray[np.intp]:
        padding = np.argmax(self.targets[:, ::-1] != IGNORED, axis=1)
        return np.asarray(self.targets.shape[1] - padding)

    def split(self, count: int) -> list[Shard]:
        """Return shards with about as many tokens each. With too few rows, the last are empty."""
        order = np.argsort(-self.lengths, kind="stable")
        parts = (order[first::count] for first in range(count))
        return [replace(self, tokens=self.tokens[r], targets=self.targets[r]) for r in parts]

    def run(self, trainer: Trainer) -> float:
        """Return these rows' part of the batch's mean loss. If backward, add its gradient too."""
        loss = 0.0
        for tokens, targets in self._micro_batches():
            share = int(np.count_nonzero(targets != IGNORED)) / self.batch_targets
            if self.backward:
                loss += share * trainer.backward(tokens, targets, share)
            else:
                loss += share * trainer.loss(tokens, targets)
        return loss

    def _micro_batches(self) -> Iterator[tuple[Tokens, Tokens]]:
        lengths = self.lengths
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            rows, width = order[: self.max_rows], lengths[order[0]]
            rows = rows[np.cumsum(width - lengths[rows]) <= CALL_COST]
            yield self.tokens[rows, :width], self.targets[rows, :width]
            order = order[len(rows) :]


@dataclass(frozen=True)
class Rank:
    """The resources of one process."""

    host: str
    cores: frozenset[int]  # its CPU affinity, which a launcher may have narrowed
    host_threads: int  # the limit for all the ranks on its host, from --threads and any CPU quota
    free_bytes: int

    @classmethod
    def here(cls, threads: int | None) -> Rank:
        limit = round(min([threads or os.cpu_count() or 1, *cpu_quotas()]))
        return cls(socket.gethostname(), frozenset(allowed_cores()), limit, available_bytes())

    def threads(self, ranks: Sequence[Rank]) -> int:
        """Return this rank's share of its host's threads. ``ranks`` includes it."""
        neighbours = [rank for rank in ranks if rank.host == self.host]
        claims = Counter(core for rank in neighbours for core in rank.cores)
        own_cores = len(self.cores) // max(claims[core] for core in self.cores)
        return max(1, min(own_cores, self.host_threads // len(neighbours)))


class ProcessGroup:
    """A process that trains alone. Under MPI, a subclass takes its place."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self.ranks = ranks
        self.threads = thread_count(ranks[0].threads(ranks))
        self.stop_requested = False  # If so, the loop saves and ends after this step.

    def start(self, trainer: Trainer, backend: Backend, options: Options) -> None:
        """Give every other rank a trainer like this one."""

    def run(self, trainer: Trainer, batch: Shard) -> float:
        """Return the batch's mean loss. If backward, add its whole gradient to ``trainer``'s."""
        return batch.run(trainer)

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Make a first Ctrl-C, kill or hang-up request a stop. A second raises at once."""
        was_signalled = False

        def handle(*_: object) -> None:
            nonlocal was_signalled
            if was_signalled:
                raise KeyboardInterrupt
            was_signalled = self.stop_requested = True

        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # Only it gets signals.
                # A signal that is ignored stays so, as a hang-up does under nohup.
                kills = [it for it in KILL_SIGNALS if signal.getsignal(it) != signal.SIG_IGN]
                for number in (signal.SIGINT, *kills):
                    stack.callback(signal.signal, number, signal.signal(number, handle))
            yield


def require_precision(backend: Backend, options: Options) -> None:
    if options.training_precision not in backend.training_precisions():
        raise BackendError(
            f"{backend.name} cannot train in {options.training_precision} here. bf16 needs the "
            "backend c_ref, on a CPU with AVX-512 BF16. Use --precision float32."
        )


class _MpiGroup(ProcessGroup):
    """Rank 0 calls ``start`` and ``run``, whose messages the other ranks answer in ``serve``."""

    def __init__(self, world: Any, ranks: Sequence[Rank]) -> None:
        super().__init__(ranks)
        self._world = world
        self._workers_idle = world.rank == 0  # They are waiting for this rank's next message.

    def start(self, trainer: Trainer, backend: Backend, options: Options) -> None:
        with self._exchange(
            [(trainer.config, plugins.argument_for(backend), options)] * len(self.ranks)
        ):
            self._broadcast_frozen(trainer.frozen)
            errors = self._world.gather(None)
        for rank, error in enumerate(errors):
            if error:
                raise BackendError(f"Rank {rank}, on {self.ranks[rank].host}: {error}")

    def run(self, trainer: Trainer, batch: Shard) -> float:
        shards = batch.split(len(self.ranks))
        with self._exchange(shards):
            losses, stops = zip(*self._run_shard(trainer, shards[0]), strict=True)
        if any(stops):
            self.stop_requested = True
        return float(sum(losses))

    def dismiss(self) -> None:
        if self._workers_idle:
            self._send([None] * len(self.ranks))

    def serve(self, instance: Backend | None) -> None:
        """Compute gradients for rank 0 until it sends None, on ``instance`` or its backend."""
        with self.deferring_signals():
            message = self._receive()
            if message is None:
                return
            config, backend_name, options = message
            options = replace(options, threads=self.ranks[self._world.rank].threads(self.ranks))
            tensors = self._broadcast_frozen({}) or {
                name: Tensor.from_array(name, np.broadcast_to(np.float32(0), shape))
                for name, shape in config.tensor_shapes().items()
            }
            try:
                backend = plugins.installed().training_backend(instance or backend_name)
                require_precision(backend, options)
                trainer = plugins.open_trainer(backend, Checkpoint(config, tensors), options)
            except HarnessError as error:
                self._world.gather(str(error))
                self._receive()  # Rank 0 reports the error, and dismisses every rank.
                return
            self._world.gather(None)
            with trainer:
                for shard in iter(self._receive, None):
                    self._run_shard(trainer, shard)
                    trainer.gradients.fill(0)

    def _run_shard(self, trainer: Trainer, shard: Shard) -> Any:
        """Every rank calls this, even with no rows. Rank 0 gets each one's loss and stop flag."""
        from mpi4py import MPI

        for chunk in _chunks(trainer.parameters):
            self._world.Bcast(chunk)
        loss = shard.run(trainer)
        if shard.backward:
            for chunk in _chunks(trainer.gradients):
                buffers = (chunk, None) if self._world.rank else (MPI.IN_PLACE, chunk)
                self._world.Reduce(*buffers, MPI.SUM)
        return self._world.gather((loss, self.stop_requested))

    def _broadcast_frozen(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rank 0 gives a LoRA run's base, and the other ranks get it at its stored size."""
        received = {}
        for name in self._world.bcast(list(tensors)):
            stored = self._world.bcast(_as_stored(tensors[name]) if name in tensors else None)
            if self._world.rank:
                received[name] = _from_stored(name, *stored)
        return received

    @contextmanager
    def _exchange(self, messages: Sequence[object]) -> Iterator[None]:
        """Send each rank its message. The body then makes the collective calls that follow it."""
        with _aborting_on_error():
            self._workers_idle = False
            self._send(messages)
            yield
            self._workers_idle = True

    def _send(self, messages: Sequence[object]) -> None:
        for rank in range(1, len(messages)):
            self._world.send(messages[rank], rank)

    def _receive(self) -> Any:
        """MPI's own wait spins, which would hold a core while rank 0 tokenises or saves."""
        spin_until = time.monotonic() + SPIN_SECONDS
        while not self._world.iprobe(source=0):
            time.sleep(SLEEP_SECONDS if time.monotonic() > spin_until else 0)
        return self._world.recv(source=0)


def _world() -> Any:
    """Return MPI's communicator if a launcher started several ranks, and otherwise None."""
    stated = next((os.environ[name] for name in SIZE_VARIABLES if name in os.environ), None)
    if stated == "1" or (stated is None and "PMIX_RANK" not in os.environ):
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # RuntimeError means it found no MPI library.
        raise UsageError(
            f"An MPI launcher started this command, but mpi4py cannot be loaded ({error}). "
            'In llama-harness\'s folder, run `pip install ".[mpi]"`, or train without mpiexec.'
        ) from None
    if stated not in (None, str(MPI.COMM_WORLD.size)):
        raise UsageError(
            f"The launcher started {stated} ranks, but {MPI.get_vendor()[0]}, which mpi4py loaded, "
            f"sees {MPI.COMM_WORLD.size}. Use the mpiexec that belongs to that library."
        )
    return MPI.COMM_WORLD


@contextmanager
def _aborting_on_error() -> Iterator[None]:
    """After an error the other ranks would wait for ever, so abort them when this one exits."""
    try:
        yield
    except BaseException:
        from mpi4py.run import set_abort_status

        set_abort_status(1)
        raise


def _as_stored(tensor: Tensor) -> tuple[Any, ...]:
    """Return a tensor's shape, type, rows and scales, which can be pickled."""
    if tensor.packed:
        return tensor.shape, tensor.packed.type, tensor.packed.read_rows(0, tensor.shape[0]), None
    scales = tensor.scales() if tensor.group_size else None
    return tensor.shape, tensor.dtype, tensor.stored(), scales


def _from_stored(name: str, shape: tuple[int, ...], kind: Any, rows: Any, scales: Any) -> Tensor:
    def reader(array: Any) -> RowReader:
        return lambda start, stop: array[start:stop]

    if kind in GGML_TYPES:
        return block_tensor(name, shape, GGML_TYPES[kind], reader(rows))
    if scales is None:
        return Tensor(name, shape, kind, reader(rows))
    return Tensor(name, shape, kind, reader(rows), shape[1] // scales.shape[1], reader(scales))


def _chunks(buffer: Buffer) -> Iterator[Buffer]:
    return (buffer[at : at + MESSAGE_FLOATS] for at in range(0, len(buffer), MESSAGE_FLOATS))
