"""One text, piece by piece: a Scheduler's client with a single request."""

from __future__ import annotations

import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from inspect import GEN_RUNNING, getgeneratorstate

from harness.errors import UsageError
from harness.generation.cached_tokens import CachedTokens
from harness.generation.continuation import Continuation, FinishReason, Logprob
from harness.generation.scheduler import Scheduler


@dataclass
class _Progress:
    """What a stream shares with its generator."""

    tokens: int = 0
    first: float = 0.0  # the time of the first token
    latest: float = 0.0
    closed: bool = False


class TextStream(Iterator[str]):
    """New text, made as it is iterated over. The properties describe what has been made so far."""

    def __init__(
        self, scheduler: Scheduler, continuation: Continuation, cached: CachedTokens | None = None
    ) -> None:
        self._continuation = continuation
        self._progress = _Progress()
        self._lock = cached.lock if cached else threading.RLock()
        # The generator does not refer to self, so dropping a stream frees its cache at once.
        self._pieces = _pieces(scheduler, continuation, cached, self._progress)

    def __next__(self) -> str:
        with self._lock:
            return next(self._pieces)

    def close(self) -> None:
        """Stop early, from any thread. The properties keep what was made."""
        self._progress.closed = True  # so that whoever holds the lock stops after this pass
        with self._lock:
            # It still runs if a sampler or a signal handler has called us, and then ends itself.
            if getgeneratorstate(self._pieces) != GEN_RUNNING:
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
        made = self._progress
        return (made.tokens - 1) / (made.latest - made.first) if made.tokens > 1 else None


def _pieces(
    scheduler: Scheduler,
    continuation: Continuation,
    cached: CachedTokens | None,
    progress: _Progress,
) -> Generator[str, None, None]:
    request = scheduler.submit(continuation, cached)
    try:
        while not (request.finished or progress.closed):
            for _, piece in scheduler.step():
                if request.error:
                    raise request.take_error()
                progress.latest = time.perf_counter()
                if not progress.tokens:
                    progress.first = progress.latest
                progress.tokens += 1
                if piece:
                    edits = request.cached.edits
                    yield piece
                    if progress.closed:
                        return
                    if request.cached.edits != edits and not request.finished:
                        raise UsageError(
                            "The sequence has changed since this stream began. Start another."
                        )
    finally:
        scheduler.cancel(request)
