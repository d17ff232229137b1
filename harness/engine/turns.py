"""Time-sharing the cores among the models of one server.

A forward pass uses every core, and its threads spin at each barrier. Two at once would each run at
far under half speed. So passes take turns, and each model gets an equal share of the time.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

# In seconds.
TIME_SLICE = 0.02  # A model may get this far ahead of another before it gives way.
MAX_CREDIT = 0.25  # An idle model saves up at most this much time.
# A model counts as waiting for this long after its pass. Otherwise one with short passes would lose
# the cores between any two of them.
GRACE = 0.001


@dataclass
class _Account:
    used: float = 0.0  # the seconds of all its passes
    n_waiting: int = 0
    left_at: float = 0.0


class Turns:
    """Lets several models share the cores, by running one forward pass at a time.

    Give the same instance to ``Model.share`` of each. They then get equal shares of the time.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        # Every pass scans the accounts, so that of an unloaded model must not stay.
        self._accounts = WeakKeyDictionary[object, _Account]()
        self._is_taken = False

    @contextmanager
    def take(self, owner: object) -> Iterator[None]:
        """Wait for the cores, hold them for a ``with`` block, and charge its time to ``owner``."""
        with self._changed:
            own = self._accounts.setdefault(owner, _Account())
            own.used = max(own.used, max(it.used for it in self._accounts.values()) - MAX_CREDIT)
            own.n_waiting += 1
            try:
                while self._is_taken or self._must_give_way(own):
                    self._changed.wait(None if self._is_taken else GRACE)
            finally:
                own.n_waiting -= 1
            self._is_taken, began = True, time.perf_counter()
        try:
            yield
        finally:
            with self._changed:
                self._is_taken, own.left_at = False, time.perf_counter()
                own.used += own.left_at - began
                self._changed.notify_all()

    def _must_give_way(self, own: _Account) -> bool:
        """True if an active model has had less time. The latest to run has a time slice's lead."""
        now, accounts = time.perf_counter(), list(self._accounts.values())
        latest = max(accounts, key=lambda it: it.left_at)
        active = [it for it in accounts if it.n_waiting or now - it.left_at < GRACE]
        return own is not min(active, key=lambda it: it.used - TIME_SLICE * (it is latest))
