"""Prefix caching: starting a request from a KV cache that already holds its first tokens."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from harness.contracts import Cache, Engine
from harness.engine.request import Group, Request, Score
from harness.errors import UsageError

DEFAULT_BYTES = 256 * 10**6  # of finished requests' caches, until Model.share sets a limit
MAX_FINISHED = 1024  # This many caches bound the search, and the memory maps of a tiny model.
MIN_PREFIX = 2  # tokens: BOS alone is not worth a copy
NEIGHBOURS = 4  # Entries tried on each side. The nearest may not have computed its tokens yet.
BLOCK_TOKENS = 128  # Another client may reuse a part of a message only in multiples of this.
LOGPROB_BYTES = 128  # about what Python takes for one token's log-probability, or one alternative


class _Entry(NamedTuple):
    key: tuple[int, str]  # from _key
    tokens: list[int]  # what the cache holds, or will hold after prefill
    serial: int  # breaks ties in sorting
    cache: Cache
    group: Group
    prompt_length: int
    boundaries: list[int] | None  # as in _boundaries; None if a reused prefix may end anywhere
    n_top: int | None  # This and the next are the request's.
    prompt_scores: list[Score]

    def reusable(self, request: Request, shared: int) -> int:
        """How many tokens the request may skip, given a common prefix of ``shared`` tokens."""
        shared, needs_no_logits = self._to_boundary(request, shared), request.logits_from
        if self.n_top is not None and self.n_top == request.n_top:
            # A position's logits score the next token, which must be shared too.
            already_scored = min(shared, self.prompt_length) - 1
            needs_no_logits = max(needs_no_logits, already_scored)
        return min(shared, needs_no_logits)

    def resume_point(self, request: Request, length: int) -> int:
        """The most of ``length`` reusable tokens from which the cache can go on.

        The position of a snapshot depends on all of its sequence, so it too must be a boundary.
        """
        while (point := self.cache.resume_point(length)) < length:
            length = self._to_boundary(request, point)
        return length

    def _to_boundary(self, request: Request, length: int) -> int:
        """Round down to a boundary of both requests, if they are isolated from each other."""
        if self.boundaries is None or self.group is request.group:
            return length
        if request.boundaries is None:
            request.boundaries = _boundaries(request, request.prompt_ids)
        common = set(request.boundaries).intersection(self.boundaries)
        return max(boundary for boundary in common if boundary <= length)


class PrefixCache:
    """An index of the KV caches of running requests, and a store of those of finished ones.

    Requests share only if their adapter and ``cache_key`` are the same. A reply's speed shows how
    much of its prompt was cached, so once clients are isolated, requests with no key reuse only
    whole messages or blocks. Otherwise one could discover another's prompt a token at a time.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._max_bytes, self._isolated = engine, DEFAULT_BYTES, False
        self._sorted: list[_Entry] = []  # Similar prompts lie side by side.
        self._entries: dict[Cache, _Entry] = {}
        self._serials = itertools.count()
        self._finished: OrderedDict[Cache, int] = OrderedDict()  # bytes, least recently used first
        self.nbytes = 0  # their sum

    def isolate(self, max_bytes: int) -> None:
        """Treat later requests as coming from clients that must not learn of each other."""
        self.evict_to(0)
        self._max_bytes, self._isolated = max_bytes, True

    def should_wait_for_prefix(self, request: Request, in_prefill: Collection[Cache]) -> bool:
        """True if a request in prefill shares a longer prefix than any cached one."""
        if not in_prefill:
            return False
        source, soon_cached = self._match(
            request, lambda entry: len(entry.tokens) if entry.cache in in_prefill else 0
        )
        if not source or soon_cached <= self._match(request, _computed)[1]:
            return False
        if soon_cached not in source.cache.snapshot_at:
            source.cache.snapshot_at.append(soon_cached)
        return True

    def branch_points(self, request: Request) -> list[int]:
        """Where later prompts are likely to part from this one, if a cache needs snapshots there.

        Those are the end of its first message, where it parted from an earlier prompt, and just
        before its end, since a chat template may rewrite the start of a reply.
        """
        prompt, margin = request.prompt_ids, self._engine.max_rewind
        if len(prompt) <= margin:
            return []
        first_end = next((at + 1 for at, it in enumerate(prompt) if it in request.stop_ids), 0)
        last = len(prompt) - margin
        if self._is_isolated(request):
            last = _boundaries(request, prompt)[-2]
        return [at for at in {first_end, request.common_prefix, last} if at >= margin]

    def take_over(self, request: Request) -> Cache | None:
        """The cache of a finished request that this one continues, if it is large enough.

        Otherwise the best source of a copy becomes the last one to be evicted.
        """
        source, length = self._match(request, _computed)
        if not source or source.cache not in self._finished:
            return None
        cache = source.cache
        if not (_continues(request, source, length) and cache.allocated >= len(request.token_ids)):
            self._finished.move_to_end(cache)
            return None
        self._remove(cache)
        return self._hand_over(request, cache, source, length)

    def copy_for(self, request: Request, positions: int) -> Cache:
        """A new cache with memory for so many tokens, which holds the longest cached prefix."""
        source, length = self._match(request, _computed)
        resizes = self._engine.resizes_caches
        if source and self._isolated and not resizes and source.cache.allocated > positions:
            source, length = None, 0  # Its copy would be as large, and the budget has no room.
        if not source:
            cache = self._engine.new_cache(
                None if resizes else positions, positions, request.adapter
            )
        else:
            cache = source.cache.copy(length=length, allocated=positions)
            if source.cache in self._finished and _continues(request, source, length):
                self.discard(source.cache)
        return self._hand_over(request, cache, source, length)

    def keep(self, request: Request, cache: Cache) -> None:
        """Store the cache of a finished request, and evict older ones to stay within the limit."""
        if not (request.use_prefix_cache and cache.length):
            self.discard(cache)
            return
        self._remove(cache)
        with suppress(UsageError):  # The model may have been closed.
            cache.truncate(min(cache.length, request.logits_from))
            entry = self._add(request, cache, cache.tokens)
            logprobs = len(entry.prompt_scores) * (2 + (entry.n_top or 0)) * LOGPROB_BYTES
            self._finished[cache] = self._engine.cache_bytes(cache.allocated) + logprobs
            self.nbytes += self._finished[cache]
            # By default the latest stays whatever its size, so that a large model can reuse it.
            self.evict_to(max(self._max_bytes, 0 if self._isolated else self._finished[cache]))

    def evict_to(self, max_bytes: int) -> None:
        while self._finished and (self.nbytes > max_bytes or len(self._finished) > MAX_FINISHED):
            self.discard(next(iter(self._finished)))

    def clear(self) -> None:
        """Forget every cache, without relying on the index being consistent."""
        self._sorted, self._entries, self._finished, self.nbytes = [], {}, OrderedDict(), 0

    def discard(self, cache: Cache) -> None:
        self._remove(cache)
        cache.close()

    def _is_isolated(self, request: Request) -> bool:
        return self._isolated and not request.cache_key

    def _hand_over(
        self, request: Request, cache: Cache, source: _Entry | None, length: int
    ) -> Cache:
        """Give the request the first ``length`` tokens of ``source``, and any scores of them."""
        cache.truncate(min(length, cache.length))
        if source and length > request.logits_from:
            request.prompt_scores, request.logits_from = source.prompt_scores[:length], length
        if request.use_prefix_cache:
            self._add(request, cache, list(request.token_ids))
        return cache

    def _add(self, request: Request, cache: Cache, tokens: list[int]) -> _Entry:
        # After a context shift, the tokens no longer start with the prompt that was scored.
        is_scored = request.token_ids[: len(request.prompt_ids)] == request.prompt_ids
        entry = self._entries[cache] = _Entry(
            _key(request),
            tokens,
            next(self._serials),
            cache,
            request.group,
            len(request.prompt_ids),
            _boundaries(request, tokens) if self._is_isolated(request) else None,
            request.n_top if is_scored else None,
            request.prompt_scores,
        )
        self._sorted.insert(bisect_left(self._sorted, entry[:3]), entry)
        return entry

    def _remove(self, cache: Cache) -> None:
        self.nbytes -= self._finished.pop(cache, 0)
        if entry := self._entries.pop(cache, None):
            del self._sorted[bisect_left(self._sorted, entry[:3])]

    def _match(
        self, request: Request, available: Callable[[_Entry], int]
    ) -> tuple[_Entry | None, int]:
        """The entry that saves the request the most tokens, and how many."""
        key, tokens = _key(request), request.token_ids
        if not request.use_prefix_cache:
            return None, 0
        best, most = None, MIN_PREFIX - 1
        middle = bisect_left(self._sorted, (key, tokens))
        # A fixed reach would let an isolated client notice that another's prompt sorts nearby.
        reach = None if self._is_isolated(request) else NEIGHBOURS
        # Common prefixes only shorten with distance, so each side ends once it cannot win.
        for side in (range(middle - 1, -1, -1), range(middle, len(self._sorted))):
            for entry in map(self._sorted.__getitem__, side[:reach]):
                shared = shared_length(entry.tokens, tokens) if entry.key == key else 0
                if min(shared, len(tokens) - 1) <= most:
                    break
                shared = min(shared, available(entry))
                if shared <= most:
                    continue
                length = entry.reusable(request, shared)
                if length <= entry.cache.length:
                    request.common_prefix = max(request.common_prefix, length)
                    length = entry.resume_point(request, length)
                if length > most and entry.cache.capacity >= request.max_length:
                    best, most = entry, length
        return best, most if best else 0


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of their common prefix."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # Slices compare in C, so bisecting beats a loop over the tokens.
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def _key(request: Request) -> tuple[int, str]:
    """An adapter's id cannot be used again while an entry's cache refers to it."""
    return id(request.adapter), request.cache_key


def _computed(entry: _Entry) -> int:
    """How many of the entry's tokens its cache holds now."""
    return shared_length(entry.tokens, entry.cache.tokens)


def _continues(request: Request, source: _Entry, length: int) -> bool:
    """True if the request goes on from all of ``source``, so that no copy of it need stay.

    The loss of a cache can be noticed too, so an isolated one must end where a message does.
    """
    held = source.cache.tokens
    # A prompt's last token is always computed again, so ``length`` may be one short.
    if len(held) > length + 1 or request.token_ids[: len(held)] != held:
        return False
    following = request.token_ids[len(held) : len(held) + 1]
    return source.boundaries is None or all(token in request.stop_ids for token in following)


def _boundaries(request: Request, tokens: list[int]) -> list[int]:
    """The ends of the prompt and of the messages in ``tokens``, and the blocks within each.

    A prefix is reused only up to a boundary of both requests. So neither can probe the other's
    tokens by ending, or by putting a stop token, in the middle of them.
    """
    stops = [at for at, token in enumerate(tokens) if token in request.stop_ids]
    ends = {*stops, *(at + 1 for at in stops), len(request.prompt_ids), len(tokens)}
    boundaries = [0]
    for end in sorted(ends):
        boundaries += [*range(boundaries[-1] + BLOCK_TOKENS, end, BLOCK_TOKENS), end]
    return boundaries
