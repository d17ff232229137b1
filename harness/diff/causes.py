"""Searching the usual mistakes for one that reproduces a port's numbers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from harness.checkpoint import Checkpoint
from harness.diff.mistakes import MISTAKES, Place
from harness.diff.rounding import Profile, rms
from harness.numpy_pass import Array, Linear, Operation, Step, Values

MAX_BATCH_VALUES = 1 << 25  # in any one step's output
# Many steps are first searched on the earliest positions alone, and the best few then on all.
SCREENED_POSITIONS, FINALISTS = 6, 4


class Cause(NamedTuple):
    name: str
    description: str
    operations: Mapping[str, Operation]  # the wrong ones, by the name of their step


def best_cause(
    checkpoint: Checkpoint,
    segment: Sequence[Step],
    inputs: Mapping[str, Array],
    actual: Array,
    first_position: int,
) -> tuple[Cause, Profile] | None:
    """The mistake that comes closest to ``actual``, the segment's output, and the error it leaves.

    ``first_position`` is the first at which ``actual`` is wrong.
    """
    n_matmuls = sum(isinstance(step.operation, Linear) for step in segment)
    causes = list(_candidates(checkpoint, segment, is_thorough=n_matmuls <= 1))

    def ranked(causes: list[Cause], positions: int) -> list[tuple[Cause, Profile]]:
        early = {name: values[:positions] for name, values in inputs.items()}
        outputs = _outputs(segment, early, causes)
        errors = [Profile.of(output - actual[:positions]) for output in outputs]
        sizes = rms(actual[:positions], 1) + np.finfo(np.float32).tiny
        scores = np.array([rms(error.rows / sizes) for error in errors])  # NaN is sorted last.
        return [(causes[index], errors[index]) for index in np.argsort(scores, kind="stable")]

    screened = first_position + SCREENED_POSITIONS
    if n_matmuls > 1 and screened < len(actual):
        best = [cause for cause, _ in ranked(causes, screened)[:FINALISTS]]
        # Without a mask, early positions depend on the later ones that screening leaves out.
        causes = best + [cause for cause in causes if cause.name == "causal_mask"]
    return next(iter(ranked(causes, len(actual))), None)


def _candidates(
    checkpoint: Checkpoint, segment: Sequence[Step], is_thorough: bool
) -> Iterator[Cause]:
    """Each mistake wherever it can be made, and then in each kind of step alone."""
    for name, operations, versions in MISTAKES:
        everywhere: defaultdict[str, dict[str, Operation]] = defaultdict(dict)
        by_kind: defaultdict[tuple[str, str], dict[str, Operation]] = defaultdict(dict)
        for step in segment:
            if isinstance(step.operation, operations):
                for said, wrong in versions(step.operation, Place(checkpoint, step, is_thorough)):
                    everywhere[said][step.name] = by_kind[said, step.kind][step.name] = wrong
        yield from (Cause(name, said, every) for said, every in everywhere.items())
        for (said, _), some in by_kind.items():
            if len(some) < len(everywhere[said]):
                yield Cause(name, said, some)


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
