"""Reading the rows of a ``--prompts`` file, as they arrive."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from harness.cli.options import MAX_PROMPT_BYTES, decoded, file_name
from harness.errors import UsageError
from harness.system.pipes import readable

HOW_TO_WRITE = 'Write one object on each line, such as {"prompt": "..."}.'
CHUNK_BYTES = 1 << 16
_SPACE = re.compile(r"[ \t\r\n]*")


class FileRow(NamedTuple):
    number: int
    value: Any
    problem: str | None = None  # why it has no value
    unit: str = "Line"  # what the number counts


def read_rows(file: BinaryIO, may_wait: Callable[[], bool]) -> Iterator[FileRow | None]:
    """Each row, and None whenever the next has not arrived and ``may_wait`` says no."""
    chunks, name = _chunks(file, may_wait), file_name(file)
    head = _head(chunks)
    if b"\0" in head[:4] or head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UsageError(f"{name} is not UTF-8 text; it may be UTF-16. Save it as UTF-8.")
    first = head.removeprefix(b"\xef\xbb\xbf").lstrip().partition(b"\n")[0].rstrip()
    if _starts_document(first):
        yield from _document(head + file.read(max(0, MAX_PROMPT_BYTES + 1 - len(head))), name)
        return
    if first and file.seekable() and not re.search(rb"^(\xef\xbb\xbf)?[ \t]*[{[]", head, re.M):
        raise UsageError(f"{name} is not JSON. {HOW_TO_WRITE}")
    number = 0
    for line in _lines(chain([head], chunks)):
        if line is None:
            yield None
        elif row := _row(number := number + 1, line):
            yield row


def _head(chunks: Iterator[bytes | None]) -> bytes:
    """The first line that is not blank, and whatever else came with it."""
    head = bytearray()
    for chunk in filter(None, chunks):  # nothing is in progress yet, so this waits
        head += chunk
        if (b"\n" in chunk and b"\n" in head.lstrip()) or len(head) > MAX_PROMPT_BYTES:
            break
    return bytes(head)


def _chunks(file: BinaryIO, may_wait: Callable[[], bool]) -> Iterator[bytes | None]:
    read = partial(getattr(file, "read1", file.read), CHUNK_BYTES)  # read1 takes what is there
    while True:
        if not (may_wait() or _has_input(file)):
            yield None
        elif chunk := read():
            yield chunk
        else:
            return


def _has_input(file: BinaryIO) -> bool:
    try:
        return bool(readable([file.fileno()]))
    except (OSError, ValueError):  # it is in memory
        return True


def _lines(chunks: Iterator[bytes | None]) -> Iterator[bytes | None]:
    """Of a line that is too long, only enough is kept to show that."""
    line = bytearray()
    for chunk in chunks:
        if chunk is None:
            yield None
            continue
        for index, part in enumerate(chunk.split(b"\n")):
            if index:
                yield bytes(line)
                line.clear()
            if len(line) <= MAX_PROMPT_BYTES:
                line += part
    yield bytes(line)


def _row(number: int, line: bytes) -> FileRow | None:
    if len(line) > MAX_PROMPT_BYTES:
        return FileRow(number, None, f"The line is over {MAX_PROMPT_BYTES >> 20} MiB. Shorten it.")
    try:
        if not (text := line.decode("utf-8-sig").strip()):
            return None
        value = json.loads(text)
    except UnicodeDecodeError:
        return FileRow(number, None, "The line is not UTF-8 text. Save the file as UTF-8.")
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):  # which would call every line the first
            cause = f"{error.msg}: column {error.pos + 1}"
        return FileRow(number, None, f"The line is not JSON ({cause}). {HOW_TO_WRITE}")
    problem = f"The line is not a JSON object. {HOW_TO_WRITE}"
    return FileRow(number, value, None if isinstance(value, dict) else problem)


def _starts_document(line: bytes) -> bool:
    """Whether a first line starts an array of rows, or JSON that is spread over lines."""
    if not line.startswith(b"["):
        return line == b"{"
    with suppress(ValueError, RecursionError):
        items = json.loads(line)
        return any(isinstance(it, dict) and it.keys() & {"prompt", "messages"} for it in items)
    return True


def _document(data: bytes, name: str) -> Iterator[FileRow]:
    """The items of arrays, and any objects between them."""
    if len(data) > MAX_PROMPT_BYTES:
        raise UsageError(f"{name} is over {MAX_PROMPT_BYTES >> 20} MiB. {HOW_TO_WRITE}")
    text, items, at = decoded(data, name).rstrip(), [], 0
    try:
        while at < len(text):
            space = _SPACE.match(text, at)
            value, at = json.JSONDecoder().raw_decode(text, space.end() if space else at)
            items += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON ({error}). Correct it.") from None
    if items and not any(isinstance(item, dict) for item in items):
        raise UsageError(f"{name} holds no JSON objects. {HOW_TO_WRITE}")
    for number, item in enumerate(items, 1):
        yield FileRow(number, item, unit="Item")
