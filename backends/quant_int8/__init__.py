"""Grouped int8 weights and activations, with integer dot products in C."""

from harness.checkpoint import Checkpoint
from harness.contracts import Backend, Engine, Options
from harness.hookspecs import hookimpl
from harness_backends.native import NativeBackend


class QuantInt8(NativeBackend):
    name = "quant_int8"
    summary = "Tuned int8 C: a quarter of the memory, and nearly the same logits"
    precision = "int8"
    priority = 20  # never the default in place of a fast float32 backend: it changes the logits

    def load(self, checkpoint: Checkpoint, options: Options) -> Engine:
        from harness_backends.native.engine import NativeEngine, start_runtime
        from harness_backends.quant_int8.packer import Int8Packer

        runtime = start_runtime(self.kernels(), options.threads)
        return NativeEngine(checkpoint, options, runtime, Int8Packer(runtime))


@hookimpl
def harness_backends() -> list[Backend]:
    return [QuantInt8()]
