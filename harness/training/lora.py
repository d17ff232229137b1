"""A run's adapters: new, or as they were saved."""

from __future__ import annotations

from pathlib import Path

from harness.errors import CheckpointError
from harness.formats.peft import read_updates
from harness.formats.seeded import uniform_tensor
from harness.trainer import Trainer


def start_adapters(trainer: Trainer, seed: int) -> None:
    """As in PEFT: A is uniform, and B stays zero, so the model begins as its base."""
    for name, view in trainer.named(trainer.parameters).items():
        if name.endswith(".lora_a"):
            view[:] = uniform_tensor(name, view.shape, seed, 0, view.shape[1] ** -0.5).float32()


def restore_adapters(trainer: Trainer, folder: Path) -> None:
    views, updates = trainer.named(trainer.parameters), read_updates(folder, trainer.config)
    for name, view in views.items():
        matrix, _, part = name.rpartition(".lora_")
        saved = getattr(updates.get(matrix), part, None)
        if saved is None or saved.shape != view.shape:
            raise CheckpointError(f"{folder} is not this run's adapter. Restore it.")
        view[:] = saved
