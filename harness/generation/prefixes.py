"""Starting a prompt from a copy of a cache that already holds its beginning."""

from __future__ import annotations

from harness.contracts import Engine
from harness.generation.cached_tokens import CachedTokens

WORTH_SHARING = 2  # tokens: BOS alone is not worth a copy
SMALLEST_CHARGE = 128  # tokens: backends take memory in blocks, however few positions are used


class PrefixPool:
    """Caches of finished requests, least recently used first.

    They hold at most ``max_tokens`` together, and 0 keeps none.
    """

    def __init__(self, engine: Engine, max_tokens: int) -> None:
        self._engine, self._max_tokens = engine, max_tokens
        self._kept: list[CachedTokens] = []

    def keep(self, cached: CachedTokens, free_places: int) -> None:
        """One more may stay for each of the scheduler's ``free_places``, whatever it holds."""
        self._kept.append(cached)
        exempt = free_places if self._max_tokens else 0
        while len(self._kept) > exempt and self._charge() > self._max_tokens:
            self._kept.pop(0).cache.close()

    def cache_for(
        self, prompt: list[int], positions: int, in_use: list[CachedTokens]
    ) -> CachedTokens:
        """A new cache with room for ``positions``, holding as much of the prompt as any other."""
        engine, resizes = self._engine, self._engine.resizes_caches
        sources = [it for it in in_use + self._kept[::-1] if resizes or it.capacity >= positions]
        source = max(sources, key=lambda other: other.shared(prompt), default=None)
        if source and source.shared(prompt) >= WORTH_SHARING:
            if source in self._kept:
                self._kept.remove(source)
                self._kept.append(source)
            return source.copy(positions if resizes else None)
        if self._max_tokens and not resizes:  # so that longer requests can start from a copy
            positions = min(2 * positions, engine.config.seq_len)
        return CachedTokens(engine, engine.new_cache(positions))

    def _charge(self) -> int:
        return sum(max(SMALLEST_CHARGE, each.cache.length) for each in self._kept)
