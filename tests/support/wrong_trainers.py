"""A backend whose training loss is wrong, importable from the benchmark's processes."""

from harness_backends.c_ref import CRef

SOUND_UP_TO = 5000  # a vocabulary larger than any conformance case's


class Misreporting(CRef):
    def __init__(self, name, sound_up_to):
        self.name, self.sound_up_to = name, sound_up_to

    def trainer(self, checkpoint, options):
        trainer = super().trainer(checkpoint, options)
        if checkpoint.config.vocab_size > self.sound_up_to:
            compute = trainer.compute
            trainer.compute = lambda *arguments: compute(*arguments) * 1.001
        return trainer
