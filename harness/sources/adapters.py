"""Finding an adapter and its base, and putting the two together."""

from __future__ import annotations

import os
import re
from pathlib import Path

from harness.adapters import merged
from harness.checkpoint import Checkpoint
from harness.errors import CheckpointError
from harness.files.paths import from_home
from harness.formats import peft
from harness.formats.base_record import BaseRecord
from harness.sources import runs
from harness.sources.catalogue import RemoteFolder, load_catalogue
from harness.sources.models import locate_model

MOST_STACKED = 4  # adapters whose bases are adapters


def adapter_folder(name: str | os.PathLike[str]) -> Path:
    return runs.model_of(runs.linked(from_home(name).absolute()))


def base_of(folder: Path, depth: int) -> str:
    name = peft.read_settings(folder).get(peft.BASE_KEY)
    try:
        if not isinstance(name, str) or depth >= MOST_STACKED:
            raise CheckpointError("It names none that is a whole model.")
        locate_model(name)
    except CheckpointError as error:
        raise CheckpointError(
            f"{folder} is an adapter, and its base was not found. {error} "
            "Name the base as the MODEL, and this with --adapter."
        ) from None
    return name


def lasting_name(name: str) -> str:
    """What finds the same model later, and in PEFT if that can load it."""
    known = None if Path(name).exists() else load_catalogue().find(name)
    if known and isinstance(known.weights, RemoteFolder):
        return known.weights.repo
    return name


def with_adapter(base: Checkpoint, base_name: str, folder: Path) -> Checkpoint:
    updates = peft.read_updates(folder, base.config)
    if record := BaseRecord.read(folder):
        record.require_match(BaseRecord.of(base, base_name), folder)
    else:
        _require_named_base(folder, lasting_name(base_name))
    return merged(base, updates)


def _require_named_base(folder: Path, base: str) -> None:
    """PEFT records only a name. It counts if both are hub ids; a mirror's may be longer."""
    stated = str(peft.read_settings(folder).get(peft.BASE_KEY))
    if all(re.fullmatch(r"[\w-]+/[\w.-]+", it) and not Path(it).exists() for it in (stated, base)):
        theirs, ours = (it.partition("/")[2].lower() for it in (stated, base))
        if not theirs.startswith(ours):
            raise CheckpointError(
                f"{folder} is an adapter for another base: {stated}, not {base}. Use it with "
                "that one, or name this model by its folder to apply it regardless."
            )
