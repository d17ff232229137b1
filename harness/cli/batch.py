"""``harness run --samples`` and ``--prompts``: generating and printing many texts at once."""

from __future__ import annotations

import io
import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from queue import Empty, Queue
from stat import S_ISREG
from typing import Any, BinaryIO

import click

from harness.cli.options import file_name
from harness.cli.output import as_record, print_pieces, remark, remark_on_ending, row_progress
from harness.data.readers import DataFile, ignore
from harness.data.records import Columns, Record, field_name, named_fields
from harness.data.writers import require_format
from harness.engine.batch import Completion
from harness.engine.rows import NOT_YET
from harness.files.paths import expand_user
from harness.jobs import no_rows, require_destination
from harness.jobs.answers import answer_file
from harness.model import Model

RECORDS_AHEAD = 16  # This many are read from a pipe before the model asks for them.
WAIT_SECONDS = 0.2  # On Windows, Ctrl-C cannot interrupt a wait.


def run_samples(
    model: Model, row: Mapping[str, Any], count: int, echo: str, as_json: bool, **keywords: Any
) -> None:
    """Print ``count`` texts for one row, each after ``echo``, with a blank line between them."""
    results = model.stream_batch((row for _ in range(count)), **keywords)
    for index, done in enumerate(_summarised(model, results)):
        if done.error:
            remark(f"Sample {index + 1}: {done.error}")
        if as_json:
            click.echo(json.dumps({"prompt": echo} | as_record(done)))
        elif not done.error:
            print_pieces(["\n" if index else "", echo, done.text, "\n"])


def check_out(stream: BinaryIO, out: str, force: bool) -> None:
    """Refuse a faulty --out before the model is downloaded or loaded."""
    require_format(expand_user(out))
    require_destination(expand_user(out), _data_file(stream, "utf-8", Columns()), force)


def run_prompts(
    model: Model, stream: BinaryIO, out: str | None, force: bool, encoding: str, **keywords: Any
) -> None:
    """Answer each record of a file. ``choices`` is None for a classifier's labels, if any."""
    columns = model.record_columns(*map(keywords.get, ("input_column", "output_column", "system")))
    file = _data_file(stream, encoding, columns)
    if keywords["choices"] is None and model.labels:
        remark(f"Choosing among the model's {len(model.labels):,} labels. --no-choices generates.")
        keywords["choices"] = model.labels
    if keywords["system"] is None and columns.system_prompt:
        remark("The system prompt that the model was tuned with applies. -y replaces it.")
    if out is None:
        _print_answers(model, file, keywords | {"choices": keywords["choices"] or None})
        return
    with row_progress("Answering") as (advance, file.note):
        rows, failed = answer_file(
            model, file, out, force=force, on_note=file.note, on_progress=advance, **keywords
        )
    remark(f"Wrote {rows:,} rows to {out}.")
    if failed:
        raise click.ClickException(f"{failed:,} of {rows:,} rows failed. The last column says why.")


def _print_answers(model: Model, file: DataFile, keywords: Mapping[str, Any]) -> None:
    """Print a line of JSON for each record, in order."""
    unanswered: deque[Record] = deque()

    def rows() -> Iterator[Any]:
        records: Iterator[Any] = file.records()
        if not S_ISREG(file.stat().st_mode):
            records = _as_they_arrive(records, may_wait=lambda: not unanswered)
        for record in records:
            if record is not NOT_YET:
                unanswered.append(record)
            yield record

    def results() -> Iterator[Completion]:
        # On a terminal, the results are themselves the progress.
        shown = nullcontext((ignore, remark)) if sys.stdout.isatty() else row_progress("Answering")
        n_rows = 0
        with shown as (advance, file.note):
            for done in model.stream_batch(rows(), on_note=file.note, **keywords):
                record, n_rows = unanswered.popleft(), n_rows + 1
                if done.error:
                    file.note(f"{record.unit.title()} {record.number}: {done.error}")
                result = {"line": record.number} | ({} if done.id is None else {"id": done.id})
                result |= {"prompt": _prompt_of(record, file.columns)} | as_record(done)
                # Parquet has values, such as dates, that JSON lacks.
                click.echo(json.dumps(result, default=str))
                advance(n_rows, None)
                yield done
        if not n_rows:
            raise no_rows(file)

    deque(_summarised(model, results()), maxlen=0)


def _summarised(model: Model, results: Iterable[Completion]) -> Iterator[Completion]:
    """Pass the results on. After the last, report the speed, and fail if any of them did."""
    start, texts, tokens, failures, filled_context = time.perf_counter(), 0, 0, 0, False
    for done in results:
        texts, tokens = texts + 1, tokens + len(done.tokens)
        filled_context |= done.finish_reason == "context"
        if done.error:
            failures += 1
        yield done
    speed = tokens / (time.perf_counter() - start) if tokens else None
    remark_on_ending(model, filled_context, speed)
    if failures:
        raise click.ClickException(f"{failures:,} of {texts:,} texts failed.")


def _data_file(stream: BinaryIO, encoding: str, columns: Columns) -> DataFile:
    path = Path(file_name(stream))
    if path.name != "<stdin>" and stream.seekable():
        return DataFile(path, encoding, columns, remark)
    return _Stream(stream, encoding, columns)


class _Stream(DataFile):
    """Standard input or a pipe, which click has opened. It can be read only once."""

    def __init__(self, stream: BinaryIO, encoding: str, columns: Columns) -> None:
        super().__init__(Path(file_name(stream)), encoding, columns, remark)
        self._raw: Any = getattr(stream, "raw", stream)
        try:
            self._stat = os.fstat(stream.fileno())
        except io.UnsupportedOperation:  # It is in memory.
            self._stat = os.stat_result([0] * 10)

    def open(self) -> BinaryIO:
        """Use a new buffer: closing stdin's while a thread waits in it would hang or abort."""
        return io.BufferedReader(self._raw)

    def stat(self) -> os.stat_result:
        return self._stat

    def count(self) -> None:
        return None


def _as_they_arrive(records: Iterator[Record], may_wait: Callable[[], bool]) -> Iterator[Any]:
    """Read on another thread. Yield NOT_YET if no record is ready and ``may_wait`` is False."""
    arrived: Queue[Record | Exception | None] = Queue(RECORDS_AHEAD)

    def read() -> None:
        try:
            for record in records:
                arrived.put(record)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            item = arrived.get(may_wait(), WAIT_SECONDS)
        except Empty:
            yield NOT_YET
            continue
        if isinstance(item, Exception):
            raise item
        if item is None:
            return
        yield item


def _prompt_of(record: Record, columns: Columns) -> str:
    fields = named_fields(record)
    named = columns.for_fields(fields).input
    names = ("prompt", "instruction", "text") if named is None else [named]
    values = (fields.get(field_name(name)) for name in names)
    return next((value for value in values if isinstance(value, str) and value), "")
