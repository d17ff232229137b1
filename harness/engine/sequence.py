"""Sequences: the low-level API, in which the user owns a KV cache and gets the logits."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import ExitStack
from numbers import Integral
from typing import TYPE_CHECKING, Unpack

import numpy as np
from numpy.typing import NDArray

from harness.contracts import Cache
from harness.engine.params import GenerationSettings, checked
from harness.engine.prefix_cache import shared_length
from harness.engine.request import GenerationRequest, Group, LogitsRequest, ModelInfo, Prompt
from harness.engine.runner import Runner
from harness.engine.stream import TextStream
from harness.errors import UsageError
from harness.sampling import Logits
from harness.system.resources import Closable

if TYPE_CHECKING:
    from harness.chat.parser import ReplySpec


class Sequence(Closable):
    """Tokens and their KV cache, for a decoding loop of your own. ``Model.sequence`` makes one.

    Threads may share it, and their calls run one at a time. A ``with`` block closes it.
    """

    def __init__(self, runner: Runner, model: ModelInfo, cache: Cache, tokens: list[int]) -> None:
        self._runner, self._model, self._cache = runner, model, cache
        # The methods change only this list. The scheduler brings the KV cache into line with it
        # when it next runs a request in the cache.
        self._tokens = tokens
        self._generating: GenerationRequest | None = None  # While set, it has the tokens instead.
        self._is_sampling = False  # A user's sampler may be looking at the sequence.
        self._last_logits: tuple[list[int], Logits] | None = None  # and the tokens before them
        self._lock = threading.RLock()  # Its streams use this lock too.

    @property
    def tokens(self) -> list[int]:
        """The token ids that the sequence holds."""
        with self._lock:
            request = self._generating
            if request is None:
                return list(self._tokens)
            if request.outputs and not self._is_sampling:  # The latest token is not yet fed.
                return request.token_ids[: request.logits_from]
            return request.token_ids[: shared_length(self._cache.tokens, request.token_ids)]

    @property
    def logits(self) -> Logits:
        """The next token's logits: (vocab_size,). After a rewind, they are computed again."""
        with self._lock:
            tokens = self.tokens
            if not tokens:
                raise UsageError("An empty sequence has no logits. Feed it a token first.")
            if self._last_logits is None or self._last_logits[0] != tokens:
                self._last_logits = tokens, _next_logits(self._runner, {self: tokens})[0]
            return self._last_logits[1].copy()

    def feed(self, tokens: Iterable[int]) -> Logits:
        """Append tokens, and return the logits of the token after them: (vocab_size,)."""
        return np.asarray(step(self._runner, [(self, tokens)])[0])

    def rewind(self, n: int) -> None:
        """Forget the last ``n`` tokens."""
        with self._lock:
            self._cache.require_open()
            length = len(self.tokens)
            if not (isinstance(n, Integral) and 0 <= n <= length):
                raise UsageError(f"A sequence of {length:,} tokens cannot be rewound by {n!r}.")
            self._stop_generating()
            self._tokens = self._tokens[: length - n]

    def fork(self) -> Sequence:
        """Return an independent copy, with its own KV cache."""
        with self._lock:
            tokens = self.tokens
            return Sequence(self._runner, self._model, self._cache.copy(length=len(tokens)), tokens)

    def generate(
        self, prompt: Prompt, *, reply: bool = False, **settings: Unpack[GenerationSettings]
    ) -> TextStream:
        """The same as ``Model.generate``, but in this sequence's KV cache.

        ``prompt`` is the whole prompt, and replaces the sequence's tokens. Whatever start the two
        have in common is not computed again. With ``reply``, the output is treated as a chat reply:
        it has no leading space and no default length limit.
        """
        return generate_in(self, prompt, checked(settings, reply, self._model.tokenizer()), reply)

    def close(self) -> None:
        """Free the memory. This also happens when the sequence is collected."""
        with self._lock:
            self._stop_generating("The sequence is closed. Start a new one.")
            self._last_logits = None
            self._runner.between_steps(self._cache.close)  # A pass may still be using it.

    def _stop_generating(
        self, reason: str = "The sequence has changed since this stream began. Start another."
    ) -> None:
        """Take the tokens back from the latest stream, which raises if it is read further."""
        if self._generating:
            self._tokens = self.tokens
            self._runner.abort(self._generating, UsageError(reason))
            self._generating = None


class _SequenceStream(TextStream):
    """A stream that takes its sequence over when it is first read, and never runs ahead."""

    def __init__(self, sequence: Sequence, request: GenerationRequest) -> None:
        super().__init__(sequence._runner, request)
        self._sequence, self._lock, self._run_ahead = sequence, sequence._lock, 1

    def _wait(self) -> bool:
        with self._lock:
            if not (self._request.submitted or self._request.finished):
                self._sequence._stop_generating()
                self._sequence._generating = self._request
            return super()._wait()

    def _sample(self) -> None:
        self._sequence._is_sampling = True
        try:
            super()._sample()
        finally:
            self._sequence._is_sampling = False

    async def _wait_async(self) -> bool:
        import asyncio

        return await asyncio.to_thread(self._wait)  # Only a thread can hold the sequence's lock.


def generate_in(
    sequence: Sequence,
    prompt: Prompt,
    settings: GenerationSettings,
    reply: bool,
    spec: ReplySpec | None = None,
) -> TextStream:
    request = GenerationRequest(
        prompt, settings, sequence._model, reply=reply, spec=spec, cache=sequence._cache
    )
    return _SequenceStream(sequence, request)


def step(runner: Runner, feeds: Iterable[tuple[Sequence, Iterable[int]]]) -> NDArray[np.float32]:
    """Feed several sequences at once. A mistake in any leaves all of them as they were."""
    config = runner.scheduler.engine.config
    new_tokens: dict[Sequence, list[int]] = {}
    for sequence, tokens in feeds:
        if not isinstance(sequence, Sequence) or sequence._runner is not runner:
            raise UsageError("Each feed must pair a sequence of this model with its tokens.")
        if sequence in new_tokens:
            raise UsageError("A sequence can be fed only once in one step.")
        new_tokens[sequence] = config.token_ids(tokens)
    with ExitStack() as locks:
        for sequence in sorted(new_tokens, key=id):  # One order of locking prevents deadlock.
            locks.enter_context(sequence._lock)
        extended = {sequence: _extended(sequence, new) for sequence, new in new_tokens.items()}
        for sequence in extended:
            sequence._stop_generating()
        rows = _next_logits(runner, extended)
        for (sequence, ids), row in zip(extended.items(), rows, strict=True):
            sequence._tokens, sequence._last_logits = ids, (ids, row)
    return np.array(rows, np.float32).reshape(len(rows), config.vocab_size)


def _extended(sequence: Sequence, new: list[int]) -> list[int]:
    sequence._cache.require_open()
    tokens, capacity = sequence.tokens, sequence._cache.capacity
    if not 0 < len(new) <= capacity - len(tokens):
        raise UsageError(
            f"Cannot feed {len(new):,} tokens to a sequence that holds "
            f"{len(tokens):,} of {capacity:,}."
        )
    return tokens + new


def _next_logits(runner: Runner, tokens: dict[Sequence, list[int]]) -> list[Logits]:
    """The logits after each list of tokens, computed in that sequence's cache."""
    group = Group()
    requests = [LogitsRequest(ids, it._model, it._cache, group) for it, ids in tokens.items()]
    try:
        for request in requests:
            runner.want(request, 1, threading.get_ident())
        # A view of a row would keep the whole pass's logits.
        return [next(runner.logits(request))[0].copy() for request in requests]
    finally:
        for request in requests:
            if not request.finished:
                runner.abort(request)
