"""Float32 arithmetic in C."""

from harness.checkpoint import Checkpoint
from harness.contracts import Backend, Engine, Options
from harness.hookspecs import hookimpl
from harness.trainer import Trainer
from harness_backends.native import NativeBackend
from harness_backends.native.probe import NativeProbe


class CRef(NativeBackend):
    name = "c_ref"
    summary = "Tuned float32 C"
    priority = 100

    def load(self, checkpoint: Checkpoint, options: Options) -> Engine:
        from harness_backends.c_ref.packer import FloatPacker
        from harness_backends.native.engine import NativeEngine, start_runtime

        runtime = start_runtime(self.kernels(), options.threads)
        return NativeEngine(checkpoint, options, runtime, FloatPacker())

    def trainer(self, checkpoint: Checkpoint, options: Options) -> Trainer:
        from harness_backends.c_ref.trainer import NativeTrainer
        from harness_backends.native.engine import start_runtime

        return NativeTrainer(checkpoint, start_runtime(self.kernels(), options.threads))


@hookimpl
def harness_backends() -> list[Backend]:
    return [CRef()]


@hookimpl
def harness_probes() -> list[NativeProbe]:
    return [] if CRef().unavailable() else [NativeProbe(CRef())]
