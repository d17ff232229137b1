"""Hidden files and folders for work in progress, which a killed process cannot leave for good.

Each is locked while in use. So one that can be locked was abandoned, and the next writer in its
folder removes it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from harness.system.file_system import locked, remove

NAME = re.compile(r"\.[0-9a-f]{16}\.partial|\.partial-\w{8}")
MARKER = ".lock"


@contextmanager
def partial_path(parent: Path, folder: bool = False) -> Iterator[Path]:
    """A new, empty file or folder. Unless it has been renamed, it is removed afterwards."""
    _clear_abandoned(parent)
    while True:
        path = parent / f".{os.urandom(8).hex()}.partial"
        try:
            path.mkdir() if folder else path.touch(exist_ok=False)
            with _locked(path) as taken:
                if taken is not False and path.exists():  # or it was taken for abandoned
                    yield path
                    return
        finally:
            remove(path)


def _clear_abandoned(parent: Path) -> None:
    with suppress(OSError):  # a folder may be writable and not readable
        names = {it.removesuffix(MARKER) for it in os.listdir(parent) if it[0] == "."}  # noqa: PTH208
        for name in filter(NAME.fullmatch, names):
            with _locked(parent / name) as taken:
                if taken:
                    remove(parent / name)


def _locked(path: Path) -> AbstractContextManager[bool | None]:
    return locked(path, path.with_name(path.name + MARKER))
