"""Writing llama2.c checkpoints, a block of rows at a time."""

from __future__ import annotations

import math
from pathlib import Path
from typing import BinaryIO

import numpy as np

from harness.checkpoint import Checkpoint, Config, Tensor
from harness.errors import CheckpointError, UsageError
from harness.files.atomic import atomic_write
from harness.formats.int8 import quantise
from harness.formats.llama2c import HEADER_V0, HEADER_V1, MAGIC, ROPE_TABLES, SHAPE_FIELDS, layout

LARGEST_GROUP = 64


def write_checkpoint(path: Path, checkpoint: Checkpoint, version: int = 0) -> None:
    """Write version 0 (for run.c), 1, or 2 (int8, for runq.c)."""
    if version not in (0, 1, 2):
        raise UsageError(f"llama2.c checkpoints have versions 0, 1 and 2, not {version}.")
    config = checkpoint.config
    require_storable(config)
    # runq.c computes a group that straddles two rows wrongly, so the size divides both widths.
    group_size = math.gcd(LARGEST_GROUP, config.dim, config.hidden_dim) if version == 2 else 0
    with atomic_write(path) as file:
        file.write(_header(config, version, group_size))
        for section in layout(config, version, group_size):
            if section.name == ROPE_TABLES:
                file.writelines(table.tobytes() for table in checkpoint.rope_tables())
            else:
                _write_tensor(file, checkpoint.tensors[section.name], section.group_size)


def require_storable(config: Config) -> None:
    """The header has no room for these, and every reader assumes the usual values."""
    assumptions = {
        f"a RoPE base of {config.rope_base:g} (it assumes {Config.rope_base:g})": (
            config.rope_base == Config.rope_base
        ),
        "RoPE scaling": config.rope_scaling is None,
        f"a norm epsilon of {config.norm_eps:g} (it assumes {Config.norm_eps:g})": (
            np.float32(config.norm_eps) == np.float32(Config.norm_eps)
        ),
        f"a head size of {config.head_dim} (it assumes dim / n_heads)": config.q_dim == config.dim,
        **dict.fromkeys(sorted(config.features), False),
    }
    if unmet := [feature for feature, holds in assumptions.items() if not holds]:
        raise CheckpointError(
            f"llama2.c's format cannot hold {' or '.join(unmet)}, so the file would compute "
            "something else. Keep this model in another format."
        )


def _header(config: Config, version: int, group_size: int) -> bytes:
    shape = {field: getattr(config, field) for field in SHAPE_FIELDS}
    if version:
        return HEADER_V1.pack(MAGIC, version, *shape.values(), config.tied, group_size)
    if not config.tied:
        shape["vocab_size"] *= -1
    return HEADER_V0.pack(*shape.values())


def _write_tensor(file: BinaryIO, tensor: Tensor, group_size: int) -> None:
    all_scales = []  # they follow the last of the values
    for start, stop in tensor.blocks():
        rows = tensor.float32(start, stop)
        if group_size:
            values, scales = quantise(rows, group_size)
            file.write(values.data)
            all_scales.append(scales.data)
        else:
            file.write(rows.data)
    file.writelines(all_scales)
