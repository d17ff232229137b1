"""The finished rows of a job, kept beside its output until that has been written.

A journal is JSON Lines. Its first line says how the rows were made, and each later line is one row
with its results. Lines are only appended, so a crash can damage only the end, which is cut off.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from harness.data.writers import TableRow, json_line
from harness.errors import UsageError
from harness.files.atomic import LOCK_SUFFIX
from harness.system.files import locked

FORMAT, VERSION = "llama-harness journal", 1
SUFFIX = ".unfinished"


@contextmanager
def open_journal(out: Path, recipe: Mapping[str, str], seed: int) -> Iterator[Journal]:
    """Continue or start the journal of ``out``. It is removed once the block ends without an error.

    ``recipe`` holds everything but the input that decides the results. ``seed`` is for a new job.
    """
    path = out.with_name(out.name + SUFFIX)
    with ExitStack() as stack:
        file = stack.enter_context(path.open("a+b"))
        if stack.enter_context(locked(path, path.with_name(path.name + LOCK_SUFFIX))) is False:
            raise UsageError(f"Another job is writing {out}. Wait for it, or give another --out.")
        journal, is_finished = Journal(path, file, recipe, seed), False
        try:
            yield journal
            is_finished = True
        finally:
            if is_finished or not journal.has_answers:
                file.close()  # Windows cannot remove an open file.
                path.unlink(missing_ok=True)


class Journal:
    def __init__(self, path: Path, file: BinaryIO, recipe: Mapping[str, str], seed: int) -> None:
        self.path, self._file = path, file
        self.seed = seed  # of the first row
        self.n_rows = self.n_failed = 0
        file.seek(0)
        header = self._header(file.readline())
        end = file.tell()
        for row in _rows(file):
            self._count(row)
            end = file.tell()
        if not self.has_answers:  # Nothing is lost by starting again, perhaps with other settings.
            self.n_rows = self.n_failed = 0
            file.truncate(0)
            self._write({"format": FORMAT, "version": VERSION, "seed": seed, "recipe": recipe})
            return
        for name in {**recipe, **header["recipe"]}:
            if recipe.get(name) != header["recipe"].get(name):
                raise self.mismatch(f"were made with another {name}")
        self.seed = header["seed"]
        file.truncate(end)

    @property
    def has_answers(self) -> bool:
        return self.n_rows > self.n_failed

    def append(self, row: TableRow) -> None:
        self._write(row._asdict())
        self._count(row)

    def rows(self) -> Iterator[TableRow]:
        with self.path.open("rb") as file:
            yield from _rows(islice(file, 1, None))

    def mismatch(self, cause: str) -> UsageError:
        return UsageError(
            f"The {self.n_rows:,} finished rows in {self.path} {cause}. "
            "Run the job as it was to go on, or delete that file to start again."
        )

    def _header(self, line: bytes) -> dict[str, Any]:
        if not line:
            return {}
        try:
            header: dict[str, Any] = json.loads(line)
            is_ours = header["format"] == FORMAT
            if is_ours and header["version"] > VERSION:
                raise UsageError(f"{self.path} was written by a later llama-harness. Upgrade it.")
            is_ours &= isinstance(header["recipe"], dict) and isinstance(header["seed"], int)
        except (ValueError, TypeError, KeyError, RecursionError):
            is_ours = False
        if not is_ours:
            raise UsageError(f"{self.path} is damaged, or is not a job's. Move it or delete it.")
        return header

    def _count(self, row: TableRow) -> None:
        self.n_rows += 1
        self.n_failed += "error" in row.added

    def _write(self, value: object) -> None:
        self._file.write(json_line(value))
        self._file.flush()


def _rows(lines: Iterator[bytes]) -> Iterator[TableRow]:
    """Yield the rows before the first line that is not whole."""
    for line in lines:
        try:
            row = TableRow(**json.loads(line))
        except (ValueError, TypeError, RecursionError):
            return
        if not line.endswith(b"\n"):
            return
        yield row
