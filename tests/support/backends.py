"""The built-in backends, as test parameters of the form ``name`` or ``name:kernels``."""

from harness import plugins
from harness_backends.native import KERNELS_VARIABLE, kernel_sets

try:
    KERNELS = list(kernel_sets())
except ImportError:  # installed without a C compiler
    KERNELS = []
NATIVE = [f"c_ref:{kernels}" for kernels in KERNELS]
INT8 = [f"quant_int8:{kernels}" for kernels in KERNELS]
BACKENDS = [*NATIVE, "numba", "pure_python"]


def select_backend(parameter, monkeypatch):
    name, _, kernels = parameter.partition(":")
    if kernels:
        monkeypatch.setenv(KERNELS_VARIABLE, kernels)
    return plugins.installed().backend(name)
