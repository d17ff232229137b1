"""Sharing one Scheduler among threads and asyncio tasks, so that their requests are batched.

A thread that wants a token runs the next step itself, unless another thread is running it. So a
lone reader never waits for a thread switch. Tasks must not block their event loop, so a background
thread runs the steps for them.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from harness.engine.request import Group, LogitsRequest, Request
from harness.engine.scheduler import Filter, Scheduler
from harness.system.resources import renew_after_fork

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Runner:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.turn: Callable[[], AbstractContextManager[None]] = nullcontext  # held for each step
        # Changes to make to the scheduler before its next step. Each is safe to repeat.
        self._inbox: deque[Callable[[], object]] = deque()
        self._make_locks()
        renew_after_fork(self)

    def _make_locks(self) -> None:
        # The holder of the step lock owns the scheduler. It is an RLock only because that knows
        # its holder, which recovery from Ctrl-C needs. _is_stepping keeps the holder out too.
        self._step_lock, self._is_stepping = threading.RLock(), False
        self._step_done, self._n_sleeping = threading.Condition(), 0
        self._background_lock = threading.Lock()  # It guards the next two.
        self._has_background_thread = self._has_background_work = False

    def after_fork(self) -> None:
        """Only the forking thread exists in the child."""
        was_stepping = self._is_stepping
        self._make_locks()
        vars(self).pop("slow_mask_executor", None)
        if was_stepping:
            self._inbox.appendleft(self.scheduler.recover)

    @cached_property
    def slow_mask_executor(self) -> Executor:
        """Slow constraints share one thread, so that they cannot take every core from the model."""
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(1, "harness-masks")

    def want(self, request: Request, output_limit: float, reader: int | None) -> None:
        """Let the request run until it has so many outputs. The first call submits it.

        ``reader`` is the id of the thread that will wait for it, or None for a task.
        """
        request.output_limit, request.reader = output_limit, reader
        if not request.submitted:
            request.submitted = True
            self._inbox.append(partial(self.scheduler.add, request))
        if reader is None:
            self._start_background_thread()

    def wait(self, group: Group, is_done: Callable[[], object]) -> None:
        """Run steps, or sleep while another thread runs them, until ``is_done`` is true."""
        is_wanted = partial(_is_wanted, threading.get_ident(), group)
        while not is_done():
            if self._try_step(is_wanted) is None:
                self._sleep(is_done)

    def logits(self, request: LogitsRequest) -> Iterator[NDArray[np.float32]]:
        """Run the request, and yield its blocks of output. Only one at a time is in memory."""
        try:
            while not request.finished or request.outputs:
                self.want(request, 1, threading.get_ident())
                self.wait(request.group, lambda: request.outputs or request.finished)
                if request.outputs:
                    yield request.outputs.pop(0)
            if request.error:
                raise request.take_error()
        finally:
            if not request.finished:
                self.abort(request)

    def finish(self, request: Request) -> None:
        """Run a request that has no outputs to read until it has finished."""
        try:
            self.want(request, math.inf, threading.get_ident())
            self.wait(request.group, lambda: request.finished)
        finally:
            if not request.finished:
                self.abort(request)

    async def wait_async(
        self, request: Request, output_limit: float, is_done: Callable[[], object]
    ) -> None:
        """Let the background thread run the request until ``is_done`` is true."""
        import asyncio

        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(news.set)

        request.on_progress = wake
        try:
            while not is_done():
                self.want(request, output_limit, reader=None)
                await news.wait()
                news.clear()
        finally:
            request.on_progress = None

    async def finish_async(self, request: Request) -> None:
        """As ``finish``. Cancelling the task aborts the request."""
        try:
            await self.wait_async(request, math.inf, lambda: request.finished)
        finally:
            if not request.finished:
                self.abort(request)

    def abort(self, request: Request, error: Exception | None = None) -> None:
        """End a request, unless it has ended, and take it out of the scheduler."""
        if not request.finished:
            request.error, request.finished = error, True
        if request.submitted:
            self.between_steps(partial(self.scheduler.remove, request))

    def between_steps(self, change: Callable[[], object]) -> None:
        """Make a change now if no step is running, and otherwise when that step ends.

        It never waits for a step, so a finaliser, a sampler or a signal handler may call it.
        """
        self._inbox.append(change)
        self._try_step(None)

    def _try_step(self, is_wanted: Filter | None) -> bool | None:
        """Make the changes in the inbox, and then, given a filter, run one step.

        Returns whether there was a forward pass, or None if a step was already running.
        """
        if self._is_stepping:
            return None
        try:
            if not self._step_lock.acquire(blocking=False):
                return None
            self._is_stepping = True
            while self._inbox:
                self._inbox[0]()  # It stays there until it is made, in case of Ctrl-C.
                self._inbox.popleft()
            has_run = False
            if is_wanted is not None:
                with self.turn():
                    has_run = self.scheduler.step(is_wanted)
            self._is_stepping = False
            self._step_lock.release()
            if self._n_sleeping:
                self._wake_sleepers()
        except Exception as error:  # The requests that it concerns will raise it.
            self._recover(error)
            return True
        except BaseException:  # Ctrl-C may have come at any point above.
            self._recover(None)
            raise
        if self._inbox:
            self._try_step(None)
        return has_run

    def _recover(self, error: Exception | None) -> None:
        if self._step_lock.acquire(blocking=False):
            try:
                self.scheduler.recover(error)
            finally:
                self._is_stepping = False
                with suppress(RuntimeError):
                    self._step_lock.release()
                    self._step_lock.release()  # The failed step may have held it too.
        self._wake_sleepers()

    def _sleep(self, is_done: Callable[[], object]) -> None:
        with self._step_done:
            self._n_sleeping += 1
            try:
                if self._is_stepping and not is_done():
                    self._step_done.wait()
            finally:
                self._n_sleeping -= 1

    def _wake_sleepers(self) -> None:
        with self._step_done:
            self._step_done.notify_all()

    def _start_background_thread(self) -> None:
        with self._background_lock:
            self._has_background_work = True
            if not self._has_background_thread:
                threading.Thread(target=self._run_for_tasks, name="harness", daemon=True).start()
                self._has_background_thread = True

    def _run_for_tasks(self) -> None:
        """Run steps until there is nothing to do. An idle thread would keep the model alive."""
        is_wanted = partial(_is_wanted, threading.get_ident(), None)
        while True:
            with self._background_lock:
                if not self._has_background_work:
                    self._has_background_thread = False
                    return
                self._has_background_work = False
            while (has_run := self._try_step(is_wanted)) is not False:
                if has_run is None:
                    self._sleep(lambda: False)


def _is_wanted(thread: int, awaited: Group | None, request: Request) -> bool:
    """True if the request should be in a pass that ``thread`` runs while it awaits a group.

    That thread cannot read its other requests meanwhile, so they pause.
    """
    return (
        len(request.outputs) < request.output_limit
        and request.pending_logits is None
        and not request.finished
        and (request.reader != thread or request.group is awaited)
    )
