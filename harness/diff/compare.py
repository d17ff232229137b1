"""Judging a dump: the error that each step adds, the first wrong step, and its cause.

A dumped tensor is recomputed from the port's own earlier tensors, so it is not blamed for error
that it inherits. Its segment is the steps that this takes: only its own, if the dump is whole.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np

from harness.checkpoint import Checkpoint
from harness.diff.causes import Cause, best_cause
from harness.diff.dump import Dump, open_dump
from harness.diff.layout import Layout, layout_of
from harness.diff.mistakes import Place
from harness.diff.rounding import PRECISIONS, ROW_MARGIN, Noise, Precision, Profile, Tolerance, rms
from harness.errors import UsageError
from harness.numpy_pass import Values
from harness.numpy_pass.operations import Array, Attention, Experts, Gate, Linear, PerLayerGate
from harness.numpy_pass.steps import TOKENS, Step, steps_of

# The sequences of the batch: the reference alone, the reference on the port's inputs, then noise.
REFERENCE, RECOMPUTED, BATCH = 0, 1, 6
MAX_TENSOR_VALUES = 1 << 25
TYPICAL_RATIO = 0.8  # A dump's precision is the finest whose noise is about as large as its error.
# A cause must leave this many times less error. It needs more if rounding could explain it all.
MIN_GAIN, MIN_GAIN_WITHIN_ROUNDING = 2, 4


@dataclass
class Measured:
    """One dumped tensor."""

    step: Step
    segment: list[Step]
    layout: Layout
    error: Profile  # that its segment adds
    added: float  # the same, as a relative RMS error
    total: float  # beside the reference alone
    tolerance: Tolerance
    has_finite_inputs: bool
    is_finite: bool
    stored_as: Precision  # the coarsest type that holds all its values
    allowed: Precision = "float32"
    is_wrong: bool = False

    def has(self, *operations: type) -> bool:
        return any(isinstance(step.operation, operations) for step in self.segment)


@dataclass
class Verdict:
    steps: list[Step]
    positions: int
    measured: list[Measured]
    precision: Precision
    first_wrong: Measured | None = None
    cause: Cause | None = None
    # The first wrong tensor's positions and columns, the latter in the port's own order.
    wrong_positions: list[int] = field(default_factory=list)
    wrong_columns: list[int] = field(default_factory=list)


@np.errstate(all="ignore")  # A wrong port may give any numbers at all.
def diff(checkpoint: Checkpoint, folder: Path, precision: Precision | None = None) -> Verdict:
    steps = steps_of(checkpoint)
    dump = open_dump(folder, checkpoint.config, steps)
    verdict = _judge(checkpoint, steps, dump, precision, in_halves=False)
    if verdict.first_wrong and verdict.first_wrong.layout.is_assumed and not verdict.cause:
        other = _judge(checkpoint, steps, dump, precision, in_halves=True)
        n_wrong = [sum(it.is_wrong for it in each.measured) for each in (verdict, other)]
        if other.cause or n_wrong[1] < n_wrong[0]:
            return other
    return verdict


def _judge(
    checkpoint: Checkpoint,
    steps: list[Step],
    dump: Dump,
    precision: Precision | None,
    in_halves: bool,
) -> Verdict:
    """``in_halves`` is the order to assume for queries and keys that do not show theirs."""
    measured = list(_measure(steps, dump, in_halves))
    verdict = Verdict(steps, len(dump.tokens), measured, precision or _precision_of(measured))
    for each in measured:
        each.allowed = _allowed(each, verdict.precision)
        each.is_wrong = each.has_finite_inputs and not each.tolerance.allows(
            each.error, each.allowed
        )
    for suspect in _suspects(measured):
        found = _explain(suspect, verdict, checkpoint, dump)
        if found:
            verdict.cause, left = found
            # The fault itself may have made the dump look coarser than it is.
            suspect.allowed = min(suspect.allowed, _finest(suspect, left), key=PRECISIONS.index)
            if not precision and len(suspect.segment) > 1 and suspect.has(Linear):
                verdict.precision = suspect.allowed
        if found or suspect.is_wrong:
            verdict.first_wrong, suspect.is_wrong = suspect, True
            verdict.wrong_positions, verdict.wrong_columns = _locate(suspect)
            break
    return verdict


def _measure(steps: Sequence[Step], dump: Dump, default_order: bool) -> Iterator[Measured]:
    needed = steps[: max(i for i, step in enumerate(steps) if step.name in dump.paths) + 1]
    if (size := len(dump.tokens) * needed[-1].width) > MAX_TENSOR_VALUES:
        raise UsageError(
            f"{dump.paths[needed[-1].name]} has {size:,} values, and the limit is "
            f"{MAX_TENSOR_VALUES:,}. Remove that file, or dump fewer tokens."
        )
    values, noise = Values(needed, {TOKENS: np.stack([dump.tokens] * BATCH)}), Noise()
    for step in needed:
        values[step.name] = batch = noise.run(step, values.take_inputs(step))
        if step.name not in dump.paths:
            continue
        actual, expected, segment = dump.read(step), batch[RECOMPUTED], _segment(step, steps, dump)
        stored_as = _stored_as(actual)
        layout = layout_of(step, steps, actual, expected, default_order)
        actual = layout.as_ours(step, actual)
        yield Measured(
            step,
            segment,
            layout,
            error=Profile.of(actual - expected),
            added=_relative_error(actual, expected),
            total=_relative_error(actual, batch[REFERENCE]),
            tolerance=Tolerance(segment, expected, batch),
            has_finite_inputs=bool(np.isfinite(expected).all()),
            is_finite=bool(np.isfinite(actual).all()),
            stored_as=stored_as,
        )
        batch[RECOMPUTED:] = actual


def _segment(last: Step, steps: Sequence[Step], dump: Dump) -> list[Step]:
    segment, needed = [], {last.name}
    for step in reversed(steps):
        if step.name in needed:
            segment.append(step)
            needed.update(name for name in step.inputs if name not in dump.paths)
    return segment[::-1]


def _relative_error(actual: Array, expected: Array) -> float:
    """The mean over positions, so that one with huge values does not hide the others."""
    return float(np.mean(rms(actual - expected, 1) / (rms(expected, 1) + 1e-30)))


def _stored_as(values: Array) -> Precision:
    if not (values.view(np.uint32) & 0xFFFF).any():
        return "bf16"
    return "float16" if (values.astype(np.float16) == values).all() else "float32"


def _precision_of(measured: Sequence[Measured]) -> Precision:
    """The matmuls decide. A fault is in few kinds of them, so the median ignores it."""
    judged = [it for it in measured if it.has_finite_inputs]
    judged = [it for it in judged if it.has(Linear)] or judged
    for precision in PRECISIONS:
        ratios = [it.tolerance.typical_ratio(it.error, precision) for it in judged]
        if not ratios or statistics.median_low(ratios) <= TYPICAL_RATIO:
            return precision
    return "int8"


def _allowed(measured: Measured, precision: Precision) -> Precision:
    """A float32 port may still have a 16-bit KV cache, or a float16 table of activations."""
    choices = [precision, measured.stored_as]
    if measured.has(Attention):
        choices.append("bf16" if len(measured.segment) == 1 else "float16")
    if measured.has(Gate, PerLayerGate, Experts):
        choices.append("float16")
    return max(choices, key=PRECISIONS.index)


def _finest(measured: Measured, error: Profile) -> Precision:
    fits = (it for it in PRECISIONS if measured.tolerance.typical_ratio(error, it) <= TYPICAL_RATIO)
    return next(fits, "int8")


def _suspects(measured: Sequence[Measured]) -> Iterator[Measured]:
    """The wrong tensors, and before them any in which rounding could be hiding a small fault.

    Those are the first and the worst of each kind that is coarser than float32. A segment of many
    layers is slow to search, so only one such is: the wrong one, or else the first.
    """
    first_wrong = next((i for i, it in enumerate(measured) if it.is_wrong), len(measured))
    coarse = [it for it in measured[:first_wrong] if not it.tolerance.allows(it.error, "float32")]
    chosen = set()
    for kind in {it.step.kind for it in coarse}:
        same = [it for it in coarse if it.step.kind == kind]
        worst = max(same, key=lambda it: it.tolerance.typical_ratio(it.error, it.allowed))
        chosen |= {same[0].step.name, worst.step.name}
    suspects = [it for it in coarse if it.step.name in chosen]
    wrong = measured[first_wrong : first_wrong + 1]
    deep = [it.step.name for it in (*wrong, *suspects) if len({s.layer for s in it.segment}) > 2]
    yield from (it for it in suspects if it.step.name not in deep[1:])
    yield from wrong


def _explain(
    suspect: Measured, verdict: Verdict, checkpoint: Checkpoint, dump: Dump
) -> tuple[Cause, Profile] | None:
    """Any cause that reproduces the tensor within rounding, and the error that it leaves."""
    if not suspect.is_finite:
        return None
    steps = {step.name: step for step in verdict.steps}
    layouts = {it.step.name: it.layout for it in verdict.measured}

    @cache
    def value(name: str) -> Array:
        if name in layouts:
            return layouts[name].as_ours(steps[name], dump.read(steps[name]))
        return (
            dump.tokens
            if name == TOKENS
            else steps[name].operation(*map(value, steps[name].inputs))
        )

    names = {name for step in suspect.segment for name in step.inputs}
    inputs = {name: value(name) for name in names - {step.name for step in suspect.segment}}
    actual = value(suspect.step.name)
    # A fault may make values far larger, and their rounding errors with them.
    growth = max(1, float(np.max(rms(actual, 1) / suspect.tolerance.size.rows)))
    limits = growth * suspect.tolerance.row_limits(suspect.allowed)
    place = partial(Place, checkpoint, steps=steps, value=value)
    found = best_cause(place, suspect.segment, inputs, actual, limits)
    if not found:
        return None
    noise = suspect.tolerance.noise(suspect.allowed).rows
    gain = rms(suspect.error.rows / noise) / rms(found[1].rows / noise)
    is_enough = gain >= (MIN_GAIN if suspect.is_wrong else MIN_GAIN_WITHIN_ROUNDING)
    left = Profile(*(it / growth for it in found[1]))
    return (
        (found[0], left) if is_enough and suspect.tolerance.allows(left, suspect.allowed) else None
    )


def _locate(wrong: Measured) -> tuple[list[int], list[int]]:
    rows = wrong.tolerance.wrong_rows(wrong.error, wrong.allowed)
    # Attention's wider margin prevents false alarms. Here it would only hide wrong positions.
    rows |= wrong.error.rows > ROW_MARGIN * wrong.tolerance.noise(wrong.allowed).rows
    columns = wrong.tolerance.wrong_columns(wrong.error, wrong.allowed)
    if wrong.layout.in_halves and wrong.step.hf_columns is not None:
        columns = columns[np.argsort(wrong.step.hf_columns)]
    return np.flatnonzero(rows).tolist(), np.flatnonzero(columns).tolist()
