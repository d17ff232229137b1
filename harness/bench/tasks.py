"""What runs inside a contender's process. The clock is read here, next to the work."""

from __future__ import annotations

import pickle
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.bench.choosing import TOKENS_PER_QUERY
from harness.bench.contracts import (
    TEXT_KINDS,
    Guesses,
    Launch,
    LaunchingSession,
    Peer,
    Session,
    Subject,
    Workload,
)
from harness.bench.model_session import ModelSession
from harness.bench.plan import BenchModel
from harness.checkpoint import Checkpoint, Config, RowReader
from harness.conformance import check_backend, check_training
from harness.contracts import Backend, Options
from harness.formats.seeded import seeded_checkpoint
from harness.system import usage
from harness.system.worker import Failure

_session: Session  # this process serves one


class TokenCost(NamedTuple):
    """Roughly what one token costs a backend, in seconds for each parameter."""

    decode: float
    prefill: float

    def seconds(self, config: Config, workload: Workload) -> float:
        together = workload.tokens * self.prefill
        if workload.kind == "choose":
            together *= TOKENS_PER_QUERY
        if workload.kind == "train":  # the backward pass has two matmuls for each forward one
            return 3 * together * config.n_parameters
        passes = 1 if workload.kind in ("prefill", "embed") else workload.length
        return max(together, passes * self.decode) * config.active_parameters


class Sample(NamedTuple):
    tokens_per_s: float
    seconds: float  # for the workload, once
    own_clock: bool
    elapsed: float  # wall time, with the untimed parts
    others_cpu: float  # CPU seconds that other processes took meanwhile
    peak_memory: int
    guesses: Guesses
    launch: Launch | None
    waits: list[float]


def check_inference(backend: Backend) -> TokenCost:
    """Run the quick conformance cases, and estimate a token's cost, to skip hopeless models."""
    _require_none(check_backend(backend, quick=True).failures)
    # The difference between two sizes leaves out the fixed cost of a call.
    small, large = (Config(dim, 3 * dim, 1, 2, 2, 64, 16) for dim in (32, 256))
    extra = large.n_parameters - small.n_parameters
    costs = zip(_token_seconds(backend, small), _token_seconds(backend, large), strict=True)
    return TokenCost(*(max(0.0, high - low) / extra for low, high in costs))


def check_trainer(backend: Backend) -> None:
    _require_none(check_training(backend, quick=True).failures)


def start(
    peer: Peer,
    model: BenchModel,
    scratch: Path,
    threads: int,
    setting: str,
    workloads: Sequence[Workload],
) -> float:
    """Load the model, and return the seconds that took, less those spent making random weights."""
    global _session
    checkpoint, read_times = model.open(), list[float]()
    if model.path is None:
        checkpoint = _with_timed_reads(checkpoint, read_times)
    has_text = workloads[0].kind in TEXT_KINDS
    subject = Subject(checkpoint, scratch, model.tokenizer_path() if has_text else None, model.path)
    peer.prepare(subject)
    read_times.clear()
    began = time.perf_counter()
    _session = peer.start(subject, threads, setting, workloads)
    return max(0.0, time.perf_counter() - began - sum(read_times))


def output(tokens: list[int]) -> NDArray[np.float32] | list[int] | None:
    """Return the session's logits for these tokens, or else its greedy tokens, to be checked."""
    logits = _session.logits(tokens)
    return np.asarray(logits) if logits is not None else _session.greedy(len(tokens) - 1) or None


def launch() -> Launch | None:
    return _session.launch if isinstance(_session, LaunchingSession) else None


def first_loss(workload: Workload) -> float | None:
    loss = _session.loss(workload)
    return None if loss is None else float(loss)


def sample(workload: Workload, shortest: float = 0.0) -> Sample | None:
    """Do the workload, and again until ``shortest`` seconds have passed."""
    rounds: list[tuple[int, float, bool]] = []
    others, began = usage.others_cpu(), time.perf_counter()
    while not rounds or time.perf_counter() - began < shortest:
        rounds.append(_once(_session, workload))
    elapsed, others = time.perf_counter() - began, usage.others_cpu() - others
    tokens, seconds, own_clock = map(sum, zip(*rounds, strict=True))
    if workload.kind == "generate" and not tokens:
        return None  # the reply ended with its first token
    if not (tokens > 0 and 0 < seconds < float("inf")):
        raise Failure(f"it reported {tokens} tokens in {seconds} s; try a greater --length")
    rate = tokens / seconds
    return Sample(
        rate,
        workload.tokens / rate,
        bool(own_clock),
        elapsed,
        others,
        usage.peak_memory(),
        _session.guesses(),
        launch(),
        _session.waits(),
    )


def pickling_error(peer: Peer) -> str | None:
    try:
        pickle.dumps(peer)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        return f"it cannot be pickled into another process: {error}"
    return None


def _require_none(failures: dict[str, str]) -> None:
    for case, why in failures.items():
        raise Failure(f"fails the conformance case {case}: {why}")


def _token_seconds(backend: Backend, config: Config) -> list[float]:
    costs, session = [], ModelSession(backend, seeded_checkpoint(config), Options())
    with session.model:
        for workload in Workload("decode", 1), Workload("prefill", 8):
            times: list[float] = []
            while len(times) < 2 or (len(times) < 10 and sum(times) < 0.3):
                times.append(_once(session, workload)[1])
            costs.append(min(times) / workload.length)
    return costs


def _with_timed_reads(checkpoint: Checkpoint, seconds: list[float]) -> Checkpoint:
    def timed(read: RowReader) -> RowReader:
        def read_rows(start: int, stop: int) -> NDArray[Any]:
            began = time.perf_counter()
            rows = read(start, stop)
            seconds.append(time.perf_counter() - began)
            return rows

        return read_rows

    tensors = {n: replace(t, read_rows=timed(t.read_rows)) for n, t in checkpoint.tensors.items()}
    return Checkpoint(checkpoint.config, tensors)


def _once(session: Session, workload: Workload) -> tuple[int, float, bool]:
    session.ready(workload)
    began = time.perf_counter()
    timing = session.run(workload)
    seconds = time.perf_counter() - began
    return (workload.tokens, seconds, False) if timing is None else timing
