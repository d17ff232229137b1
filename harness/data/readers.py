"""Reading one data file as plain text or as records: JSON, CSV, TSV or Parquet.

Files are read a bounded piece at a time, and ``records`` makes one pass, so it works on a pipe.
"""

from __future__ import annotations

import csv
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from stat import S_ISREG
from typing import Any, BinaryIO, Literal

from harness.data import records, tables
from harness.data.records import Columns, Record
from harness.errors import UsageError

PIECE = 1 << 16  # characters
LONGEST_RECORD = 16_000_000  # characters. A record has to be parsed whole.

Advance = Callable[[int], None]  # It is told how many more bytes have been read.
Kind = Literal["text", "json", "table", "parquet"]

KINDS: dict[str, Kind] = {".csv": "table", ".tsv": "table", ".parquet": "parquet"}
KINDS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "json")

_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_JSON_RECORDS = re.compile(r"""\s*(\[\s*)?\{\s*["'][^\n]*?["']\s*:""")
_UNDECODED = re.compile("[\udc80-\udcff]")  # how "surrogateescape" keeps a bad byte


def ignore(*_: object) -> None:
    """Do nothing. This is the default for a callback."""


@dataclass
class DataFile:
    """A known suffix gives a file's kind, and otherwise its first lines do. It may be gzipped."""

    path: Path
    encoding: str = "utf-8"
    columns: Columns = Columns()  # noqa: RUF009 (it is frozen)
    note: Callable[[str], object] = ignore  # It is told of anything that is skipped.
    is_plain: bool = False  # If so, it is plain text unless its suffix says otherwise.
    keeps_every_row: bool = False  # If so, a table's rows of empty cells are records too.

    def __post_init__(self) -> None:
        require_encoding(self.encoding)

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @cached_property
    def kind(self) -> Kind:
        if self.suffix in KINDS:
            return KINDS[self.suffix]
        start = "" if self.is_plain and not self.columns.names else next(self.pieces(), "")
        if _looks_like_json(start):
            return "json"
        return "table" if self.columns.names or tables.looks_like_table(start) else "text"

    def pieces(self, advance: Advance = ignore) -> Iterator[str]:
        """Yield the text, with "\\n" for every line end and no byte-order mark."""
        return self._read(lambda file: file.read(PIECE), advance, "strict")

    def records(self, advance: Advance = ignore) -> Iterator[Record]:
        """A row that cannot be parsed has a ``fault``. A fault of the whole file is raised."""
        if self.suffix == ".parquet":
            yield from self._parquet(advance)
            return
        pieces = self.line_pieces(advance)
        head = _through_first(pieces, lambda piece: not piece.isspace())
        first = head[-1].strip() if head else ""
        if self.suffix in KINDS:
            is_json = KINDS[self.suffix] == "json"
        else:
            if not self._starts_records(first):
                head += _through_first(pieces, self._starts_records, tables.HEADER_ROWS)
            is_json = "".join(head[-1:]).lstrip().startswith(("{", "["))
        pieces = chain(head, pieces)
        if not is_json:
            csv.field_size_limit(LONGEST_RECORD)
            delimiters = ",;\t" if self.suffix == ".csv" else "\t,;"
            lines = self.checked_lines(pieces)
            yield from tables.read_table(
                self.name, lines, delimiters, self.columns, self.note, self.keeps_every_row
            )
        elif first == "{" or first.startswith("["):
            yield from self._json_values(pieces)
        else:
            yield from self._json_lines(pieces)

    def count(self) -> int | None:
        """Count the records, which finds any fault of the whole file. A pipe gives None."""
        if not S_ISREG(self.stat().st_mode):
            return None
        return sum(1 for _ in replace(self, note=ignore).records())

    def unpacked_size(self, enough: int) -> int:
        """Estimate the bytes without compression. Counting may stop at ``enough``."""
        if self.suffix == ".parquet":
            texts: Iterable[str] = (str(it) for row in self.records() for it in row.fields.values())
        elif self.path.suffix.lower() == ".gz":
            texts = self.pieces()
        else:
            return self.path.stat().st_size
        return len(at_least(enough, iter(texts)).encode(self.encoding, "replace"))

    def line_pieces(self, advance: Advance) -> Iterator[str]:
        """Yield the lines, a long one in several pieces. A bad byte spoils only its own line."""
        return self._read(lambda file: file.readline(PIECE), advance, "surrogateescape")

    def checked_lines(self, pieces: Iterable[str]) -> Iterator[str]:
        for number, line in enumerate(_whole_lines(pieces), 1):
            if fault := self._line_fault(line):
                raise UsageError(f"{self.name}, line {number}: {fault}")
            yield line

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def stat(self) -> os.stat_result:
        try:
            return self.path.stat()
        except OSError as error:
            raise unreadable(self.name, error) from None

    def _starts_records(self, line: str) -> bool:
        headers = (tables.header_names(line, delimiter) for delimiter in "\t,;")
        return line.lstrip().startswith(("{", "[")) or any(map(self.columns.has_input, headers))

    def _line_fault(self, line: str) -> str | None:
        if len(line) > LONGEST_RECORD:
            return f"The line is over {LONGEST_RECORD:,} characters long. Shorten it."
        if not line.isascii() and _UNDECODED.search(line):
            return self._not_text("The line", "it holds an invalid byte")
        return None

    def _json_lines(self, pieces: Iterable[str]) -> Iterator[Record]:
        for number, line in enumerate(_whole_lines(pieces), 1):
            line = line.removeprefix("\ufeff").strip()  # Concatenated files keep their BOMs.
            if fault := self._line_fault(line):
                yield Record({}, self.name, number, fault=fault)
            elif line:
                yield self._json_line(line, number)

    def _json_line(self, line: str, number: int) -> Record:
        try:
            return Record.of(json.loads(line), self.name, number, "line")
        except json.JSONDecodeError as error:
            cause = f"{error.msg}: column {error.pos + 1}"
        except (ValueError, RecursionError) as error:
            cause = str(error)
        fault = f"The line is not JSON ({cause}). Write one object on each line."
        return Record({}, self.name, number, fault=fault)

    def _json_values(self, pieces: Iterator[str]) -> Iterator[Record]:
        """Yield the items of arrays and any objects between them, whatever the line breaks."""
        decode = json.JSONDecoder().raw_decode
        text, at, lines_before, number, in_array = "", 0, 0, 0, False
        while True:
            at = next(_BETWEEN_ITEMS.finditer(text, at)).end()
            if text.startswith("]" if in_array else "[", at):
                at, in_array = at + 1, not in_array
                continue
            try:
                value, end = decode(text, at)
            except (ValueError, RecursionError) as error:
                # The item may be unfinished. Doubling the text keeps the retries linear.
                more = at_least(len(text) - at, pieces) if len(text) - at <= LONGEST_RECORD else ""
                if not more and (at < len(text) or in_array):
                    raise self._invalid_json(error, lines_before, len(text) - at) from None
                if not more:
                    return
                lines_before += text.count("\n", 0, at)
                text, at = text[at:] + more, 0
                continue
            number, fault, at = number + 1, self._line_fault(text[at:end]), end
            if fault:
                yield Record({}, self.name, number, "item", fault)
            else:
                yield Record.of(value, self.name, number, "item")

    def _invalid_json(self, error: Exception, lines_before: int, length: int) -> UsageError:
        place, cause = self.name, str(error)
        if isinstance(error, json.JSONDecodeError):
            place, cause = f"{self.name}, line {lines_before + error.lineno},", error.msg
        too_long = f", or has an item of over {LONGEST_RECORD:,} characters"
        other_cause = too_long if length > LONGEST_RECORD else ""
        return UsageError(f"{place} is not valid JSON ({cause}){other_cause}. Correct it.")

    def _parquet(self, advance: Advance) -> Iterator[Record]:
        try:
            import pyarrow.parquet
        except ImportError:
            raise UsageError(
                f"Reading {self.name} needs pyarrow. Run `pip install pyarrow`."
            ) from None
        try:
            with closing(pyarrow.parquet.ParquetFile(self.path)) as table:
                names = table.schema_arrow.names
                rows = (row for batch in table.iter_batches(256) for row in _arrow_rows(batch))
                for number, row in enumerate(rows, 1):
                    fields = records.from_arrow(dict(zip(names, row, strict=True)))
                    yield Record(fields, self.name, number, "row", as_stored=(names, row))
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            raise UsageError(
                f"{self.name} cannot be read as Parquet ({error!s:.100}). "
                "Check that it is a whole Parquet file."
            ) from None
        advance(self.path.stat().st_size)

    def _read(
        self, read: Callable[[io.TextIOWrapper], str], advance: Advance, errors: str
    ) -> Iterator[str]:
        done = 0
        try:
            with self.open() as raw:
                is_gzip, has_position = self.path.suffix.lower() == ".gz", raw.seekable()
                data: Any = gzip.open(raw) if is_gzip else raw  # noqa: SIM115
                with io.TextIOWrapper(data, self.encoding, errors) as file:
                    first = read(file).removeprefix("\ufeff")
                    for piece in chain(filter(None, [first]), iter(partial(read, file), "")):
                        if "\0" in piece:
                            raise UnicodeError("it holds a NUL character")
                        if has_position:
                            advance(raw.tell() - done)
                            done = raw.tell()
                        yield piece
        except UnicodeError as error:
            reason = getattr(error, "reason", str(error))
            raise UsageError(self._not_text(self.name, reason)) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UsageError(
                f"{self.name} is not whole gzip ({error}). Download it again."
            ) from None
        except OSError as error:
            raise unreadable(self.name, error) from None

    def _not_text(self, what: str, reason: str) -> str:
        return (
            f"{what} is not {self.encoding.upper()} text ({reason}). If it is UTF-16 or another "
            "encoding, name that, as in --encoding utf-16 or --encoding cp1252. Save a spreadsheet "
            "as CSV. Leave any other binary file out of the data."
        )


def require_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            f"--encoding {encoding!r} is not a text encoding. "
            "Give one such as utf-8, utf-16 or cp1252."
        ) from None


def unreadable(path: object, error: OSError) -> UsageError:
    return UsageError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")


def _looks_like_json(start: str) -> bool:
    """True if the text starts with an object, or most of its first lines do, below a title."""
    lines = [line for line in start.split("\n") if line.strip()][: tables.HEADER_ROWS]
    n_objects = sum(bool(_JSON_RECORDS.match(line)) for line in lines)
    return bool(_JSON_RECORDS.match(start)) or n_objects > len(lines) / 2


def _through_first(
    pieces: Iterator[str], is_wanted: Callable[[str], bool], most: int = PIECE
) -> list[str]:
    """Take pieces up to and including the first that is wanted."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        if is_wanted(piece) or len(taken) == most:
            break
    return taken


def at_least(length: int, pieces: Iterator[str]) -> str:
    """Join one piece or more, until they have this length or run out."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        length -= len(piece)
        if length <= 0:
            break
    return "".join(taken)


def _whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Join pieces into lines. A line is cut off soon after it passes LONGEST_RECORD."""
    line = ""
    for piece in pieces:
        if len(line) <= LONGEST_RECORD:
            line += piece
        if piece.endswith("\n"):
            yield line
            line = ""
    if line:
        yield line


def _arrow_rows(batch: Any) -> Iterator[tuple[Any, ...]]:
    """Python's times cannot hold nanoseconds, or years past 9999. Such a column becomes text."""
    columns = []
    for column in batch.columns:
        try:
            columns.append(column.to_pylist())
        except (ValueError, OverflowError):
            columns.append(column.cast(_times_as_text(column.type)).to_pylist())
    return zip(*columns, strict=True)


def _times_as_text(kind: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_times_as_text(field.type)) for field in kind])
    if pyarrow.types.is_map(kind):
        return pyarrow.map_(kind.key_type, _times_as_text(kind.item_type))
    if pyarrow.types.is_nested(kind):  # a list
        return pyarrow.large_list(_times_as_text(kind.value_type))
    return pyarrow.string() if pyarrow.types.is_temporal(kind) else kind
