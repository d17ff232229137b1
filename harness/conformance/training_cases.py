"""The cases for a backend that trains: losses, gradients and optimizer steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from harness.conformance import lessons
from harness.conformance.cases import Case
from harness.conformance.causes import Cause
from harness.conformance.lessons import LESSONS, Lesson, Tensors, sketch
from harness.conformance.tolerances import training_error
from harness.conformance.trial import Mismatch, Trial
from harness.trainer import AdamStep, Trainer


def loss(trial: Trial) -> None:
    lesson = LESSONS["gradients"]
    trainer = trial.trainer(lesson.checkpoint())
    _compare_losses(lesson, [trainer.loss(*lesson.batch(0))])
    _require_no_gradient(trainer, "a loss alone")


def gradients(trainer: Trainer, lesson: Lesson) -> None:
    scales = enumerate(lesson.scales)
    _compare_losses(lesson, [trainer.backward(*lesson.batch(i), scale) for i, scale in scales])
    _compare_tensors(lesson, "gradient", trainer.named(trainer.gradients))


def bf16_gradients(trial: Trial) -> None:
    for name in "odd_gradients", "long_batch", "accumulation":
        lesson = replace(LESSONS[name], precision="bf16")
        gradients(trial.trainer(lesson.checkpoint(), lesson.precision), lesson)


def adamw(trainer: Trainer, lesson: Lesson) -> None:
    before = trainer.parameters.copy()
    for step in range(lesson.steps):
        for name, values in lesson.given_gradients(step).items():
            trainer.named(trainer.gradients)[name][:] = values
            if error := training_error(np.linalg.norm(values), trainer.gradient_norm(name)):
                raise Mismatch(f"wrong gradient norm of {name}: {error}")
        _clip_and_update(trainer, step + 1)
        _require_no_gradient(trainer, "an update")
    _compare_tensors(lesson, "first moment", trainer.named(trainer.first_moments))
    _compare_tensors(lesson, "second moment", trainer.named(trainer.second_moments))
    _compare_tensors(lesson, "movement", trainer.named(trainer.parameters - before))


def training_run(trainer: Trainer, lesson: Lesson) -> None:
    before, losses = trainer.parameters.copy(), []
    for step in range(lesson.steps):
        losses.append(trainer.backward(*lesson.batch(step)))
        _clip_and_update(trainer, step + 1)
    _compare_losses(lesson, losses)
    _compare_tensors(lesson, "movement", trainer.named(trainer.parameters - before))


def _clip_and_update(trainer: Trainer, count: int) -> None:
    beta1, beta2 = lessons.BETAS
    norm = math.hypot(*map(trainer.gradient_norm, trainer.spans))
    step = AdamStep(
        rate=lessons.RATE / (1 - beta1**count),
        beta1=beta1,
        beta2=beta2,
        second_scale=1 / (1 - beta2**count),
        epsilon=lessons.EPSILON,
        keep=1 - lessons.RATE * lessons.DECAY,
        gradient_scale=lessons.MAX_NORM / max(norm, lessons.MAX_NORM),
    )
    for name in trainer.spans:
        trainer.update(name, step)


def _compare_losses(lesson: Lesson, losses: list[float]) -> None:
    for index, (expected, actual) in enumerate(zip(lesson.golden("loss"), losses, strict=True)):
        if error := training_error(expected, actual, lesson.precision):
            raise Mismatch(f"wrong loss on batch {index}: {error}")


def _compare_tensors(lesson: Lesson, quantity: str, tensors: Tensors) -> None:
    golden, wrong = lesson.golden(quantity), []
    for name, values in tensors.items():
        actual = sketch(values)
        expected, golden = np.split(golden, [len(actual)])
        if error := training_error(expected, actual, lesson.precision):
            wrong.append(f"{name}: {error}")
    if wrong:  # a backward pass meets the last tensor first, so that one is nearest the fault
        count = f"{len(wrong)} of {len(tensors)} tensors"
        raise Mismatch(f"wrong {quantity} in {count}, the last being {wrong[-1]}")


def _require_no_gradient(trainer: Trainer, action: str) -> None:
    for name, values in trainer.named(trainer.gradients).items():
        if values.any():
            raise Mismatch(f"{action} left a gradient in {name}")


def _case(
    name: str, script: Callable[[Trainer, Lesson], None], suspect: Cause, *builds_on: str
) -> Case:
    def run(trial: Trial) -> None:
        script(trial.trainer(LESSONS[name].checkpoint()), LESSONS[name])

    return Case(name, run, suspect, builds_on)


TRAINING_CASES = {
    case.name: case
    for case in [
        Case("loss", loss, Cause.LOSS),
        _case("gradients", gradients, Cause.BACKWARD, "loss"),
        _case("tied_gradients", gradients, Cause.TIED_GRADIENT, "gradients"),
        _case("grouped_gradients", gradients, Cause.GROUPED_GRADIENT, "gradients"),
        _case("odd_gradients", gradients, Cause.ODD_GRADIENT, "gradients"),
        _case("configured_gradients", gradients, Cause.TRAINING_CONFIG, "gradients"),
        _case("batched_gradients", gradients, Cause.TRAINING_BATCH, "gradients"),
        _case("long_batch", gradients, Cause.TRAINING_BATCH, "gradients"),
        _case("ignored_targets", gradients, Cause.IGNORED_TARGETS, "batched_gradients"),
        _case("accumulation", gradients, Cause.ACCUMULATION, "gradients"),
        _case("adamw", adamw, Cause.UPDATE),
        _case("training_run", training_run, Cause.STALE_WEIGHTS, "accumulation", "adamw"),
    ]
}

BF16_CASE = Case(
    "bf16_gradients", bf16_gradients, Cause.BF16, ("odd_gradients", "long_batch", "accumulation")
)

# Enough to vouch for a timed training step.
QUICK_TRAINING = (
    *("loss", "gradients", "tied_gradients", "grouped_gradients", "batched_gradients"),
    *("accumulation", "adamw", "training_run"),
)
