"""Running cases in another process, so that a backend that dies or hangs fails one case only."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import ExitStack

from harness.conformance.suite import Outcome, resolve, run_case
from harness.system.worker import Failure, Worker

CASE_SECONDS = 300.0  # a case may have to compile the backend's kernels first


def isolated_outcomes(backend_name: str, cases: Iterable[str]) -> Generator[Outcome, None, None]:
    """Each case's outcome on an installed backend. After a crash a new process takes the rest."""
    with ExitStack() as stack:
        worker = None
        for case in cases:
            if worker is None or not worker.alive:
                worker = stack.enter_context(Worker())
            try:
                yield worker.call(CASE_SECONDS, _run, backend_name, case)
            except Failure as failure:
                yield Outcome(case, str(failure), crashed=True)


def _run(backend_name: str, case: str) -> Outcome:
    return run_case(resolve(backend_name), case)
