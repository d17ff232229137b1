"""What the C backends share: the thread pool, CPU dispatch, the layer loop and attention."""

from __future__ import annotations

import os

from harness.contracts import Backend

KERNELS_VARIABLE = "HARNESS_KERNELS"


class NativeBackend(Backend):
    cache_types = ("float32", "float16")

    def unavailable(self) -> str | None:
        try:
            supported = kernel_sets()
        except ImportError as error:
            return f"its C code is not built ({error}). Install a C compiler, then reinstall."
        if self.kernels() not in supported:
            return (
                f"{KERNELS_VARIABLE} is {self.kernels()!r}, "
                f"but this CPU runs only {', '.join(supported)}."
            )
        return None

    def kernels(self) -> str:
        return os.environ.get(KERNELS_VARIABLE) or next(iter(kernel_sets()))


def kernel_sets() -> dict[str, int]:
    """The names and numbers of the kernel sets that this CPU can run, best first."""
    from harness_backends.native._native import ffi, lib

    sets, number = {}, 0
    while name := lib.kernel_set_name(number):
        if lib.kernel_set_supported(number):
            sets[ffi.string(name).decode()] = number
        number += 1
    return sets
