"""A peer's command line. No shell runs it, and no message about it holds a folder's name."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness.bench.results import without_folders
from harness.errors import BackendError, UsageError
from harness.ports.program import split_command


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Command:
        program, *arguments = split_command(text)
        found = shutil.which(os.path.expanduser(program))  # noqa: PTH111 - Path would drop "./"
        if found is None:
            raise UsageError(
                f"Cannot run {program!r}. Give the path of an executable, such as './run'. "
                "No shell is used, so set variables with 'env NAME=VALUE ./run'."
            )
        return cls((str(Path(found).absolute()), *arguments))

    def mentions(self, pattern: str) -> bool:
        """Whether the file name in any word starts with this regular expression."""
        return any(re.match(pattern, Path(word).name) for word in self.words)

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run it in our process group, so that it ends when the benchmark's worker is killed."""
        return subprocess.run(
            [*self.words, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )


def failure(what: str, output: str) -> BackendError:
    """``what`` went wrong, with the program's last line, or the assertion above a backtrace."""
    lines = output.strip().split("\n")
    telling = next((line for line in lines if "assert" in line.lower()), lines[-1])
    last_line = without_folders(telling)[:200]
    return BackendError(f"The program {what}" + (f": {last_line}" if last_line else "."))


def require_success(status: int, stderr: str) -> None:
    if status:
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise failure(ending, stderr)
