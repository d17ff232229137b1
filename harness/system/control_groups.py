"""The limits that Linux's control groups, and so containers, put on this process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """The quota, in cores, of each group."""
    for folder, version in _groups("cpu", root):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"]
        with suppress(OSError, ValueError):  # no such level, or a quota of "max"
            quota, period = " ".join((folder / name).read_text() for name in files).split()
            if int(quota) > 0:
                yield int(quota) / int(period)


def memory_rooms(root: Path = Path("/")) -> Iterator[int]:
    """The bytes left in each group. Cached files give way, so only other pages count as taken."""
    for folder, version in _groups("memory", root):
        limit = "memory.limit_in_bytes" if version == 1 else "memory.max"
        taken = ("total_rss", "total_shmem") if version == 1 else ("anon", "shmem")
        with suppress(OSError, ValueError):  # no such level, or a limit of "max"
            usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            yield int((folder / limit).read_text()) - sum(int(usage.get(k, 0)) for k in taken)


def available_bytes() -> int:
    """What can be had without swapping."""
    import psutil  # here, since every command counts cores and few need this

    return max(0, min([int(psutil.virtual_memory().available), *memory_rooms()]))


def _groups(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """The folder of each group that contains this process, and the interface's version."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)  # version 2 names no controller
        if not controllers or controller in controllers.split(","):
            leaf = Path(group.lstrip("/"))
            for level in [leaf, *leaf.parents]:
                yield root / "sys/fs/cgroup" / controllers / level, 1 if controllers else 2
