"""The decode loop for one sequence."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from harness.contracts import Engine
from harness.errors import UsageError
from harness.generation.continuation import Continuation, FinishReason, Logprob
from harness.generation.history import History


@dataclass
class _Clock:
    passes: int = 0
    seconds: float = 0.0


class TextStream(Iterator[str]):
    """New text, made as it is iterated over. The properties describe what has been made so far."""

    def __init__(
        self, engine: Engine, continuation: Continuation, history: History | None = None
    ) -> None:
        self._continuation = continuation
        self._clock = _Clock()
        # The generator does not refer to self, so dropping a stream frees its cache at once.
        self._pieces = _decode(engine, continuation, history, self._clock)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        """Stop early. The properties keep what was made."""
        self._pieces.close()

    @property
    def prompt_tokens(self) -> list[int]:
        return list(self._continuation.prompt)

    @property
    def logprobs(self) -> list[Logprob] | None:
        """One for each of ``tokens``, if they were asked for."""
        logprobs = self._continuation.logprobs
        return None if logprobs is None else list(logprobs)

    @property
    def text(self) -> str:
        return "".join(self._continuation.pieces)

    @property
    def tokens(self) -> list[int]:
        """The new token ids, without the one that stopped the text."""
        return list(self._continuation.tokens)

    @property
    def finish_reason(self) -> FinishReason | None:
        """A ``stop`` token or string, the ``length`` asked for, a full ``context``, or None."""
        return self._continuation.finish_reason

    @property
    def seed(self) -> int:
        """The seed that repeats this text."""
        return self._continuation.seed

    @property
    def tokens_per_s(self) -> float | None:
        """Speed since the prompt was read, the consumer's time included; None before two tokens."""
        return self._clock.passes / self._clock.seconds if self._clock.passes else None


def _decode(
    engine: Engine, continuation: Continuation, history: History | None, clock: _Clock
) -> Generator[str, None, None]:
    if continuation.finish_reason:
        return
    with ExitStack() as stack:
        if history is None:
            history = History(engine, stack.enter_context(engine.new_cache(continuation.positions)))
        piece = continuation.advance(history.feed(history.seek(continuation.prompt)))
        cache, held, edits = history.cache, history.tokens, history.edits
        capacity, start = cache.capacity, time.perf_counter()
        while True:
            if piece:
                yield piece
            if continuation.finish_reason:
                return
            if history.edits != edits:
                raise UsageError("The sequence has changed since this stream began. Start another.")
            if len(held) < capacity:  # History.feed, without the calls that one token can spare
                held += (last := continuation.tokens[-1:])
                logits = engine.forward([(cache, last, "last")])[0]
            else:
                logits = history.feed(history.seek(continuation.recent()))
                edits = history.edits
            piece = continuation.advance(logits)
            clock.passes += 1
            clock.seconds = time.perf_counter() - start
