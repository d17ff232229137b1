"""Where the time of a token goes: each kind of operation, barriers, sampling and Python."""

from __future__ import annotations

import itertools
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness import plugins
from harness.bench.contracts import Workload
from harness.bench.model_session import ModelSession
from harness.bench.plan import BenchModel, Plan
from harness.bench.results import describe
from harness.bench.tables import figure, plain, table, threads_label
from harness.checkpoint import Checkpoint
from harness.contracts import Backend, CacheType, Cost, Options
from harness.errors import BackendError, UsageError

MIN_SECONDS = 2.0
VERSION = 1  # of the JSON
HEADERS = ("operation", "share", "µs a token", "GB/s", "GFLOPS")


class Row(NamedTuple):
    operation: str
    share: float
    seconds_per_token: float
    gb_per_s: float | None  # of weights, or in attention of keys and values
    gflops: float | None


class Profile(NamedTuple):
    model: str
    backend: str
    threads: int
    workload: Workload
    rows: list[Row]

    @property
    def tokens_per_s(self) -> float:
        return 1 / sum(row.seconds_per_token for row in self.rows)


def profiles(
    models: Sequence[BenchModel], backends: Sequence[str], plan: Plan, cache: CacheType
) -> Iterator[Profile]:
    """Profile each combination. With no ``backends``, a model runs on its default one."""
    for model, name in itertools.product(models, list[str | None](backends) or [None]):
        checkpoint, label = model.open(), model.label
        backend = plugins.installed().backend_for(checkpoint, name)
        for threads, kind, temperature in itertools.product(
            plan.threads, plan.kinds, plan.temperatures
        ):
            workload = replace(plan.workload(kind, model.config), temperature=temperature)
            if not workload.length:
                raise UsageError(
                    f"The context of {model.name} is only {model.config.seq_len:,} tokens. "
                    "Lower --depth."
                )
            options = plugins.options_for(backend, threads, cache)
            rows = profile(backend, checkpoint, options, workload)
            yield Profile(label, backend.name, threads, workload, rows)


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
                timing = session.run(workload)
                seconds += time.perf_counter() - began
            if not costs:
                raise BackendError(
                    f"The backend {backend.name} does not time its operations. "
                    "Profile c_ref or quant_int8."
                )
            tokens += (timing or workload).tokens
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


def as_table(found: Profile, markdown: bool) -> str:
    work = found.workload
    parts = [f"{found.model} on {found.backend}", threads_label(found.threads)]
    parts.append(f"batch of {work.batch}" if work.kind == "batch" else work.kind)
    parts.append(f"{work.length:,} tokens" + (f" at depth {work.depth:,}" if work.depth else ""))
    parts.append(f"temperature {work.temperature:g}" if work.temperature else "greedy")
    title = plain(f"{', '.join(parts)}: {figure(found.tokens_per_s)} tokens a second", markdown)
    rows = [
        [row.operation, f"{row.share:.1%}", figure(1e6 * row.seconds_per_token)]
        + [figure(rate) if rate else "" for rate in (row.gb_per_s, row.gflops)]
        for row in found.rows
    ]
    return f"{title}\n\n{table(rows, HEADERS, markdown)}"


def as_json(found: Iterable[Profile]) -> str:
    records = [
        {"model": it.model, "backend": it.backend, "threads": it.threads}
        | {"workload": it.workload.kind}
        | {key: getattr(it.workload, key) for key in ("length", "depth", "batch", "temperature")}
        | {"tokens_per_s": it.tokens_per_s, "rows": [row._asdict() for row in it.rows]}
        for it in found
    ]
    return json.dumps({"version": VERSION, "machine": describe(), "profiles": records}, indent=1)
