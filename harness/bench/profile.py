"""Where the time of a token goes: each kind of operation, barriers, sampling and Python."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from harness.bench.contracts import Workload
from harness.bench.model_session import ModelSession
from harness.checkpoint import Checkpoint
from harness.contracts import Backend, Cost, Options
from harness.errors import BackendError

MIN_SECONDS = 2.0


class Row(NamedTuple):
    operation: str
    share: float
    seconds_per_token: float
    gb_per_s: float | None  # of weights, or in attention of keys and values
    gflops: float | None


def profile(
    backend: Backend, checkpoint: Checkpoint, options: Options, workload: Workload
) -> list[Row]:
    """Profile a decode, batch or prefill workload. The last row is the time outside C."""
    session = ModelSession(backend, checkpoint, options)
    totals: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(Cost._fields)))
    seconds, tokens = 0.0, 0
    with session.model:
        session.ready(workload)
        session.run(workload)  # This warms up the caches and the tuner.
        while seconds < MIN_SECONDS:
            session.ready(workload)
            with session.model._engine.profile() as costs:
                began = time.perf_counter()
                session.run(workload)
                seconds += time.perf_counter() - began
            if not costs:
                raise BackendError(
                    f"The backend {backend.name} does not time its operations. "
                    "Profile c_ref or quant_int8."
                )
            tokens += workload.tokens
            for operation, cost in costs.items():
                totals[operation] += cost
    summed = {operation: Cost(*total.tolist()) for operation, total in totals.items()}
    summed["Python"] = Cost(seconds - sum(cost.seconds for cost in summed.values()))
    return [
        Row(
            operation,
            cost.seconds / seconds,
            cost.seconds / tokens,
            cost.bytes / cost.seconds / 1e9 if cost.bytes else None,
            cost.flops / cost.seconds / 1e9 if cost.flops else None,
        )
        for operation, cost in summed.items()
    ]
