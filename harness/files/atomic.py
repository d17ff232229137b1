"""Writing a file or a folder so that it is either whole or left as it was."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from harness.errors import UsageError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` once the block ends without an error."""
    target = Path(os.path.realpath(path))  # write through a link, and keep it
    partial = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        if target.exists() and not target.is_file():
            raise UsageError(f"{path} is not a regular file. Give the name of a file to write.")
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder that takes the place of ``path`` once the block ends without an error."""
    target = Path(os.path.realpath(path))
    partial, old = (target.parent / f".{os.urandom(8).hex()}.{use}" for use in ("partial", "old"))
    try:
        partial.mkdir()
        yield partial
        if target.exists():
            target.rename(old)
        try:
            partial.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _cannot_write(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"Cannot write {path}: {error.strerror}. "
        "Check that its folder exists, is writable and has room."
    )
