"""Writing a file so that it is either whole or left as it was."""

from __future__ import annotations

import os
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
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. "
            "Check that its folder exists, is writable and has room."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
