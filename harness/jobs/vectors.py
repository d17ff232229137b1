"""Embedding each row of a file, and writing the vectors as a NumPy array."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from stat import S_ISREG

from numpy.lib.format import write_array_header_1_0

from harness.data.readers import DataFile, ignore
from harness.data.texts import read_texts, text_file
from harness.errors import TextTooLong, UsageError
from harness.files.atomic import atomic_write
from harness.files.paths import expand_user
from harness.jobs import Progress, no_rows, require_destination, require_unchanged, revision
from harness.model import Model
from harness.sources.model_files import PathLike

# A batch ends at either limit. Long texts make it shorter, which keeps the progress moving.
BATCH_TEXTS, BATCH_CHARACTERS = 2048, 1 << 17


def embed_file(
    model: Model,
    file: PathLike,
    out: PathLike,
    *,
    input_column: str | None = None,
    encoding: str = "utf-8",
    truncate: bool = False,
    prompt: str | None = None,
    prompt_name: str | None = None,
    force: bool = False,
    on_note: Callable[[str], object] = ignore,
    on_progress: Progress = ignore,
) -> tuple[int, int]:
    """Embed each row of a file, write the vectors to a ``.npy`` file, and return their shape.

    Row i of the array belongs to row i of the input. Every row is checked before any is embedded.
    ``truncate``, ``prompt`` and ``prompt_name`` are as in ``Model.embed``.

    Args:
        file: A file of records, or plain text with one text on each line.
        input_column: The field that holds the text. The default is ``text``, ``prompt`` or
            ``instruction``.
        force: Replace ``out`` if it exists.
        on_note: It is called with each notice, such as that some rows are empty.
        on_progress: It is called with the number of rows done, and the total.
    """
    source, out = text_file(expand_user(file), input_column, encoding), expand_user(out)
    require_files(source, out, force)
    dim, before = model.embed([], truncate, prompt, prompt_name).shape[1], revision(source)

    def texts() -> Iterator[str]:
        return (text for _, text in read_texts(source))

    total = _count(replace(source, note=on_note))
    if not truncate:
        try:
            model.require_embeddable(texts(), prompt, prompt_name)
        except TextTooLong as error:
            [(record, _)] = islice(read_texts(source), error.index, error.index + 1)
            raise UsageError(
                f"{record.place}: The text of row {error.index + 1:,} is longer than this model's "
                f"limit of {error.limit:,} tokens. Split it, or add --truncate to use its start."
            ) from None

    with atomic_write(out) as array:
        header = {"descr": "<f4", "fortran_order": False, "shape": (total, dim)}
        write_array_header_1_0(array, header)
        on_progress(n_done := 0, total)
        for batch in _batches(texts()):
            array.write(model.embed(batch, truncate, prompt, prompt_name).astype("<f4").tobytes())
            n_done += len(batch)
            on_progress(n_done, total)
        require_unchanged(source, before)
        require_destination(out, source, force)
    return total, dim


def require_files(source: DataFile, out: Path, force: bool) -> None:
    if not S_ISREG(source.stat().st_mode):
        raise UsageError(f"{source.name} is not a regular file. Save the texts in one.")
    if out.suffix.lower() != ".npy":
        raise UsageError(f"{out} would be a NumPy array. End its name in .npy.")
    require_destination(out, source, force)


def _count(source: DataFile) -> int:
    total = n_empty = 0
    for record, text in read_texts(source):
        total += 1
        if not text.strip():
            n_empty += 1
            if n_empty == 1:
                first_empty = record.place
    if not total:
        raise no_rows(source)
    if total == n_empty:
        raise UsageError(
            f"Every text in {source.name} is empty. Check the file, and any --input-column."
        )
    if n_empty:
        source.note(
            f"Rows with no text ({n_empty:,}, from {first_empty}) get the vector of an empty text, "
            "so that the others keep their places."
        )
    return total


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, length = list[str](), 0
    for text in texts:
        batch.append(text)
        length += len(text)
        if len(batch) == BATCH_TEXTS or length >= BATCH_CHARACTERS:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch
