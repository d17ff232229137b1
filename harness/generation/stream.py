"""The decode loop for one sequence."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

from harness.contracts import Engine
from harness.generation.continuation import Continuation, FinishReason
from harness.generation.feeding import feed_in_chunks


@dataclass
class _Clock:
    passes: int = 0
    seconds: float = 0.0


class TextStream(Iterator[str]):
    """New text, made as it is iterated over. The properties describe what has been made so far."""

    def __init__(self, engine: Engine, continuation: Continuation) -> None:
        self._continuation = continuation
        self._clock = _Clock()
        # The generator does not refer to self, so dropping a stream frees its cache at once.
        self._pieces = _decode(engine, continuation, self._clock)

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def text(self) -> str:
        return "".join(self._continuation.pieces)

    @property
    def tokens(self) -> list[int]:
        """The new token ids, without the one that stopped the text."""
        return list(self._continuation.tokens)

    @property
    def finish_reason(self) -> FinishReason | None:
        """A ``stop`` token, the ``length`` asked for, a full ``context``, or None until then."""
        return self._continuation.finish_reason

    @property
    def seed(self) -> int:
        """The seed that repeats this text."""
        return self._continuation.seed

    @property
    def tokens_per_s(self) -> float | None:
        """Speed since the prompt was read, the consumer's time included; None before two tokens."""
        return self._clock.passes / self._clock.seconds if self._clock.passes else None


def _decode(engine: Engine, continuation: Continuation, clock: _Clock) -> Iterator[str]:
    if continuation.finish_reason:
        return
    with engine.new_cache(continuation.positions) as cache:
        *_, logits = feed_in_chunks(engine, cache, continuation.prompt, "last")
        piece = continuation.advance(logits[0])
        start = time.perf_counter()
        while True:
            if piece:
                yield piece
            if continuation.finish_reason:
                return
            logits = engine.forward([(cache, continuation.tokens[-1:], "last")])
            piece = continuation.advance(logits[0])
            clock.passes += 1
            clock.seconds = time.perf_counter() - start
