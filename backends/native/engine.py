"""The Engine of the C backends: each forward pass is one native call, made without the GIL."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.adapters import LowRank
from harness.checkpoint import Config
from harness.contracts import Cost, Engine, Floats, Sampling, Step
from harness.errors import BackendError
from harness.system.machine import performance_cores
from harness_backends.native._native import ffi, lib
from harness_backends.native.adapter import NativeAdapter
from harness_backends.native.formats import WeightFormat
from harness_backends.native.recurrent import MAX_REWIND, RecurrentState, StateMemory, Update
from harness_backends.native.runtimes import Pointer, Runtimes, shared_runtimes, zeroed_pages
from harness_backends.native.tuner import PREFETCH_BYTES, STREAMS, Tuner, Tuning, thread_counts
from harness_backends.native.weights import Weights

ROWS, FLOATS = ffi.typeof("Row[]"), ffi.typeof("float[]")
SIMILAR_DEPTH = 64  # The tuner compares passes whose KV caches are this close in length.


class SequenceState(NamedTuple):
    cache: Pointer  # all that is stored by position
    recurrent: RecurrentState | None


class NativeEngine(Engine):
    samples = gives_hidden_states = True

    def __init__(self, config: Config, runtimes: Runtimes, weights: Weights) -> None:
        super().__init__(config)
        self._runtimes, self._weights = runtimes, weights
        self._sampling_runtimes = shared_runtimes(runtimes.kernels, 1)
        model = weights.model
        self._span_bytes = model.layers[0].span_bytes
        self._state_memory = StateMemory(
            lib.delta_state_bytes(model), lib.delta_history_bytes(model)
        )
        if config.delta:
            self.max_rewind = MAX_REWIND
        self.computes_trees = config.features.isdisjoint({"delta", "shared_kv"})
        self._has_plain_rows = not (
            config.delta or config.ple_dim
        )  # A token's id is all they need.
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

    def load_adapter(self, updates: Mapping[str, LowRank]) -> NativeAdapter:
        with self._lock:
            self._require_open()
            return NativeAdapter(self._weights, updates)

    def allocate(self, capacity: int) -> SequenceState:
        cache = zeroed_pages(max(1, lib.cache_bytes(self._span_bytes, capacity)), "cache")
        return SequenceState(
            cache, RecurrentState(self._state_memory) if self.config.delta else None
        )

    def cache_bytes(self, positions: int) -> int:
        return (
            int(lib.cache_bytes(self._span_bytes, positions))
            + self._state_memory.bytes_per_sequence
        )

    def copy_prefix(self, source: SequenceState, target: SequenceState, length: int) -> None:
        ffi.memmove(target.cache, source.cache, lib.cache_bytes(self._span_bytes, length))
        if source.recurrent and target.recurrent:
            source.recurrent.copy_to(target.recurrent, length)

    def resume_point(self, state: SequenceState, length: int) -> int:
        return state.recurrent.resume_point(length) if state.recurrent else length

    def compute(self, steps: Sequence[Step]) -> Floats:
        rows: list[tuple[Any, ...]] = []
        wanted = depths = n_states = 0
        for step in steps:
            end, sequence = step.position + len(step.tokens), _sequence(step)
            for position, token in enumerate(step.tokens, step.position):
                rows.append((*sequence, token, position, position >= end - step.n_logits))
            if step.hidden_states is not None:
                for row, states in enumerate(step.hidden_states, -len(step.hidden_states)):
                    rows[row] += (ffi.from_buffer(FLOATS, states),)
                n_states += len(step.hidden_states)
            wanted += step.n_logits
            depths += step.position
            self._weights.rope.extend_to(end)
        logits, n = np.empty(wanted * self.config.vocab_size, np.float32), len(rows)
        size = n, wanted, n_states, depths // len(steps) // SIMILAR_DEPTH
        structs = ffi.new(ROWS, rows)
        arguments = n, size, lib.run_pass, structs, n, ffi.from_buffer(FLOATS, logits)
        if self._has_plain_rows:
            self._run_tuned(*arguments)
        else:
            with self._extra_inputs(steps, structs):
                self._run_tuned(*arguments)
        return logits

    @contextmanager
    def _extra_inputs(self, steps: Sequence[Step], rows: Pointer) -> Iterator[None]:
        """Give the rows their per-layer embeddings and recurrent states, for one pass."""
        embeddings: dict[int, Pointer] = {}
        if table := self._weights.ple_embedding:
            for row in rows:
                if (token := row.token) not in embeddings:
                    embeddings[token] = ffi.from_buffer(FLOATS, table.float32(token, token + 1))
                row.ple = embeddings[token]
        updates: list[Update] = []
        first = 0
        for step in steps:
            if state := step.state.recurrent:
                update = state.begin(
                    step.position, step.position + len(step.tokens), step.snapshots
                )
                updates.append(update)
                rows[first].recurrence = update.recurrence
                for length, snapshot in update.snapshots.items():
                    rows[first + length - 1 - step.position].snapshot = snapshot
            first += len(step.tokens)
        yield
        for update in updates:
            update.state.finish(update)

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
        if not self._has_plain_rows:
            return super().compute_and_sample(step, sampling, uniforms, stop_ids)
        self._weights.rope.extend_to(step.position + len(uniforms))
        fields = {  # The struct does not own its buffers, so this must outlive the call.
            "row": (*_sequence(step), step.tokens[0], step.position, True),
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
            if seconds := trace.seconds[number]:
                costs[name] = Cost(seconds, trace.bytes[number], trace.flops[number])
        costs["barriers"] = Cost(trace.barrier_seconds)

    def release(self) -> None:
        del self._runtimes, self._weights
        self._state_memory.free_spares()


def _sequence(step: Step) -> tuple[Pointer, Pointer]:
    """The fields of a Row that all of a sequence's tokens share."""
    return step.state.cache, step.adapter.pointer if step.adapter else ffi.NULL
