"""The pure_python backend, which is the readable definition of the maths."""

from harness.checkpoint import Checkpoint
from harness.contracts import Backend, Engine, Options
from harness.encoder import Encoder
from harness.hookspecs import hookimpl
from harness.trainer import Trainer
from harness_backends import ALL_FEATURES, TRAINING_FEATURES


class PurePython(Backend):
    name = "pure_python"
    summary = "The maths in plain Python: slow, and made to be read"
    priority = 1
    features, training_features = ALL_FEATURES, TRAINING_FEATURES

    def load(self, checkpoint: Checkpoint, options: Options) -> Engine:
        from harness_backends.pure_python.llama import Llama

        return Llama(checkpoint)

    def encoder(self, checkpoint: Checkpoint, options: Options) -> Encoder:
        from harness_backends.pure_python.bert import Bert

        return Bert(checkpoint)

    def trainer(self, checkpoint: Checkpoint, options: Options) -> Trainer:
        from harness_backends.pure_python.trainer import PythonTrainer

        return PythonTrainer(checkpoint, options.adapters)


@hookimpl
def harness_backends() -> list[Backend]:
    return [PurePython()]
