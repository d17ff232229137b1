"""Initialising or restoring a LoRA run's adapters, and pinning the base model that they need."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from harness.checkpoint import Checkpoint
from harness.errors import CheckpointError
from harness.files.atomic import atomic_folder
from harness.formats.base_record import BaseRecord
from harness.formats.huggingface import is_adapter, is_model
from harness.formats.peft import read_updates, rename_base
from harness.formats.seeded import uniform_tensor
from harness.sources import hub_cache, locate_model, runs
from harness.sources.adapters import base_of, stable_name
from harness.sources.catalogue import MAIN, Remote, load_catalogue, parse_name
from harness.sources.resolve import demo_folder
from harness.trainer import Trainer
from harness.training.settings import TrainingSettings


def prepare_adapters(
    trainer: Trainer, base: Checkpoint, settings: TrainingSettings, saved: Path | None
) -> BaseRecord:
    """Fill in the trainer's adapters, new or from a ``saved`` folder. Return the base's record."""
    record = BaseRecord.of(base, stable_name(str(settings.init_from)))
    if saved is None:
        start_adapters(trainer, settings.seed)
        return record
    if earlier := BaseRecord.read(saved):
        earlier.require_match(record, saved, exactly=True)
    updates = read_updates(saved, trainer.config)
    for name, view in trainer.named(trainer.parameters).items():
        matrix, _, part = name.rpartition(".lora_")
        values = getattr(updates.get(matrix), part, None)
        if values is None or values.shape != view.shape:
            raise CheckpointError(f"{saved} is not this run's adapter. Restore it.")
        view[:] = values.float32()
    return record


def start_adapters(trainer: Trainer, seed: int) -> None:
    """As in PEFT: A is uniform, and B stays zero, so the model begins as its base."""
    for name, view in trainer.named(trainer.parameters).items():
        if name.endswith(".lora_a"):
            view[:] = uniform_tensor(name, view.shape, seed, 0, view.shape[1] ** -0.5).float32()


def pin_base(name: str, own_copy: Path) -> str:
    """Return a name by which these same weights can be found later, from any working folder.

    A branch on the hub moves, so it is pinned to its commit. Another run replaces its checkpoints
    as it trains, and an upgrade replaces the demo. Those are kept at ``own_copy``, by hard links
    where they work.
    """
    weights = locate_model(name).weights
    if weights.resolve() == own_copy.resolve():
        return name
    is_in_a_run = weights.is_dir() and any(map(runs.is_run, weights.resolve().parents))
    if is_in_a_run or weights == demo_folder():
        own_copy.parent.mkdir(exist_ok=True)
        with atomic_folder(own_copy) as staged:
            shutil.copytree(weights, staged, copy_function=_link_or_copy, dirs_exist_ok=True)
        if is_adapter(weights) and not is_model(weights):
            its_base = pin_base(base_of(weights), own_copy / own_copy.name)
            rename_base(own_copy, stable_name(its_base))
        return str(own_copy.resolve())
    remote, commit = parse_name(stable_name(name)), hub_cache.commit_of(weights)
    known = load_catalogue().find(name)
    if commit and known and known.weights.revision != MAIN:  # The catalogue pins it already.
        return name
    if commit and not remote and weights.is_relative_to(hub_cache.cache_folder()):
        inside = Path(*weights.parts[weights.parts.index(commit) + 1 :]).as_posix()
        remote = Remote(str(hub_cache.repo_of(weights)), inside.removeprefix("."))
    if commit and remote:
        return str(remote._replace(revision=commit))
    return name if Path(name).is_absolute() else str(weights)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
