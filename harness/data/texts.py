"""Reading a file as one text for each row: a table's column, or the lines of plain text."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.data.readers import DataFile, ignore
from harness.data.records import Columns, Record, as_text, checked_text, named_fields, quoted
from harness.errors import UsageError

TEXT_FIELDS = ("text", "prompt", "instruction")  # in order of preference


@dataclass(frozen=True)
class _TextColumn(Columns):
    def has_input(self, names: Collection[str]) -> bool:
        return any(name in names for name in self.names or TEXT_FIELDS)

    def require_in(self, names: Collection[str]) -> None:
        if self.input is not None:
            super().require_in(names)
        elif not self.has_input(names):
            raise UsageError(
                f"Its fields ({quoted(names)}) include none of {quoted(TEXT_FIELDS)}. "
                "Name the one that holds the text with --input-column."
            )


def text_file(path: Path, column: str | None, encoding: str) -> DataFile:
    return DataFile(path, encoding, _TextColumn(column), keeps_every_row=True)


def read_texts(file: DataFile) -> Iterator[tuple[Record, str]]:
    """Yield every row and its text. None is skipped: an empty cell or line is an empty text."""
    if file.kind == "text":
        for number, line in enumerate(file.checked_lines(file.line_pieces(ignore)), 1):
            yield Record({}, file.name, number), line.removesuffix("\n")
        return
    for record in file.records():
        with record.named_in_errors():
            if record.fault:
                raise UsageError(record.fault)
            fields = named_fields(record)
            file.columns.require_in(fields)
            name = next(it for it in file.columns.names or TEXT_FIELDS if it in fields)
            text = checked_text(as_text(fields[name], name))
        yield record, text
