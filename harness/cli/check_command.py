"""The report of ``harness check --command``."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import click

from harness.ports.check import verdicts
from harness.ports.invocations import Verdict
from harness.text.escapes import for_terminal

LAST_LINES, LINE_WIDTH = 3, 200  # how much of a crashed program's output is quoted


def check_command(command: str, timeout: float | None, keep: Path | None) -> bool:
    """Print a verdict on each part of the program, and return whether all of them passed."""
    passed = True
    for verdict in verdicts(command, timeout, keep):
        for line in _report(verdict):
            click.echo(for_terminal(line))
        passed &= verdict.ok
    return passed


def _report(verdict: Verdict) -> Iterator[str]:
    total = len(verdict.passed) + len(verdict.failures)
    if verdict.failures:
        yield f"{verdict.part}: FAILED ({len(verdict.failures)} of {total} cases)"
    else:
        yield f"{verdict.part}: " + (f"passed ({total} cases)" if total else "not checked")
    for failure in verdict.failures:
        yield f"  {failure.case}: {failure.problem}"
        if failure.cause:
            yield f"    likely cause: {failure.cause}"
        else:
            output = failure.result.stderr.strip() or failure.result.stdout.strip()
            for line in output.splitlines()[-LAST_LINES:]:
                yield f"    it said: {line[:LINE_WIDTH]}"
        yield f"    reproduce: {failure.command}"
    for note in verdict.notes:
        yield f"  {note}"
