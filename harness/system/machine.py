"""The cores and the memory that this process may use."""

from __future__ import annotations

import mmap
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.errors import BackendError, UsageError

FAST_CORE_SHARE = 0.75  # A performance core has at least this share of the fastest one's capacity.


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
    """What can be had without swapping, within any container's limit and ``ulimit -v``."""
    import psutil  # here, since every command counts cores and few need this

    rooms = [int(psutil.virtual_memory().available), *memory_rooms()]
    if sys.platform == "linux":
        limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            rooms.append(limit - psutil.Process().memory_info().vms)
    return max(0, min(rooms))


def _groups(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """The folder of each group that contains this process, and the interface's version."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)  # version 2 names no controller
        if not controllers or controller in controllers.split(","):
            leaf = Path(group.lstrip("/"))
            for level in [leaf, *leaf.parents]:
                yield root / "sys/fs/cgroup" / controllers / level, 1 if controllers else 2


# The C function with which a thread offers its core to others.
YIELD_FUNCTION = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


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


def performance_cores(root: Path = Path("/")) -> int:
    """The allowed cores, without hyperthreads and, except on Windows, without efficiency cores."""
    if sys.platform == "darwin":
        import ctypes

        count = ctypes.c_int(os.cpu_count() or 1)  # It stays so if the name is unknown.
        size = ctypes.c_size_t(ctypes.sizeof(count))
        ask = ctypes.CDLL(None).sysctlbyname
        ask(b"hw.perflevel0.physicalcpu", ctypes.byref(count), ctypes.byref(size), None, 0)
        return count.value
    if sys.platform != "linux":
        import psutil

        return int(psutil.cpu_count(logical=False) or len(allowed_cores()))

    def read(name: str, default: str) -> str:
        path = root / "sys/devices" / name
        return path.read_text().strip() if path.exists() else default

    # ARM gives each core a capacity. Intel lists its efficiency cores, as in "8-15,20".
    capacities = {n: int(read(f"system/cpu/cpu{n}/cpu_capacity", "1024")) for n in allowed_cores()}
    for first, last in re.findall(r"(\d+)-?(\d*)", read("cpu_atom/cpus", "")):
        for n in capacities.keys() & range(int(first), int(last or first) + 1):
            capacities[n] //= 2
    least = FAST_CORE_SHARE * max(capacities.values())
    fast = [n for n, capacity in capacities.items() if capacity >= least]
    return len({read(f"system/cpu/cpu{n}/topology/thread_siblings_list", str(n)) for n in fast})


def allowed_cores() -> set[int]:
    """The numbers of the cores that this process may run on."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(
        _this_process().cpu_affinity() if sys.platform == "win32" else range(os.cpu_count() or 1)
    )


@contextmanager
def on_cores(count: int | None) -> Iterator[None]:
    """A program that is started meanwhile inherits the limit. macOS has none to set."""
    if count is None or sys.platform == "darwin":
        yield
        return
    allowed = sorted(allowed_cores())
    _this_process().cpu_affinity(allowed[:count])
    try:
        yield
    finally:
        _this_process().cpu_affinity(allowed)


def cpu_name() -> str:
    import platform

    with suppress(OSError, KeyError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        about = dict(re.findall(r"^(.+?)\s*: (.+)$", first, re.MULTILINE))
        # A virtual machine may give only the brand as the name.
        return "{model name} (family {cpu family}, model {model})".format_map(about)
    return platform.processor() or platform.machine()


def _this_process() -> Any:
    import psutil  # here, since it is slow to import

    return psutil.Process()


ARE_LAZY = sys.platform != "win32"  # Windows counts pages against its limit before they are written


def zeroed_pages(size: int, purpose: str, huge: bool = False) -> mmap.mmap:
    """Aligned memory that costs nothing until written, and goes back to the system when dropped."""
    try:
        if sys.platform == "win32":
            pages = mmap.mmap(-1, size)
        else:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise BackendError(
            f"There is no room for {size / 1e6:,.0f} MB of {purpose} ({error.strerror}). "
            "Free some memory, or use a smaller model or fewer tokens."
        ) from None
    if sys.platform == "linux" and huge:
        with suppress(AttributeError, OSError):  # only a hint
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def trim_heap() -> None:
    """Give the C heap's free pages back to the system. Only glibc keeps them, and has this call."""
    if sys.platform == "linux":
        import ctypes

        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
