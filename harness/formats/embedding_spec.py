"""How a model's last layer becomes a vector, as sentence-transformers' files or GGUF state it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.checkpoint import Config
from harness.errors import CheckpointError
from harness.files.reading import read_json, read_text
from harness.formats.settings import drop_nulls
from harness.tasks import Task
from harness.tokenizer.config import CONFIG as TOKENIZER_CONFIG

MODULES, PROMPTS = "modules.json", "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
# The files that are read here, besides the tokenizer's.
FILES = re.compile(rf"{MODULES}|{PROMPTS}|{TRANSFORMER}|\d+_Pooling/config\.json")

# Each pooling mode, in the order in which several are joined, and its flag in older files.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_GGUF_POOLING = {1: "mean", 2: "cls", 3: "lasttoken"}  # by pooling_type
GGUF_RANK = 4
_PIPELINES = (["Transformer"], ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
# These settings of the Transformer module change its input, and are not implemented.
_UNIMPLEMENTED = ("processing_kwargs", "query_length", "document_length", "query_expansion")
_OTHER_RUNNER = "Choose another model, or run this one with sentence-transformers."


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec:
    """The defaults are what sentence-transformers gives a plain BERT."""

    pooling: tuple[str, ...] = ("mean",)  # keys of POOLING_FLAGS; their vectors are joined
    normalize: bool = False
    include_prompt: bool = True  # whether the prompt's tokens are pooled
    max_tokens: int | None = None  # of one input, with its special tokens
    lowercase: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    truncate_dim: int | None = None  # Only so many values are kept, after normalising.


def task_of(config: Config, spec: EmbeddingSpec | None) -> Task:
    return "embed" if spec and not config.encoder else config.task


def has_pooling(folder: Path) -> bool:
    """True if the folder is a sentence-transformers embedding model."""
    return "Pooling" in _modules(folder)


def from_folder(folder: Path) -> EmbeddingSpec:
    modules = _modules(folder)
    # As in sentence-transformers, its other files count only beside modules.json.
    transformer, model = (_File(folder / it, bool(modules)) for it in (TRANSFORMER, PROMPTS))
    tokenizer = _File(folder / TOKENIZER_CONFIG)
    if keys := [key for key in _UNIMPLEMENTED if transformer.fields.get(key)]:
        raise transformer.unimplemented(keys[0])
    if "message" in transformer.get("modality_config", {}):
        raise transformer.unimplemented("modality_config", "puts each text in a chat template")
    if tokenizer.get("truncation_side", "right") != "right":
        raise tokenizer.unimplemented("truncation_side")

    prompts = drop_nulls(model.get("prompts", {}))
    if not all(isinstance(prompt, str) for prompt in prompts.values()):
        raise model.invalid("prompts")
    prompts = {"query": "", "document": ""} | prompts
    default_name = model.get("default_prompt_name", "")
    if default_name and default_name not in prompts:
        raise model.invalid("default_prompt_name")
    pooling = _File(folder / modules.get("Pooling", "") / "config.json", "Pooling" in modules)
    if "Pooling" in modules and not pooling.fields:
        raise CheckpointError(f"{pooling.path} is missing, though {MODULES} lists it. Download it.")
    return EmbeddingSpec(
        pooling=_pooling_modes(pooling),
        normalize="Normalize" in modules,
        include_prompt=pooling.get("include_prompt", True),
        max_tokens=transformer.count("max_seq_length") or tokenizer.count("model_max_length"),
        lowercase=transformer.get("do_lower_case", False),
        prompts=prompts,
        default_prompt=prompts[default_name] if default_name else "",
        truncate_dim=model.count("truncate_dim"),
    )


def from_gguf(path: Path, metadata: Mapping[str, Any], is_encoder: bool) -> EmbeddingSpec | None:
    """GGUF records the pooling alone. Vectors get unit length, as llama.cpp gives them."""
    kind = metadata.get(f"{metadata['general.architecture']}.pooling_type", 0)
    if kind in (0, GGUF_RANK):  # A decoder that ranks has a head, which its reader has refused.
        return EmbeddingSpec(normalize=True) if is_encoder else None
    if type(kind) is not int or kind not in _GGUF_POOLING:
        raise CheckpointError(
            f"{path} has the pooling_type {kind!s:.40}, which cannot be run. Convert it again."
        )
    return EmbeddingSpec(pooling=(_GGUF_POOLING[kind],), normalize=True)


def _modules(folder: Path) -> dict[str, str]:
    """Return the subfolder of each module that modules.json lists, by the module's class."""
    path = folder / MODULES
    if not path.exists():
        return {}
    try:
        listed = json.loads(read_text(path, CheckpointError))
        kinds = [re.sub(r"^sentence_transformers\.(\w+\.)*", "", it["type"]) for it in listed]
        subfolders = [re.fullmatch(r"[\w-]*", it["path"])[0] for it in listed]  # type: ignore[index]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise CheckpointError(
            f"{path} is not a list of modules, each with a type and a subfolder. "
            "Correct it, or download it again."
        ) from None
    if kinds not in _PIPELINES:
        raise CheckpointError(
            f"{path} lists {', '.join(kinds) or 'no module':.200}, and only "
            f"{', '.join(_PIPELINES[-1])} can be run, in that order. {_OTHER_RUNNER}"
        )
    return dict(zip(kinds, subfolders, strict=True))


def _pooling_modes(file: _File) -> tuple[str, ...]:
    flagged = [mode for mode, flag in POOLING_FLAGS.items() if file.get(flag, False)]
    stated = file.fields.get("pooling_mode") or flagged or "mean"
    modes = stated if isinstance(stated, list) else [stated]
    if len(modes) > len(POOLING_FLAGS) or not all(str(mode) in POOLING_FLAGS for mode in modes):
        raise file.unimplemented("pooling_mode")
    return tuple(modes)


class _File:
    """One JSON file's settings, each checked as it is read. A missing file has none."""

    def __init__(self, path: Path, is_used: bool = True) -> None:
        self.path = path
        self.fields = drop_nulls(
            read_json(path, CheckpointError) if is_used and path.exists() else {}
        )

    def get(self, key: str, default: Any) -> Any:
        value = self.fields.get(key, default)
        if type(value) is not type(default):
            raise self.invalid(key)
        return value

    def count(self, key: str) -> int | None:
        """transformers writes 1e30 for no limit, which some programs save as a float."""
        value = self.fields.get(key)
        if value is not None and not (type(value) in (int, float) and value >= 1):
            raise self.invalid(key)
        return None if value is None or value > 1e9 else int(value)

    def invalid(self, key: str) -> CheckpointError:
        return CheckpointError(
            f"In {self.path}, {key} is {self.fields[key]!r:.60}, which is not valid. "
            "Correct it, or download it again."
        )

    def unimplemented(self, key: str, effect: str = "") -> CheckpointError:
        found = effect or f"is {self.fields[key]!r:.60}"
        return CheckpointError(
            f"In {self.path}, {key} {found}, which cannot be run. {_OTHER_RUNNER}"
        )
