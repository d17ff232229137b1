"""llama.cpp through its C interface, so that Python adds only a few calls to each pass."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.ctypeslib import as_array
from numpy.typing import NDArray

from harness.bench.contracts import Session, Workload, prompt_tokens
from harness.checkpoint import Config
from harness.errors import BackendError


class LlamaCppSession(Session):
    def __init__(
        self, path: Path, config: Config, threads: int, flash_attention: bool, cache_type: str
    ) -> None:
        llama.llama_backend_init()
        self._model = llama.llama_model_load_from_file(
            bytes(path), llama.llama_model_default_params()
        )
        if not self._model:
            raise BackendError("llama.cpp could not load the model.")
        weakref.finalize(self, llama.llama_model_free, self._model)
        self._config = config
        self._params = params = llama.llama_context_default_params()
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = int(flash_attention)
        params.type_k = params.type_v = getattr(llama, f"GGML_TYPE_{cache_type}")
        self._contexts: dict[tuple[int, int], _Context] = {}  # by depth and batch
        self._inputs: list[list[int]] = []

    def ready(self, workload: Workload) -> None:
        depth, batch, end = workload.depth, workload.batch, workload.depth + workload.length
        context = self._contexts.get((depth, batch))
        if context is None or context.capacity < end:
            context = self._contexts[depth, batch] = self._new_context(end, batch)
            kept = 0
        else:
            kept = context.truncate(depth)
        if kept < depth:
            context.feed(prompt_tokens(self._config, depth), 0)
            context.fork(batch)
        self._inputs = [prompt_tokens(self._config, end, row)[depth:] for row in range(batch)]

    def run(self, workload: Workload) -> None:
        context = self._contexts[workload.depth, workload.batch]
        if workload.kind == "prefill":
            context.feed(self._inputs[0], workload.depth)
            context.logits(1).argmax()
        else:
            context.decode([tokens[0] for tokens in self._inputs], workload.depth, workload.length)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The first half comes from one prompt and the rest token by token, to check both paths."""
        context, rows = self._new_context(len(tokens), 1), []
        half = min(max(1, len(tokens) // 2), self._params.n_batch)
        for start, stop in [(0, half), *((at, at + 1) for at in range(half, len(tokens)))]:
            context.feed(tokens[start:stop], start, all_logits=True)
            rows.append(context.logits(stop - start).copy())
        return np.concatenate(rows)

    def _new_context(self, capacity: int, sequences: int) -> _Context:
        self._params.n_ctx, self._params.n_seq_max = capacity * sequences, sequences
        return _Context(self._model, self._params, self._config.vocab_size)


class _Context:
    """The KV caches of some sequences, and the batch that feeds them."""

    def __init__(self, model: Any, params: Any, vocab_size: int) -> None:
        self.handle: Any = llama.llama_init_from_model(model, params)
        if not self.handle:
            raise BackendError("llama.cpp could not make a context with these settings.")
        self._vocab_size = vocab_size
        self.capacity = llama.llama_n_ctx(self.handle) // params.n_seq_max  # it rounds up
        self._memory: Any = llama.llama_get_memory(self.handle)
        self._batch_size = room = llama.llama_n_batch(self.handle)
        self._batch: Any = llama.llama_batch_init(room, 0, 1)
        weakref.finalize(self, llama.llama_free, self.handle)
        weakref.finalize(self, llama.llama_batch_free, self._batch)
        self._tokens = as_array(self._batch.token, (room,))
        self._positions = as_array(self._batch.pos, (room,))
        self._wanted = as_array(self._batch.logits, (room,))
        as_array(self._batch.n_seq_id, (room,)).fill(1)

    def truncate(self, length: int) -> int:
        """Return how many tokens are kept: none, if a recurrent state cannot be cut back."""
        if length and llama.llama_memory_seq_rm(self._memory, -1, length, -1):
            return length
        llama.llama_memory_clear(self._memory, False)
        return 0

    def fork(self, sequences: int) -> None:
        """Make the other sequences copies of the first."""
        for sequence in range(1, sequences):
            llama.llama_memory_seq_cp(self._memory, 0, sequence, -1, -1)

    def feed(self, tokens: Sequence[int], position: int, all_logits: bool = False) -> None:
        for start in range(0, len(tokens), self._batch_size):
            chunk = tokens[start : start + self._batch_size]
            count = len(chunk)
            self._fill(chunk, [0] * count)
            self._positions[:count] = np.arange(count) + position + start
            self._wanted[: count - 1], self._wanted[count - 1] = all_logits, True
            self._compute()

    def decode(self, first_tokens: Sequence[int], position: int, length: int) -> None:
        """Continue every sequence greedily, in step."""
        count = len(first_tokens)
        self._fill(first_tokens, range(count))
        self._wanted[:count] = True
        tokens, positions = self._tokens[:count], self._positions[:count]
        for at in range(position, position + length):
            positions.fill(at)
            self._compute()
            tokens[:] = self.logits(count).argmax(axis=1)

    def logits(self, rows: int) -> NDArray[np.float32]:
        """Return a view of the last pass's logits."""
        return as_array(llama.llama_get_logits(self.handle), (rows, self._vocab_size))

    def _fill(self, tokens: Sequence[int], sequences: Sequence[int]) -> None:
        self._batch.n_tokens = len(tokens)
        self._tokens[: len(tokens)] = tokens
        lists = self._batch.seq_id
        for index, sequence in enumerate(sequences):
            lists[index][0] = sequence

    def _compute(self) -> None:
        if status := llama.llama_decode(self.handle, self._batch):
            raise BackendError(f"llama_decode returned {status}.")
