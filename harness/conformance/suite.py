"""Running the cases on a backend, and reading the likely cause from those that fail."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import plugins
from harness.conformance.cases import CASES, QUICK
from harness.conformance.causes import Cause
from harness.conformance.tolerances import LIMITS
from harness.conformance.trial import Mismatch, Trial
from harness.contracts import Backend
from harness.errors import BackendError


@dataclass(frozen=True)
class Outcome:
    case: str
    failure: str | None = None
    crashed: bool = False


@dataclass(frozen=True)
class Report:
    """As text: a line for each failure, then the likely causes."""

    outcomes: Sequence[Outcome]

    @property
    def failures(self) -> dict[str, str]:
        return {each.case: each.failure for each in self.outcomes if each.failure is not None}

    @property
    def passed(self) -> bool:
        return not self.failures

    def causes(self) -> list[Cause]:
        """The suspects of those failures that no simpler case's failure explains."""
        failed = self.failures.keys()
        if all(outcome.crashed for outcome in self.outcomes):
            return [Cause.ERROR]
        if "plain" in failed:
            return [Cause.EVERYTHING if "no_rotation" in failed else Cause.ROPE]
        unexplained = [CASES[name] for name in failed if failed.isdisjoint(CASES[name].builds_on)]
        return list(dict.fromkeys(case.suspect for case in unexplained))

    def __str__(self) -> str:
        lines = [f"FAILED {case}: {failure}" for case, failure in self.failures.items()]
        lines.append(f"{len(self.outcomes) - len(lines)} of {len(self.outcomes)} cases passed.")
        return "\n".join(lines + [f"Likely cause: {cause.value}" for cause in self.causes()])


def check_backend(backend: Backend | str, *, quick: bool = False) -> Report:
    """Run every case, or a quick few, in this process. A name stands for an installed backend."""
    chosen = resolve(backend)
    return Report([run_case(chosen, name) for name in (QUICK if quick else CASES)])


def make_test(backend: Backend | str) -> Callable[[str], None]:
    """A pytest function with one parameter for each case: ``test_mine = make_test("mine")``."""
    import pytest

    @pytest.mark.parametrize("case", list(CASES))
    def test(case: str) -> None:
        try:  # any other exception is left to pytest, which shows its traceback
            with Trial(resolve(backend)) as trial:
                CASES[case].run(trial)
        except Mismatch as mismatch:
            raise pytest.fail.Exception(f"{case}: {mismatch}", pytrace=False) from None

    return test


def resolve(backend: Backend | str) -> Backend:
    chosen = plugins.installed().backend(backend) if isinstance(backend, str) else backend
    if chosen.precision not in LIMITS:
        raise BackendError(
            f"The backend {chosen.name} gives its precision as {chosen.precision!r}. "
            f"It must be {' or '.join(map(repr, LIMITS))}."
        )
    return chosen


def run_case(backend: Backend, name: str) -> Outcome:
    try:
        with Trial(backend) as trial:
            CASES[name].run(trial)
    except Mismatch as mismatch:
        return Outcome(name, str(mismatch))
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        return Outcome(name, f"{type(error).__name__} at {where}: {error}", crashed=True)
    return Outcome(name)
