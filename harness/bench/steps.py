"""The train workload: the batches and settings that all share, and a backend's steps."""

from __future__ import annotations

import itertools
from abc import abstractmethod

import numpy as np

from harness.bench.contracts import Session, Workload
from harness.checkpoint import Config
from harness.trainer import Tokens, Trainer
from harness.training.lora import start_adapters
from harness.training.optimizer import AdamW

RATE, CLIP, WEIGHT_DECAY = 3e-4, 1.0, 0.1


def training_batch(config: Config, workload: Workload, step: int) -> tuple[Tokens, Tokens]:
    """Random tokens and their targets. A repeated batch would be learnt, and gradients vanish."""
    shape = workload.batch, workload.length + 1
    ids = np.random.default_rng(step).integers(config.vocab_size, size=shape, dtype=np.int32)
    return ids[:, :-1].copy(), ids[:, 1:].copy()


class TrainingSession(Session):
    def __init__(self, config: Config) -> None:
        self._config, self._steps = config, itertools.count()

    @abstractmethod
    def step(self, tokens: Tokens, targets: Tokens) -> float:
        """Forward, backward, clipping and an AdamW update. Returns the loss before the update."""

    def ready(self, workload: Workload) -> None:
        self._batch = training_batch(self._config, workload, next(self._steps))

    def run(self, workload: Workload) -> None:
        self.step(*self._batch)

    def loss(self, workload: Workload) -> float:
        self.ready(workload)
        return self.step(*self._batch)


class TrainerSession(TrainingSession):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.config)
        start_adapters(trainer, seed=0)
        self._trainer, self._optimizer = trainer, AdamW(trainer, CLIP, WEIGHT_DECAY)

    def step(self, tokens: Tokens, targets: Tokens) -> float:
        loss = self._trainer.backward(tokens, targets)
        self._optimizer.step(RATE, loss)
        return loss
