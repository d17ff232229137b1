"""A peer's command line. No shell runs it, and no message about it holds a folder's name."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass

from harness.bench.publishing import without_folders
from harness.errors import BackendError
from harness.ports.crashes import LINE_WIDTH, cause_line
from harness.ports.program import find_program, mentions, split_command
from harness.system.processes import describe_failure


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Command:
        program, *arguments = split_command(text)
        return cls((find_program(program), *arguments))

    def mentions(self, pattern: str) -> bool:
        return mentions(self.words, pattern)

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run it in our process group, so that it ends when the benchmark's worker is killed."""
        return subprocess.run(
            [*self.words, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )


def failure(what: str, output: str) -> BackendError:
    """``what`` went wrong, with the line of the program's that says why."""
    said = without_folders(cause_line(output))[:LINE_WIDTH]
    return BackendError(f"The program {what}" + (f": {said}" if said else "."))


def require_success(status: int, stderr: str) -> None:
    if status:
        raise failure(describe_failure(status), stderr)
