"""One data file as text or as records: JSON Lines, a JSON array, CSV or Parquet, gzipped or not."""

from __future__ import annotations

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal

from harness.errors import UsageError
from harness.training.data.shapes import FIELDS, Record, names_a_shape, without_nulls

PIECE = 1 << 16  # characters
LONGEST_RECORD = 16_000_000  # characters: a record has to be parsed whole
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_BETWEEN_ITEMS = re.compile(r"\s*,?\s*")

Advance = Callable[[int], None]  # is told of bytes read
Kind = Literal["text", "json", "table", "parquet"]


def unnoticed(n_bytes: int) -> None:
    pass


@dataclass
class DataFile:
    path: Path
    encoding: str
    reads_tables: bool = True

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @cached_property
    def kind(self) -> Kind:
        if self.suffix in TABLE_SUFFIXES and self.reads_tables and self.delimiter:
            return "table"
        if self.suffix == ".parquet":
            return "parquet"
        return "json" if self.suffix in JSON_SUFFIXES else "text"

    @cached_property
    def delimiter(self) -> str | None:
        """The one by which its header names a known shape, if any does."""
        for delimiter in ",;\t":
            lines = io.StringIO(next(self.pieces(), ""))
            with suppress(csv.Error):
                if names_a_shape(_header(csv.reader(lines, delimiter=delimiter))):
                    return delimiter
        return None

    def pieces(self, advance: Advance = unnoticed) -> Iterator[str]:
        return self._read(lambda file: file.read(PIECE), advance)

    def records(self, advance: Advance = unnoticed) -> Iterator[Record]:
        if self.kind == "parquet":
            return self._parquet(advance)
        if self.kind == "table":
            return self._table(advance)
        is_array = self.kind == "json" and next(self.pieces(), "").lstrip().startswith("[")
        return self._array(advance) if is_array else self._json_lines(advance)

    def _lines(self, advance: Advance) -> Iterator[str]:
        longest = PIECE if self.kind == "text" else LONGEST_RECORD
        lines = self._read(lambda file: file.readline(longest + 1), advance)
        for number, line in enumerate(lines, 1):
            if len(line) > longest:
                raise _too_long(f"{self.path}, line {number}")
            yield line

    def _json_lines(self, advance: Advance) -> Iterator[Record]:
        for number, line in enumerate(self._lines(advance), 1):
            if not line.isspace():
                with _parsing(place := f"{self.path}, line {number}"):
                    fields = json.loads(line)
                yield _record(place, fields)

    def _array(self, advance: Advance) -> Iterator[Record]:
        """An item at a time, so that memory does not grow with the file."""
        pieces, decode = self.pieces(advance), json.JSONDecoder().raw_decode
        text, at = next(pieces).lstrip(), 1
        for number in count(1):
            place = f"{self.path}, item {number}"
            while True:
                at = next(_BETWEEN_ITEMS.finditer(text, at)).end()
                if text.startswith("]", at):
                    if any(map(str.strip, chain([text[at + 1 :]], pieces))):
                        raise Record(place, {}).refusal("follows the end of the JSON array")
                    return
                with suppress(ValueError, RecursionError):
                    fields, at = decode(text, at)
                    break
                if len(text := text[at:]) > LONGEST_RECORD:
                    raise _too_long(place)
                more, at = "".join(next(pieces, "") for _ in range(1 + len(text) // PIECE)), 0
                if not more:
                    with _parsing(place):
                        decode(text)
                text += more
            yield _record(place, fields)

    def _table(self, advance: Advance) -> Iterator[Record]:
        csv.field_size_limit(LONGEST_RECORD)
        rows = csv.reader(self._lines(advance), delimiter=self.delimiter or ",", strict=True)
        try:
            header = _header(rows)
            if twice := [name for name in header if name in FIELDS and header.count(name) > 1]:
                raise UsageError(f"{self.path} has two columns named {twice[0]:.40}. Rename one.")
            for row in rows:
                place = f"{self.path}, line {rows.line_num}"
                if any(map(str.strip, row[len(header) :])):
                    raise UsageError(
                        f"{place} has more cells than the header. Put quotes around any cell "
                        f"that holds {self.delimiter!r}."
                    )
                if any(map(str.strip, row)):
                    cells = dict(zip(header, chain(row, [""] * len(header)), strict=False))
                    if cells.get("text") == "" and names_a_shape(cells.keys() - {"text"}):
                        del cells["text"]
                    yield Record(place, cells)
        except csv.Error as error:
            raise UsageError(
                f"{self.path}, line {rows.line_num}, is not valid CSV ({error}). Check its quotes."
            ) from None

    def _parquet(self, advance: Advance) -> Iterator[Record]:
        try:
            import pyarrow.parquet
        except ImportError:
            raise UsageError(
                f"Reading {self.path} needs pyarrow. Run `pip install pyarrow`."
            ) from None
        try:
            with closing(pyarrow.parquet.ParquetFile(self.path)) as table:
                rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
                for number, row in enumerate(rows, 1):
                    fields = {name.lower(): without_nulls(it) for name, it in row.items()}
                    yield Record(f"{self.path}, row {number}", fields)
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            raise UsageError(
                f"{self.path} cannot be read as Parquet ({error!s:.100}). Download it again."
            ) from None
        advance(self.path.stat().st_size)

    def _read(self, read: Callable[[io.TextIOWrapper], str], advance: Advance) -> Iterator[str]:
        path, done = self.path, 0
        try:
            with path.open("rb") as raw:
                data: Any = gzip.open(raw) if path.suffix.lower() == ".gz" else raw  # noqa: SIM115
                with io.TextIOWrapper(data, self.encoding) as file:
                    first = read(file).removeprefix("\ufeff")
                    for piece in chain(filter(None, [first]), iter(partial(read, file), "")):
                        if "\0" in piece:
                            raise UnicodeError("it holds a NUL character")
                        advance(raw.tell() - done)
                        done = raw.tell()
                        yield piece
        except UnicodeError as error:
            raise UsageError(
                f"{path} is not {self.encoding} text ({getattr(error, 'reason', error)}). If it "
                "is text in another encoding, name that, as in --encoding utf-16 or --encoding "
                "cp1252. Save a spreadsheet as CSV. Leave any other binary file out of the data."
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UsageError(f"{path} is not whole gzip ({error}). Download it again.") from None
        except OSError as error:
            raise unreadable(path, error) from None


def _header(rows: Iterator[list[str]]) -> list[str]:
    """Excel may write a line such as ``sep=;`` first."""
    filled = (row for row in rows if any(map(str.strip, row)) and not row[0].startswith("sep="))
    return [name.strip().lower() for name in next(filled, [])]


@contextmanager
def _parsing(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise Record(place, {}).refusal(f"is not valid JSON ({reason})") from None


def _record(place: str, fields: object) -> Record:
    if not isinstance(fields, dict):
        raise Record(place, {}).refusal("is not a JSON object")
    return Record(
        place, {key: it if it == it else None for key, it in fields.items()}
    )  # pandas' NaN


def _too_long(place: str) -> UsageError:
    return UsageError(f"{place}, is over {LONGEST_RECORD:,} characters long. Split it.")


def unreadable(path: object, error: OSError) -> UsageError:
    return UsageError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.")
