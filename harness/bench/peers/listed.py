"""A port from a ports file: a peer that is refereed before it is timed."""

from __future__ import annotations

import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from harness.bench.peers.llama2c import Llama2cProgram
from harness.bench.publishing import shareable, without_folders
from harness.bench.results import Contender, PartVerdict
from harness.errors import UsageError
from harness.ports.check import candidate_for, verdicts
from harness.ports.crashes import LINE_WIDTH, cause_line
from harness.ports.invocations import Failure, Verdict
from harness.ports.listing import Port


class ListedPort(Llama2cProgram):
    def __init__(self, port: Port) -> None:
        super().__init__(port.name, port.template)
        self.language, self.confined = port.language, True

    def unavailable(self) -> str | None:
        try:
            self.template.program()
        except UsageError as error:
            return str(error)
        return None

    def version(self) -> str | None:
        """Its commit, if its folder is the top of a checkout."""
        if (self.template.folder / ".git").exists():
            command = ["git", "-C", str(self.template.folder), "rev-parse", "--short", "HEAD"]
            with suppress(OSError, subprocess.SubprocessError):
                done = subprocess.run(command, capture_output=True, text=True, timeout=10)
                return done.stdout.strip() if done.returncode == 0 else None
        return None

    def description(self) -> Contender:
        return Contender(language=self.language, command=shareable(self.template.words))

    def referee(self, timeout: float) -> dict[str, PartVerdict]:
        with tempfile.TemporaryDirectory(prefix="harness-check-") as discarded:
            candidate = candidate_for(self.template, timeout, Path(discarded))
            self.layout = candidate.layout
            return {verdict.part: _summary(verdict) for verdict in verdicts(candidate)}


def _summary(verdict: Verdict) -> PartVerdict:
    faults = {failure.case: _fault(failure) for failure in verdict.failures}
    return {"passed": len(verdict.passed), "faults": faults, "not_offered": [*verdict.not_offered]}


def _fault(failure: Failure) -> str:
    if failure.cause:
        return f"{failure.problem}. Likely cause: {failure.cause}"
    said = without_folders(cause_line(failure.result.last_words))[:LINE_WIDTH]
    return failure.problem + f": {said}" * bool(said)
