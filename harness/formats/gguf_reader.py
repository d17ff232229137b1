"""Reading GGUF files of the Llama architecture."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from harness import rope
from harness.checkpoint import Checkpoint, Config, DType, Tensor
from harness.errors import CheckpointError
from harness.files.gguf_header import Entry, Header, read_header
from harness.formats import gguf_names
from harness.formats.architectures import ARCHITECTURES, Architecture, by_gguf_name
from harness.formats.gguf_blocks import BLOCK_TYPES, Q8_0, block_tensor
from harness.formats.huggingface_config import OTHER_RUNNER, positive
from harness.formats.weights_file import FETCH_AGAIN, WeightsFile

# By ggml's numbers. These types are read without the gguf library, which is slow to import.
_FLOATS: dict[int, tuple[DType, str]] = {
    0: ("float32", "<f4"),
    1: ("float16", "<f2"),
    30: ("bfloat16", "<u2"),
}


def read(file: WeightsFile) -> Checkpoint:
    header = read_header(file.path)
    try:
        config = _config(header, _architecture(header.settings).gguf_name)
        entries = _entries(header, config)
        row_bytes = {name: _row_bytes(name, entry) for name, entry in entries.items()}
    except CheckpointError as error:
        raise CheckpointError(f"{file.path}: {error}") from error
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].offset):
        if entry.offset < end:  # or a small file could stand for any amount of memory
            raise CheckpointError(f"In {file.path}, {name} overlaps another tensor; {FETCH_AGAIN}.")
        end = entry.offset + math.prod(entry.shape[:-1]) * row_bytes[name]
    if file.size < end:
        raise file.wrong_size(end, "its header")

    tensors = {name: _tensor(file, name, entry, row_bytes[name]) for name, entry in entries.items()}
    if divisors := tensors.pop(gguf_names.ROPE_DIVISORS, None):
        frequencies = rope.frequencies(config.head_dim, config.rope_base)
        values = divisors.float32().astype(np.float64)
        if config.rope_scaling is not None:
            values *= config.rope_scaling.divisors(frequencies)
        if not 1e-30 < values.min() <= values.max() < 1e30:
            raise CheckpointError(
                f"In {file.path}, {divisors.name} is not positive, or is out of range; "
                f"{FETCH_AGAIN}."
            )
        scaling = rope.scaling_of(values.astype(np.float32), frequencies)
        config = replace(config, rope_scaling=scaling)
    return Checkpoint(config, tensors)


def _architecture(settings: dict[str, Any]) -> Architecture:
    if settings.get("split.count", 1) not in (0, 1):
        raise CheckpointError(
            f"it is one of {settings['split.count']!r:.20} parts of a split model. Join them with "
            "llama.cpp's `llama-gguf-split --merge FIRST_PART WHOLE.gguf`."
        )
    family = settings.get("general.architecture", "not named")
    scaling = settings.get(f"{family}.rope.scaling.type", "linear")
    if (architecture := by_gguf_name(family)) is None:
        known = ", ".join(row.gguf_name for row in ARCHITECTURES)
        found = f"its GGUF architecture is {family!s:.40}, and only {known} can be run"
    elif settings.get(f"{family}.expert_count"):
        found = "it is a mixture of experts, which cannot be run"
    elif scaling not in ("none", "linear"):
        found = f"the RoPE scaling is {scaling!s:.40}, and only linear can be run"
    elif settings.get(f"{family}.rope.scaling.attn_factor", 1) != 1:
        found = "RoPE has an attention factor, which cannot be run"
    else:
        return architecture
    raise CheckpointError(f"{found}. {OTHER_RUNNER}")


def _config(header: Header, family: str) -> Config:
    settings, embedding = header.settings, header.tensors.get(gguf_names.tensor_name("embedding"))
    if embedding is None:
        raise CheckpointError("it holds no embedding, so it is not a whole model. Get the model.")
    fields: dict[str, Any] = {"tied": gguf_names.tensor_name("classifier") not in header.tensors}
    named = gguf_names.WHOLE_SETTINGS | gguf_names.REAL_SETTINGS
    keys = {f"{family}.{key}": field for key, field in named.items()}
    for key, field in keys.items():
        if key in settings:
            fields.setdefault(field, positive(settings, key))
    # What llama.cpp assumes.
    fields |= {
        "vocab_size": embedding.shape[0],
        "head_dim": settings.get(f"{family}.attention.key_length", 0),
    }
    fields.setdefault("n_kv_heads", fields.get("n_heads"))
    fields.setdefault("rope_base", Config.rope_base)
    if missing := [key for key, field in keys.items() if field not in fields]:
        raise CheckpointError(f"it lacks the setting {missing[0]}; {FETCH_AGAIN}.")

    config = Config(**fields, rope_scaling=_linear_scaling(settings, family))
    for key, field in keys.items():
        if field == "head_dim" and settings.get(key, config.head_dim) != config.head_dim:
            raise CheckpointError(
                f"{key} is {settings[key]}, but must be the head size, {config.head_dim}. "
                + OTHER_RUNNER
            )
    return config


def _linear_scaling(settings: dict[str, Any], family: str) -> rope.LinearScaling | None:
    if settings.get(f"{family}.rope.scaling.type") != "none":
        for key in (f"{family}.rope.scaling.factor", f"{family}.rope.scale_linear"):  # newer first
            if settings.get(key, 0) not in (0, 1):
                return rope.LinearScaling(positive(settings, key))
    return None


def _entries(header: Header, config: Config) -> dict[str, Entry]:
    """The tensors by our names, each checked against the settings."""
    stored, entries = dict(header.tensors), {}
    wanted = {n: (gguf_names.tensor_name(n), shape) for n, shape in config.tensor_shapes().items()}
    if gguf_names.ROPE_DIVISORS in stored:
        wanted[gguf_names.ROPE_DIVISORS] = (gguf_names.ROPE_DIVISORS, (config.head_dim // 2,))
    for name, (stored_name, shape) in wanted.items():
        entry = stored.pop(stored_name, None)
        if entry is None or entry.shape != shape:
            raise CheckpointError(
                f"{stored_name} is {entry.shape if entry else 'missing'}, but the file's settings "
                f"need it to be {shape}; {FETCH_AGAIN}."
            )
        entries[name] = entry
    if stored:
        raise CheckpointError(
            f"it holds {next(iter(stored)):.80}, which is no part of a plain Llama. {OTHER_RUNNER}"
        )
    return entries


def _row_bytes(name: str, entry: Entry) -> int:
    if entry.kind in _FLOATS:
        return entry.shape[-1] * np.dtype(_FLOATS[entry.kind][1]).itemsize
    group, size = _group(entry.kind)
    if len(entry.shape) != 2 or entry.shape[1] % group:
        raise CheckpointError(
            f"{name} is {entry.shape}, which is not rows of whole groups of {group}; {FETCH_AGAIN}."
        )
    return entry.shape[1] // group * size


def _group(number: int) -> tuple[int, int]:
    """The weights and the bytes in a group of a type, once the library proves able to read it."""
    if known := {**BLOCK_TYPES, 8: Q8_0}.get(number):
        return known.weights, known.size
    import gguf

    label = f"number {number}"
    try:
        kind = gguf.GGMLQuantizationType(number)
        label, (group, size) = kind.name, gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros((1, size), np.uint8), kind)
    except (ValueError, NotImplementedError):
        raise CheckpointError(
            f"it has tensors of type {label}, which the gguf library cannot read. "
            "Upgrade that library, or use the model's Q8_0, Q4_K_M or F16 file."
        ) from None
    return group, size


def _tensor(file: WeightsFile, name: str, entry: Entry, row_bytes: int) -> Tensor:
    shape = entry.shape
    if entry.kind in _FLOATS:
        dtype, bits = _FLOATS[entry.kind]
        return Tensor(name, shape, dtype, file.rows(entry.offset, shape, bits))
    return block_tensor(
        name, shape, entry.kind, file.rows(entry.offset, (shape[0], row_bytes), "u1")
    )
