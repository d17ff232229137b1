"""Decoding, batches and prefill as a Model's requests, so that a speed is what its user gets.

The scheduler, the sampler, the detokenizer and the stream are all in the timed part.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from harness.bench.contracts import Session, Timing, Workload, decoding_prompts, prompt_tokens
from harness.checkpoint import Checkpoint
from harness.contracts import Backend, Engine, Options
from harness.engine import sequence
from harness.engine.params import GenerationSettings
from harness.engine.stream import TextStream
from harness.model import Model
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.config import TokenizerConfig


class ModelSession(Session):
    def __init__(self, backend: Backend, checkpoint: Checkpoint, options: Options) -> None:
        tokenizer = IdTokenizer(checkpoint.config.vocab_size)
        self.model = Model(backend, checkpoint, options, lambda: tokenizer)
        self._streams: list[TextStream] = []

    def ready(self, workload: Workload) -> None:
        if workload.kind != "prefill":
            self._start_streams(workload)
        elif workload.depth:  # A request cuts the sequence's KV cache back to its own prompt.
            context = prompt_tokens(self.model.config, workload.depth)
            list(self._sequence.generate(context, **_settings(workload, 1)))

    def run(self, workload: Workload) -> Timing | None:
        if workload.kind == "prefill":
            self._prefill(workload)
            return None
        began = time.perf_counter()
        n_steps = sum(1 for _ in zip(*self._streams, strict=True)) - 1  # ``ready`` made the first
        return Timing(n_steps * workload.batch, time.perf_counter() - began, own_clock=False)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return engine_logits(self.model._engine, tokens)

    @cached_property
    def _sequence(self) -> sequence.Sequence:
        return self.model.sequence()

    def _prefill(self, workload: Workload) -> None:
        prompt = prompt_tokens(self.model.config, workload.depth + workload.length)
        source = self._sequence if workload.depth else self.model
        stream = source.generate(prompt, **_settings(workload, 1))
        stream._request.use_prefix_cache = False
        list(stream)

    def _start_streams(self, workload: Workload) -> None:
        """Run each request to its first token, so that only passes of the whole batch are left."""
        runner, prompts = self.model._runner, decoding_prompts(self.model.config, workload)
        first = self.model.generate(prompts[0], **_settings(workload, 1 + workload.length))
        self._streams = [first, *(first.sibling(None, prompt) for prompt in prompts[1:])]
        requests = [stream._request for stream in self._streams]
        for request in requests:
            request.use_prefix_cache = workload.depth > 0  # The context is computed only once.
            runner.want(request, 1, threading.get_ident())
        runner.wait(requests[0].group, lambda: all(it.outputs or it.finished for it in requests))


class IdTokenizer(Tokenizer):
    """Spells each token as its id. It has no stop tokens, so a text always has its full length."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__(TokenizerConfig(spacing="never"), vocab_size, {}, lambda piece: None)

    @property
    def files(self) -> Mapping[str, bytes]:
        return {}

    def _encode_plain(self, text: str, after: int | None) -> list[int]:
        return [int(word) for word in text.split() if word.isdecimal()]

    def _piece(self, token: int) -> str:
        return f" {token}"

    def _bytes(self, token: int) -> bytes:
        return b" %d" % token


def engine_logits(engine: Engine, tokens: Sequence[int]) -> NDArray[np.float32]:
    """Return the logits of a prompt and one decoding step, since each may have its own kernels."""
    with engine.new_cache(len(tokens)) as cache:
        parts = filter(None, [tokens[:-1], tokens[-1:]])
        return np.concatenate([engine.forward([(cache, part, "all")]) for part in parts])


def _settings(workload: Workload, max_tokens: int) -> GenerationSettings:
    return {"temperature": workload.temperature, "speculate": False, "max_tokens": max_tokens}
