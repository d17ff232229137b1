"""``harness run --samples`` and ``--prompts``: many texts at once."""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import click

from harness.cli.options import file_name
from harness.cli.output import as_record, print_pieces, remark, remark_on_full_context
from harness.cli.prompt_rows import HOW_TO_WRITE, FileRow, read_rows
from harness.errors import UsageError
from harness.generation.batch import NOT_YET
from harness.generation.continuation import Completion
from harness.model import Model


def run_samples(
    model: Model, row: Mapping[str, Any], count: int, echo: str, as_json: bool, **keywords: Any
) -> None:
    """Print ``count`` texts for one row, with a blank line between them."""
    tally = _Tally(model)
    for index, done in enumerate(model.stream_batch((row for _ in range(count)), **keywords)):
        tally.add(done, f"Sample {index + 1}", done.error)
        if as_json:
            click.echo(json.dumps({"prompt": echo} | as_record(done) | {"error": done.error}))
        elif not done.error:
            print_pieces(["\n" if index else "", echo, done.text, "\n"])
    tally.finish()


def run_prompts(model: Model, file: BinaryIO, **keywords: Any) -> None:
    """Print a line of JSON for each row of ``file``, in order."""
    tally = _Tally(model)
    unanswered: deque[FileRow] = deque()

    def rows() -> Iterator[Any]:
        for row in read_rows(file, may_wait=lambda: not unanswered):
            if row:
                unanswered.append(row)
            # Even an unreadable one, so that the later rows keep their seeds.
            yield row.value if row else NOT_YET

    for done in model.stream_batch(rows(), **keywords):
        row = unanswered.popleft()
        error = row.problem or done.error
        tally.add(done, f"{row.unit} {row.number}", error)
        prompt = row.value.get("prompt") if isinstance(row.value, dict) else None
        record = {"line": row.number} | ({} if done.id is None else {"id": done.id})
        record |= {"prompt": prompt if isinstance(prompt, str) else ""} | as_record(done)
        record |= {} if done.reference is None else {"reference": done.reference}
        click.echo(json.dumps(record | {"error": error}))
    if not tally.texts:
        raise UsageError(f"{file_name(file)} has no rows. {HOW_TO_WRITE}")
    tally.finish()


class _Tally:
    """What is said on stderr, and the exit status."""

    def __init__(self, model: Model) -> None:
        self._model, self._start = model, time.perf_counter()
        self.texts = self._tokens = self._failures = 0
        self._filled_context = False

    def add(self, done: Completion, label: str, error: str | None) -> None:
        self.texts += 1
        self._tokens += len(done.tokens)
        self._filled_context |= done.finish_reason == "context"
        if error:
            self._failures += 1
            remark(f"{label}: {error}")

    def finish(self) -> None:
        if self._filled_context:
            remark_on_full_context(self._model)
        if self._tokens:
            remark(f"achieved tok/s: {self._tokens / (time.perf_counter() - self._start):.1f}")
        if self._failures:
            raise click.ClickException(f"{self._failures:,} of {self.texts:,} texts failed.")
