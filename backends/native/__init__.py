"""What the C backends share: the thread pool, CPU dispatch, the layer loop and attention."""

from __future__ import annotations

import os

from harness.checkpoint import Checkpoint
from harness.contracts import Backend, Engine, Options
from harness.encoder import Encoder
from harness_backends import ALL_FEATURES, RopeTables
from harness_backends.native.formats import Formats

KERNELS_VARIABLE = "HARNESS_KERNELS"
HOW_TO_BUILD = (
    "Install gcc or clang and Python's headers (Debian: `apt install gcc python3-dev`; macOS: "
    "`xcode-select --install`; Windows: llvm-mingw), then repeat your `pip install` with "
    "`--force-reinstall --no-deps --no-cache-dir`."
)


class NativeBackend(Backend):
    cache_types = ("float32", "float16")
    chunk_invariant = batches_adapters = True
    features = ALL_FEATURES
    formats: Formats

    def load(self, checkpoint: Checkpoint, options: Options) -> Engine:
        from harness_backends.native.engine import NativeEngine
        from harness_backends.native.runtimes import shared_runtimes
        from harness_backends.native.weights import Weights

        runtimes = shared_runtimes(self.kernel_set, options.threads)
        weights = Weights(RopeTables(checkpoint.config))
        weights.read(checkpoint, runtimes, self.formats, options.cache)
        return NativeEngine(checkpoint.config, runtimes, weights)

    def weight_bytes(self, checkpoint: Checkpoint) -> int:
        from harness_backends.native.weights import weight_bytes

        return weight_bytes(checkpoint, self.formats)

    def encoder(self, checkpoint: Checkpoint, options: Options) -> Encoder:
        from harness_backends.native.encoder import NativeEncoder
        from harness_backends.native.runtimes import shared_runtimes

        runtimes = shared_runtimes(self.kernel_set, options.threads)
        return NativeEncoder(checkpoint, runtimes, self.formats)

    def unavailable(self) -> str | None:
        try:
            supported = kernel_sets()
        except ImportError as error:
            if isinstance(error, ModuleNotFoundError) and error.name == f"{__name__}._native":
                return f"no C compiler worked when llama-harness was installed. {HOW_TO_BUILD}"
            return f"its C code cannot be loaded ({error}). {HOW_TO_BUILD}"
        if self.kernels() not in supported:
            return (
                f"{KERNELS_VARIABLE} is {self.kernels()!r}, "
                f"but this CPU runs only {', '.join(supported)}."
            )
        return None

    def kernels(self) -> str:
        return os.environ.get(KERNELS_VARIABLE) or next(iter(kernel_sets()))

    @property
    def kernel_set(self) -> int:
        """The number by which the C code knows the kernel set in use."""
        return kernel_sets()[self.kernels()]


def kernel_sets() -> dict[str, int]:
    """Return the names and numbers of the kernel sets that this CPU can run, best first."""
    from harness_backends.native._native import ffi, lib

    sets, number = {}, 0
    while name := lib.kernel_set_name(number):
        if lib.kernel_set_supported(number):
            sets[ffi.string(name).decode()] = number
        number += 1
    return sets
