"""How many threads are worth running."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness.errors import UsageError


def thread_count(requested: int | None) -> int:
    """``requested``, capped at the usable cores: further threads would only wait."""
    if requested is None:
        return usable_cores()
    if not isinstance(requested, int) or requested < 1:
        raise UsageError(f"The thread count must be a whole number from 1 up, not {requested!r}.")
    return min(requested, usable_cores())


def usable_cores() -> int:
    """The cores that this process may run on, or its CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, round(min([cores or 1, *cpu_quotas()])))


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """The quota, in cores, of each control group that contains this process."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controller and has one file; version 1 has two.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        leaf = Path(group.lstrip("/"))
        for level in [leaf, *leaf.parents]:
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # no such level, or a quota of "max"
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)
