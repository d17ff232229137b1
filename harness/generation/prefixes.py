"""Starting a prompt from a copy of a cache that already holds its beginning."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container

from harness.contracts import Engine
from harness.generation.cached_tokens import CachedTokens, shared_length

WORTH_SHARING = 2  # tokens: BOS alone is not worth a copy
SMALLEST_CHARGE = 128  # tokens: backends take memory in blocks, however few positions are used
NEIGHBOURS = 4  # on each side. The nearest is the most alike, but its cache may be too small.


class PrefixPool:
    """The caches of running requests, and those that finished ones left.

    The latter hold at most ``max_tokens`` together, and 0 keeps none.
    """

    def __init__(self, engine: Engine, max_tokens: int) -> None:
        self._engine, self._max_tokens = engine, max_tokens
        # Sorted by what each holds or is reading, so that like prompts lie side by side.
        self._sorted: list[tuple[list[int], int, CachedTokens]] = []
        self._keys: dict[CachedTokens, tuple[list[int], int]] = {}
        self._added = 0
        self._kept: OrderedDict[CachedTokens, int] = OrderedDict()  # least recently used first
        self._charge = 0  # the sum of their values

    def add(self, cached: CachedTokens, prompt: list[int]) -> None:
        self._added += 1
        key = self._keys[cached] = prompt, self._added
        self._sorted.insert(bisect_left(self._sorted, key), (*key, cached))

    def remove(self, cached: CachedTokens) -> None:
        if key := self._keys.pop(cached, None):
            del self._sorted[bisect_left(self._sorted, key)]

    def keep(self, cached: CachedTokens, free_places: int) -> None:
        """One more may stay for each of the scheduler's ``free_places``, whatever it holds."""
        self.add(cached, cached.tokens)
        self._kept[cached] = max(SMALLEST_CHARGE, cached.cache.length)
        self._charge += self._kept[cached]
        exempt = free_places if self._max_tokens else 0
        while len(self._kept) > exempt and self._charge > self._max_tokens:
            oldest, charge = self._kept.popitem(last=False)
            self._charge -= charge
            self.remove(oldest)
            oldest.cache.close()

    def is_coming(self, prompt: list[int], unread: Container[CachedTokens]) -> bool:
        """Whether a cache with an ``unread`` prompt will hold more of this one than any yet."""
        near, wanted = self._near(prompt), prompt[:-1]
        coming = [shared_length(tokens, wanted) for tokens, cached in near if cached in unread]
        if (most := max(coming, default=0)) < WORTH_SHARING:
            return False
        return all(cached.shared(wanted) < most for _, cached in near)

    def cache_for(self, prompt: list[int], positions: int) -> CachedTokens:
        """A new cache with room for ``positions``, holding as much of the prompt as any other."""
        engine, resizes = self._engine, self._engine.resizes_caches
        if self._max_tokens and resizes:  # they grow with use, so any can be taken over whole
            positions = engine.config.seq_len
        sources = [it for _, it in self._near(prompt) if resizes or it.capacity >= positions]
        source = max(sources, key=lambda other: other.shared(prompt), default=None)
        if source and source.shared(prompt) >= WORTH_SHARING:
            if source in self._kept:
                if source.shared(prompt) >= source.length and source.capacity >= positions:
                    self._charge -= self._kept.pop(source)  # it goes on from there: no copy
                    self.remove(source)
                    return source
                self._kept.move_to_end(source)
            return source.copy(positions if resizes else None)
        if self._max_tokens and not resizes:  # so that longer requests can start from a copy
            positions = min(2 * positions, engine.config.seq_len)
        return CachedTokens(engine, engine.new_cache(positions))

    def _near(self, prompt: list[int]) -> list[tuple[list[int], CachedTokens]]:
        at = bisect_left(self._sorted, (prompt,))
        near = self._sorted[max(0, at - NEIGHBOURS) : at + NEIGHBOURS]
        return [(tokens, cached) for tokens, _, cached in near]
