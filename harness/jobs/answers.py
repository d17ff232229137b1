"""Answering each row of a table, and writing the table again with its answers."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata
from itertools import islice, tee
from pathlib import Path
from typing import Any, NamedTuple, cast

from harness.data.readers import DataFile, ignore
from harness.data.records import Columns, Record
from harness.data.writers import TableRow, json_line, require_format, write_table
from harness.engine.batch import Completion
from harness.engine.params import checked
from harness.engine.request import fresh_seed
from harness.errors import UsageError
from harness.files.paths import expand_user
from harness.jobs import Progress, no_rows, require_destination, require_unchanged, revision
from harness.jobs.journal import Journal, open_journal
from harness.model import Model
from harness.sources.model_files import PathLike

ADDED_COLUMNS = ("answer", "probability", "reasoning", "tool_calls", "logprobs", "error")
MAX_ERROR_NOTES = 10
_SPEED_ONLY = ("batch_size", "speculate")  # These may change when a job goes on.


class Summary(NamedTuple):
    """The result of ``answer_file``.

    Attributes:
        rows: The number of rows written.
        failed: How many of them have an error in place of an answer.
    """

    rows: int
    failed: int


def answer_file(
    model: Model,
    rows: PathLike | DataFile,
    out: PathLike,
    *,
    choices: Iterable[str] | None = None,
    input_column: str | None = None,
    output_column: str | None = None,
    system: str | None = None,
    encoding: str = "utf-8",
    force: bool = False,
    on_note: Callable[[str], object] = ignore,
    on_progress: Progress = ignore,
    **keywords: Any,
) -> Summary:
    """Answer each record of a file, and write the records with their answers to another.

    If the call is interrupted, the same call resumes after the finished rows. Keywords not listed
    here are those of ``Model.stream_batch``.

    Args:
        rows: The path of the input file.
        out: The path to write, ending in ``.csv``, ``.tsv``, ``.jsonl`` or ``.parquet``.
        choices: Answer with the likeliest of these. A tuned classifier uses its own labels by
            default, and ``()`` makes it generate freely.
        force: Replace ``out`` if it exists.
        on_progress: It is called with the number of rows done, and the total or None.
    """
    out, columns = expand_user(out), model.record_columns(input_column, output_column, system)
    source = (
        rows
        if isinstance(rows, DataFile)
        else DataFile(expand_user(rows), encoding, columns, on_note)
    )
    require_format(out)
    require_destination(out, source, force)
    choices = model.labels if choices is None else choices
    keywords |= {
        "choices": choices if isinstance(choices, str) else list(choices or ()) or None,
        "input_column": input_column,
        "output_column": output_column,
        "system": system,
    }
    model.stream_batch([], **keywords)  # A faulty keyword is refused before any file is touched.
    before, total = revision(source), source.count()
    recipe, seed = _recipe(model, columns, keywords), keywords.get("seed")

    with open_journal(out, recipe, fresh_seed() if seed is None else int(seed)) as journal:
        records = source.records()
        _skip_finished(journal, records)
        if journal.n_rows:
            on_note(f"Going on after the {journal.n_rows:,} finished rows in {journal.path}.")
        keywords["seed"] = journal.seed + journal.n_rows  # Row i is seeded with seed + i.
        try:
            on_progress(journal.n_rows, total)
            records, ahead = tee(cast(Iterator[Any], records))
            for done in model.stream_batch(ahead, on_note=on_note, **keywords):
                record = next(records)
                journal.append(TableRow(*_as_stored(record), _results(record, done)))
                if done.error and journal.n_failed <= MAX_ERROR_NOTES and journal.has_answers:
                    on_note(f"{record.place}: {done.error}")
                on_progress(journal.n_rows, total)
            _require_answers(journal, source)
            if source.suffix == ".parquet":  # Its columns may be copied from the file.
                require_unchanged(source, before)
            require_destination(out, source, force)
            write_table(out, journal.rows, ADDED_COLUMNS, source, on_note)
        except BaseException:
            if journal.has_answers:
                on_note(
                    f"The {journal.n_rows:,} finished rows are kept in {journal.path}. "
                    "Run the job again to go on."
                )
            raise
        endings = (row.added["finish_reason"] for row in journal.rows())
        if n_cut := sum(ending in ("length", "context") for ending in endings):
            on_note(f"{n_cut:,} of the answers were cut off by the length limit or the context.")
    return Summary(journal.n_rows, journal.n_failed)


def _recipe(model: Model, columns: Columns, keywords: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each thing, besides the input, that decides the answers."""
    given = {name: it for name, it in keywords.items() if name not in _SPEED_ONLY}
    if "schema" in given:  # It may be a Pydantic class.
        given["schema"] = checked({"schema": given["schema"]})["schema"]
    if os.path.isfile(template := given.get("template") or ""):  # noqa: PTH113 (it may be long)
        given["template"] = Path(template).read_bytes()
    parts = {
        "version of llama-harness": metadata.version("llama-harness"),
        "model or backend": model.fingerprint(),
        **{f'setting of "{name}"': it for name, it in given.items() if it is not None},
        "choice of columns": columns,
    }
    return {name: hashlib.sha256(ascii(it).encode()).hexdigest()[:16] for name, it in parts.items()}


def _skip_finished(journal: Journal, records: Iterator[Record]) -> None:
    """Take from ``records`` those that the journal holds, and check that they are the same."""
    for number, row in enumerate(journal.rows(), 1):
        record = next(records, None)
        stored = json_line([row.names, row.cells, row.added.get("fault")])
        if record is None or json_line([*_as_stored(record), record.fault]) != stored:
            raise journal.mismatch(f"are from another input: row {number:,} differs")


def _as_stored(record: Record) -> tuple[Any, Any]:
    return record.as_stored or (list(record.fields), list(record.fields.values()))


def _results(record: Record, done: Completion) -> dict[str, Any]:
    results = {
        "probability": done.probabilities[done.text] if done.probabilities else None,
        "reasoning": done.reasoning or None,
        "tool_calls": done.tool_calls or None,
        "logprobs": done.logprobs,
        "error": done.error and f"{record.unit.title()} {record.number}: {done.error}",
        "finish_reason": done.finish_reason,
        "fault": record.fault,
    }
    filled = {name: it for name, it in results.items() if it is not None}
    return {"answer": None if done.error else done.text} | filled


def _require_answers(journal: Journal, source: DataFile) -> None:
    if not journal.n_rows:
        raise no_rows(source)
    if not journal.has_answers:
        [first] = islice(journal.rows(), 1)
        raise UsageError(f"No row of {source.name} could be answered. {first.added['error']}")
