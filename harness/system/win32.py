"""The Win32 calls that neither the standard library nor psutil offers."""

from __future__ import annotations

import _winapi
import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID
from pathlib import Path
from typing import Any

assert sys.platform == "win32"  # Type checkers skip the rest of this file on other systems.

CREATE_SUSPENDED = 0x4
_DELETE, _SHARE_ALL = 0x10000, 0x7
_LIMIT_PROCESS_MEMORY, _KILL_ON_JOB_CLOSE, _JOB_LIMITS = 0x100, 0x2000, 9
_REPLACE_IF_EXISTS, _POSIX_SEMANTICS, _RENAME_INFO_EX = 0x1, 0x2, 22

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def new_job(pid: int, memory: int | None) -> int:
    """Put a process and its descendants in a job object, and return the job's handle.

    They are killed when the handle closes, as it does when this process exits. ``memory`` limits
    the bytes that each may commit.
    """
    job: int = _call("CreateJobObjectW", None, None, returns=HANDLE)
    flags = _KILL_ON_JOB_CLOSE | (_LIMIT_PROCESS_MEMORY if memory else 0)
    # This sets LimitFlags and ProcessMemoryLimit in a 64-bit JOBOBJECT_EXTENDED_LIMIT_INFORMATION.
    limits = struct.pack("16xI92xQ24x", flags, memory or 0)
    _call("SetInformationJobObject", HANDLE(job), _JOB_LIMITS, limits, DWORD(len(limits)))
    with _handle(_winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, pid)) as process:
        _call("AssignProcessToJobObject", HANDLE(job), process)
    return job


def end_job(job: int) -> None:
    with _handle(job) as handle:
        _call("TerminateJobObject", handle, DWORD(1))


def open_shared(path: Path, access: int = _winapi.GENERIC_READ) -> int:
    """Return a handle that, unlike Python's, lets others rename or delete the file."""
    modes = DWORD(access), DWORD(_SHARE_ALL)
    # The other arguments are the security attributes, disposition, flags and template file.
    rest = LPVOID(), DWORD(_winapi.OPEN_EXISTING), DWORD(0), HANDLE()
    try:
        return int(_call("CreateFileW", os.fspath(path), *modes, *rest, returns=HANDLE))
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def replace_open_file(source: Path, target: Path) -> None:
    """Rename as POSIX does, which only NTFS can. The target's readers keep the old contents."""
    name = str(target.absolute()).encode("utf-16-le", "surrogatepass")
    flags = _REPLACE_IF_EXISTS | _POSIX_SEMANTICS
    # This is a 64-bit FILE_RENAME_INFO: Flags, a null RootDirectory, FileNameLength and FileName.
    request = struct.pack("I12xI", flags, len(name)) + name + bytes(4)
    with _handle(open_shared(source, _DELETE)) as file:
        _call("SetFileInformationByHandle", file, _RENAME_INFO_EX, request, DWORD(len(request)))


def _call(name: str, *arguments: Any, returns: Any = BOOL) -> Any:
    """Call a kernel32 function. Raise OSError if it returns NULL, 0 or INVALID_HANDLE_VALUE."""
    function = _kernel32[name]
    function.restype = returns
    if (result := function(*arguments)) in (None, 0, HANDLE(-1).value):
        raise ctypes.WinError(ctypes.get_last_error())
    return result


@contextmanager
def _handle(number: int) -> Iterator[HANDLE]:
    try:
        yield HANDLE(number)
    finally:
        _winapi.CloseHandle(number)
