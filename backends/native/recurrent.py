"""The recurrent state of one sequence, and the snapshots from which it can go back.

A delta rule's state cannot be cut back as a KV cache can. Instead the C code restores a snapshot,
and replays the inputs after it if they are still in the history (see delta.c). Two rolling
snapshots make any rewind of up to MAX_REWIND tokens exact, which speculative decoding needs. A few
more are kept where the scheduler expects a later prompt to branch off.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from harness.errors import BackendError
from harness_backends.native._native import ffi, lib
from harness_backends.native.runtimes import Pointer, zeroed_pages

MAX_REWIND = lib.DELTA_HISTORY // 2
MAX_KEPT = 3  # the earliest, which is often the end of a system prompt, and the latest two
N_BUFFERS = 3  # that passes overwrite: the current state, and the two rolling snapshots


class BufferPool:
    """Buffers of one size. A few that are dropped are kept, since fresh pages are slow to get.

    The next sequence takes them, so they never add to the memory that the scheduler has charged.
    """

    def __init__(self, size: int, n_spare: int) -> None:
        self.size = size
        self.spare: deque[Pointer] = deque(maxlen=n_spare)

    def take(self) -> Pointer:
        """Return floats that may hold anything."""
        spare = self.spare
        pages = spare.pop() if spare else zeroed_pages(self.size, "recurrent state", huge=True)
        return ffi.gc(ffi.cast("float *", pages), lambda _: spare.append(pages))


class StateMemory:
    """The memory of one engine's recurrent states."""

    def __init__(self, state_bytes: int, history_bytes: int) -> None:
        self.states = BufferPool(state_bytes, N_BUFFERS + 1)
        self.histories = BufferPool(history_bytes, 1)
        self.bytes_per_sequence = (N_BUFFERS + MAX_KEPT) * state_bytes + history_bytes

    def free_spares(self) -> None:
        self.states.spare.clear()
        self.histories.spare.clear()


class RecurrentState:
    def __init__(self, memory: StateMemory) -> None:
        self._memory = memory
        self._buffers = [memory.states.take() for _ in range(N_BUFFERS)]
        self._lengths = [0] * N_BUFFERS  # the tokens that each has read; 0 if it holds nothing
        self._kept: dict[int, Pointer] = {}  # by length. They never change, so copies share them.
        self._history, self._history_range = memory.histories.take(), range(0)  # of positions

    def resume_point(self, length: int) -> int:
        """The most tokens, up to ``length``, from which it can go on."""
        start, _ = self._nearest(length)
        can_replay = start in self._history_range and length <= self._history_range.stop
        return length if can_replay else start

    def copy_to(self, other: RecurrentState, length: int) -> None:
        """Give an unused state all that this one holds of the first ``length`` tokens."""
        other._kept = {at: it for at, it in self._kept.items() if at <= length}
        for index, at in enumerate(self._lengths):
            if 0 < at <= length:
                ffi.memmove(other._buffers[index], self._buffers[index], self._memory.states.size)
                other._lengths[index] = at
        if usable := range(self._history_range.start, min(self._history_range.stop, length)):
            ffi.memmove(other._history, self._history, self._memory.histories.size)
            other._history_range = usable

    def begin(self, start: int, end: int, keep_at: Collection[int]) -> Update:
        """Plan a pass over these positions. The buffers that it writes are invalid until finish."""
        if self.resume_point(start) != start:
            raise BackendError(
                f"The recurrent state cannot go back to token {start:,}. Truncate its cache first, "
                "and feed it the tokens that it did not keep."
            )
        source_length, source = self._nearest(start)
        kept = {at: it for at, it in self._kept.items() if at <= start}
        wanted = sorted({*kept, *keep_at})
        wanted = wanted[:1] + wanted[1:][1 - MAX_KEPT :]
        self._kept = {at: it for at, it in kept.items() if at in wanted}
        snapshots = {at: self._memory.states.take() for at in wanted if at > start}
        all_kept = self._kept | snapshots

        self._lengths = [0, *(at if at <= start else 0 for at in self._lengths[1:])]
        lengths = [end, *self._lengths[1:]]
        # Every length that is fed must have a snapshot at most MAX_REWIND tokens before it.
        newest = max(*self._lengths, *kept)
        is_long = end - start > MAX_REWIND
        at = end - MAX_REWIND if is_long else max(newest + MAX_REWIND, start + 1)
        if at <= end and at not in snapshots:
            older = min((1, 2), key=self._lengths.__getitem__)
            snapshots[at], lengths[older], self._lengths[older] = self._buffers[older], at, 0

        before = self._history_range
        first = before.start if before.start <= start <= before.stop else start
        history = range(max(first, end - lib.DELTA_HISTORY), end)
        self._history_range = range(history.start, start)
        fields = self._buffers[0], source, source_length, self._history
        return Update(
            self, ffi.new("Recurrence *", fields), source, snapshots, lengths, all_kept, history
        )

    def finish(self, update: Update) -> None:
        self._kept, self._history_range, self._lengths = update.kept, update.history, update.lengths

    def _nearest(self, length: int) -> tuple[int, Pointer]:
        """The latest state of at most this length. That of no tokens needs no buffer."""
        states = [*zip(self._lengths, self._buffers, strict=True), *self._kept.items()]
        return max((it for it in states if it[0] <= length), key=_length, default=(0, ffi.NULL))


class Update(NamedTuple):
    """What a pass is to do to a RecurrentState, and what that holds afterwards."""

    state: RecurrentState
    recurrence: Pointer  # for the sequence's first Row
    source: Pointer  # It must outlive the pass, even if it is no longer kept.
    snapshots: dict[int, Pointer]  # where to copy the state once it has read so many tokens
    lengths: list[int]
    kept: dict[int, Pointer]
    history: range


def _length(state: tuple[int, Pointer]) -> int:
    return state[0]
