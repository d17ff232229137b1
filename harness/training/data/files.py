"""Which files a data set is made of."""

from __future__ import annotations

import stat
from collections.abc import Iterator
from pathlib import Path

from harness.errors import UsageError
from harness.sources import runs


def data_files(path: Path, skipped: list[Path], first_rules: bool) -> Iterator[Path]:
    """In sorted order. Hidden files and training runs are added to ``skipped``."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        for child in sorted(path.iterdir(), key=lambda it: it.name):
            is_run = (child / runs.RECORD).is_file() and (first_rules or runs.is_run(child))
            if child.name.startswith(".") or is_run:
                skipped.append(child)
            else:
                yield from data_files(child, skipped, first_rules)
    elif stat.S_ISREG(mode):
        yield path
    else:
        raise UsageError(f"{path} is not a regular file. Save the text to one first.")
