"""Memory for weights and caches."""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import Any

from harness.errors import BackendError
from harness_backends.native._native import ffi

Pointer = Any  # a cffi object; one made by ffi.new or ffi.from_buffer keeps its memory alive


def zeroed_pages(size: int, purpose: str, huge: bool = False) -> Pointer:
    """Aligned memory that costs nothing until written, and goes back to the system when dropped."""
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise BackendError(
            f"There is no room for {size / 1e6:,.0f} MB of {purpose} ({error.strerror}). "
            "Free some memory, or use a smaller model or fewer tokens."
        ) from None
    if huge:
        with suppress(AttributeError, OSError):  # only a hint, and only Linux takes it
            pages.madvise(mmap.MADV_HUGEPAGE)
    return ffi.from_buffer(pages)
