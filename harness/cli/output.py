"""Writing results to stdout, and remarks and progress to stderr."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from harness import Completion, Model, TextStream, plugins
from harness.system.terminal import for_terminal

Update = Callable[..., None]  # It takes the work done, the total or None, and perhaps an activity.

FLUSH_SECONDS = 0.02  # A write for each token would slow the fastest models.
LOG_SECONDS = 15  # between lines of progress, where stderr is not a terminal


def print_pieces(pieces: Iterable[str]) -> None:
    """Print text as it arrives. On a terminal, control characters are escaped."""
    out, terminal, flushed = sys.stdout, sys.stdout.isatty(), -math.inf
    try:
        for piece in pieces:
            out.write(for_terminal(piece) if terminal else piece)
            now = time.monotonic()
            if now - flushed > FLUSH_SECONDS:
                out.flush()
                flushed = now
    finally:
        out.flush()


def print_table(rows: Iterable[Sequence[object]], headers: Sequence[str], **layout: Any) -> None:
    click.echo(format_table(rows, headers, **layout))


def format_table(rows: Iterable[Sequence[object]], headers: Sequence[str], **layout: Any) -> str:
    from tabulate import tabulate

    cells = [[for_terminal(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, headers, disable_numparse=True, **layout)


def remark(message: str) -> None:
    click.echo(for_terminal(message), err=True)


def as_record(done: Completion | TextStream) -> dict[str, Any]:
    """Return a result as ``--json`` prints it."""
    fields = ["prompt_tokens", "text", "tokens", "finish_reason", "seed"]
    if done.logprobs is not None:
        fields.append("logprobs")
    fields += [field for field in ("reasoning", "tool_calls") if getattr(done, field)]
    if isinstance(done, TextStream):
        fields.append("tokens_per_s")
    else:
        fields += ["error"] if done.reference is None else ["reference", "error"]
    record = {field: getattr(done, field) for field in fields}
    if isinstance(done, Completion) and done.probabilities:
        record |= {
            "probability": done.probabilities[done.text],
            "probabilities": done.probabilities,
        }
    return record


def remark_on_ending(model: Model, filled_context: bool, tokens_per_s: float | None) -> None:
    if filled_context:
        remark(
            f"Stopped: the model's context of {model.config.seq_len:,} tokens is full. "
            "--slide goes on past it."
        )
    if tokens_per_s is not None:
        remark(f"achieved tok/s: {tokens_per_s:.1f}")


def remark_on_default(chosen: str, asked: str | None) -> None:
    """Say so if a quantised file made another backend the default."""
    registry = plugins.installed()
    if asked is None and registry.backends[chosen].precision != registry.backend().precision:
        remark(
            f"Running on {chosen}, which keeps this file's weights quantised. "
            f"--backend {registry.backend().name} widens them to float32."
        )


@contextmanager
def progress_bar(label: str, unit: str) -> Iterator[Update]:
    """Give a function that moves a bar on stderr, if that is a terminal. The bar is then erased."""
    if not sys.stderr.isatty():
        yield lambda done, total, activity="": None
        return
    layout = "{desc} {bar} {n_fmt}/{total_fmt} " + unit + " {remaining}"
    with terminal_bar(layout, desc=for_terminal(label)) as bar:

        def update(done: int, total: int | None, activity: str = "") -> None:
            description = for_terminal(activity or label)
            is_new = (description, total is None) != (bar.desc, bar.total is None)
            bar.desc, bar.total = description, total
            if not bar.update(done - bar.n) and is_new:  # tqdm skips updates that come quickly.
                bar.refresh()

        yield update


@contextmanager
def row_progress(label: str) -> Iterator[tuple[Update, Callable[[str], None]]]:
    """Give a function that shows the rows done, and a ``remark`` that stays clear of its bar.

    A job may take hours, so a log gets a line of progress now and then.
    """
    if not sys.stderr.isatty():
        logged = time.monotonic()

        def log(done: int, total: int | None) -> None:
            nonlocal logged
            if time.monotonic() - logged > LOG_SECONDS:
                logged = time.monotonic()
                remark(f"{label}: {done:,}{f' of {total:,}' if total else ''} rows")

        yield log, remark
        return
    with terminal_bar(None, desc=label, unit=" rows") as bar:

        def update(done: int, total: int | None) -> None:
            if total != bar.total or not bar.n:  # Rows from an earlier run must not set the rate.
                bar.reset(total)
                bar.n = bar.last_print_n = bar.initial = done
            bar.update(done - bar.n)

        yield update, lambda message: bar.write(for_terminal(message), sys.stderr)


def terminal_bar(layout: str | None, **options: Any) -> Any:
    """Return a tqdm bar. It is seldom drawn, since drawing takes a core from the work."""
    from tqdm import tqdm

    options |= {"leave": False, "dynamic_ncols": True, "mininterval": 0.25, "miniters": 0}
    return tqdm(bar_format=layout, **options)
