"""Timing a program by when its tokens arrive on stdout."""

from __future__ import annotations

import os
import select
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harness.bench.peers.command import failure, require_success
from harness.ports.program import OUTPUT_LIMIT

LABEL_START = b"[t"


class Arrival(NamedTuple):
    """How many tokens had been printed at one moment."""

    tokens: int
    seconds: float


class Watched(NamedTuple):
    stdout: str
    stderr: str
    arrivals: list[Arrival]


def watch(words: Sequence[str], environment: Mapping[str, str], marks: Sequence[int]) -> Watched:
    """Run a program to its end. Arrivals are exact near the token counts in ``marks``."""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, env=environment
        ) as process:
            assert process.stdout
            try:
                stdout, arrivals = _read(process.stdout.fileno(), marks)
            except BaseException:
                process.kill()
                raise
        errors.seek(0)
        stderr = errors.read(OUTPUT_LIMIT)
    require_success(process.returncode, stderr or stdout)
    return Watched(stdout, stderr, arrivals)


def _read(pipe: int, marks: Sequence[int]) -> tuple[str, list[Arrival]]:
    """Waking for every token would take a core from the program, so sleep between the marks."""
    closing = select.poll()
    closing.register(pipe, select.POLLHUP)
    output = bytearray()
    arrivals: list[Arrival] = []
    tokens = 0
    while chunk := os.read(pipe, 1 << 16):
        now = time.perf_counter()
        unread = max(0, len(output) - len(LABEL_START) + 1)  # a label may span two chunks
        output += chunk
        if len(output) > OUTPUT_LIMIT + 16 * marks[-1]:
            raise failure("printed far more than its tokens", "")
        if new := output.count(LABEL_START, unread):
            tokens += new
            arrivals.append(Arrival(tokens, now))
            closing.poll(int(1000 * _nap(arrivals, marks)))
    return output.decode(errors="replace"), arrivals


def _nap(arrivals: Sequence[Arrival], marks: Sequence[int]) -> float:
    """Seconds to sleep: a third of the way to the next mark, at the speed seen so far.

    It is never longer than that speed was seen for, so a slow start cannot carry us past a mark.
    """
    first, last = arrivals[0], arrivals[-1]
    ahead = min((mark - last.tokens for mark in marks if mark > last.tokens), default=0)
    seen = last.tokens - first.tokens
    return (last.seconds - first.seconds) * min(1, (ahead - 1) / 3 / seen) if seen and ahead else 0
