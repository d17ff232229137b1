"""Running a contender's program, and timing it by when its tokens arrive."""

from __future__ import annotations

import math
import os
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from harness.bench.contracts import Timing
from harness.bench.results import without_folders
from harness.errors import BackendError
from harness.ports.program import (
    LINE_WIDTH,
    OUTPUT_LIMIT,
    cause_line,
)
from harness.system.machine import on_cores
from harness.system.processes import act_on_tree, describe_failure, sleep_while_open

LABEL_START = b"[t"
SEGMENTS = 8  # the parts of a text whose speeds are compared
# A segment is warm-up if it is this much slower than the end, and by more than a hiccup.
WARM_UP_RATIO, WARM_UP_SECONDS = 1.3, 0.01
FEWEST_TOKENS = 4  # that are waited for, however slow
# The start workload asks for more than one token, so that a program prepares to decode too.
START_PROMPT, START_TOKENS = "Once upon a time", 4


class Program(NamedTuple):
    words: Sequence[str]
    environment: Mapping[str, str]
    folder: Path
    cores: int | None  # how many it may run on, if that is limited


class Arrival(NamedTuple):
    """The number of tokens that had been printed, at some seconds after the launch."""

    tokens: int
    seconds: float


class ProgramOutput(NamedTuple):
    stdout: str
    stderr: str
    arrivals: list[Arrival]
    stopped: bool  # we killed it


def watch(
    program: Program, marks: Sequence[int], most: int | None = None, time_limit: float | None = None
) -> ProgramOutput:
    """Run a program. Arrivals are exact near the token counts in ``marks``.

    It is stopped after ``most`` tokens, or ``time_limit`` seconds after its first.
    """
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors:
        began = time.perf_counter()
        with on_cores(program.cores):
            process = subprocess.Popen(
                program.words,
                cwd=program.folder,
                env=program.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
        with process:
            assert process.stdout
            output, arrivals, stopped = bytearray(), [], True
            try:
                for arrival in _read(process.stdout.fileno(), output, marks, began):
                    arrivals.append(arrival)
                    late = arrival.seconds - arrivals[0].seconds > (time_limit or math.inf)
                    enough = arrival.tokens >= (most or math.inf)
                    if (
                        enough or (late and arrival.tokens >= FEWEST_TOKENS)
                    ) and _ends_on_whole_label(output):
                        break
                else:
                    stopped = False
            finally:
                if stopped:
                    act_on_tree(process.pid, "kill")
        errors.seek(0)
        stdout, stderr = output.decode(errors="replace"), errors.read(OUTPUT_LIMIT)
    if not stopped:
        require_success(process.returncode, stderr or stdout)
    return ProgramOutput(stdout, stderr, arrivals, stopped)


def time_start(words: Sequence[str], folder: Path | None = None) -> Timing:
    """Run a program that echoes START_PROMPT and continues it. Time it until its first new text."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as errors:
        began, output, seconds = time.perf_counter(), b"", None
        with subprocess.Popen(
            words, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as process:
            assert process.stdout
            while chunk := os.read(process.stdout.fileno(), 1 << 16):
                output = (output + chunk)[-OUTPUT_LIMIT:]
                if seconds is None and output.partition(START_PROMPT.encode())[2]:
                    seconds = time.perf_counter() - began
        errors.seek(0)
        stderr = errors.read(OUTPUT_LIMIT)
    require_success(process.returncode, stderr)
    if seconds is None:
        raise failure("printed nothing after its prompt", stderr)
    return Timing(1, seconds, own_clock=False)


def failure(what: str, output: str) -> BackendError:
    """Return an error that says what the program did, with its own line that says why."""
    said = without_folders(cause_line(output))[:LINE_WIDTH]
    return BackendError(f"The program {what}" + (f": {said}" if said else "."))


def require_success(status: int, stderr: str) -> None:
    if status:
        raise failure(describe_failure(status), stderr)


def marks_between(first: int, last: int) -> list[int]:
    return [first + (last - first) * part // SEGMENTS for part in range(SEGMENTS + 1)]


def end_of_warm_up(arrivals: Sequence[Arrival]) -> Arrival:
    """Find where warm-up ends. Later tokens cost more, so slow early ones are the runtime's.

    The last quarter sets the pace, and is always timed.
    """
    marks = marks_between(arrivals[0].tokens, arrivals[-1].tokens)[: SEGMENTS * 3 // 4 + 1]
    ends = [next(each for each in arrivals if each.tokens >= mark) for mark in marks]
    ends, last = list(dict.fromkeys(end for end in ends if end != arrivals[-1])), arrivals[-1]
    pace = (last.seconds - ends[-1].seconds) / (last.tokens - ends[-1].tokens)
    for start, end in pairwise(ends):
        due = pace * (end.tokens - start.tokens)
        if end.seconds - start.seconds < max(due * WARM_UP_RATIO, due + WARM_UP_SECONDS):
            return start
    return ends[-1]


def _ends_on_whole_label(output: bytearray) -> bool:
    return output.rfind(b"]") > output.rfind(LABEL_START)


def _read(pipe: int, output: bytearray, marks: Sequence[int], began: float) -> Iterator[Arrival]:
    """Yield arrivals. Waking for each token would take a core, so it sleeps between the marks."""
    recent, tokens = deque[Arrival](maxlen=4), 0  # older ones may be from a slow start
    while chunk := os.read(pipe, 1 << 16):
        now = time.perf_counter() - began
        unread = max(0, len(output) - len(LABEL_START) + 1)  # a label may span two chunks
        output += chunk
        if len(output) > OUTPUT_LIMIT + 16 * marks[-1]:
            raise failure("printed far more than its tokens", "")
        if new := output.count(LABEL_START, unread):
            tokens += new
            recent.append(Arrival(tokens, now))
            yield recent[-1]
            sleep_while_open(pipe, _sleep_seconds(recent, marks))


def _sleep_seconds(arrivals: Sequence[Arrival], marks: Sequence[int]) -> float:
    """Return the time to a third of the way to the next mark, at the speed just seen.

    It is never longer than that speed was seen for, so a slow start cannot carry us past a mark.
    """
    first, last = arrivals[0], arrivals[-1]
    ahead = min((mark - last.tokens for mark in marks if mark > last.tokens), default=0)
    seen = last.tokens - first.tokens
    return (last.seconds - first.seconds) * min(1, (ahead - 1) / 3 / seen) if seen and ahead else 0
