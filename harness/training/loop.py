"""The training loop: when a Run steps, validates, saves, samples and stops."""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.contracts import Backend, Options
from harness.engine.params import checked
from harness.errors import UsageError
from harness.formats.base_record import BaseRecord
from harness.model import Model
from harness.plugins import installed
from harness.trainer import Trainer
from harness.training.data.batches import Data
from harness.training.data.versions import RULES
from harness.training.metrics import Measurement, MetricsLog
from harness.training.mpi import ProcessGroup, Shard
from harness.training.optimizers import Diverged, Optimizer, learning_rate
from harness.training.run_folder import Progress, RunFolder
from harness.training.settings import TrainingSettings

PATIENCE = 8  # A run with no set length stops early after this many validations with no new best.
MIN_VALIDATIONS = 5  # in a fine-tune
PLOT_SECONDS, SAMPLE_SECONDS = 10, 30
COST_RATIO = 30  # A plot or a sample waits at least this many times as long as the last one took.
SAMPLE_TOKENS = 200


class Ending(enum.Enum):
    """Why the loop ended. Each value starts the closing message."""

    FINISHED = "Finished"
    PLATEAU = "Stopped early, as validation loss had stopped improving,"
    OUT_OF_TIME = "Reached the time limit"
    ALREADY_OVER = "Nothing to do without a higher --steps: the run had ended"
    PAUSED = "Paused"
    INTERRUPTED = "Interrupted"


@dataclass
class Run:
    """A training run that is ready to step. ``setup`` makes one."""

    settings: TrainingSettings
    progress: Progress
    folder: RunFolder
    log: MetricsLog
    data: Data
    backend: Backend
    options: Options
    trainer: Trainer
    optimizer: Optimizer
    group: ProcessGroup
    base: BaseRecord | None = None  # the model that a LoRA run adapts
    notes: list[str] = field(default_factory=list)  # for the user, at the start
    pause_at: int | None = None
    deadline: float = math.inf  # on the monotonic clock

    def train(
        self,
        pause_at: int | None,
        on_step: Callable[[Measurement], object],
        on_sample: Callable[[], object] = lambda: None,
    ) -> Ending:
        """Take steps until there is a reason to end, and save, unless the run diverged.

        ``on_sample`` is called whenever it is time to show a ``sample``.
        """
        if pause_at is not None and pause_at <= self.progress.step:
            raise UsageError(
                f"The run is already at step {self.progress.step:,}. Raise --pause-at."
            )
        if self._completion():
            return Ending.ALREADY_OVER
        self.start_clock(pause_at)
        try:
            with self.group.deferring_signals():
                ending = self._loop(on_step, on_sample)
                self.save()
        except Diverged as error:
            step = self.progress.saved_step
            saved = (
                "Nothing had been saved" if step is None else f"The save of step {step:,} is intact"
            )
            raise Diverged(
                f"Training diverged after step {self.progress.step:,}: {error}. "
                f"{saved} in {self.folder.path}. Start again with a lower --lr and a new --out."
            ) from None
        if ending is not Ending.INTERRUPTED:
            on_sample()
        self.log.plot()
        return ending

    def _loop(
        self, on_step: Callable[[Measurement], object], on_sample: Callable[[], object]
    ) -> Ending:
        progress, validates = self.progress, self.data.validates
        plot, sample = _Periodic(self.log.plot, PLOT_SECONDS), _Periodic(on_sample, SAMPLE_SECONDS)
        eval_every = self.settings.eval_every or self._default_eval_every()
        if validates and progress.start_val_loss is None and progress.step == 0:
            start_val_loss = progress.start_val_loss = self.validation_loss()
        else:
            start_val_loss = None
        while True:
            measurement = self._step()
            measurement.start_val_loss, start_val_loss = start_val_loss, None
            out_of_time = time.monotonic() > self.deadline
            is_eval_step = progress.step % eval_every == 0
            if validates and (is_eval_step or progress.step == self.total_steps or out_of_time):
                measurement.val_loss = self._validate()
            self.log.add(measurement)

            is_save_step = progress.step % self.settings.save_every == 0
            is_best = progress.best_step == progress.step if validates else is_eval_step
            if is_save_step or is_best or self.group.stop_requested:
                self.save()  # This comes first, since on_step may write to a closed terminal.
            try:
                on_step(measurement)
            except BaseException:
                self.save()
                raise
            if ending := self._completion():
                return ending
            if self.group.stop_requested:
                return Ending.INTERRUPTED
            if out_of_time or progress.step == self.pause_at:
                return Ending.OUT_OF_TIME if out_of_time else Ending.PAUSED
            sample.run_if_due(force=is_save_step)
            plot.run_if_due()

    def _step(self) -> Measurement:
        start, settings, progress = time.perf_counter(), self.settings, self.progress
        lr = learning_rate(
            progress.step, self.total_steps, settings.lr, settings.warmup, settings.schedule
        )
        loss, n_tokens = self._backward(progress.step)
        gradient_norm = self.optimizer.step(lr, loss)
        progress.step += 1
        speed = n_tokens / (time.perf_counter() - start)
        return Measurement(progress.step, loss, lr, gradient_norm, round(speed, 1))

    def _backward(self, step: int) -> tuple[float, int]:
        """Accumulate the gradient of a step's mean loss. Return the loss and the token count."""
        batch = self.data.batch(step, self.settings.global_batch)
        shard = Shard.of(batch, self.settings.batch, backward=True)
        return self.group.run(self.trainer, shard), int(shard.lengths.sum())

    def _validate(self) -> float:
        """Return the validation loss, and record a new best, which the caller must then save."""
        loss, progress = self.validation_loss(), self.progress
        progress.stale_evaluations += 1
        best_is_too_early = (progress.best_step or 0) < progress.min_steps
        if progress.best_val_loss is None or best_is_too_early or loss < progress.best_val_loss:
            progress.best_step, progress.best_val_loss = progress.step, loss
            progress.stale_evaluations = 0
        return loss

    def validation_loss(self) -> float:
        batch = self.data.validation()
        return _finite(self.group.run(self.trainer, Shard.of(batch, len(batch[0]), backward=False)))

    def _completion(self) -> Ending | None:
        """Return why the run is complete, or None if it has steps left."""
        settings, progress = self.settings, self.progress
        if progress.step >= self.total_steps:
            return Ending.FINISHED
        has_length = settings.steps or settings.epochs or progress.default_checkpoint == "latest"
        if not has_length and progress.stale_evaluations >= PATIENCE:
            return Ending.PLATEAU
        return None

    def _default_eval_every(self) -> int:
        """Validating on an eighth as many tokens as are trained on takes about 4% of the time."""
        steps = 8 * self.data.validation()[0].size // self.tokens_per_step
        usual = max(50, min(250, steps // 50 * 50))
        rules = RULES[self.settings.data_rules]
        if self.settings.init_from is None or not rules.validates_fine_tunes_often:
            return usual
        return min(usual, max(10, self.total_steps // MIN_VALIDATIONS))

    def save(self) -> None:
        progress = self.progress
        if progress.saved_step != progress.step:
            # Weights that have diverged must not replace the last good ones.
            _finite(self.trainer.loss(*self.data.batch(progress.step, 1)))
            self.folder.write_step(progress.step, self.trainer, self.data, self.base)
        if not self.data.validates:
            progress.best_step = progress.step
        progress.saved_step, progress.optimizer = progress.step, self.optimizer.state()
        self.log.sync()
        self.folder.commit(self.settings, progress)

    def sample(self) -> str:
        """Generate from the present weights: a text from nothing, or the reply to a prompt."""
        tokenizer, prompt = self.data.tokenizer, self.data.sample_prompt()
        sampling = {"max_tokens": SAMPLE_TOKENS, "temperature": 0.8, "seed": self.progress.step}
        settings = checked(sampling | {"speculate": False})  # A self-draft would take memory.
        backend = self.backend
        if self.trainer.adapters:  # A merged float32 copy would take more memory than the run.
            self.trainer.free_activations()
            backend = installed().quickest_backend(self.trainer.config.features)
        options = Options(threads=self.options.threads)
        with Model(backend, self.trainer.checkpoint(), options, lambda: tokenizer) as model:
            shown_prompt = tokenizer.decode(prompt) if len(prompt) > 1 else ""
            return shown_prompt + "".join(model.generate(prompt, **settings))

    @property
    def total_steps(self) -> int:
        assert self.progress.total_steps is not None
        return self.progress.total_steps

    @property
    def tokens_per_step(self) -> int:
        """The mean number of tokens in a step, without padding."""
        return self.settings.global_batch * self.data.row_tokens

    def epochs_in(self, steps: int) -> float:
        return steps * self.tokens_per_step / self.data.train_tokens

    def steps_for(self, epochs: float) -> int:
        rows = round(epochs * (self.data.train_tokens / self.data.row_tokens), 6)
        return math.ceil(rows / self.settings.global_batch)

    def start_clock(self, pause_at: int | None) -> None:
        self.pause_at = pause_at
        self.deadline = time.monotonic() + 60 * (self.settings.minutes or math.inf)

    def seconds_left(self, step_seconds: float) -> float:
        """Return the time to the last step, the pause or the time limit, whichever is nearest."""
        steps = min(self.total_steps, self.pause_at or math.inf) - self.progress.step
        return max(0, min(steps * step_seconds, self.deadline - time.monotonic()))

    def step_seconds(self, patience: float) -> float:
        """Time a step, for about ``patience`` seconds, without changing any weight."""
        self._backward(0)  # This warms up.
        start, passes, n_tokens = time.perf_counter(), 0, 0
        while not passes or time.perf_counter() - start < patience:
            n_tokens += self._backward(passes)[1]
            passes += 1
        self.trainer.gradients.fill(0)
        middle = time.perf_counter()
        self.optimizer.dry_run()
        return (middle - start) / n_tokens * self.tokens_per_step + time.perf_counter() - middle


class _Periodic:
    """An action that is repeated every so many seconds, or less often if it is slow."""

    def __init__(self, action: Callable[[], object], seconds: float) -> None:
        self._action, self._seconds, self._due = action, seconds, time.monotonic() + seconds

    def run_if_due(self, force: bool = False) -> None:
        start = time.monotonic()
        if start > self._due or force:
            self._action()
            end = time.monotonic()
            self._due = end + max(self._seconds, COST_RATIO * (end - start))


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise Diverged(f"the loss is {loss:g}")
    return loss
