"""How many threads are worth running."""

from __future__ import annotations

import os

from harness.errors import UsageError
from harness.system.control_groups import cpu_quotas


def thread_count(requested: int | None) -> int:
    """``requested``, capped at the usable cores: further threads would only wait."""
    if requested is None:
        return usable_cores()
    if not isinstance(requested, int) or requested < 1:
        raise UsageError(f"The thread count must be a whole number from 1 up, not {requested!r}.")
    return min(requested, usable_cores())


def usable_cores() -> int:
    """The cores that this process may run on, or the whole ones in its CPU quota, if fewer."""
    return max(1, int(min([len(allowed_cores()), *cpu_quotas()])))


def allowed_cores() -> set[int]:
    """The numbers of the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):  # macOS has no affinity
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))
