"""``harness train``: its options, and what it shows while it runs and in a dry run."""

from __future__ import annotations

import os
import signal
import sys
import textwrap
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from datetime import timedelta
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, get_args, get_origin

import click

from harness.cli import options
from harness.cli.options import Command, heading
from harness.cli.output import progress_bar, remark, terminal_bar
from harness.system.processes import reader_has_gone
from harness.system.terminal import for_terminal, join_words
from harness.tokenizer.base import Tokenizer
from harness.trainer import IGNORED
from harness.training import settings as declared
from harness.training.api import open_run
from harness.training.data.batches import ChatData
from harness.training.loop import Ending, Run
from harness.training.memory import format_bytes
from harness.training.metrics import Measurement
from harness.training.settings import MUON, TrainingSettings, flag

QUIET_SECONDS = 15  # Without a progress bar, a line is printed at least this often.
EXAMPLES = 3  # in a dry run

# These say how an option is parsed: by its name, or else by its field's type.
_BY_NAME: dict[str, dict[str, Any]] = {
    **{name: {"type": click.Path(), "multiple": True} for name in declared.DATASETS},
    **{name: {"type": click.IntRange(1, 4096)} for name in ("batch", "accumulate")},
    "documents": {"type": click.Choice(declared.DOCUMENT_KINDS)},
    "init_from": {"metavar": "MODEL"},
}
_BY_TYPE = {
    declared.Count: click.IntRange(1, 10**9),
    declared.Whole: click.IntRange(0, 2**63 - 1),
    declared.LoraRank: click.IntRange(1, 1024),
    declared.Positive: click.FloatRange(0, min_open=True),
    declared.NotNegative: click.FloatRange(0),
    str: click.STRING,
}


def _settings(*names: str) -> options.Decorator:
    """Make the options of these fields. Each is None unless given, as a resume needs to know."""
    return options.together(*map(_setting, names))


def _setting(name: str) -> options.Decorator:
    field, kind = (
        next(it for it in fields(TrainingSettings) if it.name == name),
        declared.TYPES[name],
    )
    text, default = field.metadata["help"], field.metadata["shown"]
    if kind is bool:
        return click.option(flag(name), is_flag=True, default=None, help=text)
    if default is None:
        default = f"{field.default}, or {MUON[name]} with Muon" if name in MUON else field.default
    if name in _BY_NAME:
        parsing = _BY_NAME[name]
    elif get_origin(kind) is Literal:
        parsing = {"type": click.Choice(get_args(kind))}
    else:
        parsing = {"type": _BY_TYPE[get_args(kind)[0] if field.default is None else kind]}
    flags = ["-z", flag(name)] if name == "tokenizer" else [flag(name)]
    shown = "" if default is None else f" [default: {default}]"
    return click.option(*flags, help=text + shown, **parsing)


@click.command(
    "train",
    cls=Command,
    context_settings={"token_normalize_func": lambda token: token.replace("_", "-")},
)
@heading("Data")
@_settings("dataset", "val_dataset", "no_holdout")
@options.columns
@options.system
@_settings("documents", "order", "encoding", "tokenizer")
@options.template
@heading("Fine-tuning")
@_settings("init_from", "lora", "lora_alpha")
@heading("The run")
@click.option(
    "--dry-run",
    is_flag=True,
    help="Show the tokens that would be learnt and estimate the memory and time, but do not train.",
)
@click.option(
    "--out",
    "--save-path",
    "out",
    type=click.Path(path_type=Path),
    help="The run's folder. [default: a new one under runs/]",
)
@click.option(
    "--resume",
    type=click.Path(path_type=Path),
    help="Continue the run in this folder, or a llama2-notorch checkpoint.",
)
@heading("A new model")
@_settings("dim", "layers", "heads", "kv_heads", "multiple_of", "ctx", "tied")
@heading("Length")
@_settings("steps", "epochs", "minutes")
@click.option(
    "--pause-at",
    type=_BY_TYPE[declared.Count],
    metavar="STEP",
    help="Save and exit after this step.",
)
@heading("Optimisation")
@_settings("batch", "accumulate", "seed", "optimizer", "lr", "schedule", "init", "warmup", "clip")
@_settings("weight_decay", "chuck_freeze", "chuck_noise")
@heading("Reports and saves")
@_settings("eval_every", "save_every", "log_every")
@heading("Speed")
@_settings("precision")
@options.backend
@options.threads
def command(pause_at: int | None, dry_run: bool, **flags: Any) -> None:
    """Train or fine-tune a model on your own text or conversations.

    \b
    Examples:
      harness train --dataset book.txt --out runs/book
      harness train --resume runs/book
      harness train --init-from smollm2-135m --dataset chats.jsonl --lora 16
      mpiexec -n 2 harness train --dataset book.txt --batch 8

    With no --dataset, a small model trains for two minutes on Python's reference text. The run's
    folder is a MODEL for every other command.
    """
    if dry_run and flags["resume"]:
        raise click.UsageError("--dry-run is for a new run. Leave out --resume.")
    if dry_run:
        with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            _dry_run(flags | {"out": scratch}, pause_at)  # It maps files there until it returns.
        return
    with _open(**flags) as run:
        if run is None:
            return
        display = _Display(run)
        display.say("\n".join(_introduction(run)))
        with display.status_bar():
            ending = run.train(pause_at, display.show_step, display.show_sample)
        display.say("\n".join(_conclusion(run, ending)))
        if not display.reader_gone:
            click.echo(run.folder.path)
        if ending is Ending.INTERRUPTED:
            raise click.exceptions.Exit(128 + signal.SIGINT)


@contextmanager
def _open(
    out: Path | str | None, resume: Path | None, threads: int | None, **flags: Any
) -> Iterator[Run | None]:
    given = {name: value for name, value in flags.items() if value != ()}
    with ExitStack() as stack:
        with progress_bar("Reading the text", "bytes") as update:
            run = stack.enter_context(open_run(given, out, resume, threads, update))
        yield run


def _dry_run(flags: dict[str, Any], pause_at: int | None) -> None:
    with _open(**flags) as run:
        if run:
            for line in _preview(run, pause_at):
                click.echo(line)


class _Display:
    """Writes a run's progress to stderr. A failed write must not cost the run its unsaved steps."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._bar: Any = None
        self._first_step, self._start = run.progress.step, time.perf_counter()
        self._losses: deque[float] = deque(maxlen=min(100, run.settings.log_every))
        self._val_loss, self._last_said = "-", self._start
        self.reader_gone = False

    @contextmanager
    def status_bar(self) -> Iterator[None]:
        if sys.stderr.isatty():
            self._bar = terminal_bar(
                "{bar} {desc}", total=self._run.total_steps, initial=self._first_step
            )
        try:
            yield
        finally:
            if self._bar:
                self._bar.close()
                self._bar = None

    def show_step(self, measurement: Measurement) -> None:
        run, step, now = self._run, measurement.step, time.perf_counter()
        self._losses.append(measurement.loss)
        if measurement.start_val_loss is not None:
            self._val_loss = f"{measurement.start_val_loss:.3f}"
            self.say(f"Validation loss before the first step: {self._val_loss}")
        if measurement.val_loss is not None:
            self._val_loss = f"{measurement.val_loss:.3f}"
        step_seconds = (now - self._start) / (step - self._first_step)
        validation = f"val {self._val_loss} " if run.data.validates else ""
        loss = sum(self._losses) / len(self._losses)
        status = (
            f"{step}/{run.total_steps} loss {loss:.3f} {validation}"
            f"passes {run.epochs_in(step):.2f} {run.tokens_per_step / step_seconds:,.0f} tok/s "
            f"{timedelta(seconds=round(run.seconds_left(step_seconds)))} left"
        )
        if self._bar:
            self._bar.desc = status
            self._bar.update()
        is_overdue = not self._bar and now > self._last_said + QUIET_SECONDS
        if step % run.settings.log_every == 0 or is_overdue:
            self.say(f"step {status}")

    def show_sample(self) -> None:
        text = textwrap.indent(self._run.sample(), "  | ")
        self.say(f"Sample at step {self._run.progress.step}:\n{text}")

    def say(self, text: str) -> None:
        self._last_said = time.perf_counter()
        try:
            if self._bar:
                self._bar.write(for_terminal(text), sys.stderr)
            else:
                remark(text)
        except OSError as error:
            if reader_has_gone(error):  # The terminal or pipe has closed, which ends the run.
                self.reader_gone = self._run.group.stop_requested = True
            with Path(os.devnull).open("wb") as nowhere:  # Python would fail to flush it at exit.
                os.dup2(nowhere.fileno(), sys.stderr.fileno())


def _introduction(run: Run) -> Iterator[str]:
    settings, config, ranks = run.settings, run.trainer.config, run.group.ranks
    if settings.dataset is None:
        length = f" for about {settings.minutes:g} minutes" if settings.minutes else ""
        yield f"No --dataset: training a small model on Python's reference text{length}."
    if settings.init_from is not None:
        how = f" with LoRA of rank {settings.lora}" if settings.lora else ""
        yield f"Fine-tuning {settings.init_from}{how} for {run.total_steps:,} steps."
    yield from run.notes
    yield (
        f"{config.n_parameters:,} parameters, a vocabulary of {config.vocab_size:,}, "
        f"{run.data.train_tokens:,} tokens of text, {run.tokens_per_step:,} a step; "
        f"{settings.optimizer} in {run.options.training_precision} on {run.backend.name}, "
        f"threads: {' + '.join(str(rank.threads(ranks)) for rank in ranks)}."
    )
    if len(ranks) > 1:
        yield (
            f"{len(ranks)} ranks. Each step, {format_bytes(run.trainer.parameters.nbytes)} of "
            "weights go out to each, and as much of gradients come back."
        )
    start = f"Resuming after step {run.progress.step:,}. " if run.progress.step else ""
    yield f"{start}Saving in {run.folder.path}; Ctrl-C saves and exits."


def _conclusion(run: Run, ending: Ending) -> Iterator[str]:
    progress, folder = run.progress, join_words([str(run.folder.path)])
    for path, fault in run.log.faults.items():
        yield f"Warning: {path.name} could not be kept up to date: {fault}"
    yield f"{ending.value} at step {progress.step:,} of {run.total_steps:,}."
    yield from _results(run)
    if run.data.label_record:
        yield f"Test it: harness eval {folder} TEST_FILE"
        yield f"Use it: harness run {folder} --prompts FILE --out predictions.csv"
    elif isinstance(run.data, ChatData):
        yield f"Try it: harness chat {folder}{_flags(run, 'system')}"
        if base := run.settings.init_from:
            flags = _flags(run, "input_column", "output_column", "system")
            against = join_words([base])
            yield f"Test it: harness eval {folder} TEST_FILE --generate --against {against}{flags}"
    else:
        prompt = " -i TEXT" if run.data.tokenizer.bos_id is None else ""
        yield f"Try it: harness run {folder}{prompt}"
    if progress.best_step not in (None, progress.step):
        if progress.default_checkpoint == "latest":
            yield f"That is the last checkpoint. The best by validation loss is {folder}/best."
        else:
            yield f"That is the best checkpoint. The last is {folder}/latest."
    yield f"Share it: harness convert {folder} FOLDER, or FILE.gguf"
    if ending in (Ending.OUT_OF_TIME, Ending.PAUSED, Ending.INTERRUPTED):
        # A run never executes a file that it only stores the name of, so the user must repeat it.
        backend = f" {join_words(['--backend', file])}" if (file := run.backend.file) else ""
        yield f"Go on:  harness train --resume {folder}{backend}"


def _results(run: Run) -> Iterator[str]:
    progress, last = run.progress, run.log.last
    if progress.best_val_loss is not None:
        if progress.start_val_loss is not None:
            yield f"Validation loss before training: {progress.start_val_loss:.4f}."
        yield f"Best validation loss: {progress.best_val_loss:.4f}, at step {progress.best_step:,}."
        if last and last.val_loss is not None and last.step != progress.best_step:
            yield f"Last validation loss: {last.val_loss:.4f}."
    if run.data.held_out:
        yield (
            f"Held out for validation, and so not learnt: {run.data.held_out}. "
            "To train on all of the data, start a run with --no-holdout."
        )
    elif not run.data.validates and last:
        yield (
            f"Training loss at the last step: {last.loss:.4f}. Nothing was held out, so there is "
            "no validation loss; on new data the loss may be much higher."
        )
    if progress.step == run.total_steps < run.steps_for(1):
        epochs = run.epochs_in(progress.step)
        yield f"That was {epochs:.2f} of a pass over the data. --epochs asks for more."


def _flags(run: Run, *names: str) -> str:
    """Return those of these settings that the run has, as flags to type in another command."""
    given = {name: getattr(run.settings, name) for name in names}
    if given["system"]:  # The flag expands escapes.
        given["system"] = given["system"].replace("\\", r"\\").replace("\n", r"\n")
    return "".join(f" {join_words([flag(n), it])}" for n, it in given.items() if it is not None)


def _preview(run: Run, pause_at: int | None) -> Iterator[str]:
    tokens, targets = (rows[:EXAMPLES] for rows in run.data.batch(0, EXAMPLES))
    yield "The first examples, as the model will see them. It learns what is between ⟦ and ⟧."
    examples = zip(tokens.tolist(), targets.tolist(), strict=True)
    for number, (inputs, wanted) in enumerate(examples, 1):
        while wanted[-1] == IGNORED:  # padding
            wanted.pop()
        learnt = [False, *(target != IGNORED for target in wanted)]
        ids = [*inputs[: len(wanted)], wanted[-1]]
        yield f"\n--- Example {number}: {len(ids):,} tokens, {sum(learnt):,} of them learnt ---"
        yield "".join(_highlighted(run.data.tokenizer, ids, learnt))
    yield ""
    yield from map(for_terminal, run.notes)
    yield (
        f"{run.data.train_tokens:,} tokens to train on: {run.total_steps:,} steps of about "
        f"{run.tokens_per_step:,}, or {run.epochs_in(run.total_steps):.1f} epochs."
    )
    settings = run.settings
    yield (
        f"Optimizer: {settings.optimizer}, with a batch of {settings.global_batch} "
        f"and a peak rate of {settings.lr:g}."
    )
    step_seconds = run.step_seconds(patience=1)
    run.start_clock(pause_at)
    seconds = max(1, round(run.seconds_left(step_seconds)))
    yield f"Time needed: about {timedelta(seconds=seconds)}. Nothing was trained or saved."


def _highlighted(tokenizer: Tokenizer, ids: list[int], learnt: list[bool]) -> Iterator[str]:
    for is_learnt, pairs in groupby(zip(ids, learnt, strict=True), key=lambda pair: pair[1]):
        spellings = (tokenizer.token_bytes(it) or tokenizer.piece(it).encode() for it, _ in pairs)
        text = for_terminal(b"".join(spellings).decode(errors="replace"))
        yield click.style(f"⟦{text}⟧", fg="green") if is_learnt else text
