"""Qwen3.5, in which most layers use the gated delta rule and the rest use gated attention."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from harness.checkpoint import Config, DeltaSpec, LayerKind
from harness.formats.dialects import Dialect, Fields
from harness.formats.settings import (
    FULL,
    LINEAR,
    Settings,
    get_int,
    get_per_layer,
    layer_count,
    layer_types_of,
)

# config.json's keys, in the order of DeltaSpec's fields.
DELTA_KEYS = (
    *("linear_num_key_heads", "linear_num_value_heads"),
    *("linear_key_head_dim", "linear_value_head_dim"),
)
INTERVAL, RECURRENT = "full_attention_interval", "attention.recurrent_layers"
DRAFT_LAYERS = "nextn_predict_layers"  # GGUF counts the draft head's layers in block_count.
NO_DELTA = DeltaSpec(0, 0, 0, 0)


class Qwen35(Dialect):
    def read_hf(self, settings: Settings) -> Fields:
        count = layer_count(settings)
        if "layer_types" in settings:
            types = get_per_layer(settings, "layer_types", count, (LINEAR, FULL))
            is_linear = [kind == LINEAR for kind in types]
        else:
            is_linear = _by_interval(settings, count)
        delta = DeltaSpec(*(get_int(settings, key) for key in DELTA_KEYS))
        return _fields(is_linear, delta, get_int(settings, "linear_conv_kernel_dim"))

    def write_hf(self, config: Config) -> dict[str, Any]:
        return dict(zip(DELTA_KEYS, config.delta or NO_DELTA, strict=True)) | {
            "layer_types": layer_types_of(config),
            "linear_conv_kernel_dim": config.conv_taps,
            "partial_rotary_factor": (config.rope_dim or config.head_dim) / config.head_dim,
        }

    def normalise_gguf(self, settings: Settings) -> dict[str, Any]:
        n_draft = get_int({DRAFT_LAYERS: 0, **settings}, DRAFT_LAYERS, lowest=0)
        return {
            "block_count": layer_count(settings, "block_count") - n_draft,
            "rope.dimension_count": get_int(settings, "attention.key_length"),
        }

    def read_gguf(self, settings: Settings, config: Config, tensors: Collection[str]) -> Fields:
        if RECURRENT in settings:
            is_linear = get_per_layer(settings, RECURRENT, config.n_layers, (False, True))
        else:
            is_linear = _by_interval(settings, config.n_layers)
        keys = "group_count", "time_step_rank", "state_size", "inner_size", "conv_kernel"
        key_heads, value_heads, key_dim, width, taps = (get_int(settings, f"ssm.{k}") for k in keys)
        delta = DeltaSpec(key_heads, value_heads, key_dim, width // value_heads)
        return _fields(is_linear, delta, taps) | {"rope_dim": settings.get("rope.dimension_count")}

    def write_gguf(self, config: Config) -> dict[str, Any]:
        delta, rope_dim = config.delta or NO_DELTA, config.rope_dim or config.head_dim
        is_linear = [kind == LINEAR for kind in layer_types_of(config)]
        return {
            RECURRENT: is_linear,
            INTERVAL: [*is_linear, False].index(False) + 1,  # Older llama.cpp reads only this.
            "ssm.group_count": delta.n_key_heads,
            "ssm.time_step_rank": delta.n_value_heads,
            "ssm.state_size": delta.key_dim,
            "ssm.inner_size": delta.n_value_heads * delta.value_dim,
            "ssm.conv_kernel": config.conv_taps,
            "rope.dimension_count": rope_dim,
            # M-RoPE interleaves the pairs over three position axes, which are equal for text.
            "rope.dimension_sections": [*((rope_dim // 2 + n) // 3 for n in (2, 1, 0)), 0],
        }

    def llama_cpp_lacks(self, config: Config) -> Iterator[str]:
        if config.delta and config.delta.key_dim != config.delta.value_dim:
            yield "a linear_value_head_dim other than linear_key_head_dim"
        if config.conv_taps == 1:
            yield "a convolution of one tap"


def _by_interval(settings: Settings, count: int) -> list[bool]:
    interval = get_int({INTERVAL: 4, **settings}, INTERVAL)
    return [(layer + 1) % interval > 0 for layer in range(count)]


def _fields(is_linear: Sequence[bool], delta: DeltaSpec, taps: int) -> Fields:
    kinds = tuple(LayerKind("delta" if flag else "attention") for flag in is_linear)
    return {"layer_kinds": kinds, "delta": delta, "conv_taps": taps, "attention_gate": "element"}
