"""Continuous batching: which requests are in each forward pass, within a memory budget.

Each model has one Scheduler, and all generation and scoring go through it. It is not thread-safe:
the Runner lets one thread at a time use it.

A running request has a KV cache. It is ready if its reader wants more output, and paused if not.
Each step lists the ready requests in a dict, which admission adds to and preemption takes from.
"""

from __future__ import annotations

import heapq
import itertools
import math
import sys
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Config
from harness.contracts import Cache, Engine, TreeFeed
from harness.engine.prefix_cache import PrefixCache, shared_length
from harness.engine.request import GenerationRequest, Group, Request
from harness.engine.speculative import Speculator
from harness.errors import BackendError, UsageError
from harness.system.machine import available_bytes

# A prefill chunk is enough tokens to pay for reading the weights. More only take scratch memory.
MIN_CHUNK, MAX_CHUNK = 48, 264
MAX_CHUNK_WORK = 1 << 37  # multiply-adds: about a second, since Ctrl-C cannot stop a native call

# A tiny model's pass is about as quick as the Python around it. So a lone request decodes several
# steps in one call, up to this many multiply-adds: a millisecond or two.
MULTI_STEP_WORK = 8_000_000

# The cost of a pass is its tokens, or a whole chunk if it includes prefill.
TURN_COST = 512  # After passes of this cost, a request goes to the back of the queue.
MAX_DELAY = 4096  # A request that has lost this much for lack of memory is overdue.

DEFAULT_MEMORY_SHARE = 0.5  # of the free memory
HEADROOM = 256  # A KV cache is allocated with room for at least this many more tokens.
# A group may hold this many times the memory that it leaves free, so that smaller ones still fit.
HELD_PER_FREE = 8
# A request that needs this many times less memory may overtake one that waits, or preempt one.
MUCH_SMALLER = 4

Caches = dict[Request, Cache]
# The tokens, and how many give logits, or else the array that takes their hidden states.
Batch = dict[Request, tuple[Cache, list[int], int | NDArray[np.float32]] | TreeFeed]
Filter = Callable[[Request], bool]


def chunk_size(config: Config) -> int:
    """The tokens in a pass that includes prefill."""
    return max(MIN_CHUNK, min(MAX_CHUNK, MAX_CHUNK_WORK // config.active_parameters))


class Scheduler:
    def __init__(self, engine: Engine, speculator: Speculator | None) -> None:
        self.engine, self.speculator = engine, speculator
        self.max_batch = sys.maxsize  # requests in one pass
        self.chunk_size = chunk_size(engine.config)
        can_multi_step = engine.samples and not speculator
        self.max_steps = MULTI_STEP_WORK // engine.config.active_parameters if can_multi_step else 1
        self.prefix_cache = PrefixCache(engine)
        self.requests: dict[Request, None] = {}  # all that are waiting or running
        self.running: Caches = {}  # in order of admission
        self.waiting_groups: dict[Group, None] = {}  # those in which a request has no cache yet
        self._current: Request | None = None  # the one that is drafting or sampling
        self._pass_cost = 0  # of the latest pass
        self._tickets = itertools.count()
        self._prefilling: set[Request] = set()  # those that had a prefill chunk in the latest pass
        self._shortest_first = False

    @cached_property
    def memory(self) -> int:
        """The budget in bytes for the KV caches of running requests and the prefix cache."""
        return int(available_bytes() * DEFAULT_MEMORY_SHARE)

    @property
    def running_bytes(self) -> int:
        return _bytes_of(list(self.running))  # Any thread may ask, so it takes a copy.

    def context_within(self, memory: int) -> int:
        """The most tokens of one request, if even a lone one must fit this budget."""
        most = memory * HELD_PER_FREE // (HELD_PER_FREE + 1)
        lengths = range(1, self.engine.config.seq_len + 1)
        return bisect_right(lengths, most, key=self.engine.cache_bytes)

    def configure(self, max_batch: int, memory: int, prefix_memory: int) -> None:
        """Set the limits of a server."""
        self.max_batch, self.memory = max_batch, memory
        self.prefix_cache.isolate(prefix_memory)

    def add(self, request: Request) -> None:
        if not (request.finished or request in self.requests):
            self.requests[request], request.ticket = None, next(self._tickets)
            request.group.waiting.append(request)
            self.waiting_groups[request.group] = None

    def remove(self, request: Request) -> None:
        """Take out a finished request, wherever it is, and pass its cache to the prefix cache."""
        if request in self.running:
            cache = self._stop_running(request)
            if not request.sequence_cache:
                self.prefix_cache.keep(request, cache)
                if request.prompt_scores:  # They now count towards the budget too.
                    self._evict(0)
        elif request in request.group.waiting:
            self._stop_waiting(request)
        if self.speculator:
            self.speculator.forget(request)
        if on_progress := request.on_progress:  # Its reader may unset it at any time.
            on_progress()
        self.requests.pop(request, None)

    def fail(self, request: Request, error: Exception) -> None:
        """End a request with an error that is no fault of its own."""
        request.error, request.failed_externally, request.finished = error, True, True
        self.remove(request)

    def recover(self, error: Exception | None = None) -> None:
        """Start afresh after an interruption or an unforeseen ``error``, which may strike anywhere.

        Every request is preempted. The one that was drafting or sampling fails, and if there was
        none, an error fails them all.
        """
        requests, self.requests = list(self.requests), {}
        failed = [self._current] if self._current else requests if error else []
        self.running, self.waiting_groups, self._prefilling, self._current = {}, {}, set(), None
        self.prefix_cache.clear()
        for request in requests:
            request.group.waiting.clear()
            request.group.running.clear()
            request.cache_bytes = 0
            if request.pending_logits is None:
                request.draft_ids.clear()
        for request in failed:
            self.fail(request, error or UsageError("This request's sampling was interrupted."))
        for request in requests:
            self.remove(request)  # This wakes its reader, which may have missed an output.
            self.add(request)

    def step(self, is_wanted: Filter) -> bool:
        """Run one forward pass for the requests whose output is wanted. False if there are none."""
        batch = self._schedule(is_wanted)
        if not batch:
            return False
        if self.max_steps > 1 and len(batch) == 1 and self._decode_several(batch):
            return True
        began = time.perf_counter()
        try:
            logits = self.engine.forward([*batch.values()])
        except Exception as error:
            for request in batch:
                self.fail(request, error)
            return True
        if self.speculator and not self._prefilling:
            self.speculator.record_pass(len(batch), len(logits), time.perf_counter() - began)
        self._postprocess(batch, logits)
        return True

    def _decode_several(self, batch: Batch) -> bool:
        """Let the engine decode and sample several tokens. False if the request cannot."""
        [(request, (cache, tokens, *_))] = batch.items()
        if self._prefilling or not isinstance(request, GenerationRequest):
            return False
        steps = min(self.max_steps, request.steps_without_logits(), cache.allocated - cache.length)
        sampling = request.sampler.plain_sampling
        if steps < 2 or not sampling:
            return False
        self._current, self._pass_cost = request, steps
        request.turn_cost += steps
        uniforms = request.sampler.next_uniforms(steps)
        request.extend(self.engine.decode(cache, tokens[0], sampling, uniforms, request.stop_ids))
        self._current = None
        self._report_progress(request)
        return True

    def _postprocess(self, batch: Batch, logits: NDArray[np.float32]) -> None:
        """Give each request its rows of the logits, from which it samples and verifies drafts."""
        row, self._pass_cost = 0, self.chunk_size if self._prefilling else len(logits)
        for request, feed in batch.items():
            request.turn_cost += self._pass_cost
            wanted = feed[2]
            if isinstance(wanted, int):
                rows, row = logits[row : row + wanted], row + wanted
            else:
                rows = wanted
            if len(rows):
                self._current = request
                request.process(rows)
                self._current = None
                self._report_progress(request)

    def _report_progress(self, request: Request) -> None:
        if request.finished:
            self.remove(request)
        elif on_progress := request.on_progress:
            on_progress()

    # Choosing the batch

    def _schedule(self, is_wanted: Filter) -> Batch:
        """One token of each decoding request, and then either draft tokens or prefill chunks."""
        ready = {request: cache for request, cache in self.running.items() if is_wanted(request)}
        for request, cache in [*ready.items()]:
            is_stale = len(cache.tokens) != request.logits_from  # as after a rejected draft
            if (is_stale or len(cache.tokens) == cache.allocated) and request in ready:
                self._update_cache(request, ready)
        if self.waiting_groups or len(ready) > self.max_batch:
            ready = self._take_turns(ready, is_wanted)
        batch: Batch = {}
        prefilling = []
        for request, cache in ready.items():
            if len(cache.tokens) == len(request.token_ids) - 1 and request.decodes:
                batch[request] = cache, request.token_ids[-1:], 1
            else:
                prefilling.append(request)
        self._prefilling.clear()
        if prefilling:
            self._add_prefill_chunks(prefilling, batch)
        elif self.speculator:
            for request in batch:
                self._current, cache = request, ready[request]
                if drafts := self.speculator.propose(request, cache, len(batch)):
                    request.draft_ids = drafts
                    batch[request] = cache, request.token_ids[-1:] + drafts, 1 + len(drafts)
            self._current = None
        if len(batch) > 1:  # An adapter's weights are read once if its requests are adjacent.
            return dict(sorted(batch.items(), key=lambda pair: id(pair[0].adapter)))
        return batch

    def _add_prefill_chunks(self, prefilling: list[Request], batch: Batch) -> None:
        """Passes alternate between the oldest prompts and the shortest, so that neither starves."""
        self._shortest_first = not self._shortest_first
        if self._shortest_first and len({request.group for request in prefilling}) > 1:
            prefilling.sort(key=lambda it: len(it.token_ids) - self.running[it].length)
        # However many requests are decoding, prefill gets at least half a chunk.
        room = max(self.chunk_size - len(batch), (self.chunk_size + 1) // 2)
        for request in prefilling:
            cache = self.running[request]
            tokens = request.token_ids[cache.length : cache.length + room]
            n_rows = max(0, cache.length + len(tokens) - request.logits_from)
            if request.wants_hidden_states:
                shape = n_rows, self.engine.config.n_layers + 1, self.engine.config.dim
                batch[request] = cache, tokens, np.empty(shape, np.float32)
            elif ahead := self._lookahead(request, cache, room - len(tokens)):
                positions = [*range(cache.length, len(request.token_ids)), *(at for at, _ in ahead)]
                tokens += [token for _, token in ahead]
                feed = cache, tokens, n_rows + len(ahead)
                batch[request] = TreeFeed(*feed, positions) if self.engine.computes_trees else feed
            else:
                batch[request] = cache, tokens, n_rows
            self._prefilling.add(request)
            room -= len(tokens)
            if not room:
                return

    def _lookahead(self, request: Request, cache: Cache, room: int) -> list[tuple[int, int]]:
        """As much of the request's lookahead as one pass can take: a tree, or else one branch."""
        ahead: list[tuple[int, int]] = []
        for position, token in itertools.islice(request.lookahead(), room):
            is_fork = position != len(request.token_ids) + len(ahead)
            if position >= cache.allocated or (is_fork and not self.engine.computes_trees):
                break
            ahead.append((position, token))
        return ahead

    def _backlog(self, request: Request, cache: Cache) -> int:
        """The tokens that the request has left to prefill."""
        ahead = () if request.decodes else self._lookahead(request, cache, self.chunk_size)
        return len(request.token_ids) - 1 - cache.length + len(ahead)

    def _take_turns(self, ready: Caches, is_wanted: Filter) -> Caches:
        """Admit waiting requests, and keep the ``max_batch`` that have the best priority."""
        for request in ready:
            if request.turn_cost >= TURN_COST:
                request.turn_cost, request.ticket = 0, next(self._tickets)
        self._admit(ready, is_wanted)
        if len(ready) <= self.max_batch:
            return ready
        chosen = set(heapq.nsmallest(self.max_batch, ready, self._priority))
        return {request: cache for request, cache in ready.items() if request in chosen}

    def _priority(self, request: Request) -> tuple[int, int]:
        """Lower runs first. Every group's first request comes before any group's second."""
        siblings = request.group.running
        rank = siblings.index(request) if request in self.running else len(siblings)
        return rank, request.ticket

    def _admit(self, ready: Caches, is_wanted: Filter) -> None:
        """Start waiting requests in order of priority, and add them to ``ready``."""
        queue: list[tuple[tuple[int, int], Request]] = []

        def enqueue_next(group: Group) -> None:
            if request := next(filter(is_wanted, group.waiting), None):
                heapq.heappush(queue, (self._priority(request), request))

        for group in self.waiting_groups:
            enqueue_next(group)
        backlog: Counter[Group] = Counter()
        for request, cache in ready.items():
            backlog[request.group] += self._backlog(request, cache)
        in_prefill = {ready[request] for request in self._prefilling if request in ready}
        most_bytes = math.inf  # that a request may need, once an earlier one waits for memory
        while queue:
            priority, request = heapq.heappop(queue)
            if len(ready) >= self.max_batch and priority > self._last_priority(ready):
                return
            if backlog[request.group] >= self.chunk_size:
                continue
            if not request.sequence_cache:
                if self.prefix_cache.should_wait_for_prefix(request, in_prefill):
                    continue
                needed = self.engine.cache_bytes(self._positions(request))
                if needed > most_bytes or not self._make_room(request, needed, ready):
                    most_bytes = min(most_bytes, needed / MUCH_SMALLER)
                    request.delay += self._pass_cost
                    continue
            self._start(request, ready)
            if request in ready:
                in_prefill.add(ready[request])
                backlog[request.group] += self._backlog(request, ready[request])
            enqueue_next(request.group)

    def _last_priority(self, ready: Caches) -> tuple[int, int]:
        """The priority of the last request that would be in the next pass."""
        return sorted(map(self._priority, ready))[self.max_batch - 1]

    def _start(self, request: Request, ready: Caches) -> None:
        try:
            cache = request.sequence_cache or self._new_cache(request)
        except Exception as error:
            self.fail(request, error)
            return
        self.running[request] = ready[request] = cache
        cache.snapshot_at = self.prefix_cache.branch_points(request)
        request.group.running.append(request)
        self._stop_waiting(request)
        self._update_cache(request, ready)
        if not request.outputs:
            request.cached_tokens = cache.length

    def _stop_waiting(self, request: Request) -> None:
        request.group.waiting.remove(request)
        if not request.group.waiting:
            del self.waiting_groups[request.group]

    def _stop_running(self, request: Request) -> Cache:
        request.group.running.remove(request)
        request.cache_bytes = 0
        self._prefilling.discard(request)
        return self.running.pop(request)

    # KV caches and the memory budget

    def _positions(self, request: Request) -> int:
        """The tokens to allocate for: those that it has, and half as many again or HEADROOM."""
        most = min(
            request.max_context, request.max_length + HEADROOM
        )  # A follow-up may use the rest.
        if not self.engine.resizes_caches:
            return most
        length = len(request.token_ids)
        return min(most, length + max(HEADROOM, length // 2))

    def _new_cache(self, request: Request) -> Cache:
        """A cache for the request, which holds the longest prefix of it that is cached."""
        positions = self._positions(request)
        cache = self.prefix_cache.take_over(request)
        if not cache:
            self._evict(self.engine.cache_bytes(positions))
            try:
                cache = self.prefix_cache.copy_for(request, positions)
            except BackendError:  # The system has less memory than the budget assumes.
                self.prefix_cache.evict_to(0)
                cache = self.prefix_cache.copy_for(request, positions)
        request.cache_bytes = self.engine.cache_bytes(cache.allocated)
        return cache

    def _update_cache(self, request: Request, ready: Caches) -> None:
        """Cut the cache back to tokens that are still the request's, and grow it if it is full.

        If the budget has no room for it to grow, the request is preempted.
        """
        cache = ready[request]
        try:
            valid = shared_length(cache.tokens, request.token_ids)
            cache.truncate(min(valid, request.logits_from))
            if len(request.token_ids) <= cache.allocated:
                return
            positions, request.delay = self._positions(request), 0  # It has had its turn.
            if not request.sequence_cache:
                needed = self.engine.cache_bytes(positions)  # beside the old cache, while it copies
                if not self._make_room(request, needed, ready):
                    self._preempt(request, ready)
                    return
                self._evict(needed)
                request.cache_bytes = needed
            cache.reserve(positions)
        except Exception as error:
            self.fail(request, error)
            ready.pop(request, None)

    def _make_room(self, request: Request, needed: int, ready: Caches) -> bool:
        """True if the request may have this many more bytes, if need be by preempting others.

        The prefix cache is not counted, since it gives way. With nothing running, there is room.
        """
        used, group_bytes = _bytes_of(self.running), _bytes_of(request.group.running) + needed
        candidates, victims = self._preemptible(request, group_bytes, ready), []
        while used and group_bytes > HELD_PER_FREE * (self.memory - used - needed):
            victim = next(candidates, None)
            if victim is None:
                return False
            victims.append(victim)
            used -= victim.cache_bytes
            if victim.group is request.group:
                group_bytes -= victim.cache_bytes
        for victim in victims:
            victim.delay += self.running[victim].length
            self._preempt(victim, ready)
        return True

    def _preemptible(self, request: Request, group_bytes: int, ready: Caches) -> Iterator[Request]:
        """Those that may be preempted for this request, whose group would then hold so many bytes.

        Paused requests come first, and then those of much larger groups. So that none starves, a
        group's only request may preempt any other once it is overdue, and is then safe itself.
        """
        holders = [other for other in reversed(self.running) if other.cache_bytes]
        holders.sort(key=attrgetter("cache_bytes"), reverse=True)
        yield from (other for other in holders if other not in ready)
        is_overdue = request.delay >= MAX_DELAY and not request.group.running
        for other in holders:
            is_safe = other.delay >= MAX_DELAY and other is other.group.running[0]
            is_much_larger = _bytes_of(other.group.running) >= MUCH_SMALLER * group_bytes
            if other in ready and not is_safe and (is_overdue or is_much_larger):
                yield other

    def _evict(self, needed: int) -> None:
        """Shrink the prefix cache until this many more bytes fit in the budget."""
        if self.prefix_cache.nbytes:
            self.prefix_cache.evict_to(self.memory - _bytes_of(self.running) - needed)

    def _preempt(self, request: Request, ready: Caches) -> None:
        """Free the request's cache. Its tokens are prefilled again when it resumes."""
        ready.pop(request, None)
        request.group.waiting.appendleft(request)
        self.waiting_groups[request.group] = None
        self.prefix_cache.discard(self._stop_running(request))


def _bytes_of(requests: Iterable[Request]) -> int:
    return sum(map(attrgetter("cache_bytes"), requests))
