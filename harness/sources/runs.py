"""A training run's folder is a model too: its best checkpoint."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError

RECORD = "run.json"
FORMAT, VERSION = "llama-harness run", 1


def read_record(run: Path) -> dict[str, Any]:
    path = run / RECORD
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        known = record["format"] == FORMAT and record["version"] <= VERSION
        steps = [record["progress"][which] for which in ("best_step", "saved_step")]
        if not all(step is None or isinstance(step, int) for step in steps):
            raise TypeError("a step is not a whole number")
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{path} is damaged or is not a training run's record ({error!r}). "
            f"The folders in {run / 'checkpoints'} are still models that can be run."
        ) from None
    if not known:
        raise CheckpointError(f"{path} was written by a later llama-harness. Upgrade it.")
    return record


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06}"


def model_of(folder: Path) -> Path:
    """For a run, its best checkpoint, or its latest before any is measured. Otherwise itself."""
    if not (folder / RECORD).is_file() or not (folder / "checkpoints").is_dir():
        return folder
    progress = read_record(folder)["progress"]
    step = progress["saved_step"] if progress["best_step"] is None else progress["best_step"]
    if step is None:
        raise CheckpointError(f"The run in {folder} has saved nothing yet. Wait, or resume it.")
    return checkpoint_folder(folder, step)
