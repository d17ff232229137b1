"""Three separate verdicts on a program that has llama2.c's command line."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

from harness.errors import UsageError
from harness.ports.invocations import Candidate, Verdict
from harness.ports.maths import check_maths
from harness.ports.program import split_command
from harness.ports.sampler import check_sampler
from harness.ports.tokenizer import check_tokenizer

DEFAULT_TIMEOUT = 60.0  # seconds for each run: enough for an interpreted port


def verdicts(command: str, timeout: float | None, keep: Path | None) -> Iterator[Verdict]:
    """The maths, the tokenizer and the sampler, each as soon as it is known."""
    timeout = DEFAULT_TIMEOUT if timeout is None else timeout
    if not 0 < timeout < math.inf:
        raise UsageError(f"The timeout is {timeout}, but must be a positive number of seconds.")
    candidate = Candidate(split_command(command), timeout, keep)
    maths = check_maths(candidate)
    yield maths
    if not maths.passed and maths.failures[0].result.trouble:
        for part in ("tokenizer", "sampler"):
            yield Verdict(part, notes=["The program must first run the simplest model."])
    else:
        yield check_tokenizer(candidate)
        yield check_sampler(candidate)
