"""The standard streams, the signals that ask a command to end, and the syntax of commands."""

from __future__ import annotations

import io
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterable

if sys.platform == "win32":
    KILL_SIGNALS, END_OF_INPUT = [signal.SIGTERM, signal.SIGBREAK], "Ctrl-Z and Enter"
    PROGRAM_SUFFIXES = ["", ".exe"]
else:
    KILL_SIGNALS, END_OF_INPUT = [signal.SIGTERM, signal.SIGHUP], "Ctrl-D"
    PROGRAM_SUFFIXES = [""]


def write_utf8() -> None:
    """Whatever the locale, and with line ends as they are."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")


def split_words(command: str) -> list[str]:
    """As a shell would, with nothing expanded. On Windows a path may hold \\ and '."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape, lexer.quotes = "", '"'
    return list(lexer)


def join_words(words: Iterable[str]) -> str:
    """Quoted for this system's shell."""
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(words)
