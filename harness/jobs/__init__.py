"""Running a model over every row of a file, and writing the results to another.

``answers`` generates or chooses, and keeps its finished rows in a ``journal``. ``vectors`` embeds.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from harness.data.readers import DataFile
from harness.errors import UsageError
from harness.files.atomic import require_writable

Progress = Callable[[int, int | None], object]  # It is told the rows done, and the total if known.


def require_destination(out: Path, source: DataFile, force: bool) -> None:
    """Refuse to write over the input, or over any other file without ``force``."""
    require_writable(out)
    if not out.exists():
        return
    if os.path.samestat(out.stat(), source.stat()):
        raise UsageError(f"{out} is the input. Give --out another name.")
    if not out.is_file():
        raise UsageError(f"{out} is not a regular file. Give the name of a file to write.")
    if not force:
        raise UsageError(f"{out} exists. Give --out another name, or add --force to replace it.")


def no_rows(source: DataFile) -> UsageError:
    return UsageError(f"{source.name} has no rows. Check that it is the right file.")


def revision(source: DataFile) -> tuple[int, ...]:
    """Return a value that changes when the file does."""
    stat = source.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def require_unchanged(source: DataFile, before: tuple[int, ...]) -> None:
    if revision(source) != before:
        raise UsageError(f"{source.name} changed while it was being read. Run the command again.")
