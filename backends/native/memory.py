"""Memory for weights and caches."""

from __future__ import annotations

from typing import Any

from harness.system import pages
from harness_backends.native._native import ffi

Pointer = Any  # a cffi object; one made by ffi.new or ffi.from_buffer keeps its memory alive


def zeroed_pages(size: int, purpose: str, huge: bool = False) -> Pointer:
    return ffi.from_buffer(pages.zeroed_pages(size, purpose, huge))
