"""Taking one setting of a model file, which may hold anything."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from harness.errors import CheckpointError

OTHER_RUNNER = "Choose another model, or run this one with transformers or llama.cpp."


def positive(settings: Mapping[str, Any], key: str) -> Any:
    """A setting that float32 holds with room to spare."""
    value = settings[key]
    if type(value) not in (int, float) or not 1e-30 < value < 1e30:
        raise CheckpointError(f"{key} is {value!r:.40}, but must be a positive number.")
    return value


def whole(settings: Mapping[str, Any], key: str, lowest: int = 1) -> int:
    value = settings.get(key)
    if type(value) is not int or value < lowest:
        raise CheckpointError(f"{key} is {value!r:.40}, but must be a whole number from {lowest}.")
    return value


def listed(settings: Mapping[str, Any], key: str, count: int, kinds: Collection[Any]) -> list[Any]:
    """One of ``kinds`` for each layer."""
    values = settings[key]
    if not isinstance(values, list) or len(values) < count:
        raise CheckpointError(f"{key} is {values!r:.40}, but must list all {count} layers.")
    for value in values[:count]:
        if value not in kinds:
            raise CheckpointError(f"{key} holds {value!r:.40}, which cannot be run. {OTHER_RUNNER}")
    return values[:count]


def without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
