"""The decode loop for many sequences, which share each pass over the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from harness.contracts import Engine
from harness.errors import HarnessError
from harness.generation.continuation import Completion, Continuation
from harness.generation.history import History, feed_together

BATCHES_AHEAD = 16  # bounds the results that wait for a long text before them


@dataclass
class _Running:
    index: int
    continuation: Continuation
    history: History
    pending: list[int]  # to feed in the next pass


def run_batch(
    engine: Engine,
    rows: Iterable[Any],
    start: Callable[[Any, int], Continuation],
    first_seed: int,
    size: int,
) -> Iterator[Completion]:
    """Generate ``start(row, seed)`` for each row, ``size`` at a time, and yield them in order."""
    waiting = enumerate(rows)
    running: list[_Running] = []
    done: dict[int, Completion] = {}
    spare: list[History] = []  # the latest to finish, kept for its prefix
    turn, exhausted = 0, False
    while running or not exhausted:
        while len(running) < size and len(done) < BATCHES_AHEAD * size:
            index, row = next(waiting, (-1, None))
            if exhausted := index < 0:
                break
            seed = first_seed + index
            try:
                continuation = start(row, seed)
            except HarnessError as error:
                done[index] = _refused(seed, error)
                continue
            if continuation.finish_reason:
                done[index] = continuation.completion()
            else:
                history = _read_prompt(engine, continuation, [it.history for it in running] + spare)
                running.append(_Running(index, continuation, history, continuation.prompt[-1:]))

        logits = feed_together(engine, [(each.history, each.pending) for each in running])
        for each, row in zip(running, logits, strict=True):
            if completion := _advance(each, row):
                done[each.index], spare = completion, [each.history]
        running = [each for each in running if each.index not in done]
        while turn in done:
            yield done.pop(turn)
            turn += 1


def _read_prompt(engine: Engine, continuation: Continuation, others: list[History]) -> History:
    """A history of the prompt but for its last token, copied from another as far as it can be."""
    prompt, positions = continuation.prompt, continuation.positions
    roomy = [other for other in others if other.cache.capacity >= positions]
    source = max(roomy, key=lambda other: other.shared(prompt), default=None)
    if source and source.shared(prompt) > 1:  # BOS alone is not worth a copy
        history = source.copy()
    else:  # with room to spare, so that longer rows can start from a copy of it
        history = History(engine, engine.new_cache(min(2 * positions, engine.config.seq_len)))
    if rest := history.seek(prompt)[:-1]:
        history.feed(rest)
    return history


def _advance(each: _Running, logits: Any) -> Completion | None:
    continuation, cache = each.continuation, each.history.cache
    try:
        continuation.advance(logits)
    except HarnessError as error:
        return continuation.completion(str(error))
    if continuation.finish_reason:
        return continuation.completion()
    full = cache.length == cache.capacity
    each.pending = each.history.seek(continuation.recent()) if full else continuation.tokens[-1:]
    return None


def _refused(seed: int, error: HarnessError) -> Completion:
    return Completion(
        prompt_tokens=[], text="", tokens=[], finish_reason="error", seed=seed, error=str(error)
    )
