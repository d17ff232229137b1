"""How a run's adapters start."""

from __future__ import annotations

from harness.formats.seeded import uniform_tensor
from harness.trainer import Trainer


def start_adapters(trainer: Trainer, seed: int) -> None:
    """As in PEFT: A is uniform, and B stays zero, so the model begins as its base."""
    for name, view in trainer.named(trainer.parameters).items():
        if name.endswith(".lora_a"):
            view[:] = uniform_tensor(name, view.shape, seed, 0, view.shape[1] ** -0.5).float32()
