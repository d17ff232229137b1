"""The model families that files may name, one row each."""

from __future__ import annotations

from typing import NamedTuple

from harness.checkpoint import Config
from harness.errors import CheckpointError


class Architecture(NamedTuple):
    model_type: str  # in config.json
    classes: tuple[str, ...]  # in config.json; the first is written
    gguf_name: str
    features: frozenset[str] = frozenset()  # those of Config.features that its files can express


ARCHITECTURES = (Architecture("llama", ("LlamaForCausalLM", "LLaMAForCausalLM"), "llama"),)


def by_model_type(name: object) -> Architecture | None:
    return next((row for row in ARCHITECTURES if row.model_type == name), None)


def by_gguf_name(name: object) -> Architecture | None:
    return next((row for row in ARCHITECTURES if row.gguf_name == name), None)


def architecture_for(config: Config) -> Architecture:
    """The first family whose name would make another program compute this model."""
    for row in ARCHITECTURES:
        if config.features <= row.features:
            return row
    raise CheckpointError(
        f"No architecture that can be written has {' and '.join(sorted(config.features))}, "
        "so the file would compute something else. Keep this model in its own format."
    )
