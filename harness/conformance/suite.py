"""Runs the cases on a backend, and works out the likely causes of those that fail."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import plugins
from harness.conformance.cases import CASES, QUICK, Case
from harness.conformance.context import CaseContext, Cause, Mismatch, NotOffered
from harness.conformance.tolerances import LIMITS
from harness.conformance.training_cases import BF16_CASE, QUICK_TRAINING, TRAINING_CASES
from harness.contracts import Backend
from harness.errors import BackendError
from harness.plugins import BackendChoice
from harness.system.worker import Failure, Worker

CASE_SECONDS = 300.0  # a case may have to compile the backend's kernels first
NAMED = 3  # A report names so many of the failures that a root explains.

ALL_CASES = CASES | TRAINING_CASES | {BF16_CASE.name: BF16_CASE}
ABLATIONS = {each.name: each for case in CASES.values() for each in case.ablations}


def check_backend(backend: BackendChoice, *, quick: bool = False) -> Report:
    """Run every case, or a quick few of inference, in this process."""
    chosen = resolve(backend)
    names = QUICK if quick else cases_for(chosen)
    return Report([*_outcomes(partial(run_case, chosen), names)], not (quick or chosen.trains))


def check_training(backend: BackendChoice, *, quick: bool = False) -> Report:
    """Run the training cases alone, or a quick few of them."""
    chosen = resolve(backend)
    if not chosen.trains:
        raise BackendError(f"The backend {chosen.name} cannot train. Use check_backend for it.")
    names = _training_cases(chosen, quick)
    return Report([run_case(chosen, name) for name in names])


def make_test(backend: BackendChoice) -> Callable[[str], None]:
    """Return a pytest function with a parameter for each case: ``test_x = make_test("x")``."""
    import pytest

    @pytest.mark.parametrize("case", list(ALL_CASES))
    def test(case: str) -> None:
        chosen = resolve(backend)
        if case not in cases_for(chosen):
            training = "bf16 training" if chosen.trains else "training"
            needs = " and ".join(ALL_CASES[case].needs) or training
            pytest.skip(f"{needs} is not offered")
        try:  # any other exception is left to pytest, which shows its traceback
            with CaseContext(chosen) as context:
                ALL_CASES[case].run(context)
        except NotOffered as reason:
            pytest.skip(str(reason))
        except Mismatch as mismatch:
            raise pytest.fail.Exception(f"{case}: {mismatch}", pytrace=False) from None

    return test


def isolated_outcomes(backend: str, cases: Iterable[str]) -> Generator[Outcome, None, None]:
    """Run each case in a child process. After a crash, a new process takes the rest."""
    with ExitStack() as stack:
        worker: Worker | None = None

        def run(case: str) -> Outcome:
            nonlocal worker
            if worker is None or not worker.alive:
                worker = stack.enter_context(Worker())
            try:
                return worker.call(CASE_SECONDS, _run, backend, case)
            except Failure as failure:
                return Outcome(case, str(failure), crashed=True)

        yield from _outcomes(run, cases)


@dataclass(frozen=True)
class Outcome:
    case: str
    failure: str | None = None
    crashed: bool = False
    offered: bool = True


@dataclass(frozen=True)
class Report:
    """The outcomes of some cases. As text, it gives the root failures and their likely causes."""

    outcomes: Sequence[Outcome]
    lacks_training: bool = False  # the training cases were left out because it cannot train

    @property
    def failures(self) -> dict[str, str]:
        return {each.case: each.failure for each in self.outcomes if each.failure is not None}

    @property
    def passed(self) -> bool:
        return not self.failures

    def roots(self) -> dict[str, list[str]]:
        """Return each failing case that no simpler one explains, with those that it explains."""
        failed, root_of = self.failures, dict[str, str]()
        for name in failed:  # A case comes after those that could explain it.
            simpler = [other for other in _simpler_cases(name) if other in root_of]
            root_of[name] = root_of[simpler[0]] if simpler else name
        return {
            root: [name for name in failed if root_of[name] == root != name]
            for root in root_of.values()
        }

    def causes(self) -> list[Cause]:
        """Return the likely causes of the root failures."""
        return list(dict.fromkeys(map(self._cause, self.roots())))

    def _cause(self, root: str) -> Cause:
        crashed = {each.case for each in self.outcomes if each.crashed}
        is_error = root in crashed and (root == "plain" or len(crashed) == len(self.outcomes))
        return Cause.ERROR if is_error else _case(root).cause

    def __str__(self) -> str:
        failures, roots, lines = self.failures, self.roots(), []
        for cause in self.causes():
            own = [root for root in roots if self._cause(root) is cause]
            lines += [f"FAILED {root}: {failures[root]}" for root in own]
            lines.append(f"  Likely cause: {cause.value}")
            if explained := [name for root in own for name in roots[root]]:
                more = f" and {len(explained) - NAMED} more" if len(explained) > NAMED else ""
                lines.append(f"  That also explains {', '.join(explained[:NAMED])}{more}.")
        counted = [each for each in self.outcomes if each.case not in ABLATIONS]
        passed = sum(each.failure is None for each in counted)
        lines.append(f"{passed} of {len(counted)} cases passed.")
        if self.lacks_training:
            lines[-1] += " Training is not offered."
        return "\n".join(lines)


def _case(name: str) -> Case:
    return ABLATIONS.get(name) or ALL_CASES[name]


def _simpler_cases(name: str) -> list[str]:
    case = _case(name)
    return [*case.builds_on, *(each.name for each in case.ablations)]


def _outcomes(run: Callable[[str], Outcome], names: Iterable[str]) -> Iterator[Outcome]:
    """Run the cases. A wrong result that nothing explains comes after its case's ablations."""
    failed: set[str] = set()
    for name in names:
        outcome, case = run(name), ALL_CASES[name]
        if outcome.failure is not None:
            if not outcome.crashed and failed.isdisjoint(case.builds_on):
                for ablation in case.ablations:
                    yield (simpler := run(ablation.name))
                    if simpler.failure is not None:
                        break
            failed.add(name)
        if outcome.offered:
            yield outcome


def _run(backend: str, case: str) -> Outcome:
    return run_case(resolve(backend), case)


def cases_for(backend: Backend) -> list[str]:
    caches = {f"{kind} cache" for kind in backend.cache_types}
    offered = {*backend.features, *backend.packed_types, *caches}
    if backend.chunk_invariant:
        offered.add("chunk_invariant")
    inference = [name for name, case in CASES.items() if case.needs <= offered]
    return [*inference, *(_training_cases(backend) if backend.trains else ())]


def _training_cases(backend: Backend, quick: bool = False) -> list[str]:
    bf16 = [BF16_CASE.name] if "bf16" in backend.training_precisions() else []
    offered = set(backend.training_features)
    every = [name for name, case in TRAINING_CASES.items() if case.needs <= offered]
    return [*(QUICK_TRAINING if quick else every), *bf16]


def resolve(backend: BackendChoice) -> Backend:
    chosen = plugins.installed().backend(backend)
    if chosen.precision not in LIMITS:
        raise BackendError(
            f"The backend {chosen.name} gives its precision as {chosen.precision!r}. "
            f"It must be {' or '.join(map(repr, LIMITS))}."
        )
    return chosen


def run_case(backend: Backend, name: str) -> Outcome:
    try:
        with CaseContext(backend) as context:
            _case(name).run(context)
    except NotOffered:
        return Outcome(name, offered=False)
    except Mismatch as mismatch:
        return Outcome(name, str(mismatch))
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        return Outcome(name, f"{type(error).__name__} at {where}: {error}", crashed=True)
    return Outcome(name)
