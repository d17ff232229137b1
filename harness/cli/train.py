"""``harness train``."""

from __future__ import annotations

import shlex
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from harness.cli import options
from harness.contracts import TrainingPrecision
from harness.training.settings import DATA_PLACES, MOST_STEPS, TrainingSettings, flag

if TYPE_CHECKING:
    from harness.training.loop import Ending
    from harness.training.run import Run

COUNT, WHOLE = click.IntRange(1, 10**9), click.IntRange(0, 2**63 - 1)
POSITIVE, NOT_NEGATIVE = click.FloatRange(0, min_open=True), click.FloatRange(0)


def setting(
    name: str, kind: Any, text: str, default: object = None, *aliases: str
) -> options.Decorator:
    """An option that is None unless given, so that a resume can tell what was asked for."""
    if kind is bool:
        return click.option(flag(name), is_flag=True, default=None, help=text)
    default = default or getattr(TrainingSettings, name)
    shown = "" if default is None else f" [default: {default}]"
    several = name in DATA_PLACES
    return click.option(*aliases, flag(name), type=kind, multiple=several, help=text + shown)


@click.command(
    "train", context_settings={"token_normalize_func": lambda token: token.replace("_", "-")}
)
@setting(
    "dataset",
    click.Path(),
    "A text file, a folder of them, or JSON Lines with `text` or `messages`. Repeat it for more.",
)
@setting("val_dataset", click.Path(), "Validation text.", "blocks from all over the data")
@setting(
    "documents", click.Choice(["file", "paragraph", "line"]), "What one sample is.", "by the text"
)
@setting("encoding", str, "The text's encoding.")
@setting("tokenizer", str, "`char`, `bpe:SIZE`, or the path of an existing one.", None, "-z")
@options.template
@click.option(
    "--init-from",
    metavar="MODEL",
    help="Fine-tune this model, with its shape and tokenizer. The defaults become adamw, "
    "--lr 1e-4, --batch 4, --ctx 512 at most, and three passes over the data.",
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
    help="Go on with a run's folder, or with a llama2-notorch checkpoint.",
)
@setting("dim", COUNT, "The model's width.")
@setting("layers", COUNT, "Its depth.")
@setting("heads", COUNT, "Query heads.")
@setting("kv_heads", COUNT, "Key/value heads.", "as many as --heads")
@setting("multiple_of", COUNT, "The feed-forward width is 8/3 of --dim, rounded up to this.")
@setting("ctx", COUNT, "The context, in tokens.")
@setting("tied", bool, "Use the embedding as the classifier.")
@setting("steps", COUNT, "Take exactly this many.", f"up to {MOST_STEPS}, stopping early")
@setting("minutes", POSITIVE, "A time limit. Without --steps, the schedule is fitted to it.")
@click.option("--pause-at", type=COUNT, metavar="STEP", help="Save and exit after this step.")
@setting("batch", click.IntRange(1, 4096), "Sequences in a batch, over all MPI ranks together.")
@setting("accumulate", click.IntRange(1, 4096), "Batches in a step.")
@setting("seed", WHOLE, "Decides the first weights, the batches and the validation blocks.")
@setting("optimizer", click.Choice(["chuck", "adamw"]), "The optimizer.")
@setting("lr", POSITIVE, "The peak learning rate.")
@setting("warmup", WHOLE, "Steps of warm-up.", "a tenth of the steps")
@setting("clip", NOT_NEGATIVE, "The largest gradient norm; 0 is off.")
@setting("weight_decay", NOT_NEGATIVE, "AdamW's weight decay.")
@setting(
    "chuck_freeze", bool, "Freeze tensors with small gradients for good, as the original does."
)
@setting(
    "chuck_noise", bool, "Add noise to the weights when the loss is flat, as the original does."
)
@setting("eval_every", COUNT, "Steps between validations.", "50 to 250")
@setting("save_every", COUNT, "Steps between saves and samples. A new best is always saved.")
@setting("log_every", COUNT, "Steps between printed lines.")
@setting(
    "precision",
    click.Choice(get_args(TrainingPrecision)),
    "Of the inputs of matrix products. Weights, sums and the optimizer stay float32.",
)
@options.backend
@options.threads
def command(
    out: Path | None, resume: Path | None, pause_at: int | None, threads: int | None, **flags: Any
) -> None:
    """Train a Llama on your own text or conversations.

    With no --dataset, a small model trains for two minutes on Python's reference text. The run's
    folder is a MODEL for every other command.

    \b
    Examples:
      harness train --dataset book.txt --out runs/book
      harness train --resume runs/book
      harness train --init-from smollm2-135m --dataset chats.jsonl
      mpiexec -n 2 harness train --dataset book.txt --batch 8
    """
    from harness.cli.train_display import Remarks, display, reading_bar
    from harness.training.loop import Ending, train
    from harness.training.mpi import join
    from harness.training.start import open_run

    given = {name: value for name, value in flags.items() if value not in (None, ())}
    remarks = Remarks()
    with join(threads) as group:
        if group is None:
            return
        with reading_bar() as (reading, done), open_run(given, out, resume, group, reading) as run:
            done()
            with display(run, remarks) as observer:
                ending = train(run, observer, pause_at)
        remarks.say("\n".join(_conclusion(run, ending)))
        if not remarks.reader_gone:
            click.echo(run.folder.path)
        if ending is Ending.INTERRUPTED:
            raise click.exceptions.Exit(128 + signal.SIGINT)


def _conclusion(run: Run, ending: Ending) -> Iterator[str]:
    from harness.training.data.chat_batches import ChatData
    from harness.training.loop import Ending

    progress, folder = run.progress, shlex.quote(str(run.folder.path))
    for path, fault in run.log.faults.items():
        yield f"Warning: {path.name} could not be kept up to date: {fault}"
    yield f"{ending.value} at step {progress.step:,} of {run.total_steps:,}."
    if progress.best_val_loss is not None:
        yield (
            f"Best validation loss: {progress.best_val_loss:.4f}, at step {progress.best_step:,}."
        )
    if isinstance(run.data, ChatData):
        yield f"Try it: harness chat {folder}"
    else:
        yield f"Try it: harness run {folder}" + " -i TEXT" * (run.data.tokenizer.bos_id is None)
    if progress.best_step not in (None, progress.step):
        yield f"That is the best checkpoint. The last is {folder}/latest."
    yield f"Share it: harness convert {folder} FOLDER, or FILE.gguf"
    if ending in (Ending.OUT_OF_TIME, Ending.PAUSED, Ending.INTERRUPTED):
        yield f"Go on:  harness train --resume {folder}"
