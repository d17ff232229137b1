"""The cases for a backend that trains: losses, gradients and optimizer steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from harness.conformance import golden_training
from harness.conformance.cases import FEATURE_CAUSES, Case
from harness.conformance.context import CaseContext, Cause, Mismatch
from harness.conformance.golden_training import GOLDEN_TRAININGS, GoldenTraining, Tensors, sketch
from harness.conformance.tolerances import training_error
from harness.plugins import training_needs
from harness.trainer import AdamStep, Trainer

# These cases are enough to check a trainer before a benchmark times it.
QUICK_TRAINING = (
    *("loss", "gradients", "tied_gradients", "grouped_gradients", "batched_gradients"),
    *("accumulation", "adamw", "training_run"),
)


def loss(context: CaseContext) -> None:
    training = GOLDEN_TRAININGS["gradients"]
    trainer = context.trainer(training.checkpoint())
    _compare_losses(training, [trainer.loss(*training.batch(0))])
    _require_no_gradient(trainer, "a loss alone")


def gradients(trainer: Trainer, training: GoldenTraining) -> None:
    scales = enumerate(training.scales)
    _compare_losses(training, [trainer.backward(*training.batch(i), scale) for i, scale in scales])
    _compare_tensors(training, "gradient", trainer.named(trainer.gradients))


def bf16_gradients(context: CaseContext) -> None:
    for name in "odd_gradients", "long_batch", "accumulation":
        training = replace(GOLDEN_TRAININGS[name], precision="bf16")
        gradients(context.trainer(training.checkpoint(), training.precision), training)


def adamw(trainer: Trainer, training: GoldenTraining) -> None:
    before = trainer.parameters.copy()
    for step in range(training.steps):
        for name, values in training.given_gradients(step).items():
            trainer.named(trainer.gradients)[name][:] = values
            if error := training_error(np.linalg.norm(values), trainer.gradient_norm(name)):
                raise Mismatch(f"wrong gradient norm of {name}: {error}")
        _clip_and_update(trainer, step + 1)
        _require_no_gradient(trainer, "an update")
    _compare_tensors(training, "first moment", trainer.named(trainer.first_moments))
    _compare_tensors(training, "second moment", trainer.named(trainer.second_moments))
    _compare_tensors(training, "movement", trainer.named(trainer.parameters - before))


def training_run(trainer: Trainer, training: GoldenTraining) -> None:
    before, losses = trainer.parameters.copy(), []
    for step in range(training.steps):
        losses.append(trainer.backward(*training.batch(step)))
        _clip_and_update(trainer, step + 1)
    _compare_losses(training, losses)
    _compare_tensors(training, "movement", trainer.named(trainer.parameters - before))


def _clip_and_update(trainer: Trainer, count: int) -> None:
    beta1, beta2 = golden_training.BETAS
    norm = math.hypot(*map(trainer.gradient_norm, trainer.spans))
    step = AdamStep(
        rate=golden_training.RATE / (1 - beta1**count),
        beta1=beta1,
        beta2=beta2,
        second_scale=1 / (1 - beta2**count),
        epsilon=golden_training.EPSILON,
        keep=1 - golden_training.RATE * golden_training.DECAY,
        gradient_scale=golden_training.MAX_NORM / max(norm, golden_training.MAX_NORM),
    )
    for name in trainer.spans:
        trainer.update(name, step)


def _compare_losses(training: GoldenTraining, losses: list[float]) -> None:
    for index, (expected, actual) in enumerate(zip(training.golden("loss"), losses, strict=True)):
        if error := training_error(expected, actual, training.precision):
            raise Mismatch(f"wrong loss on batch {index}: {error}")


def _compare_tensors(training: GoldenTraining, quantity: str, tensors: Tensors) -> None:
    golden, wrong = training.golden(quantity), []
    for name, values in tensors.items():
        actual = sketch(values)
        expected, golden = np.split(golden, [len(actual)])
        if error := training_error(expected, actual, training.precision):
            wrong.append(f"{name}: {error}")
    if wrong:  # a backward pass meets the last tensor first, so that one is nearest the fault
        count = f"{len(wrong)} of {len(tensors)} tensors"
        raise Mismatch(f"wrong {quantity} in {count}, the last being {wrong[-1]}")


def _require_no_gradient(trainer: Trainer, action: str) -> None:
    for name, values in trainer.named(trainer.gradients).items():
        if values.any():
            raise Mismatch(f"{action} left a gradient in {name}")


def _case(
    name: str, script: Callable[[Trainer, GoldenTraining], None], cause: Cause, *builds_on: str
) -> Case:
    training = GOLDEN_TRAININGS[name]

    def run(context: CaseContext) -> None:
        trainer = context.trainer(training.checkpoint(), adapters=training.adapters)
        for tensor, values in training.adapter_values().items():
            trainer.named(trainer.parameters)[tensor][:] = values
        script(trainer, training)

    needs = training_needs(training.config.features, training.adapters)
    return Case(name, run, cause, builds_on, needs)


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
        *(
            _case(
                f"{name}_gradients",
                gradients,
                cause,
                *("tied_gradients", "grouped_gradients"),
                *(f"{other}_gradients" for other in others if other in FEATURE_CAUSES),
            )
            for name, (cause, *others) in FEATURE_CAUSES.items()
        ),
        _case(
            "lora_gradients", gradients, Cause.ADAPTERS, "grouped_gradients", "batched_gradients"
        ),
        _case("adamw", adamw, Cause.UPDATE),
        _case("training_run", training_run, Cause.STALE_WEIGHTS, "accumulation", "adamw"),
    ]
}

BF16_CASE = Case(
    "bf16_gradients", bf16_gradients, Cause.BF16, ("odd_gradients", "long_batch", "accumulation")
)
