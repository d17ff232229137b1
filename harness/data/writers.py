"""Writing a table as CSV, TSV, JSON Lines or Parquet: a file's rows, with new columns after them.

Rows are read more than once and never held together, so memory does not grow with the table.
"""

from __future__ import annotations

import base64
import csv
import importlib.util
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from harness.data.readers import DataFile
from harness.data.records import field_name
from harness.errors import UsageError
from harness.files.atomic import atomic_write

DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (*DELIMITERS, ".jsonl", ".ndjson", ".parquet")
GROUP_ROWS = 8192  # in each row group of a Parquet file

# A spreadsheet takes a cell with one of these starts as a formula, unless it is a sign or a number.
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[-+]([$€£]?[\d.,]+([eE][-+]?\d+)?%?)?\s*")

Column = tuple[str, int]  # a name, and how many earlier columns have it too


class TableRow(NamedTuple):
    """Rows of JSON may each have other ``names``. Any row may lack some of the ``added`` values."""

    names: Sequence[str]
    cells: Sequence[Any]
    added: Mapping[str, Any]


def require_format(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"{path} names no table format. End it in .csv, .tsv, .jsonl or .parquet.")
    if path.suffix.lower() == ".parquet" and not importlib.util.find_spec("pyarrow"):
        raise UsageError(f"Writing {path} needs pyarrow. Run `pip install pyarrow`.")


def write_table(
    path: Path,
    rows: Callable[[], Iterable[TableRow]],
    added: Sequence[str],
    source: DataFile,
    note: Callable[[str], object],
) -> None:
    """Write the rows of ``source`` atomically, with those ``added`` columns that some row has."""
    table, suffix = _Table(rows, added, note), path.suffix.lower()
    with atomic_write(path) as file:
        if suffix == ".parquet":
            _write_parquet(file, table, source)
        elif suffix in DELIMITERS:
            _write_csv(file, table, DELIMITERS[suffix], note)
        else:
            names = table.unique_names()
            for cells in table.cells(missing=...):
                # JSON has no NaN, which is the one value that differs from itself.
                pairs = zip(names, (it if it == it else None for it in cells), strict=True)
                file.write(json_line({name: it for name, it in pairs if it is not ...}))


def json_line(value: object) -> bytes:
    """A lone surrogate, which UTF-8 cannot hold, becomes the escape that it was read from."""
    return f"{_as_json(value)}\n".encode(errors="backslashreplace")


class _Table:
    """Every row's columns, in the order of their first use, and then the added ones."""

    def __init__(
        self,
        rows: Callable[[], Iterable[TableRow]],
        added: Sequence[str],
        note: Callable[[str], object],
    ) -> None:
        self._rows, self._own, used = rows, dict[Column, None](), set[str]()
        for row in rows():
            self._own |= dict.fromkeys(_columns(tuple(row.names)))
            used.update(row.added)
        self._added = [name for name in added if name in used]
        self.names, self.n_own = [name for name, _ in self._own], len(self._own)
        for name in self._added:
            self.names.append(_unused(name, self.names))
            if self.names[-1] != name:
                note(f'The input has a column "{name}", so the new one is "{self.names[-1]}".')

    def unique_names(self) -> list[str]:
        """Number the repeats of a name, for the formats that allow none."""
        names = list(self.names)
        for at, (name, n_earlier) in enumerate(self._own):
            if n_earlier:
                names[at] = _unused(name, names)
        return names

    def cells(self, missing: object = None) -> Iterator[list[Any]]:
        for row in self._rows():
            own = dict(zip(_columns(tuple(row.names)), row.cells, strict=True))
            yield [own.get(it, missing) for it in self._own] + [*map(row.added.get, self._added)]


@lru_cache
def _columns(names: tuple[str, ...]) -> list[Column]:
    seen, columns = Counter[str](), []
    for name in names:
        columns.append((name, seen[name]))
        seen[name] += 1
    return columns


def _unused(name: str, names: Iterable[str]) -> str:
    taken = set(map(field_name, names))
    numbered = (f"{name}_{number}" for number in count(2))
    return next(it for it in chain([name], numbered) if field_name(it) not in taken)


def _write_csv(
    file: BinaryIO, table: _Table, delimiter: str, note: Callable[[str], object]
) -> None:
    def texts() -> Iterator[list[str]]:
        return ([*map(_as_text, cells)] for cells in chain([table.names], table.cells()))

    # Excel needs a byte-order mark to read UTF-8. ASCII is the same without one.
    is_ascii = all("".join(cells).isascii() for cells in texts())
    text = io.TextIOWrapper(file, "ascii" if is_ascii else "utf-8-sig", "backslashreplace", "")
    writer, n_formulas = csv.writer(text, delimiter=delimiter), 0
    for cells in texts():
        for at, cell in enumerate(cells):
            if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
                cells[at], n_formulas = f"'{cell}", n_formulas + 1
        writer.writerow(cells)
    text.detach()
    if n_formulas:
        note(
            f"Cells that a spreadsheet would take as formulas ({n_formulas:,}) now start with '. "
            "JSON Lines and Parquet keep such text as it is."
        )


def _write_parquet(file: BinaryIO, table: _Table, source: DataFile) -> None:
    """The columns of a Parquet source are copied from it, so that they keep their exact types."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    n_copied = table.n_own if source.suffix == ".parquet" else 0
    names = table.unique_names()[n_copied:]

    def by_column(rows: Iterable[list[Any]]) -> list[Sequence[Any]]:
        return [*islice(zip(*rows, strict=True), n_copied, None)]

    def groups() -> Iterator[list[Sequence[Any]]]:
        rows = table.cells()
        return iter(lambda: by_column(islice(rows, GROUP_ROWS)), [])

    types = _arrow_types(groups, len(names))
    fields = [pa.field(name, kind or pa.string()) for name, kind in zip(names, types, strict=True)]

    def arrays(group: list[Sequence[Any]]) -> list[Any]:
        return [
            pa.array(values if kind else map(_as_parquet_text, values), kind or pa.string())
            for values, kind in zip(group, types, strict=True)
        ]

    if not n_copied:
        with pq.ParquetWriter(file, schema := pa.schema(fields)) as writer:
            for group in groups():
                writer.write_batch(pa.record_batch(arrays(group), schema=schema))
        return
    with closing(pq.ParquetFile(source.path)) as original:
        schema = pa.schema([*original.schema_arrow, *fields], original.schema_arrow.metadata)
        rows = table.cells()
        with pq.ParquetWriter(file, schema) as writer:
            for batch in filter(len, original.iter_batches(GROUP_ROWS)):
                added = arrays(by_column(islice(rows, len(batch))))
                writer.write_batch(pa.record_batch([*batch.columns, *added], schema=schema))


def _arrow_types(groups: Callable[[], Iterable[list[Sequence[Any]]]], width: int) -> list[Any]:
    """Return the type that holds each column exactly, or None if it has to be written as text."""
    import pyarrow as pa

    def widened(kind: Any, values: Sequence[Any]) -> Any:
        if {bool} < set(map(type, values)) - {type(None)}:  # Arrow would make numbers of these.
            return None
        try:
            both = [pa.schema([("", it)]) for it in (kind, pa.array(values).type)]
            kind = pa.unify_schemas(both, promote_options="permissive").types[0]
            pa.array(values, kind)
        except (pa.ArrowException, OverflowError, UnicodeError):
            return None
        return kind

    types = [pa.null()] * width
    # The second pass finds earlier values that the final type cannot hold: 2**60 in a float, say.
    for group in chain(groups(), groups()):
        types = [kind and widened(kind, values) for kind, values in zip(types, group, strict=True)]
    # Parquet cannot hold an object with no fields.
    return [None if "struct<>" in str(kind) else kind for kind in types]


def _as_parquet_text(value: object) -> str | None:
    return None if value is None else _as_text(value).encode(errors="backslashreplace").decode()


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return _as_json(value)


def _as_json_string(value: object) -> str:
    """Parquet has values, such as dates, that JSON lacks."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_as_json = json.JSONEncoder(ensure_ascii=False, default=_as_json_string).encode
