"""One text, piece by piece: a Scheduler's client with a single request."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from harness.errors import UsageError
from harness.generation.cached_tokens import CachedTokens
from harness.generation.continuation import Continuation, FinishReason, Logprob
from harness.generation.scheduler import Scheduler


@dataclass
class _Clock:
    """Times of the first token and the latest."""

    tokens: int = 0
    first: float = 0.0
    latest: float = 0.0


class TextStream(Iterator[str]):
    """New text, made as it is iterated over. The properties describe what has been made so far."""

    def __init__(
        self, scheduler: Scheduler, continuation: Continuation, cached: CachedTokens | None = None
    ) -> None:
        self._continuation = continuation
        self._clock = _Clock()
        # The generator does not refer to self, so dropping a stream frees its cache at once.
        self._pieces = _pieces(scheduler, continuation, cached, self._clock)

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
        clock = self._clock
        return (clock.tokens - 1) / (clock.latest - clock.first) if clock.tokens > 1 else None


def _pieces(
    scheduler: Scheduler, continuation: Continuation, cached: CachedTokens | None, clock: _Clock
) -> Generator[str, None, None]:
    request = scheduler.submit(continuation, cached)
    try:
        while not request.finished:
            for _, piece in scheduler.step():
                if request.error:
                    raise request.take_error()
                clock.latest = time.perf_counter()
                if not clock.tokens:
                    clock.first = clock.latest
                clock.tokens += 1
                if piece:
                    edits = request.cached.edits
                    yield piece
                    if request.cached.edits != edits and not request.finished:
                        raise UsageError(
                            "The sequence has changed since this stream began. Start another."
                        )
    finally:
        scheduler.cancel(request)
