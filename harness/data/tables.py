"""Reading CSV and TSV as records, whether a spreadsheet, a script or a person wrote them.

CSV follows RFC 4180. TSV has two dialects: spreadsheets quote its cells as in CSV, while most
other programs write quotes as plain characters. Each row's dialect is inferred from its text, and
a row that the two would read differently, with nothing to choose between them, is refused.
"""

from __future__ import annotations

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from harness.data import records
from harness.data.records import Columns, Record, field_name
from harness.errors import UsageError

HEADER_ROWS = 20  # how many rows are searched for the header
SAMPLE_ROWS = 1000  # This many rows on each side of ambiguous quotes decide what they mean.

_USUAL_NAMES = {*records.INPUT_FIELDS, *records.OUTPUT_FIELDS, *records.LIKELY_OUTPUTS}
_USUAL_NAMES |= {*records.DETAIL_FIELDS, "question", "category"}
_COLUMN_NAME = re.compile(r"[^\W\d][\w -]{0,29}")
_NUMBER = re.compile(r"[-+]?[\d.]+")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_ESCAPE_IT = 'If a quote is part of the text, quote its whole cell and double it: "a ""b"" c".'


def read_table(
    file: str,
    text: Iterable[str],
    delimiters: str,
    columns: Columns,
    note: Callable[[str], object],
    keeps_every_row: bool = False,
) -> Iterator[Record]:
    """Yield a record for each row. ``delimiters`` are those to try, the likeliest first.

    Rows of empty cells and repeats of the header are skipped, unless ``keeps_every_row``.
    """
    lines = _Lines(text)
    header = _find_header(file, lines, delimiters, columns, note)
    if header is None:
        return
    names, width = header.names, len(header.names)
    needed = _cells_needed(names, columns.for_fields(names))
    rows = _Rows(file, lines, header, needed)
    for number, cells, _ in _resolve_quotes(file, rows) if rows.may_be_literal else rows:
        # Concatenating two files repeats the header.
        is_filler = not _filled(cells) or [*map(field_name, cells[:width])] == names
        if not cells or (is_filler and not keeps_every_row):
            continue
        fault, kept = None, [*cells, *[""] * width][:width]
        if _filled(cells[width:]):
            kept[-1] = header.delimiter.join(cells[width - 1 :])
            fault = (
                "It has more cells than the header. "
                f"Put quotes around any cell that holds {header.delimiter!r}."
            )
        elif len(cells) < needed:
            fault = (
                f"It has no cell for {records.quoted([names[needed - 1]])}. Put quotes around any "
                f"cell that holds a line break, or add {header.delimiter!r} for an empty cell."
            )
        fields = {} if fault else dict(zip(names, kept, strict=True))
        yield Record(fields, file, number, fault=fault, as_stored=(header.as_stored, kept))


def header_names(line: str, delimiter: str) -> list[str]:
    """Return the names that this one line would give the columns."""
    return _next_header(_Lines([line]), delimiter)[0].names


def looks_like_table(start: str) -> bool:
    """True if a text starts with a header, perhaps below a title, and rows that are as wide."""
    lines = [line for line in io.StringIO(start) if not _is_blank(line)]
    for delimiter in "\t,;|":
        is_below_title = True
        for at, line in enumerate(lines[:HEADER_ROWS]):
            names = header_names(line, delimiter)
            if len(_filled(names)) < 2 or line.startswith("|"):  # A Markdown table is text.
                continue
            is_sure = len(_USUAL_NAMES.intersection(names)) > 1
            is_prose = delimiter != "\t" and delimiter + " " in line
            may_be_header = is_sure or (is_below_title and not is_prose)
            if (is_sure and not at) or (
                may_be_header and _is_header_of(names, lines[at + 1 :], delimiter)
            ):
                return True
            is_below_title = False
    return False


class _Header(NamedTuple):
    names: list[str]
    as_stored: list[str]  # the names in their own letter case
    delimiter: str
    is_spaced: bool  # A space follows each delimiter.
    is_quoted: bool  # The names are quoted, so the file's writer quotes cells.


class _Row(NamedTuple):
    number: int  # of its first line
    cells: list[str]  # A blank line has none.
    literal: list[str] | None = None  # a TSV line's cells, with any quotes left in them


class _Lines:
    """Lines with lookahead. They are read only as they are needed, so a pipe is never waited on."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._rest, self._ahead = iter(lines), deque[str]()
        self.number = 1  # of the next line

    def ahead(self) -> Iterator[str]:
        yield from self._ahead
        for line in self._rest:
            self._ahead.append(line)
            yield line

    def take(self, count: int) -> None:
        self.number += count
        for _ in range(count):
            self._ahead.popleft()

    def parse(self, delimiter: str, is_spaced: bool) -> tuple[list[str], list[str]]:
        """Return the next row's cells and lines, by CSV's rules. It may raise csv.Error."""
        rows = csv.reader(
            self.ahead(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
        )
        return next(rows), list(islice(self._ahead, rows.line_num))


def _is_header_of(names: list[str], lines: list[str], delimiter: str) -> bool:
    """True if these are the names of the columns in the lines below them."""
    if not all(map(_COLUMN_NAME.fullmatch, _filled(names))):
        return False
    reader = csv.reader(lines, delimiter=delimiter, quotechar=None if delimiter == "\t" else '"')
    rows = list(islice(reader, HEADER_ROWS))
    n_fitting = sum(len(row) >= len(names) and not _filled(row[len(names) :]) for row in rows)
    if _USUAL_NAMES.intersection(names):
        return n_fitting > len(rows) / 2
    # In a list such as "Smith,John", the first line is like the rest. A header is not.
    n_phrases = sum(not all(map(str.isidentifier, _filled(row))) for row in rows)
    is_unlike = all(map(str.isidentifier, _filled(names))) and n_phrases > len(rows) / 2
    return n_fitting == len(rows) > 1 and (delimiter == "\t" or is_unlike)


def _next_header(lines: _Lines, delimiter: str) -> tuple[_Header, int]:
    """Return the next row as a header, and how many lines it spans."""
    line = next(lines.ahead())
    try:
        cells, spanned = lines.parse(delimiter, is_spaced=True)
    except csv.Error:
        cells, spanned = line.split(delimiter), [line]
    names = [field_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    is_spaced = delimiter != "\t" and line.count(delimiter + " ") >= max(1, len(names) - 1)
    is_quoted = any(name and f'"{name}"' in line.lower() for name in names)
    return _Header(names, cells[: len(names)], delimiter, is_spaced, is_quoted), len(spanned)


def _find_header(
    file: str, lines: _Lines, delimiters: str, columns: Columns, note: Callable[[str], object]
) -> _Header | None:
    """Take the lines up to and including the header. Return None if the file is empty."""
    known = {*records.INPUT_FIELDS, *records.OUTPUT_FIELDS, *columns.names}
    above: list[tuple[int, list[str]]] = []  # each row's line and cells
    follows_gap = False

    def header_follows() -> bool:
        """A title may be one of the known names too, such as "Conversations"."""
        line = next((it for it in lines.ahead() if not _is_blank(it)), "")
        return any(len(known.intersection(header_names(line, it))) > 1 for it in delimiters)

    while len(above) < HEADER_ROWS:
        number, line = lines.number, next(lines.ahead(), None)
        if line is None:
            break
        if line.startswith("```"):
            raise UsageError(f"{file}, line {number}, is a Markdown fence. Delete the fences.")
        if _is_blank(line) or line.strip('"').startswith("sep="):
            follows_gap = _is_blank(line)
            lines.take(1)
            continue
        tried = [_next_header(lines, delimiter) for delimiter in delimiters]
        found = next((it for it in tried if columns.has_input(it[0].names)), None)
        header, n_lines = found or max(tried, key=lambda it: len(it[0].names))
        lines.take(n_lines)
        # A row of data may hold a word such as "text" too, so one name is not enough for a header
        # below other rows, unless those look like a title.
        is_widest = all(len(_filled(cells)) < len(header.names) for _, cells in above)
        is_sure = len(known.intersection(header.names)) > 1
        if found and (is_sure or ((is_widest or follows_gap) and not header_follows())):
            with Record({}, file, number).named_in_errors():
                _require_usable(header.names, columns.for_fields(header.names))
            if above:
                note(f"In {file}, the header is on line {number}. The lines above it are skipped.")
            return header
        above.append((number, header.names))
        follows_gap = False
    if not above:
        return None
    number, names = max(above[:5], key=lambda row: min(len(_filled(row[1])), 2))
    try:
        columns.require_in(names)
    except UsageError as error:
        raise UsageError(f"{file}, line {number}, is taken as the header. {error}") from None
    raise UsageError(f"{file}, line {above[0][0]}, is not a header. Delete the lines above that.")


def _require_usable(names: list[str], columns: Columns) -> None:
    columns.require_in(names)
    read = (*records.INPUT_FIELDS, *records.OUTPUT_FIELDS, *records.CONTEXT_FIELDS)
    for name in (*read, *records.DETAIL_FIELDS, *columns.names):
        if names.count(name) > 1:
            raise UsageError(f"The header has two columns named {name:.40}. Rename one.")


def _cells_needed(names: list[str], columns: Columns) -> int:
    """A row may leave out only the cells that come after its input and output."""
    inputs = records.INPUT_FIELDS if columns.input is None else ()
    outputs = records.OUTPUT_FIELDS if columns.output is None else ()
    usual = (next((name for name in it if name in names), None) for it in (inputs, outputs))
    return 1 + max(names.index(name) for name in (*usual, *columns.names) if name is not None)


class _Rows:
    """The rows below a header, and what they have shown so far about the file's quotes."""

    def __init__(self, file: str, lines: _Lines, header: _Header, needed: int) -> None:
        self._file, self._lines, self._header = file, lines, header
        self._width, self._needed = len(header.names), needed
        self.may_be_literal = header.delimiter == "\t" and not header.is_quoted
        self.has_quoted_cells = header.is_quoted  # Some cell can only be a quoted one.
        self.has_literal_quotes = False  # Some quote can only be part of the text.
        # Some cell so far has a doubled quote or a line break, so a CSV library wrote the file.
        self._is_escaped = header.is_quoted

    def __iter__(self) -> Iterator[_Row]:
        while (line := next(self._lines.ahead(), None)) is not None:
            number, split = self._lines.number, self._split(line)
            cells, n_lines = self._with_quotes(split) if '"' in line else (split, 1)
            self._lines.take(n_lines)
            is_aligned = n_lines == 1 and len(split) == len(cells)
            is_blank = line.isspace() and len(cells) == 1
            yield (
                _Row(number, []) if is_blank else _Row(number, cells, split if is_aligned else None)
            )

    def _split(self, line: str) -> list[str]:
        cells = line.removesuffix("\n").split(self._header.delimiter)
        return [cell.lstrip(" ") for cell in cells] if self._header.is_spaced else cells

    def _with_quotes(self, split: list[str]) -> tuple[list[str], int]:
        """Return the cells of a row that holds a quote, and how many lines it spans."""
        place = f"{self._file}, line {self._lines.number}"
        try:
            cells, spanned = self._lines.parse(self._header.delimiter, self._header.is_spaced)
        except csv.Error as error:
            if not self.may_be_literal:
                raise UsageError(f"{place}, is not valid CSV ({error}). {_ESCAPE_IT}") from None
            cells, spanned = split, []
        if self.may_be_literal and self._is_literal(split, cells, len(spanned)):
            self.has_literal_quotes = True
            return split, 1
        if len(spanned) > 1 and self._could_be_rows(spanned, cells):
            if self.may_be_literal and self.has_literal_quotes:
                return split, 1
            if self.may_be_literal or not self._is_escaped:
                raise UsageError(
                    f"{place}, opens a quote that ends on line "
                    f"{self._lines.number + len(spanned) - 1}, but those lines look like rows. "
                    f"{_ESCAPE_IT} If they are one row, put quotes around the header's names."
                )
        needs_quotes = len(spanned) > 1 or len(cells) != len(split)
        self.has_quoted_cells |= needs_quotes or any(map(_has_escape, split))
        self._is_escaped |= len(spanned) > 1 or ('""' in spanned[0] and '"' in "".join(cells))
        return cells, len(spanned)

    def _is_literal(self, split: list[str], cells: list[str], n_lines: int) -> bool:
        """True if a line's quotes enclose no cell, or it fits the header only if they do not."""
        if cells == split:
            return True
        loses_cells = n_lines == 1 and len(cells) < self._width and not self.has_quoted_cells
        return len(split) == self._width and (loses_cells or bool(_filled(cells[self._width :])))

    def _could_be_rows(self, lines: list[str], cells: list[str]) -> bool:
        """True if two stray quotes may have made one cell of all the rows between them."""
        if self._width == 1:
            return (
                self.may_be_literal and not self._is_escaped and self._is_only_multiline_cell(lines)
            )
        if not any("\n" in cell and self._header.delimiter in cell for cell in cells):
            return False
        rows = [self._split(line) for line in lines if line.strip()]
        return len(rows[-1]) > 1 and sum(map(self._fits, rows)) > max(1, len(rows) / 2)

    def _fits(self, row: list[str]) -> bool:
        """True if these cells could be a row. A comma with a space after it suggests prose."""
        is_prose = self._header.delimiter != "\t" and any(it.startswith(" ") for it in row[1:])
        has_width = len(row) >= self._needed and not _filled(row[self._width :])
        return has_width and len(_filled(row)) > 1 and not is_prose

    def _is_only_multiline_cell(self, lines: list[str]) -> bool:
        """True if these lines have no doubled quote, and no other cell of several lines follows.

        In a table of one column every line could be a row, so only this shows the dialect.
        """
        if '""' in "".join(lines):
            return False
        following = islice(self._lines.ahead(), len(lines), len(lines) + SAMPLE_ROWS)
        with suppress(csv.Error):
            rows = csv.reader(following, delimiter="\t", strict=True)
            return not any("\n" in cell for row in rows for cell in row)
        return True


def _resolve_quotes(file: str, source: _Rows) -> Iterator[_Row]:
    """Decide, for a whole TSV file, whether a cell such as ``"Hello"`` keeps its quotes."""
    rows, before = iter(source), deque[_Row](maxlen=SAMPLE_ROWS)
    for first in rows:
        if _is_ambiguous(first):
            break
        before.append(first)
        yield first
    else:
        return
    after = [first, *islice(rows, SAMPLE_ROWS)]
    cells = [cell for row in chain(before, after) for cell in _filled(row.literal or [])]
    is_quoted = not source.has_literal_quotes and _is_quoted_by_rule(cells)
    if source.has_quoted_cells and not is_quoted and not source.has_literal_quotes:
        raise UsageError(
            f"{file}, line {first.number}, has quotes that may be part of the text, while other "
            f"cells are quoted as in CSV. {_ESCAPE_IT} If not, remove them."
        )
    for row in chain(after, rows):
        keeps_quotes = row.literal and not is_quoted and _is_ambiguous(row)
        yield row._replace(cells=row.literal or []) if keeps_quotes else row


def _is_ambiguous(row: _Row) -> bool:
    """True if the row has quoted cells, of which none needs its quotes."""
    literal = row.literal or row.cells
    return literal != row.cells and not any(map(_has_escape, literal))


def _is_quoted_by_rule(cells: list[str]) -> bool:
    """True if every text is quoted, or just those with the list separator, as Excel does it."""
    texts = [cell for cell in cells if not _NUMBER.fullmatch(cell) and not _has_escape(cell)]
    quoted = [bool(_QUOTED.fullmatch(cell)) for cell in texts]
    if quoted != ['"' in cell for cell in texts]:
        return False
    return all(quoted) or any(quoted == [mark in cell for cell in texts] for mark in ",;")


def _has_escape(cell: str) -> bool:
    return '""' in cell[1:-1] and bool(_QUOTED.fullmatch(cell))


def _is_blank(line: str) -> bool:
    return not line.strip(' \t\n",;')


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]
