"""What a result was measured on. Nothing here names the host, its user or a path."""

from __future__ import annotations

import platform
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import psutil

from harness.bench.results import Machine
from harness.system.cores import cpu_name, usable_cores


def describe() -> Machine:
    versions = {"python": platform.python_version()}
    for package in "llama-harness", "numpy", "numba", "cffi":
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "cpu": cpu_name(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
        "commit": _commit(),
    }


def _commit() -> str | None:
    """Known only when the package runs from its repository."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
        with suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=10)
            return done.stdout.strip() or None
    return None
