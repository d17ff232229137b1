"""Reading the user's files as text, a bounded piece at a time."""

from __future__ import annotations

import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from harness.errors import UsageError
from harness.files.paths import from_home
from harness.sources.runs import RECORD

PIECE = 1 << 16  # characters
LONGEST_RECORD = 16_000_000  # characters: a line of JSON has to be parsed whole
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
    """A text file, a JSON Lines file, a folder of either, or the Python reference."""

    def __init__(self, dataset: str | None, encoding: str) -> None:
        self.name = dataset or "The Python reference"
        self._encoding = encoding
        try:
            files = list(_files(from_home(dataset))) if dataset else []
            self._sizes = {path: path.stat().st_size for path in files}
        except OSError as error:
            raise _unreadable(error.filename, error) from None
        if dataset and not files:
            raise UsageError(
                f"{dataset} holds no files, or only hidden ones. Put text files there."
            )
        self._reference = None if dataset else _python_reference()
        self.n_bytes = len(self._reference or "") + sum(self._sizes.values())
        self.has_records = any(map(_is_json, files))

    def texts(self, advance: Callable[[int], None] = lambda n_bytes: None) -> Iterator[Text]:
        """Each file or record, to be read before the next. ``advance`` is told of bytes read."""
        if self._reference is not None:
            yield _in_pieces(self._reference)
            advance(self.n_bytes)
        for path in self._sizes:
            if _is_json(path):
                yield from map(_record_text, self._records(path, advance))
            else:
                yield self._read(path, lambda file: file.read(PIECE), advance)

    def first_record(self) -> Record | None:
        paths = filter(_is_json, self._sizes)
        return next((each for path in paths for each in self._records(path, lambda n: None)), None)

    def misnamed(self) -> Path | None:
        """The first plain text file, if it opens with a record, as chats.jsonl.txt would."""
        path = next((path for path in self._sizes if not _is_json(path)), None)
        if path is None:
            return None
        try:
            record = next(self._records(path, lambda n: None, PIECE), None)
        except UsageError:
            return None
        return path if record and record.fields.keys() & {"text", "messages"} else None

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


def _files(path: Path) -> Iterator[Path]:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        for child in sorted(path.iterdir()):
            if not (child.name.startswith(".") or (child / RECORD).is_file()):  # nor runs
                yield from _files(child)
    elif stat.S_ISREG(mode):
        yield path
    else:
        raise UsageError(f"{path} is not a regular file. Save the text to one first.")


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES


def _record_text(record: Record) -> Text:
    if not isinstance(text := record.fields.get("text"), str):
        raise record.refusal('has no "text" field that holds a string')
    return _in_pieces(record.text(text))


def _in_pieces(text: str) -> Text:
    return (text[start : start + PIECE] for start in range(0, len(text), PIECE))


def _python_reference() -> str:
    from pydoc_data.topics import topics

    # Topics overlap, and a repeated paragraph would be in both training and validation.
    paragraphs = (part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def _unreadable(path: object, error: OSError) -> UsageError:
    return UsageError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")
