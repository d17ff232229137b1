"""A data set's files, read a bounded piece at a time."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from harness.errors import UsageError
from harness.files.paths import from_home
from harness.sources.runs import RECORD
from harness.training.data import records
from harness.training.data.files import data_files
from harness.training.data.records import TABLE_SUFFIXES, Advance, DataFile, unnoticed, unreadable
from harness.training.data.settings import Places, listed
from harness.training.data.shapes import Record, names_a_shape

MOST_NAMED = 30  # files or keys in one note

Text = Iterable[str]  # one file or record, in pieces, with no NUL in them


class Corpus:
    """Files of text or of records, folders of either, or the Python reference."""

    def __init__(self, places: Places, encoding: str, first_rules: bool = False) -> None:
        self.name = " + ".join(listed(places)) or "The Python reference"
        self.first_rules, self._encoding = first_rules, encoding
        self._skipped: list[Path] = []
        self._unread: dict[str, None] = {}  # keys, in order of appearance
        self._readings: list[str] = []
        try:
            self._files = [file for place in listed(places) for file in self._files_at(place)]
            n_bytes = sum(file.path.stat().st_size for file in self._files)
        except OSError as error:
            raise unreadable(error.filename, error) from None
        self._reference = None if self._files else _python_reference()
        self.n_bytes = len(self._reference or "") + n_bytes
        self.has_records = any(file.kind != "text" for file in self._files)

    def _files_at(self, place: str) -> list[DataFile]:
        top, files = from_home(place), []
        for path in data_files(top, self._skipped, self.first_rules):
            file = DataFile(path, self._encoding, reads_tables=not self.first_rules)
            if path != top and path.name == RECORD and not _opens_with_record(file):
                self._skipped.append(path)  # another program's settings
            else:
                files.append(file)
        if not files:
            raise UsageError(
                f"{place} holds no files, or only hidden ones and runs. Put text files there."
            )
        return files

    def notes(self) -> Iterator[str]:
        """What has been passed over, or read in a way that may not be meant."""
        if self._skipped:
            yield f"Skipped, as hidden or belonging to a run: {_some_of(self._skipped)}."
        yield from self._readings
        if self._unread:
            yield f"In {self.name}, these keys are not read: {_some_of(self._unread)}."
        plain = [file for file in self._files if file.kind == "text"]
        if misnamed := next(filter(_opens_with_record, plain), None):
            yield (
                f"{misnamed.path} looks like JSON Lines, but is read as plain text, braces and "
                "all. Name it .jsonl to use its records."
            )
        tables = (it for it in plain if it.suffix in TABLE_SUFFIXES or _has_two_columns(it))
        if table := next(tables, None):
            yield (
                f"{table.path} is read as plain text. To learn its rows as examples, name it .csv "
                "and head its columns prompt and completion."
            )

    def note_unread(self, fields: Mapping[str, Any]) -> None:
        for key, value in fields.items():
            if value not in (None, "", [], {}) and len(self._unread) <= MOST_NAMED:
                self._unread[json.dumps(key[:40])] = None

    def texts(self, advance: Advance = unnoticed) -> Iterator[Text]:
        """Each file or record, to be read before the next."""
        if self._reference is not None:
            yield _in_pieces(self._reference)
            advance(self.n_bytes)
        for file in self._files:
            if file.kind == "text":
                yield file.pieces(advance)
            else:
                yield from map(self._record_text, file.records(advance))

    def _record_text(self, record: Record) -> Text:
        if not isinstance(text := record.fields.get("text"), str):
            raise record.lacking('"text" field that holds a string')
        self.note_unread(record.fields | {"text": None})
        return _in_pieces(record.text(text))

    def holds_chats(self, prefer_messages: bool) -> bool:
        """The first record decides. Its `text` comes first, unless `messages` is preferred."""
        files = (file for file in self._files if file.kind != "text")
        if (record := next((each for file in files for each in file.records()), None)) is None:
            return False
        shapes = record.conversation_shapes
        if isinstance(record.fields.get("text"), str):
            shapes.insert(int(prefer_messages and ("messages",) in shapes), ("text",))
        if len(shapes) > 1:
            taken, other = (" and ".join(map(json.dumps, shape)) for shape in shapes[:2])
            self._readings = [f"{self.name} could be read two ways. Taking {taken}, not {other}."]
        return bool(shapes) and shapes[0] != ("text",)

    def opens_with_records(self) -> bool:
        """Whether the files hold training data as records, by their first ones too."""
        return all(file.kind != "text" and _opens_with_record(file) for file in self._files)

    def records(self, advance: Advance = unnoticed) -> Iterator[Record]:
        """Those of a corpus of conversations."""
        for file in self._files:
            if file.kind == "text":
                raise UsageError(
                    f"{file.path} is not named as JSON Lines, and plain text cannot be mixed with "
                    "conversations. Name it .jsonl, or leave it out of the data."
                )
            yield from file.records(advance)


def _opens_with_record(file: DataFile) -> bool:
    with suppress(UsageError):
        return any(names_a_shape(record.fields) for record in islice(file.records(), 1))
    return False


def _has_two_columns(file: DataFile) -> bool:
    """As a spreadsheet saves it under the name .txt."""
    header = next(file.pieces(), "").partition("\n")[0].lower().split("\t")
    return len(header) > 1 and names_a_shape(header)


def _some_of(names: Collection[object]) -> str:
    return ", ".join(map(str, [*names][:MOST_NAMED])) + " and more" * (len(names) > MOST_NAMED)


def _in_pieces(text: str) -> Text:
    return (text[start : start + records.PIECE] for start in range(0, len(text), records.PIECE))


def _python_reference() -> str:
    from pydoc_data.topics import topics

    # Topics overlap, and a repeated paragraph would be in both training and validation.
    paragraphs = (part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))
