"""Models that guess: a rough copy of the model itself, or a smaller one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from harness.contracts import Cache, Engine
from harness.generation.cached_tokens import CachedTokens
from harness.generation.feeding import feed_in_chunks
from harness.generation.speculation.estimates import (
    MARGIN_PRIORS,
    MARGINS,
    Chance,
    Chances,
    PassCost,
)
from harness.system.control_groups import available_bytes

T = TypeVar("T")

MEMORY_SHARE = 0.5  # of what is free; caches and the rest of the program need the remainder
READ_PER_TOKEN = 16  # tokens of a prompt that a draft may read for each token of the reply so far


class Record:
    """How a draft has done at one temperature."""

    def __init__(self) -> None:
        self.overall, self.by_margin = Chance(0.85), Chances(MARGINS, MARGIN_PRIORS)


class Draft(ABC):
    def __init__(self, engine: Engine | None, size: float) -> None:
        self.engine = engine
        self.size = size  # its pass over the model's, until it has been timed
        self.cost = PassCost()
        self.records: defaultdict[float, Record] = defaultdict(Record)

    @abstractmethod
    def can_follow(self, cached: CachedTokens, made: int, remaining: float) -> bool:
        """Whether it is worth starting on a text that has ``made`` tokens of its own so far."""

    @abstractmethod
    def following(self, cached: CachedTokens) -> AbstractContextManager[Cache | None]:
        """A cache of ``engine`` that holds those tokens, to guess on from."""

    def close(self) -> None:
        if self.engine:
            self.engine.close()


class RoughCopy(Draft):
    """It reads the model's own keys and values, so it needs no cache and never reads a prompt."""

    # Building takes as long as ten tokens or so. A reply must have made this many, and have room
    # for as many again.
    BUILT_AFTER = 48

    def __init__(self, build: Callable[[int], Engine | None]) -> None:
        super().__init__(None, size=0.45)
        self._builders = [build]  # one thread takes it, once

    def can_follow(self, cached: CachedTokens, made: int, remaining: float) -> bool:
        return bool(self.engine or (self._builders and min(made, remaining) >= self.BUILT_AFTER))

    @contextmanager
    def following(self, cached: CachedTokens) -> Iterator[Cache | None]:
        for build in _take(self._builders):
            try:
                self.engine = build(int(available_bytes() * MEMORY_SHARE))
            except KeyboardInterrupt:
                self._builders.append(build)
                raise
        yield cached.cache.lend(self.engine) if self.engine else None


class SmallerModel(Draft):
    def __init__(self, engine: Engine, size: float) -> None:
        super().__init__(engine, size)
        self._engine = engine
        self._spare: list[CachedTokens] = []  # it keeps the last text that it followed

    def can_follow(self, cached: CachedTokens, made: int, remaining: float) -> bool:
        held = max((each.shared(cached.tokens) for each in self._spare[:]), default=0)
        unread = len(cached.tokens) - held
        return len(cached.tokens) < self._engine.config.seq_len and unread <= READ_PER_TOKEN * made

    @contextmanager
    def following(self, cached: CachedTokens) -> Iterator[Cache | None]:
        engine = self._engine
        [own] = _take(self._spare) or [CachedTokens(engine, engine.new_cache())]
        own.truncate(own.shared(cached.tokens))
        unread = cached.tokens[own.length :]
        own.tokens += unread
        for _ in feed_in_chunks(engine, own.cache, unread, "none"):
            pass
        yield own.cache
        self._spare[:] = [own]


def _take(items: list[T]) -> list[T]:
    try:
        return [items.pop()]
    except IndexError:
        return []
