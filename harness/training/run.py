"""A training run that is ready to go: what it is made of, and what can be done with it."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field

import numpy as np

from harness.contracts import Backend, Options
from harness.generation.continuation import Continuation
from harness.generation.settings import Settings
from harness.generation.stream import TextStream
from harness.trainer import IGNORED, Trainer
from harness.training.data import Data
from harness.training.metrics import Measurement, MetricsLog
from harness.training.optimizer import Diverged, Optimizer
from harness.training.run_folder import Progress, RunFolder
from harness.training.schedule import learning_rate
from harness.training.settings import TrainingSettings

SAMPLE_TOKENS = 200


@dataclass
class Run:
    settings: TrainingSettings
    progress: Progress
    folder: RunFolder
    log: MetricsLog
    data: Data
    backend: Backend
    options: Options
    trainer: Trainer
    optimizer: Optimizer
    notes: list[str] = field(default_factory=list)  # for the user, at the start

    @property
    def tokens_per_step(self) -> int:
        return self.settings.batch * self.settings.accumulate * self.data.context

    @property
    def total_steps(self) -> int:
        assert self.progress.total_steps is not None
        return self.progress.total_steps

    def backward(self) -> float:
        """Accumulate the gradient of this step's mean loss, and return that loss."""
        parts = self.settings.accumulate
        tokens, targets = self.data.batch(self.progress.step, self.settings.batch * parts)
        counted, loss = np.count_nonzero(targets != IGNORED), 0.0
        for inputs, wanted in zip(np.split(tokens, parts), np.split(targets, parts), strict=True):
            if share := float(np.count_nonzero(wanted != IGNORED) / counted):
                loss += share * self.trainer.backward(inputs, wanted, share)
        return loss

    def step(self) -> Measurement:
        start, settings = time.perf_counter(), self.settings
        rate = learning_rate(self.progress.step, self.total_steps, settings.lr, settings.warmup)
        loss = self.backward()
        norm = self.optimizer.step(rate, loss)
        self.progress.step += 1
        speed = self.tokens_per_step / (time.perf_counter() - start)
        return Measurement(self.progress.step, loss, rate, norm, round(speed, 1))

    def evaluate(self) -> float:
        """The validation loss. If it is the best so far, the caller must save."""
        loss, progress = _finite(self.trainer.loss(*self.data.validation())), self.progress
        progress.stale_evaluations += 1
        if progress.best_val_loss is None or loss < progress.best_val_loss:
            progress.best_step, progress.best_val_loss = progress.step, loss
            progress.stale_evaluations = 0
        return loss

    def save(self) -> None:
        progress = self.progress
        if progress.saved_step != progress.step:
            # Broken weights must not take the place of the last good ones.
            _finite(self.trainer.loss(*self.data.batch(progress.step, 1)))
            self.folder.write_step(progress.step, self.trainer, self.data.tokenizer)
        progress.saved_step, progress.optimizer = progress.step, self.optimizer.state()
        progress.metrics_bytes = self.log.sync()
        self.folder.commit(self.settings, progress)

    def sample(self) -> str:
        """Text from the present weights, started from nothing."""
        tokenizer = self.data.tokenizer
        first = self.data.batch(0, 1)[0][0, 0] if tokenizer.bos_id is None else tokenizer.bos_id
        settings = Settings(max_tokens=SAMPLE_TOKENS, temperature=0.8, seed=self.progress.step)
        with self.backend.load(self.trainer.checkpoint(), self.options) as engine:
            continuation = Continuation([int(first)], settings, tokenizer, engine.config)
            return "".join(TextStream(engine, continuation))


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise Diverged(f"the loss is {loss:g}")
    return loss
