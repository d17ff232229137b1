"""``harness run --samples`` and ``--prompts``: many texts at once."""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO

import click

from harness.cli.options import MAX_PROMPT_BYTES
from harness.cli.output import as_record, print_pieces, remark, remark_on_full_context
from harness.errors import UsageError
from harness.generation.continuation import Completion
from harness.model import Model

HOW_TO_WRITE = 'Write one object on each line, such as {"prompt": "..."}.'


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
    unanswered: deque[tuple[int, Any, str | None]] = deque()

    def rows() -> Iterator[Any]:
        for number, row, problem in _read_rows(file):
            unanswered.append((number, row, problem))
            yield row  # even an unreadable one, so that the later rows keep their seeds

    for done in model.stream_batch(rows(), **keywords):
        number, row, problem = unanswered.popleft()
        error = problem or done.error
        tally.add(done, f"Line {number}", error)
        prompt = row.get("prompt") if isinstance(row, dict) else None
        record = {"prompt": prompt if isinstance(prompt, str) else ""} | as_record(done)
        click.echo(json.dumps({"line": number} | record | {"error": error}))
    if not tally.texts:
        raise UsageError(f"The --prompts file has no rows. {HOW_TO_WRITE}")
    tally.finish()


def _read_rows(file: BinaryIO) -> Iterable[tuple[int, Any, str | None]]:
    """Each line that is not blank: its number, its value, and why it has none."""
    lines = iter(partial(file.readline, MAX_PROMPT_BYTES), b"")
    for number, line in enumerate(lines, 1):
        if len(line) == MAX_PROMPT_BYTES:
            while line and not line.endswith(b"\n"):
                line = next(lines, b"")
            yield number, None, f"The line is over {MAX_PROMPT_BYTES >> 20} MiB. Shorten it."
            continue
        try:
            if text := line.decode("utf-8-sig").strip():
                row = json.loads(text)
                problem = f"The line is not a JSON object. {HOW_TO_WRITE}"
                yield number, row, None if isinstance(row, dict) else problem
        except UnicodeDecodeError:
            yield number, None, "The line is not UTF-8 text. Save the file as UTF-8."
        except (ValueError, RecursionError) as error:
            yield number, None, f"The line is not JSON ({_cause(error)}). {HOW_TO_WRITE}"


def _cause(error: Exception) -> str:
    """json's own message would call every line the first."""
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg}: column {error.pos + 1}"
    return str(error)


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
