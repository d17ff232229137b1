"""The built-in backends, as test parameters of the form ``name`` or ``name:kernels``."""

from harness import plugins
from harness_backends.native import KERNELS_VARIABLE, kernel_sets

NATIVE = [f"c_ref:{kernels}" for kernels in kernel_sets()]
INT8 = [f"quant_int8:{kernels}" for kernels in kernel_sets()]
BACKENDS = [*NATIVE, "numba", "pure_python"]


def select_backend(parameter, monkeypatch):
    name, _, kernels = parameter.partition(":")
    if kernels:
        monkeypatch.setenv(KERNELS_VARIABLE, kernels)
    return plugins.installed().backend(name)
