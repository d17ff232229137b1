"""Threads that run one kernel together.

numba's own ``parallel=True`` is not used: with GNU OpenMP it aborts the process after a fork,
and with its work queue when two threads call it at once.

Here every member runs the whole kernel, without the GIL. The kernel is a series of phases:

    while claim(member, n_tasks):
        task = claimed(member)
        ...

A member starts on its own part of the tasks, whose weights may still be in its core's cache, and
then takes what is left of the others'. Nobody leaves the loop until all are done, but nobody waits
for a helper that is slow to wake: it skips the phases that it missed. So a kernel must touch
shared data only inside a task.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numba import types

from harness.errors import BackendError
from harness_backends.numba.intrinsics import atomic_add, atomic_read, atomic_replace
from harness_backends.numba.jit import Integers, kernel

# The board has a row for the count of finished tasks, then one for each member. DONE, PHASE_START
# and NEXT count tasks from the start of the kernel, so nothing is reset between phases.
DONE, MEMBERS = range(2)
PHASE_START, BUSY, TASK = range(3)  # columns that only the member itself uses
NEXT = 8  # the column, a cache line further on, of the first unclaimed task in the member's part
ROW_LENGTH = 16  # keeps rows out of one another's cache lines
SPINS = 4000  # looks at a counter before a waiting thread starts offering its core to others

sched_yield = types.ExternalFunction("sched_yield", types.int32())


class Member(NamedTuple):
    board: Integers
    number: int  # from 0, the calling thread, to team_size - 1
    team_size: int


@kernel
def claim(member: Member, n_tasks: int) -> bool:
    """Finish the task in hand and take another, or else wait for the phase to end."""
    board, own = member.board, member.board[MEMBERS + member.number]
    if own[BUSY]:
        atomic_add(board, (DONE, 0), 1)
    start, end, size = own[PHASE_START], own[PHASE_START] + n_tasks, member.team_size
    for offset in range(size):
        owner = (member.number + offset) % size
        first, stop = -(-n_tasks * owner // size), -(-n_tasks * (owner + 1) // size)
        while True:
            seen = atomic_read(board, (MEMBERS + owner, NEXT))
            task = max(seen - start, first)
            if task >= stop:
                break
            if atomic_replace(board, (MEMBERS + owner, NEXT), seen, start + task + 1):
                own[BUSY], own[TASK] = 1, task
                return True
    spins = 0
    while atomic_read(board, (DONE, 0)) < end:
        spins += 1
        if spins > SPINS:
            sched_yield()
    own[BUSY], own[PHASE_START] = 0, end
    return False


@kernel
def claimed(member: Member) -> int:
    """The task in hand, counted from 0 in each phase."""
    return int(member.board[MEMBERS + member.number, TASK])


def members(team_size: int) -> list[Member]:
    """A team for one run of a kernel."""
    board = np.zeros((MEMBERS + team_size, ROW_LENGTH), np.int64)
    return [Member(board, number, team_size) for number in range(team_size)]


class Team:
    """The calling thread and ``size - 1`` helpers, which end when the team is dropped."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._process: int | None = None  # the one in which the helpers live

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call ``function(member, *arguments)`` on every thread."""
        if self._process != os.getpid():  # the first run, or the first since a fork
            self._start_helpers()
        caller, *helpers = members(self.size)
        for helper in helpers:
            self._jobs.put((function, helper, *arguments))
        function(caller, *arguments)

    def _start_helpers(self) -> None:
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        weakref.finalize(self, self._jobs.put, None)
        try:
            for _ in range(self.size - 1):
                threading.Thread(None, _help, "harness-numba", [self._jobs], daemon=True).start()
        except RuntimeError:
            self._jobs.put(None)
            raise BackendError(
                f"The system would not start {self.size} threads. Ask for fewer with -j."
            ) from None
        self._process = os.getpid()


def _help(jobs: SimpleQueue[Any]) -> None:
    while job := jobs.get():
        _join(*job)
        del job  # or it would keep its arrays alive while this thread sleeps
    jobs.put(None)  # pass on the word to stop


def _join(function: Callable[..., None], member: Member, *arguments: Any) -> None:
    """Run the kernel, but only once the caller is in it.

    Ctrl-C can stop the caller just short. A helper that went on alone would then write to memory
    that the caller has reused or freed.
    """
    for _ in range(100):
        if member.board[MEMBERS, NEXT]:
            return function(member, *arguments)
        time.sleep(1e-5)
