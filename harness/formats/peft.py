"""PEFT's folder of LoRA adapters."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.adapters import Adapters, LowRank
from harness.checkpoint import Config, Tensor
from harness.errors import CheckpointError
from harness.files.atomic import atomic_write
from harness.files.reading import read_json
from harness.formats.huggingface import ADAPTER_CONFIG, stored_name
from harness.formats.row_order import with_adjacent_pairs, with_split_pairs
from harness.formats.safetensors_file import read_tensors, write_tensors
from harness.formats.signatures import PICKLE_REMEDY
from harness.formats.values import positive
from harness.text.description import as_json
from harness.trainer import Buffer

CONFIG, WEIGHTS = ADAPTER_CONFIG, "adapter_model.safetensors"
BASE_KEY = "base_model_name_or_path"
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
MERGE_ELSEWHERE = "Merge it with PEFT's merge_and_unload, and use that model."

# Keys that are read, or that the tensors make needless. Any other must be null, false or empty.
_KNOWN = {
    *("peft_type", "task_type", BASE_KEY, "r", "lora_alpha", "use_rslora", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("rank_pattern", "alpha_pattern", "init_lora_weights", "eva_config", "runtime_config"),
    *("qalora_group_size", "megatron_core", "auto_mapping", "peft_version", "inference_mode"),
    "revision",
}
_BASE_KEEPING_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def read_settings(folder: Path) -> dict[str, Any]:
    if not is_adapter(folder):
        raise CheckpointError(
            f"{folder} has no {CONFIG}. Give a PEFT folder, or a run with --lora."
        )
    settings = read_json(folder / CONFIG, CheckpointError)
    allowed: dict[str, Any] = {"peft_type": ["LORA"], "task_type": [None, "CAUSAL_LM"]}
    allowed |= {"bias": [None, "none"], "init_lora_weights": _BASE_KEEPING_STARTS}
    for key, value in settings.items():
        if value not in allowed[key] if key in allowed else value and key not in _KNOWN:
            raise CheckpointError(
                f"In {folder / CONFIG}, {key:.40} is {value!r:.60}, which is not supported. "
                + MERGE_ELSEWHERE
            )
    return settings


def read_updates(folder: Path, base: Config) -> dict[str, LowRank]:
    """By our names, and in our row order."""
    settings = {"lora_alpha": 8} | read_settings(folder)
    if not (folder / WEIGHTS).is_file():
        pickled = (folder / "adapter_model.bin").exists()
        remedy = f"adapter_model.bin is a pickle. {PICKLE_REMEDY}" if pickled else "Download it."
        raise CheckpointError(f"{folder} has no {WEIGHTS}. {remedy}")
    stored, updates = read_tensors(folder / WEIGHTS), {}
    for name, spec in base.tensor_specs().items():
        module = _module(name, base)
        if spec.role not in ("matrix", "classifier") or _key(module, "A") not in stored:
            continue
        a, b = stored.pop(_key(module, "A")), stored.pop(_key(module, "B"), None)
        rank = a.shape[0] if a.shape else 0
        if not (
            rank and b and (a.shape, b.shape) == ((rank, spec.shape[1]), (spec.shape[0], rank))
        ):
            raise CheckpointError(
                f"{folder} is an adapter for another base: its {module} does not fit a matrix of "
                f"{spec.shape}. Use it with {settings.get(BASE_KEY) or 'its own base'!s:.200}."
            )
        b = with_adjacent_pairs(b, base.head_dim) if spec.rotated else b
        scale = _alpha(settings, module) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        updates[name] = LowRank(a.float32(), b.float32(), scale)
    if stored or not updates:
        raise CheckpointError(
            f"{folder / WEIGHTS} holds {next(iter(stored), 'no adapter'):.100}, which cannot be "
            f"applied to this model. Check that this is its base. If it is: {MERGE_ELSEWHERE}"
        )
    return updates


def write_adapter(
    folder: Path, base: Config, name: str, adapters: Adapters, values: Mapping[str, Buffer]
) -> None:
    """``values`` are a Trainer's, and ``name`` is the base's."""
    tensors = {}
    for ours, spec in adapters.tensor_specs(base).items():
        matrix, _, part = ours.rpartition(".lora_")
        tensor = Tensor.from_array(ours, values[ours])
        tensor = with_split_pairs(tensor, base.head_dim) if spec.rotated else tensor
        tensors[_key(_module(matrix, base), part.upper())] = tensor
    write_tensors(folder / WEIGHTS, tensors)
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", BASE_KEY: name, "bias": "none"}
    sizes = {"r": adapters.rank, "lora_alpha": adapters.alpha, "target_modules": TARGETS}
    with atomic_write(folder / CONFIG) as file:
        file.write(as_json({**settings, **sizes}))


def _module(name: str, config: Config) -> str:
    return stored_name(name, config).removesuffix(".weight")


def _key(module: str, part: str) -> str:
    return f"base_model.model.{module}.lora_{part}.weight"


def _alpha(settings: Mapping[str, Any], module: str) -> float:
    patterns = settings.get("alpha_pattern") or {}
    if not isinstance(patterns, dict):
        raise CheckpointError("alpha_pattern must be a JSON object. Correct it.")
    for pattern in patterns:
        try:
            # With more repetitions or groups, a match could take for ever.
            if (
                len(pattern) > 200
                or sum(map(pattern.count, "*+?{(")) > 4
                or re.search(r"\)[*+{]", pattern)
            ):
                raise re.error("it is too complex")
            if re.match(rf"(.*\.)?({pattern})$", module):
                return float(positive(patterns, pattern))
        except (re.error, OverflowError) as error:
            raise CheckpointError(
                f"The alpha_pattern {pattern!r:.80} cannot be used: {error}. {MERGE_ELSEWHERE}"
            ) from None
    return float(positive(settings, "lora_alpha"))
