"""Reading the user's files as text, a bounded piece at a time."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from harness.errors import UsageError
from harness.files.paths import from_home
from harness.sources.runs import RECORD
from harness.training.data.files import data_files
from harness.training.data.settings import Places, listed

PIECE = 1 << 16  # characters
LONGEST_RECORD = 16_000_000  # characters: a line of JSON has to be parsed whole
MOST_NAMED = 30  # files or keys in one note
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

Text = Iterable[str]  # one file or record, in pieces, with no NUL in them


@dataclass(frozen=True)
class Record:
    """One line of JSON Lines."""

    place: str  # its file and line, for messages
    fields: dict[str, Any]

    def text(self, value: str) -> str:
        if found := _NOT_TEXT.search(value):
            raise self.refusal(f"holds \\u{ord(found[0]):04x}, which is not text")
        return value.replace("\r\n", "\n")

    def refusal(self, fault: str) -> UsageError:
        return UsageError(
            f'{self.place}, {fault}. Every line should be like {{"text": "Once upon"}}, or every '
            'line like {"messages": [{"role": "user", "content": "Hi"}, '
            '{"role": "assistant", "content": "Hello"}]}.'
        )


class Corpus:
    """Text files, JSON Lines files, folders of either, or the Python reference."""

    def __init__(self, places: Places, encoding: str, first_rules: bool = False) -> None:
        self.name = " + ".join(listed(places)) or "The Python reference"
        self.first_rules, self._encoding = first_rules, encoding
        self._skipped: list[Path] = []
        self._unread: dict[str, None] = {}  # keys, in order of appearance
        try:
            files = [path for place in listed(places) for path in self._files(place)]
            self._sizes = {path: path.stat().st_size for path in files}
        except OSError as error:
            raise _unreadable(error.filename, error) from None
        self._reference = None if files else _python_reference()
        self.n_bytes = len(self._reference or "") + sum(self._sizes.values())
        self.has_records = any(map(_is_json, files))

    def _files(self, place: str) -> list[Path]:
        top, files = from_home(place), list[Path]()
        for path in data_files(top, self._skipped, self.first_rules):
            is_foreign = path != top and path.name == RECORD and not self._opens_with_record(path)
            (self._skipped if is_foreign else files).append(path)  # another program's settings
        if not files:
            raise UsageError(
                f"{place} holds no files, or only hidden ones and runs. Put text files there."
            )
        return files

    def notes(self) -> Iterator[str]:
        """What has been passed over, or read in a way that may not be meant."""
        if self._skipped:
            yield f"Skipped, as hidden or belonging to a run: {_some_of(self._skipped)}."
        if self._unread:
            yield f"In {self.name}, these keys are not read: {_some_of(self._unread)}."
        plain = (path for path in self._sizes if not _is_json(path))
        if misnamed := next(filter(self._opens_with_record, plain), None):
            yield (
                f"{misnamed} looks like JSON Lines, but is read as plain text, braces and all. "
                "Name it .jsonl to use its records."
            )

    def note_unread(self, fields: Mapping[str, Any], read: Collection[str]) -> None:
        for key, value in fields.items():
            is_unread = key not in read and value not in (None, "", [], {})
            if is_unread and len(self._unread) <= MOST_NAMED:
                self._unread[json.dumps(key[:40])] = None

    def texts(self, advance: Callable[[int], None] = lambda n_bytes: None) -> Iterator[Text]:
        """Each file or record, to be read before the next. ``advance`` is told of bytes read."""
        if self._reference is not None:
            yield _in_pieces(self._reference)
            advance(self.n_bytes)
        for path in self._sizes:
            if _is_json(path):
                yield from map(self._record_text, self._records(path, advance))
            else:
                yield self._read(path, lambda file: file.read(PIECE), advance)

    def _record_text(self, record: Record) -> Text:
        if not isinstance(text := record.fields.get("text"), str):
            raise record.refusal('has no "text" field that holds a string')
        self.note_unread(record.fields, ["text"])
        return _in_pieces(record.text(text))

    def holds_chats(self, prefer_chats: bool) -> bool:
        """The first record decides. ``prefer_chats`` is for one that has `text` too."""
        paths = filter(_is_json, self._sizes)
        records = (each for path in paths for each in self._records(path, lambda n: None))
        fields = next((record.fields for record in records), {})
        return "messages" in fields and (prefer_chats or not isinstance(fields.get("text"), str))

    def opens_with_records(self) -> bool:
        """Whether the files are JSON Lines of training data, by their first lines too."""
        return all(_is_json(path) and self._opens_with_record(path) for path in self._sizes)

    def _opens_with_record(self, path: Path) -> bool:
        try:
            record = next(
                self._records(path, lambda n: None, None if _is_json(path) else PIECE), None
            )
        except UsageError:
            return False
        return bool(record and record.fields.keys() & {"text", "messages"})

    def records(self, advance: Callable[[int], None] = lambda n_bytes: None) -> Iterator[Record]:
        """The lines of a corpus of conversations."""
        for path in self._sizes:
            if not _is_json(path):
                raise UsageError(
                    f"{path} is not named as JSON Lines, and plain text cannot be mixed with "
                    "conversations. Name it .jsonl, or leave it out of the data."
                )
            yield from self._records(path, advance)

    def _records(
        self, path: Path, advance: Callable[[int], None], longest: int | None = None
    ) -> Iterator[Record]:
        longest = longest or LONGEST_RECORD
        lines = self._read(path, lambda file: file.readline(longest + 1), advance)
        for number, line in enumerate(lines, 1):
            record = Record(f"{path}, line {number}", {})
            if len(line) > longest:
                raise record.refusal(f"is over {longest:,} characters long, so needs splitting")
            if line.isspace():
                continue
            if line.lstrip().startswith("["):
                raise record.refusal("opens a JSON array, but JSON Lines has one object to a line")
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise record.refusal(f"is not valid JSON ({reason})") from None
            if not isinstance(fields, dict):
                raise record.refusal("is not a JSON object")
            yield Record(record.place, fields)

    def _read(
        self, path: Path, read: Callable[[TextIO], str], advance: Callable[[int], None]
    ) -> Iterator[str]:
        try:
            with path.open(encoding=self._encoding) as file:
                done, piece = 0, read(file).removeprefix("\ufeff")
                while piece:
                    if "\0" in piece:
                        raise UnicodeError("it holds a NUL character")
                    if (position := os.lseek(file.fileno(), 0, os.SEEK_CUR)) > done:
                        advance(position - done)
                        done = position
                    yield piece
                    piece = read(file)
        except UnicodeError as error:
            raise UsageError(
                f"{path} is not {self._encoding} text ({getattr(error, 'reason', error)}). If it "
                "is text in another encoding, name that, as in --encoding utf-16 or --encoding "
                "cp1252. If it is a binary file, leave it out of the data."
            ) from None
        except OSError as error:
            raise _unreadable(path, error) from None


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES


def _some_of(names: Collection[object]) -> str:
    return ", ".join(map(str, [*names][:MOST_NAMED])) + " and more" * (len(names) > MOST_NAMED)


def _in_pieces(text: str) -> Text:
    return (text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _python_reference() -> str:
    from pydoc_data.topics import topics

    # Topics overlap, and a repeated paragraph would be in both training and validation.
    paragraphs = (part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def _unreadable(path: object, error: OSError) -> UsageError:
    return UsageError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")
