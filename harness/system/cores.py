"""The CPU, and how many threads are worth running on it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.system.control_groups import cpu_quotas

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
