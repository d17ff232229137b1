"""Memory for the weights and caches of the compiled backends."""

import mmap
import sys
from contextlib import suppress

from harness.errors import BackendError

ARE_LAZY = sys.platform != "win32"  # Windows counts pages against its limit before they are written


def zeroed_pages(size: int, purpose: str, huge: bool = False) -> mmap.mmap:
    """Aligned memory that costs nothing until written, and goes back to the system when dropped."""
    try:
        if sys.platform == "win32":
            pages = mmap.mmap(-1, size)
        else:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise BackendError(
            f"There is no room for {size / 1e6:,.0f} MB of {purpose} ({error.strerror}). "
            "Free some memory, or use a smaller model or fewer tokens."
        ) from None
    if sys.platform == "linux" and huge:
        with suppress(AttributeError, OSError):  # only a hint
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
