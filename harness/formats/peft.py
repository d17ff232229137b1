"""Reading, merging and writing LoRA adapters in PEFT's format."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from harness.adapters import Adapters, LowRank, merged
from harness.checkpoint import Checkpoint, Config, Tensor
from harness.errors import CheckpointError
from harness.files.atomic import write_file
from harness.files.paths import within_project
from harness.files.reading import read_json
from harness.formats.architectures import ARCHITECTURES, naming_family
from harness.formats.base_record import BaseRecord
from harness.formats.huggingface import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_adapter
from harness.formats.layouts import HuggingFaceLayout, as_matrix
from harness.formats.safetensors import read_tensors, write_tensors
from harness.formats.settings import Settings, get_positive
from harness.formats.transforms import concatenated, same_values, sliced
from harness.formats.weights_file import PICKLE_REMEDY
from harness.tokenizer.config import as_json
from harness.trainer import Buffer

CONFIG, WEIGHTS = ADAPTER_CONFIG, ADAPTER_WEIGHTS
PREFIX = "base_model.model."  # of every tensor's name
BASE_KEY = "base_model_name_or_path"
MERGE_ELSEWHERE = "Merge it with PEFT's merge_and_unload, and use that model."

# Keys that we read or can ignore. Any other must be null, false or empty.
_KNOWN_KEYS = {
    *("peft_type", "task_type", BASE_KEY, "r", "lora_alpha", "use_rslora", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("rank_pattern", "alpha_pattern", "init_lora_weights", "eva_config", "runtime_config"),
    *("qalora_group_size", "megatron_core", "auto_mapping", "peft_version", "inference_mode"),
    *("revision", "modules_to_save", "ensure_weight_tying"),
}
# Other ways to initialise an adapter, such as PiSSA, also change the base's weights.
_SUPPORTED_INITS = (None, True, False, "gaussian", "eva", "orthogonal")
_VOCABULARY_TENSORS = ("embedding", "classifier")


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Read adapter_config.json, and refuse any option that is not supported."""
    if not is_adapter(folder):
        raise CheckpointError(
            f"{folder} has no {CONFIG}. Give a PEFT folder, or a run with --lora."
        )
    settings = read_json(folder / CONFIG, CheckpointError)
    allowed: dict[str, Any] = {"peft_type": ["LORA"], "task_type": [None, "CAUSAL_LM"]}
    allowed["init_lora_weights"] = _SUPPORTED_INITS
    for key, value in settings.items():
        is_supported = value in allowed[key] if key in allowed else key in _KNOWN_KEYS or not value
        if not is_supported:
            raise CheckpointError(
                f"In {folder / CONFIG}, {key:.40} is {value!r:.60}, which is not supported. "
                + MERGE_ELSEWHERE
            )
    return settings


def read_updates(folder: Path, base: Config) -> dict[str, LowRank]:
    """Read an adapter that holds only LoRA matrices, with our tensor names and row order."""
    settings, stored, layout = _open(folder, base)
    updates = _pop_updates(stored, layout, settings, folder)
    _require_all_used(stored, bool(updates), folder)
    return updates


def merge_adapter(folder: Path, base: Checkpoint, stacked: Checkpoint) -> Checkpoint:
    """Merge an adapter into ``stacked``, which is ``base`` with any earlier adapters merged in.

    As in PEFT, a tied embedding and classifier are untied if the adapter changes them differently.
    """
    settings, stored, layout = _open(folder, base.config)
    original, tensors = base.untied().tensors, dict(stacked.untied().tensors)
    saved = _pop_full_tensors(stored, layout, settings)
    changed = {name: it for name, it in saved.items() if not same_values(it, original[name])}
    for name in changed:
        if not same_values(tensors[name], original[name]):
            raise CheckpointError(
                f"{folder} replaces {_module(layout.key(name))}, which an earlier adapter has "
                "changed. Use only one of them."
            )
    tensors |= changed
    # Tokens may have been added for the training.
    config = replace(stacked.config, tied=False, vocab_size=tensors["embedding"].shape[0])
    for name, shape in config.tensor_shapes().items():
        if tensors[name].shape != shape:
            raise _wrong_base(folder, settings, _module(layout.key(name)), shape)
    updates = _pop_updates(stored, HuggingFaceLayout(config, layout.family), settings, folder)
    _require_all_used(stored, bool(updates or saved), folder)
    tensors = dict(merged(Checkpoint(config, tensors), updates).tensors)
    is_touched = not {"embedding", "classifier"}.isdisjoint([*changed, *updates])
    if stacked.config.tied and (
        not is_touched or same_values(tensors["embedding"], tensors["classifier"])
    ):
        del tensors["classifier"]
    return Checkpoint(replace(config, tied="classifier" not in tensors), tensors)


def write_adapter(
    folder: Path, base: Config, name: str, adapters: Adapters, values: Mapping[str, Buffer]
) -> None:
    """Write a Trainer's adapter ``values``. ``name`` is the base model's name.

    Where transformers fuses n matrices, their adapters become one of n times the rank, whose B is
    block diagonal.
    """
    layout, rank = HuggingFaceLayout(base, naming_family(base)), adapters.rank
    tensors, n_parts = {}, {}
    for key, stored in layout.stored.items():
        if not all(f"{part}.lora_a" in values for part in stored.parts):
            continue
        module, count = _module(key), len(stored.parts)
        a, b = [], {}
        for index, part in enumerate(stored.parts):
            a.append(Tensor.from_array(part, values[f"{part}.lora_a"]))
            zeros = (0, 0), (index * rank, (count - 1 - index) * rank)
            b[part] = Tensor.from_array(part, np.pad(values[f"{part}.lora_b"], zeros))
        tensors[_lora_key(module, "A")] = concatenated(a)
        tensors[_lora_key(module, "B")] = layout.write_rows(key, b)
        n_parts[module.rpartition(".")[2]] = count
    write_tensors(folder / WEIGHTS, tensors)
    settings: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"}
    settings |= {"r": rank, "lora_alpha": adapters.alpha, "target_modules": [*n_parts]}
    if fused := {target: count for target, count in n_parts.items() if count > 1}:
        settings["rank_pattern"] = {target: n * rank for target, n in fused.items()}
        settings["alpha_pattern"] = {target: n * adapters.alpha for target, n in fused.items()}
    _write_config(folder, settings, name)


def rename_base(folder: Path, name: str) -> None:
    """Change the name by which one of our adapters refers to its base."""
    _write_config(folder, read_adapter_config(folder), name)
    if record := BaseRecord.read(folder):
        record.name = name
        record.write(folder)


def _open(folder: Path, base: Config) -> tuple[Settings, dict[str, Tensor], HuggingFaceLayout]:
    """Return an adapter's settings and tensors, and the layout of the base that it names."""
    settings = {"lora_alpha": 8} | read_adapter_config(folder)
    if not (folder / WEIGHTS).is_file():
        pickled = (folder / "adapter_model.bin").exists()
        remedy = f"adapter_model.bin is a pickle. {PICKLE_REMEDY}" if pickled else "Download it."
        raise CheckpointError(f"{folder} has no {WEIGHTS}. {remedy}")
    family, tensors = naming_family(base), read_tensors(folder / WEIGHTS, reshape=as_matrix)
    stored = {family.current_name(key): tensor for key, tensor in tensors.items()}

    def n_adapted(layout: HuggingFaceLayout) -> int:
        return sum(_lora_key(_module(key), "A") in stored for key in layout.stored)

    # GGUF does not tell some families apart, such as Granite 3 and 4, but their modules differ.
    alike = [it for it in ARCHITECTURES if it.gguf_name == family.gguf_name and it is not family]
    layouts = (HuggingFaceLayout(base, it) for it in (family, *alike))
    return settings, stored, max(layouts, key=n_adapted)


def _pop_full_tensors(
    stored: dict[str, Tensor], base: HuggingFaceLayout, settings: Settings
) -> dict[str, Tensor]:
    """Remove and return whole tensors: ``modules_to_save``, biases and saved embeddings."""
    copied = settings.get("modules_to_save") or []
    if not (isinstance(copied, list) and all(isinstance(it, str) for it in copied)):
        raise CheckpointError("modules_to_save must be a list of names. Correct it.")
    saved, shared = dict[str, Tensor](), None
    layout = HuggingFaceLayout(replace(base.config, tied=False), base.family)
    for key, entry in layout.stored.items():
        module, _, kind = key.rpartition(".")
        plain, copy, wrapped, original = (
            stored.pop(f"{PREFIX}{module}.{wrapper}{kind}", None)
            for wrapper in ("", "modules_to_save.", "base_layer.", "original_module.")
        )
        is_vocabulary = not entry.parts.keys().isdisjoint(_VOCABULARY_TENSORS)
        if tensor := plain or copy or wrapped:
            shape = as_matrix(entry.shape)
            if tensor.shape[1:] != shape[1:] or (not is_vocabulary and tensor.shape != shape):
                stored[tensor.name] = tensor  # It is reported as unused.
                continue
            saved |= layout.read(key, tensor)
        if is_vocabulary:
            # PEFT trains a copy of a module in modules_to_save. Any other saved tensor is the
            # base's own, so a tied embedding and classifier share it.
            shared = shared or (original if module.endswith(tuple(copied)) else tensor)
    if base.config.tied and shared and shared.shape[1:] == (base.config.dim,):
        return {name: replace(shared, name=name) for name in _VOCABULARY_TENSORS} | saved
    return saved


def _pop_updates(
    stored: dict[str, Tensor], layout: HuggingFaceLayout, settings: Settings, folder: Path
) -> dict[str, LowRank]:
    """Remove each pair of LoRA matrices from ``stored``, and return them by our tensor names."""
    updates: dict[str, LowRank] = {}
    for key, entry in layout.stored.items():
        module, [spec, *_] = _module(key), entry.parts.values()
        is_embedding = spec.role == "embedding"
        keys = [
            f"{PREFIX}{module}.lora_embedding_{it}" if is_embedding else _lora_key(module, it)
            for it in "AB"
        ]
        if len(entry.shape) != 2 or keys[0] not in stored:
            continue
        a, b = stored.pop(keys[0]), stored.pop(keys[1], None)
        rank = a.shape[0] if a.shape else 0
        outputs, inputs = reversed(entry.shape) if is_embedding else entry.shape
        if not (rank and b and (a.shape, b.shape) == ((rank, inputs), (outputs, rank))):
            raise _wrong_base(folder, settings, module, entry.shape)
        # Patterns match the module's name as the adapter spells it.
        alpha = _alpha(settings, a.name.removeprefix(PREFIX).rpartition(".lora_")[0])
        scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        # An embedding has a row for each input, so its update is the transpose of B A.
        if is_embedding:
            a, b = (Tensor.from_array(it.name, it.float32().T) for it in (b, a))
        parts = {
            name: LowRank(layout.read_columns(name, a), rows, scale)
            for name, rows in layout.read_rows(key, b).items()
        }
        updates |= _without_zero_blocks(parts)
    return updates


def _without_zero_blocks(parts: dict[str, LowRank]) -> dict[str, LowRank]:
    """If a fused matrix's B is block diagonal, give each part only its own share of the rank."""
    rank, left = divmod(next(iter(parts.values())).a.shape[0], len(parts))
    if len(parts) == 1 or left:
        return parts
    separate = {}
    for index, (name, (a, b, scale)) in enumerate(parts.items()):
        values, own = b.float32(), slice(index * rank, (index + 1) * rank)
        if np.delete(values, own, axis=1).any():
            return parts
        block = Tensor.from_array(b.name, values[:, own])
        separate[name] = LowRank(sliced(a, own.start, rank), block, scale)
    return separate


def _wrong_base(
    folder: Path, settings: Settings, module: str, shape: tuple[int, ...]
) -> CheckpointError:
    return CheckpointError(
        f"{folder} is an adapter for another base: its {module} does not fit a matrix of "
        f"{shape}. Use it with {settings.get(BASE_KEY) or 'its own base'!s:.200}."
    )


def _require_all_used(left: Mapping[str, Tensor], used_any: bool, folder: Path) -> None:
    if left or not used_any:
        raise CheckpointError(
            f"{folder / WEIGHTS} holds {next(iter(left), 'no adapter'):.100}, which cannot be "
            f"applied to this model. Check that this is its base. If it is: {MERGE_ELSEWHERE}"
        )


def _write_config(folder: Path, settings: Settings, base: str) -> None:
    """Write adapter_config.json. It gets shared, so a local base's path is made relative."""
    named: dict[str, Any] = {BASE_KEY: within_project(base, folder), "revision": None}
    if pinned := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)@([^/:]+)", base):  # PEFT keeps them apart.
        named = {BASE_KEY: pinned[1], "revision": unquote(pinned[2])}
    write_file(folder / CONFIG, as_json({**settings, **named}))


def _module(key: str) -> str:
    return key.removesuffix(".weight")


def _lora_key(module: str, part: str) -> str:
    return f"{PREFIX}{module}.lora_{part}.weight"


def _alpha(settings: Settings, module: str) -> float:
    patterns = settings.get("alpha_pattern") or {}
    if not isinstance(patterns, dict):
        raise CheckpointError("alpha_pattern must be a JSON object. Correct it.")
    for pattern in patterns:
        try:
            # With more repetitions or groups, a match could take for ever.
            operators = sum(map(pattern.count, "*+?{("))
            if len(pattern) > 200 or operators > 4 or re.search(r"\)[*+{]", pattern):
                raise re.error("it is too complex")
            if re.match(rf"(.*\.)?({pattern})$", module):
                return float(get_positive(patterns, pattern))
        except (re.error, OverflowError) as error:
            raise CheckpointError(
                f"The alpha_pattern {pattern!r:.80} cannot be used: {error}. {MERGE_ELSEWHERE}"
            ) from None
    return float(get_positive(settings, "lora_alpha"))
