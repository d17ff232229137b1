"""Gemma 4's E models: per-layer embeddings, shared KV caches and two head sizes.

``Config.head_dim`` is the head size of the sliding layers, as in config.json.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from harness.checkpoint import Config, LayerKind
from harness.errors import CheckpointError
from harness.formats.dialects import Dialect, Fields
from harness.formats.settings import (
    FULL,
    SLIDING,
    Settings,
    get_flag,
    get_int,
    get_per_layer,
    get_positive,
    layer_count,
    layer_types_of,
    refusal,
)
from harness.rope import LinearScaling

SOFTCAP = "final_logit_softcapping"
# In GGUF these keys describe the full layers. With the suffix _swa, they describe the sliding ones.
HEAD_KEYS = ("attention.key_length", "attention.value_length", "rope.dimension_count")
WIDTHS, SHARED = "feed_forward_length", "attention.shared_kv_layers"


class Gemma4(Dialect):
    refused_keys = ("enable_moe_block", "attention_k_eq_v")
    own_keys = (SOFTCAP, "use_bidirectional_attention")

    def normalise_hf(self, settings: Settings) -> dict[str, Any]:
        # With "vision", only an image's tokens have bidirectional attention.
        if settings.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise refusal("use_bidirectional_attention applies to text")
        count = layer_count(settings)
        default = {"layer_types": [SLIDING if (n + 1) % 6 else FULL for n in range(count)]}
        types = get_per_layer({**default, **settings}, "layer_types", count, (FULL, SLIDING))
        return {"layer_types": [*types[:-1], FULL]}  # transformers forces the last to be full.

    def read_hf(self, settings: Settings) -> Fields:
        ple_dim = get_int(settings, "hidden_size_per_layer_input", lowest=0)
        if ple_dim and settings["vocab_size_per_layer_input"] != settings["vocab_size"]:
            raise refusal("vocab_size_per_layer_input differs from vocab_size")
        types, n_shared = settings["layer_types"], get_int(settings, "num_kv_shared_layers", 0)
        width, is_doubled = settings["intermediate_size"], get_flag(settings, "use_double_wide_mlp")
        kinds = (
            LayerKind(
                head_dim=head_dim,
                hidden_dim=2 * width if is_doubled and source is not None else width,
                kv_from=source,
            )
            for head_dim, source in zip(
                _head_dims(settings), _kv_sources(types, n_shared), strict=True
            )
        )
        return _fields(settings) | {"layer_kinds": tuple(kinds), "ple_dim": ple_dim}

    def write_hf(self, config: Config) -> dict[str, Any]:
        return {
            "global_head_dim": config.rope_head_dim(0),
            "num_kv_shared_layers": _n_shared(config),
            "use_double_wide_mlp": any(kind.hidden_dim for kind in config.layer_kinds),
            "hidden_size_per_layer_input": config.ple_dim,
            "vocab_size_per_layer_input": config.vocab_size,
            SOFTCAP: config.logit_softcap and float(config.logit_softcap),
        }

    def normalise_gguf(self, settings: Settings) -> dict[str, Any]:
        sliding = get_int(settings, HEAD_KEYS[0] + "_swa")
        shared = {key: settings.get(key + "_swa", sliding) for key in HEAD_KEYS} | {SOFTCAP: 0}
        widths = settings.get(WIDTHS)
        return shared | ({WIDTHS: widths[0]} if isinstance(widths, list) and widths else {})

    def read_gguf(self, settings: Settings, config: Config, tensors: Collection[str]) -> Fields:
        full = get_int(settings, HEAD_KEYS[0])
        for key in HEAD_KEYS:
            if settings.get(key, full) != full:
                raise refusal(f"{key} differs from the head size")
        types, widths = layer_types_of(config), settings[WIDTHS]
        widths = widths if isinstance(widths, list) else [widths] * config.n_layers
        if len(widths) != config.n_layers:
            raise CheckpointError(f"{WIDTHS} must list all {config.n_layers} layers.")
        sources = _kv_sources(types, get_int({SHARED: 0, **settings}, SHARED, lowest=0))
        kinds = (
            LayerKind(head_dim=full if kind == FULL else 0, hidden_dim=width, kv_from=source)
            for kind, width, source in zip(types, widths, sources, strict=True)
        )
        return _fields(settings) | {
            "layer_kinds": tuple(kinds),
            "ple_dim": get_int(settings, "embedding_length_per_layer_input", lowest=0),
            "layer_scale": "layer_output_scale" in tensors,
        }

    def write_gguf(self, config: Config) -> dict[str, Any]:
        return {
            **dict.fromkeys(HEAD_KEYS, config.rope_head_dim(0)),
            **{key + "_swa": config.head_dim for key in HEAD_KEYS},
            WIDTHS: [config.layer_kind(n).hidden_dim for n in range(config.n_layers)],
            SHARED: _n_shared(config),
            "embedding_length_per_layer_input": config.ple_dim,
            SOFTCAP: float(config.logit_softcap or 0),
        }

    def llama_cpp_lacks(self, config: Config) -> Iterator[str]:
        # It assumes that the last two layers with caches are a sliding and then a full one.
        types, n_own = layer_types_of(config), config.n_layers - _n_shared(config)
        if n_own < len(types) and types[:n_own][-2:] != [SLIDING, FULL]:
            yield "this num_kv_shared_layers"
        if {*types} != {FULL, SLIDING}:
            yield "attention that is all full or all sliding"
        if isinstance(config.rope_scaling, LinearScaling):
            yield "linear RoPE scaling"


def _fields(settings: Settings) -> Fields:
    cap = float(get_positive(settings, SOFTCAP)) if settings.get(SOFTCAP) else None
    return {"attention_scale": 1.0, "v_norm": True, "layer_scale": True, "logit_softcap": cap}


def _head_dims(settings: Settings) -> list[int]:
    """Return each layer's head size. ``per_layer_config`` outranks ``global_head_dim``."""
    types, layers = settings["layer_types"], settings.get("per_layer_config")
    if layers is None:
        return [get_int(settings, "global_head_dim" if it == FULL else "head_dim") for it in types]
    sizes = {str(n): settings["head_dim"] for n in range(len(types))}
    if not isinstance(layers, dict):
        raise CheckpointError("per_layer_config must be a JSON object.")
    for index, own in layers.items():
        layer = index.lstrip("0") or "0"
        if layer not in sizes or not isinstance(own, dict):
            raise CheckpointError(f"In per_layer_config, {index!r:.40} describes no layer.")
        for key in own.keys() - {"head_dim"}:
            if own[key] != settings.get(key):
                raise refusal(f"per_layer_config changes {key:.40}")
        sizes[layer] = get_int({**settings, **own}, "head_dim")
    return [*sizes.values()]


def _kv_sources(types: Sequence[str], n_shared: int) -> list[int | None]:
    """Each of the last ``n_shared`` layers reads the last cache of a layer of its own type."""
    n_own = max(0, len(types) - n_shared)
    last = {kind: index for index, kind in enumerate(types[:n_own])}
    if last.keys() != {*types}:
        raise refusal("num_kv_shared_layers leaves some layers without a KV cache to read")
    return [None if index < n_own else last[kind] for index, kind in enumerate(types)]


def _n_shared(config: Config) -> int:
    return sum(kind.kv_from is not None for kind in config.layer_kinds)
