"""What ``harness train`` shows on stderr while it runs."""

from __future__ import annotations

import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from statistics import fmean
from typing import TYPE_CHECKING

from harness.cli.output import remark
from harness.cli.progress import Update, progress_bar
from harness.text.escapes import for_terminal
from harness.training.memory import in_words
from harness.training.metrics import Measurement
from harness.training.run import Run

if TYPE_CHECKING:
    from rich.progress import Progress


@contextmanager
def reading_bar() -> Iterator[tuple[Update, Callable[[], None]]]:
    """A bar for tokenising, and a function that takes it away."""
    with ExitStack() as stack:
        yield stack.enter_context(progress_bar("Reading the text", "bytes")), stack.close


class Display:
    def __init__(self, run: Run, bar: Progress | None) -> None:
        self._run, self._bar = run, bar
        self._first_step, self._start = run.progress.step, time.monotonic()
        self._recent: list[Measurement] = []
        self._val_loss = "-"
        if bar:
            self._task = bar.add_task("", total=run.total_steps, completed=run.progress.step)

    def stepped(self, measurement: Measurement) -> None:
        run, step = self._run, measurement.step
        self._recent = [*self._recent, measurement][-min(100, run.settings.log_every) :]
        if measurement.val_loss is not None:
            self._val_loss = f"{measurement.val_loss:.3f}"
        pace = (time.monotonic() - self._start) / (step - self._first_step)
        status = (
            f"{step}/{run.total_steps} loss {fmean(m.loss for m in self._recent):.3f} "
            f"val {self._val_loss} passes {step * run.tokens_per_step / run.data.train_tokens:.2f} "
            f"{run.tokens_per_step / pace:,.0f} tok/s "
            f"{timedelta(seconds=round(pace * (run.total_steps - step)))} left"
        )
        if self._bar:
            self._bar.update(self._task, completed=step, description=status)
        if step % run.settings.log_every == 0:
            self._say(f"step {status}")

    def sampled(self, text: str) -> None:
        self._say(f"Sample at step {self._run.progress.step}:\n{textwrap.indent(text, '  | ')}")

    def _say(self, text: str) -> None:
        if self._bar:
            self._bar.console.out(for_terminal(text), highlight=False)
        else:
            remark(text)


@contextmanager
def display(run: Run) -> Iterator[Display]:
    _introduce(run)
    if not sys.stderr.isatty():
        yield Display(run, None)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2
    ) as bar:
        yield Display(run, bar)


def _introduce(run: Run) -> None:
    settings, config, ranks = run.settings, run.trainer.config, run.group.ranks
    if settings.dataset is None:
        length = f" for about {settings.minutes:g} minutes" if settings.minutes else ""
        remark(f"No --dataset: training a small model on Python's reference text{length}.")
    if settings.init_from is not None:
        remark(f"Fine-tuning {settings.init_from} for {run.total_steps:,} steps.")
    for note in run.notes:
        remark(note)
    remark(
        f"{config.n_parameters:,} parameters, a vocabulary of {config.vocab_size:,}, "
        f"{run.data.train_tokens:,} tokens of text, {run.tokens_per_step:,} a step; "
        f"{settings.optimizer} in {settings.precision} on {run.backend.name}, "
        f"threads: {' + '.join(str(rank.threads(ranks)) for rank in ranks)}."
    )
    if len(ranks) > 1:
        remark(
            f"{len(ranks)} ranks. Each step, {in_words(run.trainer.parameters.nbytes)} of "
            "weights go out to each, and as much of gradients come back."
        )
    start = f"Resuming after step {run.progress.step:,}. " if run.progress.step else ""
    remark(f"{start}Saving in {run.folder.path}; Ctrl-C saves and exits.")
