"""Taking the names of folders out of what may be published."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

ABSOLUTE_FOLDERS = re.compile(r"(?<![\w.~/])/(?:[^/\s:'\"]+/)+")
FOLDERS = re.compile(ABSOLUTE_FOLDERS.pattern + r"|/(?:[^/\s:'\"]+/){3,}")
DRIVE_FOLDERS = re.compile(r"(?:(?<!\w)[A-Za-z]:(?!//)|\\(?=\\\w))[\\/]+(?:[^\\/:'\"\n]+[\\/]+)*")


def without_folders(text: str) -> str:
    """Results are published, and an error message may quote an absolute path."""
    return FOLDERS.sub("", DRIVE_FOLDERS.sub("", text))


def shareable_word(word: str) -> str:
    """The same for one argument, in which a folder's name may hold spaces."""
    word = DRIVE_FOLDERS.sub("", word)
    start, path = re.split(r"(?:^|(?<==)|(?<=^-\w))(?=/)|$", word, maxsplit=1)
    return ABSOLUTE_FOLDERS.sub("", start) + ":".join(Path(each).name for each in path.split(":"))


def shareable(command: Iterable[str]) -> str:
    """A command without its absolute paths. Braces need no quotes, as no shell reads it."""
    words = map(shareable_word, command)
    return " ".join(w if re.fullmatch(r"[\w{}=./:,+@%-]+", w) else shlex.quote(w) for w in words)
