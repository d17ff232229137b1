"""Opening, renaming, syncing, locking and linking files, with the same results on every system."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform == "win32":
    import _winapi
    import msvcrt

    from harness.system import win32
else:
    import fcntl

PATIENCE_SECONDS = 10.0  # how long to wait for a virus scanner, say, to close a file


class RandomAccessFile:
    """A file that threads read at any offset. It may be replaced or deleted while it is open."""

    def __init__(self, path: Path) -> None:
        if sys.platform == "win32":
            self._lock = threading.Lock()
            descriptor = msvcrt.open_osfhandle(
                win32.open_shared(path), os.O_RDONLY | os.O_NOINHERIT
            )
        else:
            descriptor = os.open(path, os.O_RDONLY)
        self._file = os.fdopen(descriptor, "rb", buffering=0)

    def fileno(self) -> int:
        return self._file.fileno()

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read_into(self, buffer: memoryview, offset: int) -> int:
        if sys.platform == "win32":
            with self._lock:
                self._file.seek(offset)
                return self._file.readinto(buffer)
        else:  # Seeking would be unsafe, because forked processes share the file's position.
            return os.preadv(self._file.fileno(), [buffer], offset)

    def close(self) -> None:
        self._file.close()


def replace(source: Path, target: Path) -> None:
    """Rename over any existing file. On Windows, its readers must allow that, as ours do."""
    if sys.platform == "win32":
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(PermissionError):
                source.replace(target)
                return
            if target.is_file() and _replaced_open_file(source, target):
                return
            time.sleep(0.02)
        raise PermissionError(errno.EACCES, "it is read-only, or another program has it open")
    else:
        source.replace(target)


if sys.platform == "win32":

    def _replaced_open_file(source: Path, target: Path) -> bool:
        with suppress(OSError):
            win32.replace_open_file(source, target)
            return True
        with suppress(OSError), moved_aside(target, os.rename):  # on other file systems
            source.rename(target)
        return not source.exists()


@contextmanager
def moved_aside(target: Path, rename: Callable[[Path, Path], None] = replace) -> Iterator[None]:
    """Move ``target`` away during the block. Then put it back, unless it has been replaced."""
    old = target.with_name(f".{os.urandom(8).hex()}.old")
    try:
        if target.exists():
            rename(target, old)
        yield
    finally:
        if old.exists() and not target.exists():
            replace(old, target)
        remove(old)


def remove(path: Path) -> None:
    """Remove a file, a folder or a link, ignoring errors."""
    if path.is_dir() and not is_link(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk. Windows journals folders by itself."""
    is_windows = sys.platform == "win32"
    if not (is_windows and path.is_dir()):
        descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def locked(path: Path, lock_file: Path) -> Iterator[bool | None]:
    """Try to lock ``path``. Yield True, False if it is held, or None if the system has no locks.

    On POSIX the file or folder itself is locked. filelock would need a second file, and imports
    logging and decimal. Windows can neither lock a folder nor rename a locked file, so there
    filelock locks ``lock_file``. Either lock is released when its process ends.
    """
    acquired: bool | None
    with ExitStack() as stack:
        try:
            if sys.platform == "win32":
                from filelock import FileLock

                stack.enter_context(FileLock(lock_file, timeout=0, thread_local=False))
            else:
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            acquired = True
        except OSError as error:
            acquired = False if isinstance(error, BlockingIOError | TimeoutError) else None
        yield acquired


def link(path: Path, target: Path, relative_target: Path | str | None = None) -> None:
    """Make a symbolic link, which holds ``relative_target`` if that is given.

    On Windows those need privileges, so a folder gets a junction and a file a hard link.
    """
    if sys.platform != "win32":
        path.symlink_to(relative_target or target)
    elif target.is_dir():
        try:
            _winapi.CreateJunction(str(target.absolute()), str(path))
        except FileExistsError:
            raise
        except OSError:
            with suppress(OSError):
                path.rmdir()  # CreateJunction makes the folder before it can fail.
            raise
    else:
        path.hardlink_to(target.resolve())


def link_or_copy(path: Path, target: Path) -> None:
    try:
        link(path, target)
    except FileExistsError:
        raise
    except OSError:  # this file system has no links
        copy = shutil.copytree if target.is_dir() else shutil.copy
        copy(target, path)


def relink(path: Path, target: Path) -> None:
    """Point a link at a folder below the link's own. On POSIX this is atomic."""
    new = path.with_name(f".{path.name}")
    remove(new)
    link(new, target, target.relative_to(path.parent))
    if sys.platform == "win32":
        path.unlink(missing_ok=True)
    new.replace(path)


def is_link(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(path.readlink())  # Unlike is_symlink, this also sees a junction.
    return False
