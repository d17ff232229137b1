"""Checked access to a model's settings, in config.json or in GGUF's metadata."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from harness.checkpoint import LIMITS, Config
from harness.errors import CheckpointError

Settings = Mapping[str, Any]  # config.json, or GGUF metadata without the family's prefix

OTHER_RUNNER = "Choose another model, or run this one with transformers or llama.cpp."
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"  # layer_types


def refusal(found: str) -> CheckpointError:
    """Return the error for a setting that is not implemented."""
    return CheckpointError(f"{found}, which cannot be run. {OTHER_RUNNER}")


def get_positive(settings: Settings, key: str) -> Any:
    """Return a positive number that is well within float32's range."""
    value = settings[key]
    if type(value) not in (int, float) or not 1e-30 < value < 1e30:
        raise CheckpointError(f"{key} is {value!r:.40}, but must be a positive number.")
    return value


def get_int(settings: Settings, key: str, lowest: int = 1, highest: int | None = None) -> int:
    value = settings.get(key)
    if type(value) is not int or value < lowest:
        raise CheckpointError(f"{key} is {value!r:.40}, but must be a whole number from {lowest}.")
    if highest is not None and value > highest:
        raise CheckpointError(f"{key} is {value!r:.40}, but must be at most {highest:,}.")
    return value


def get_per_layer(settings: Settings, key: str, count: int, kinds: Collection[Any]) -> list[Any]:
    """Return a list that has one of ``kinds`` for each of ``count`` layers."""
    values = settings[key]
    if not isinstance(values, list) or len(values) < count:
        raise CheckpointError(f"{key} is {values!r:.40}, but must list all {count} layers.")
    for value in values[:count]:
        if value not in kinds:
            raise refusal(f"{key} holds {value!r:.40}")
    return values[:count]


def drop_nulls(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def get_flag(settings: Settings, key: str) -> bool:
    value = settings.get(key, False)
    if not isinstance(value, bool):
        raise CheckpointError(f"{key} is {value!r:.40}, but must be true or false.")
    return value


def layer_count(settings: Settings, key: str = "num_hidden_layers") -> int:
    """Return the number of layers, once it is safe to make a list of that length."""
    return get_int(settings, key, highest=LIMITS["n_layers"])


def layer_types_of(config: Config) -> list[str]:
    """Return transformers' name for the type of each layer."""
    others = {"conv": "conv", "delta": LINEAR}
    return [
        others.get(config.layer_kind(n).mixer, SLIDING if config.layer_spec(n).window else FULL)
        for n in range(config.n_layers)
    ]
