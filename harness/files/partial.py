"""Hidden files and folders for work in progress, which a killed process cannot leave for good.

Each is locked while in use. So one that can be locked was abandoned, and the next writer in its
folder removes it.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NAME = re.compile(r"\.[0-9a-f]{16}\.partial|\.partial-\w{8}")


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


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _clear_abandoned(parent: Path) -> None:
    with suppress(OSError):  # a folder may be writable and not readable
        for name in filter(NAME.fullmatch, os.listdir(parent)):  # noqa: PTH208 - it may be large
            with _locked(parent / name) as taken:
                if taken:
                    remove(parent / name)


@contextmanager
def _locked(path: Path) -> Iterator[bool | None]:
    """False if another holds the lock, and None where the file system has no locks."""
    descriptor, taken = None, None
    try:
        with suppress(OSError):
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                taken = True
            except BlockingIOError:
                taken = False
        yield taken
    finally:
        if descriptor is not None:
            os.close(descriptor)
