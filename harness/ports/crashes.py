"""Finding the cause of a crash in what a program printed.

Python ends with it. Go, Java, Rust and Node follow it with a long stack trace.
"""

from __future__ import annotations

import re

EDGE_LINES, CONTEXT_LINES, LINE_WIDTH = 3, 4, 200
# The surest first. Indented lines are stack frames or quoted source.
_CAUSES = [
    re.compile(rf"(?i)^(?!\s).*(?:{words})") for words in ("assert|panic|exception", "error|fatal")
]


def excerpt(output: str) -> list[str]:
    """The first and last lines, and the cause with the lines that say where it arose."""
    lines = _lines(output)
    numbers = range(len(lines))
    wanted = {*numbers[:EDGE_LINES], *numbers[-EDGE_LINES:]}
    if (cause := _cause(lines)) is not None:
        wanted.update(numbers[cause : cause + CONTEXT_LINES])
    shown = []
    for number in sorted(wanted):
        if number and number - 1 not in wanted:
            shown.append("...")
        shown.append(lines[number].strip()[:LINE_WIDTH])
    return shown


def cause_line(output: str) -> str:
    """The one line that says most."""
    lines = _lines(output)
    if (cause := _cause(lines)) is None:
        return "".join(lines[-1:]).strip()
    return " ".join(lines[cause : cause + 1 + lines[cause].endswith(":")])  # Rust's takes two


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.splitlines() if line.strip()]


def _cause(lines: list[str]) -> int | None:
    found = (n for pattern in _CAUSES for n, line in enumerate(lines) if pattern.match(line))
    return next(found, None)
