"""A verdict as JSON, as text for a terminal, and as one HTML page."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from itertools import groupby
from typing import Any

from harness.diff.compare import Measured, Verdict
from harness.diff.dump import describe
from harness.diff.rounding import MANY_POSITIONS
from harness.numpy_pass.operations import Linear
from harness.numpy_pass.steps import Step

FORMAT_VERSION = 1
MAX_RANGES = 8  # in a sentence


def as_json(verdict: Verdict) -> dict[str, Any]:
    wrong, cause, following = verdict.first_wrong, verdict.cause, _next_step(verdict)
    doubtful = _doubtful(verdict)
    return {
        "version": FORMAT_VERSION,
        "first_wrong": wrong and wrong.step.name,
        "cause": cause and cause.name,
        "explanation": cause and cause.description,
        "cause_steps": list(cause.operations) if cause else [],
        "positions": verdict.wrong_positions,
        "heads": _wrong_heads(verdict),
        "columns": verdict.wrong_columns,
        "precision": verdict.precision,
        "doubtful": doubtful and doubtful.step.name,
        "add": _tensors_to_add(verdict),
        "next_step": following and following.name,
        "steps": [
            {
                "name": it.step.name,
                "added_error": it.added if math.isfinite(it.added) else None,
                "total_error": it.total if math.isfinite(it.total) else None,
                "wrong": it.is_wrong,
            }
            for it in verdict.measured
        ],
    }


def summary(verdict: Verdict) -> Iterator[str]:
    """The verdict in sentences. The first is the one that matters."""
    wrong, cause, measured = verdict.first_wrong, verdict.cause, verdict.measured
    if wrong:
        yield f"First wrong step: {wrong.step.name}"
        yield from _where(verdict, wrong)
        if cause:
            steps = _names(list(cause.operations)) if len(wrong.segment) > 1 else "this step"
            yield f"Cause: {cause.description}"
            yield f"With that mistake in {steps}, the reference gives your numbers."
        elif not wrong.is_finite:
            yield "Cause: unknown. It holds NaN or infinity, though its inputs do not."
        else:
            yield "Cause: unknown. None of the usual mistakes gives your numbers."
            if wrong.tolerance.allows(wrong.error, "int8"):
                yield "The error is small. If this step rounds on purpose, give --precision."
    elif doubtful := _doubtful(verdict):
        yield (
            f"Undecided: {doubtful.step.name} adds a relative error of {doubtful.added:.2g}. "
            f"That is more than {doubtful.allowed} usually gives, but too little to prove a fault."
        )
    elif following := _next_step(verdict):
        yield f"No fault found up to {measured[-1].step.name}, where the dump ends."
        yield f"If the port crashed, look at the next step: {describe(following, verdict.steps)}."
    elif _tensors_to_add(verdict):
        yield "No fault found, but rounding could hide a small one in so partial a dump."
    else:
        yield "No fault found."
    yield (
        f"Compared {len(measured):,} of the model's {len(verdict.steps):,} steps, at "
        f"{verdict.positions:,} position{'s' * (verdict.positions > 1)}."
    )
    if not wrong or verdict.precision != "int8" or any(_is_rounded_matmul(it) for it in measured):
        yield f"The dump's rounding looks like {verdict.precision}."
    for is_paired, what in (True, "Queries and keys"), (False, "The delta rule's value heads"):
        if any(it.layout.in_halves and it.step.is_paired == is_paired for it in measured):
            yield f"{what} are in Hugging Face's order."
    if any(it.layout.scale != 1 for it in measured):
        yield "Queries are already multiplied by attention's scale."
    if to_add := _tensors_to_add(verdict):
        reason = "narrow it down" if wrong else "rule out a fault as small as rounding"
        yield f"To {reason}, add {_names(to_add)}."
        if not wrong:
            yield f"If the port is more precise than {verdict.precision}, say so with --precision."
    if not wrong and verdict.positions < MANY_POSITIONS:
        yield f"Faults in RoPE and attention may need {MANY_POSITIONS} positions or more to show."


def by_kind(verdict: Verdict) -> Iterator[tuple[str, str, str, str]]:
    """A row for each kind of step: its largest added and total errors, and where it is wrong."""
    for kind in _kinds(verdict):
        same = [it for it in verdict.measured if it.step.kind == kind]
        wrong = [it.step.layer for it in same if it.is_wrong]
        layers = [layer for layer in wrong if layer is not None]
        status = "WRONG" + (f" in {_listed('layer', layers)}" if layers else "") if wrong else "ok"
        if not any(it.has_finite_inputs for it in same):
            status = "not judged"
        yield kind, _largest(it.added for it in same), _largest(it.total for it in same), status


def as_html(verdict: Verdict, title: str) -> str:
    import jinja2

    page = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    rows = [
        (layer, {it.step.kind: it for it in same})
        for layer, same in groupby(verdict.measured, key=lambda it: it.step.layer)
    ]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(page).render(
        title=title,
        verdict=verdict,
        summary=list(summary(verdict)),
        kinds=_kinds(verdict),
        rows=rows,
        number=lambda error: _largest([error], digits=0),
        shade=lambda error: round(min(1, max(0, 1 + math.log10(error + 1e-30) / 7)), 2),
    )


def _where(verdict: Verdict, wrong: Measured) -> Iterator[str]:
    places, step, heads = [], wrong.step, _wrong_heads(verdict)
    if verdict.wrong_positions:
        places.append(_listed("position", verdict.wrong_positions, verdict.positions))
    columns, width = verdict.wrong_columns, step.width
    if heads and step.head_dim:
        places.append(_listed("head", heads, width // step.head_dim))
        columns, width = sorted({column % step.head_dim for column in columns}), step.head_dim
    if columns:
        places.append(_listed("column", columns, width) + (" of a head" if heads else ""))
    if places:
        yield f"Where: {'; '.join(places)}."
    if wrong.is_finite:
        yield f"It adds a relative error of {wrong.added:.2g}."


def _doubtful(verdict: Verdict) -> Measured | None:
    """In a dump with no fault, the first tensor whose error is unusually large."""
    doubtful = (it for it in verdict.measured if it.tolerance.is_doubtful(it.error, it.allowed))
    return None if verdict.first_wrong else next(doubtful, None)


def _next_step(verdict: Verdict) -> Step | None:
    """The step after the last that the dump holds."""
    following = [step.name for step in verdict.steps].index(verdict.measured[-1].step.name) + 1
    return verdict.steps[following] if following < len(verdict.steps) else None


def _wrong_heads(verdict: Verdict) -> list[int]:
    head_dim = verdict.first_wrong and verdict.first_wrong.step.head_dim
    return sorted({column // head_dim for column in verdict.wrong_columns}) if head_dim else []


def _is_rounded_matmul(measured: Measured) -> bool:
    return measured.has(Linear) and not measured.is_wrong


def _tensors_to_add(verdict: Verdict) -> list[str]:
    """Those that would split the segment which is in doubt: its layers' outputs, or its steps."""
    if verdict.cause or (not verdict.first_wrong and verdict.precision == "float32"):
        return []
    longest = max(verdict.measured, key=lambda it: len(it.segment))
    doubted = verdict.first_wrong or _doubtful(verdict) or longest
    inner = doubted.segment[:-1]
    if not verdict.first_wrong and len(inner) < 4:
        return []
    outputs = [step.name for step in inner if step.kind in ("embedding", "out", "final_norm")]
    return outputs if len({step.layer for step in inner}) > 2 else [step.name for step in inner]


def _kinds(verdict: Verdict) -> list[str]:
    dumped = {it.step.kind for it in verdict.measured}
    return [kind for kind in dict.fromkeys(step.kind for step in verdict.steps) if kind in dumped]


def _names(names: Sequence[str]) -> str:
    """Several layers' steps are named once for each kind."""
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
    if len(kinds) == len(names):
        return ", ".join(names)
    layered = {name.rpartition(".")[2] for name in names if "." in name}
    return ", ".join(f"layers.N.{kind}" if kind in layered else kind for kind in kinds)


def _largest(errors: Iterable[float], digits: int = 1) -> str:
    errors = list(errors)
    if not any(errors):
        return "0"
    return f"{max(errors):.{digits}e}" if all(map(math.isfinite, errors)) else "NaN"


def _listed(noun: str, numbers: Sequence[int], total: int | None = None) -> str:
    """Such as "heads 1-3, 7 of 9"."""
    if len(numbers) == total:
        return f"every {noun}"
    ranges = []
    for _, pairs in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(ranges) > MAX_RANGES:
        return f"{len(numbers):,} {noun}s from {numbers[0]} to {numbers[-1]}"
    return f"{noun}{'s' if len(numbers) > 1 else ''} {', '.join(ranges)}"
