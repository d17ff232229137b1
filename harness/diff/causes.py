"""Searching the usual mistakes for one that reproduces a port's numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from harness.diff import layer_mistakes  # noqa: F401 - it adds to MISTAKES
from harness.diff.mistakes import MISTAKES, Place
from harness.diff.rounding import FLOAT32_ERROR, Profile, rms
from harness.numpy_pass import Values
from harness.numpy_pass.operations import Array, Linear, Operation
from harness.numpy_pass.steps import Step

MAX_BATCH_VALUES = 1 << 25  # in any one step's output
SCREENED_POSITIONS = 1, 7  # Position 0 rules out most causes, and a few more tell RoPE's apart.
# After each screening, a cause stays if its error is at most this many times the least.
MAX_SCORE_RATIO = 3
FINALISTS = 4  # The causes that run on every position.


class Cause(NamedTuple):
    name: str
    description: str
    operations: Mapping[str, Operation]  # the wrong ones, by the name of their step
    shows_early: bool


def best_cause(
    place: Callable[[Step, bool, bool], Place],
    segment: Sequence[Step],
    inputs: Mapping[str, Array],
    actual: Array,
    limits: Array,
) -> tuple[Cause, Profile] | None:
    """The mistake that comes closest to ``actual``, the segment's output, and the error it leaves.

    ``limits`` has the most error that a cause may leave at each position. Many steps are slow to
    run, so causes are first screened on the earliest positions. ``place`` completes a Place from
    its step and its two flags.
    """
    n_matmuls = sum(isinstance(step.operation, Linear) for step in segment)
    causes = list(_candidates(place, segment, is_thorough=n_matmuls <= 1))

    def closest(causes: list[Cause], positions: int) -> list[tuple[Cause, Profile]]:
        early = {name: values[:positions] for name, values in inputs.items()}
        sizes = rms(actual[:positions], 1) + np.finfo(np.float32).tiny
        errors = (Profile.of(it - actual[:positions]) for it in _outputs(segment, early, causes))
        scored = [
            (float(rms(error.rows / sizes)), cause, error)
            for cause, error in zip(causes, errors, strict=True)
            if (error.rows <= limits[:positions]).all()
        ]
        scored.sort(key=lambda it: it[0])
        return [it[1:] for it in scored if it[0] <= MAX_SCORE_RATIO * scored[0][0] + FLOAT32_ERROR]

    if n_matmuls > 1:
        unscreened = [cause for cause in causes if not cause.shows_early]
        causes = [cause for cause in causes if cause.shows_early]
        for positions in (it for it in SCREENED_POSITIONS if it < len(actual)):
            causes = [cause for cause, _ in closest(causes, positions)]
        if len(actual) > SCREENED_POSITIONS[-1]:
            causes = causes[:FINALISTS]
        causes += unscreened
    return next(iter(closest(causes, len(actual))), None)


def _candidates(
    place: Callable[[Step, bool, bool], Place], segment: Sequence[Step], is_thorough: bool
) -> Iterator[Cause]:
    """Each mistake wherever it can be made, and then in each kind of step alone."""
    for name, operations, versions, shows_early in MISTAKES:
        everywhere: defaultdict[str, dict[str, Operation]] = defaultdict(dict)
        by_kind: defaultdict[tuple[str, str], dict[str, Operation]] = defaultdict(dict)
        for step in segment:
            if isinstance(step.operation, operations):
                here = place(step, is_thorough, step is segment[-1])
                for said, wrong in versions(step.operation, here):
                    everywhere[said][step.name] = by_kind[said, step.kind][step.name] = wrong
        yield from (Cause(name, said, every, shows_early) for said, every in everywhere.items())
        for (said, _), some in by_kind.items():
            if len(some) < len(everywhere[said]):
                yield Cause(name, said, some, shows_early)


def _outputs(
    segment: Sequence[Step], inputs: Mapping[str, Array], causes: Sequence[Cause]
) -> Iterator[Array]:
    """The segment's output under each cause. They run as a batch, which reads the weights once."""
    positions = len(next(iter(inputs.values())))
    size = max(1, MAX_BATCH_VALUES // (positions * max(step.width for step in segment)))
    for start in range(0, len(causes), size):
        batch = causes[start : start + size]
        values = Values(segment, {name: np.stack([x] * len(batch)) for name, x in inputs.items()})
        for step in segment:
            given = values.take_inputs(step)
            output = np.empty((len(batch), positions, step.width), np.float32)
            sharing: defaultdict[int, list[int]] = defaultdict(list)
            operations = [cause.operations.get(step.name, step.operation) for cause in batch]
            for index, operation in enumerate(operations):
                sharing[id(operation)].append(index)
            for indices in sharing.values():
                output[indices] = operations[indices[0]](*(x[indices] for x in given))
            values[step.name] = output
        yield from output
