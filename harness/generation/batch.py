"""Many texts at once: a Scheduler's client that keeps it full, and hands results back in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from harness.contracts import Engine
from harness.errors import HarnessError
from harness.generation.continuation import Completion, Continuation
from harness.generation.scheduler import Request, Scheduler

if TYPE_CHECKING:
    from harness.generation.speculation import Speculator

BATCHES_AHEAD = 16  # bounds the results that wait for a long text before them
CACHED_TOKENS = 512  # of finished rows, kept for their prefixes


def run_batch(
    engine: Engine,
    speculator: Speculator | None,
    rows: Iterable[Any],
    start: Callable[[Any, int], Continuation],
    first_seed: int,
    size: int,
) -> Iterator[Completion]:
    """Generate ``start(row, seed)`` for each row, ``size`` at a time, and yield them in order."""
    scheduler, unread = Scheduler(engine, size, CACHED_TOKENS, speculator), enumerate(rows)
    active: dict[Request, int] = {}  # to the row's index
    done: dict[int, Completion] = {}
    turn, exhausted = 0, False
    while active or not exhausted:
        while not exhausted and len(active) < size and len(done) < BATCHES_AHEAD * size:
            index, row = next(unread, (-1, None))
            if exhausted := index < 0:
                break
            try:
                request = scheduler.submit(start(row, first_seed + index))
            except HarnessError as error:
                done[index] = _refused(first_seed + index, error)
                continue
            if request.finished:
                done[index] = _completion(request)
            else:
                active[request] = index

        for request, _ in scheduler.step():
            if request.finished and request in active:
                done[active.pop(request)] = _completion(request)
        while turn in done:
            yield done.pop(turn)
            turn += 1


def _completion(request: Request) -> Completion:
    """A row's own fault is its result. One of the engine, or of the caller's code, is raised."""
    if request.error and (request.engine_failed or not isinstance(request.error, HarnessError)):
        raise request.take_error()
    assert request.continuation
    return request.continuation.completion(str(request.take_error()) if request.error else None)


def _refused(seed: int, error: HarnessError) -> Completion:
    return Completion(
        prompt_tokens=[], text="", tokens=[], finish_reason="error", seed=seed, error=str(error)
    )
