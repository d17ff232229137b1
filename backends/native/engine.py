"""The Engine of the C backends: each forward pass is one native call, made without the GIL."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Config
from harness.contracts import Cost, Engine, Floats, Sampling, Step
from harness.errors import BackendError
from harness.system.machine import performance_cores
from harness_backends.native._native import ffi, lib
from harness_backends.native.formats import WeightFormat
from harness_backends.native.runtimes import Pointer, Runtimes, shared_runtimes, zeroed_pages
from harness_backends.native.tuner import PREFETCH_BYTES, STREAMS, Tuner, Tuning, thread_counts
from harness_backends.native.weights import Weights

ROWS, FLOATS = ffi.typeof("Row[]"), ffi.typeof("float[]")
SIMILAR_DEPTH = 64  # The tuner compares passes whose KV caches are this close in length.


class NativeEngine(Engine):
    samples = gives_hidden_states = True

    def __init__(self, config: Config, runtimes: Runtimes, weights: Weights) -> None:
        super().__init__(config)
        self._runtimes, self._weights = runtimes, weights
        self._sampling_runtimes = shared_runtimes(runtimes.kernels, 1)
        self._shape = ffi.new("Shape *", weights.model.shape)  # a copy, which outlives the weights
        self._settings = ffi.new("Settings *")
        start = Tuning(min(runtimes.threads, performance_cores()), STREAMS[1], PREFETCH_BYTES[1])
        counts = thread_counts(start.threads, runtimes.threads)
        # For passes of one row, of a few, and of many. Only the first two read weights as streams.
        self.tuners = [Tuner(start, counts, tunes_streams) for tunes_streams in (True, True, False)]

    def fix_settings(self, trace: Pointer = ffi.NULL, **tuning: int) -> None:
        """Stop tuning, and run every pass with these fields of a Tuning."""
        fixed = self.tuners[0].best._replace(**tuning)
        assert 1 <= fixed.threads <= self._runtimes.threads and 1 <= fixed.streams <= max(STREAMS)
        self.tuners = [Tuner(fixed, [fixed.threads], tunes_streams=False)] * len(self.tuners)
        self._settings.trace = trace

    def quantized(self, formats: Sequence[WeightFormat], room: int) -> NativeEngine | None:
        """Return a self-draft model, in the first format that is much smaller and fits ``room``."""
        with self._lock:
            self._require_open()
            weights = self._weights.quantized(self._runtimes, formats, room)
            return NativeEngine(self.config, self._runtimes, weights) if weights else None

    def allocate(self, capacity: int) -> Pointer:
        return zeroed_pages(self.cache_bytes(capacity), "cache")

    def cache_bytes(self, positions: int) -> int:
        return int(lib.cache_bytes(self._shape, positions))

    def copy_prefix(self, source: Pointer, target: Pointer, length: int) -> None:
        ffi.memmove(target, source, self.cache_bytes(length))

    def compute(self, steps: Sequence[Step]) -> Floats:
        rows: list[tuple[Any, ...]] = []
        wanted = depths = n_states = 0
        for step in steps:
            end = step.position + len(step.tokens)
            for position, token in enumerate(step.tokens, step.position):
                rows.append((step.state, token, position, position >= end - step.n_logits))
            if step.hidden_states is not None:
                for row, states in enumerate(step.hidden_states, -len(step.hidden_states)):
                    rows[row] += (ffi.from_buffer(FLOATS, states),)
                n_states += len(step.hidden_states)
            wanted += step.n_logits
            depths += step.position
            self._weights.rope.extend_to(end)
        logits, n = np.empty(wanted * self.config.vocab_size, np.float32), len(rows)
        size = n, wanted, n_states, depths // len(steps) // SIMILAR_DEPTH
        arguments = ffi.new(ROWS, rows), n, ffi.from_buffer(FLOATS, logits)
        self._run_tuned(n, size, lib.run_pass, *arguments)
        return logits

    def sample(self, logits: NDArray[np.float32], sampling: Sampling, uniform: float) -> int:
        arguments = ffi.from_buffer(FLOATS, logits), len(logits), [sampling], uniform
        token: int = self._sampling_runtimes.call(
            lib.sample_token, *arguments, self._settings.trace
        )
        if token == lib.NO_MEMORY:
            raise BackendError("Memory ran out while sampling. Free some.")
        return token

    def compute_and_sample(
        self, step: Step, sampling: Sampling, uniforms: Sequence[float], stop_ids: Collection[int]
    ) -> list[int]:
        self._weights.rope.extend_to(step.position + len(uniforms))
        fields = {  # The struct does not own its buffers, so this must outlive the call.
            "row": (step.state, step.tokens[0], step.position, True),
            "sampling": sampling,
            "max_steps": len(uniforms),
            "uniforms": ffi.new("double[]", uniforms),
            "n_stop_ids": len(stop_ids),
            "stop_ids": ffi.new("int[]", list(stop_ids)),
            "logits": ffi.new(FLOATS, self.config.vocab_size),
            "tokens": ffi.new("int[]", len(uniforms)),
        }
        decoding = ffi.new("Decoding *", fields)
        self._run_tuned(1, (len(uniforms), step.position // SIMILAR_DEPTH), lib.decode, decoding)
        return list(ffi.unpack(decoding.tokens, decoding.n_tokens))

    def _run_tuned(self, n_rows: int, size: object, function: Pointer, *arguments: Any) -> None:
        """Call a function of engine_api.h with the tuner's settings, and tell it the time taken."""
        tuner, settings = self.tuners[(n_rows > 1) + (n_rows > lib.FEW_TOKENS)], self._settings
        settings.threads, settings.streams, settings.prefetch_bytes = tuner.choose(size)
        seconds = self._runtimes.call(function, settings, self._weights.model, *arguments)
        if seconds < 0:
            raise BackendError(
                f"Memory or threads ran out on {n_rows:,} tokens. Feed fewer at a time."
            )
        tuner.record(size, seconds)

    @contextmanager
    def profile(self) -> Iterator[dict[str, Cost]]:
        costs: dict[str, Cost] = {}
        self._settings.trace = trace = ffi.new("Trace *")
        try:
            yield costs
        finally:
            with self._lock:  # A pass may still be writing to the trace.
                self._settings.trace = ffi.NULL
        for number in range(lib.N_OPERATIONS):
            name = ffi.string(ffi.cast("Operation", number)).lower().replace("_", " ")
            costs[name] = Cost(trace.seconds[number], trace.bytes[number], trace.flops[number])
        costs["barriers"] = Cost(trace.barrier_seconds)

    def release(self) -> None:
        del self._runtimes, self._weights
