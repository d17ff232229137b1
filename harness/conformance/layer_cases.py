"""What must hold for every kind of layer: chunks, batches, truncating and copying change nothing.

Each function runs on a golden model with one such layer, so a failure names the kind.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from harness.conformance.context import CaseContext, Mismatch
from harness.conformance.golden_models import GoldenModel
from harness.contracts import Cache, Engine

ALWAYS_REWINDS = 16  # A recurrent state can go back at least so many tokens.


def in_chunks(context: CaseContext, model: GoldenModel) -> None:
    """The chunks are shorter and longer than a convolution, and some want few logits or none."""
    engine = context.load(model)
    cache = engine.new_cache()
    for count in (1, 1, 2, 8):
        context.feed(engine, (cache, model, count, "all"))
    context.feed(engine, (cache, model, 5, "none"))
    context.feed(engine, (cache, model, 4, "last"))
    context.feed(engine, (cache, model, model.config.seq_len - cache.length, "all"))


def in_batches(context: CaseContext, model: GoldenModel) -> None:
    engine = context.load(model)
    a, b, c = engine.new_cache(), engine.new_cache(17), engine.new_cache(9)
    context.feed(engine, (a, model, 9, "all"), (b, model, 2, "all"))
    context.feed(engine, (b, model, 8, "none"), (c, model, 5, "last"), (a, model, 3, "all"))
    for _ in range(3):
        context.feed(engine, (c, model, 1, "last"), (a, model, 1, "last"), (b, model, 1, "last"))


def truncated(context: CaseContext, model: GoldenModel) -> None:
    """Tokens of another text are fed and cut off again, as rejected draft tokens are."""
    engine = context.load(model)
    cache = engine.new_cache()
    for length, extra in (1, 3), (5, ALWAYS_REWINDS), (6, model.config.seq_len - 6), (0, 4):
        cache.truncate(min(length, cache.length))
        _feed_up_to(context, engine, cache, model, length)
        engine.forward([(cache, model.tokens()[::-1][:extra], "none")])
        kept = cache.truncate(length)
        _require_kept(model, "truncating", cache, length, extra)
        context.feed(engine, (cache, model, length - kept + 2, "all"))


def copied(context: CaseContext, model: GoldenModel) -> None:
    engine, end = context.load(model), model.config.seq_len
    cache = engine.new_cache()
    context.feed(engine, (cache, model, 9, "all"))
    copy = cache.copy()
    engine.forward([(cache, model.tokens()[::-1][9:], "none")])  # corrupts any shared storage
    context.feed(engine, (copy, model, 6, "all"))
    for source, length in (copy, 11), (cache, 5):
        shorter = source.copy(length=length)
        _require_kept(model, "copying", shorter, length, source.length - length)
        _feed_up_to(context, engine, shorter, model, length + 3)
    if engine.resizes_caches:
        smaller = copy.copy(19)
        context.feed(engine, (smaller, model, 2, "all"))
        _feed_up_to(context, engine, smaller.copy(end), model, end)
    _feed_up_to(context, engine, copy, model, end)


def chunk_invariant(context: CaseContext, model: GoldenModel) -> None:
    engine, tokens, results = context.load(model), model.tokens(), []
    for size in (len(tokens), 1, 7):
        cache, chunks = engine.new_cache(), range(0, len(tokens), size)
        logits = [engine.forward([(cache, tokens[at : at + size], "all")]) for at in chunks]
        results.append(np.concatenate(logits))
    require_same_logits(results)


def require_same_logits(results: list[NDArray[np.float32]]) -> None:
    """Each result is (positions, vocab), from another way of splitting the same tokens."""
    for position in np.flatnonzero((np.array(results) != results[0]).any(axis=(0, 2))):
        raise Mismatch(f"the logits at position {position} depend on how tokens are split")


def _feed_up_to(
    context: CaseContext, engine: Engine, cache: Cache, model: GoldenModel, length: int
) -> None:
    if cache.length < length:
        context.feed(engine, (cache, model, length - cache.length, "all"))


def _require_kept(model: GoldenModel, action: str, cache: Cache, asked: int, dropped: int) -> None:
    may_keep_fewer = model.config.delta is not None and dropped > ALWAYS_REWINDS
    if cache.length > asked or (cache.length < asked and not may_keep_fewer):
        raise Mismatch(f"{action} {asked} of {asked + dropped} tokens kept {cache.length}")
