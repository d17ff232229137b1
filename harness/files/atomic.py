"""Writing a file or a folder so that it is either whole or left as it was."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from harness.errors import UsageError
from harness.files.partial import partial_path
from harness.system.file_system import moved_aside, replace


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once the block ends without an error."""
    target = Path(os.path.realpath(path))  # write through a link, and keep it
    try:
        if target.exists() and not target.is_file():
            raise UsageError(f"{path} is not a regular file. Give the name of a file to write.")
        with partial_path(target.parent) as partial:
            with partial.open("wb") as file:
                yield file
                make_durable(file)
            replace(partial, target)
    except OSError as error:
        raise _cannot_write(path, error) from error


def require_writable(path: Path) -> None:
    try:
        with partial_path(Path(os.path.realpath(path)).parent):
            pass
    except OSError as error:
        raise _cannot_write(path, error) from error


def make_durable(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder that takes the place of ``path`` once the block ends without an error."""
    target = Path(os.path.realpath(path))
    try:
        with partial_path(target.parent, folder=True) as partial:
            yield partial
            with moved_aside(target):
                replace(partial, target)
    except OSError as error:
        raise _cannot_write(path, error) from error


def _cannot_write(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"Cannot write {path}: {error.strerror}. "
        "Check that its folder exists, is writable and has room."
    )
