"""C runtimes: the thread pools and scratch memory that an engine borrows for one call at a time.

Engines that take turns, such as a model and its draft model, then use the same threads. With a pool
each, one's idle workers would spin on the cores that the other needs.
"""

from __future__ import annotations

import timeit
import weakref
from functools import partial
from typing import Any

import numpy as np

from harness.errors import BackendError
from harness.system import machine
from harness_backends.native._native import ffi, lib

Pointer = Any  # a cffi object; one made by ffi.new or ffi.from_buffer keeps its memory alive
PROBE_TRIES = 4  # The fastest try is reported, since noise can only slow a try down.


_shared: weakref.WeakValueDictionary[tuple[int, int], Runtimes] = weakref.WeakValueDictionary()


def shared_runtimes(kernels: int, threads: int) -> Runtimes:
    """Return the pool for this thread count and kernel set (``kernel_set`` in api.h)."""
    if (runtimes := _shared.get((kernels, threads))) is None:
        runtimes = _shared[kernels, threads] = Runtimes(kernels, threads)
    return runtimes


class Runtimes:
    """A pool of runtimes, which grows to the number of concurrent calls."""

    def __init__(self, kernels: int, threads: int) -> None:
        self.kernels, self.threads = kernels, threads
        self._idle = [start_runtime(kernels, threads)]

    def call(self, function: Pointer, *arguments: object) -> Any:
        """Call a C function whose first parameter is a Runtime."""
        try:
            runtime = self._idle.pop()
        except IndexError:
            runtime = start_runtime(self.kernels, self.threads)
        try:
            return function(runtime, *arguments)
        finally:
            self._idle.append(runtime)


def zeroed_pages(size: int, purpose: str, huge: bool = False) -> Pointer:
    return ffi.from_buffer(machine.zeroed_pages(size, purpose, huge))


def start_runtime(kernels: int, threads: int) -> Pointer:
    runtime = lib.runtime_create(kernels, threads)
    if not runtime:
        raise BackendError(f"The system would not start {threads} threads. Ask for fewer with -j.")
    return ffi.gc(runtime, lib.runtime_destroy)


class NativeProbe:
    """Measures the machine's limits for ``bench``, with the backends' own threads and kernels."""

    def __init__(self, kernels: int) -> None:
        self._kernels = kernels

    def read_bandwidth(self, n_bytes: int, threads: int) -> float:
        """Return bytes a second, when the threads read a buffer of that size over and over."""
        per_thread = max(1, n_bytes // threads // 1024) * 256  # floats, rounded down to whole KiB
        size = 4 * per_thread * threads
        memory = zeroed_pages(size, "test data", huge=True)
        # Unwritten pages all map to the system's zero page, which would be read from the CPU cache.
        np.frombuffer(ffi.buffer(memory), np.float32).fill(1)
        runtime, repeats = start_runtime(self._kernels, threads), max(1, (1 << 29) // size)
        read = partial(lib.probe_reads, runtime, ffi.cast("float *", memory), per_thread, repeats)
        # These are prefetch distances in bytes. Some CPUs read fastest with no prefetch (0).
        distances = [0, 512] * PROBE_TRIES
        return size * repeats / min(timeit.timeit(partial(read, d), number=1) for d in distances)

    def peak_flops(self, threads: int) -> float:
        """Return float32 operations a second, counting a multiply-add as two."""
        each = 1 << 30  # multiply-adds per thread
        multiply = partial(lib.probe_arithmetic, start_runtime(self._kernels, threads), each)
        return 2 * each * threads / min(timeit.repeat(multiply, number=1, repeat=PROBE_TRIES))
