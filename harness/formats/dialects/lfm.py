"""Liquid's LFM2, its mixture of experts, and LFM3, in which most layers are short convolutions."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from harness.checkpoint import LIMITS, Config, ExpertSpec, LayerKind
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

CONV = "conv"
KV_HEADS = "attention.head_count_kv"  # In GGUF, a convolution layer has none.
SIGMOID = 2  # as GGUF's expert_gating_func


class Lfm(Dialect):
    """What the three families share."""

    refused_keys: tuple[str, ...] = ("conv_bias", "sliding_window")
    layer_types: tuple[str, ...] = (CONV, FULL)

    def normalise_hf(self, settings: Settings) -> dict[str, Any]:
        return {
            "rms_norm_eps": get_positive(settings, "norm_eps"),
            "tie_word_embeddings": settings.get("tie_embedding", settings["tie_word_embeddings"]),
        }

    def read_hf(self, settings: Settings) -> Fields:
        types = get_per_layer(settings, "layer_types", layer_count(settings), self.layer_types)
        return {
            "layer_kinds": _kinds([kind == CONV for kind in types]),
            "conv_taps": get_int(settings, "conv_L_cache"),
        }

    def write_hf(self, config: Config) -> dict[str, Any]:
        return {
            "norm_eps": config.norm_eps,
            "layer_types": layer_types_of(config),
            "conv_L_cache": config.conv_taps or 3,
            "conv_bias": False,
        }

    def normalise_gguf(self, settings: Settings) -> dict[str, Any]:
        if SLIDING not in self.layer_types and settings.get("attention.sliding_window"):
            raise refusal("attention.sliding_window is set")
        heads = settings.get(KV_HEADS)
        if not isinstance(heads, list):
            return {}
        in_use = next(filter(None, heads), 1)
        return {KV_HEADS: [count or in_use for count in heads]}

    def read_gguf(self, settings: Settings, config: Config, tensors: Collection[str]) -> Fields:
        heads = settings.get(KV_HEADS)
        return {
            "layer_kinds": _kinds([not it for it in heads] if isinstance(heads, list) else []),
            "conv_taps": get_int(settings, "shortconv.l_cache"),
        }

    def write_gguf(self, config: Config) -> dict[str, Any]:
        return {
            KV_HEADS: [0 if kind == CONV else config.n_kv_heads for kind in layer_types_of(config)],
            "shortconv.l_cache": config.conv_taps or 3,
        }

    def llama_cpp_lacks(self, config: Config) -> Iterator[str]:
        if config.conv_taps == 1:
            yield "a convolution of one tap"
        if SLIDING not in self.layer_types and config.q_dim != config.dim:
            yield "a head size other than dim / heads"


class Lfm2(Lfm):
    def normalise_hf(self, settings: Settings) -> dict[str, Any]:
        layers = range(layer_count(settings))
        attends = settings.get("full_attn_idxs", [*layers])
        if not isinstance(attends, list):
            raise CheckpointError(f"full_attn_idxs is {attends!r:.40}, but must list layers.")
        types = settings.get("layer_types", [FULL if n in attends else CONV for n in layers])
        derived = {"layer_types": types, "intermediate_size": _ffn_width(settings)}
        return super().normalise_hf(settings) | derived

    def write_hf(self, config: Config) -> dict[str, Any]:
        return super().write_hf(config) | {
            "block_ff_dim": config.hidden_dim,
            "block_auto_adjust_ff_dim": False,
            # llama.cpp's converter needs these two, although they have no effect.
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 1,
        }


class Lfm2Moe(Lfm):
    """The first layers are dense, and the rest are routed by sigmoid scores."""

    def read_hf(self, settings: Settings) -> Fields:
        keys = "num_experts", "num_experts_per_tok", "moe_intermediate_size"
        count, used, width = (get_int(settings, key) for key in keys)
        normalised = get_flag(settings, "norm_topk_prob")
        biased = get_flag(settings, "use_expert_bias")
        scale = float(get_positive(settings, "routed_scaling_factor"))
        experts = ExpertSpec(count, used, width, "sigmoid", normalised, biased, scale)
        n_dense = get_int(settings, "num_dense_layers", lowest=0)
        return _with_experts(super().read_hf(settings), experts, n_dense, layer_count(settings))

    def write_hf(self, config: Config) -> dict[str, Any]:
        experts = config.experts or ExpertSpec(0, 0, 0)
        return super().write_hf(config) | {
            "num_dense_layers": _n_dense(config),
            "num_experts": experts.n_experts,
            "num_experts_per_tok": experts.n_used,
            "moe_intermediate_size": experts.hidden_dim,
            "norm_topk_prob": experts.normalised,
            "use_expert_bias": experts.biased,
            "routed_scaling_factor": float(experts.scale),
        }

    def normalise_gguf(self, settings: Settings) -> dict[str, Any]:
        if get_int(settings, "expert_gating_func") != SIGMOID:
            raise refusal("expert_gating_func is not the sigmoid")
        return super().normalise_gguf(settings) | {"expert_count": 0}

    def read_gguf(self, settings: Settings, config: Config, tensors: Collection[str]) -> Fields:
        defaults = {"expert_weights_norm": True, "expert_weights_scale": 1.0}
        settings = {"leading_dense_block_count": 0, **defaults, **settings}
        keys = "expert_count", "expert_used_count", "expert_feed_forward_length"
        count, used, width = (get_int(settings, key) for key in keys)
        normalised, biased = get_flag(settings, "expert_weights_norm"), "exp_probs_b" in tensors
        scale = float(get_positive(settings, "expert_weights_scale"))
        experts = ExpertSpec(count, used, width, "sigmoid", normalised, biased, scale)
        n_dense = get_int(settings, "leading_dense_block_count", lowest=0)
        fields = super().read_gguf(settings, config, tensors)
        return _with_experts(fields, experts, n_dense, config.n_layers)

    def write_gguf(self, config: Config) -> dict[str, Any]:
        experts = config.experts or ExpertSpec(0, 0, 0)
        return super().write_gguf(config) | {
            "leading_dense_block_count": _n_dense(config),
            "expert_count": experts.n_experts,
            "expert_used_count": experts.n_used,
            "expert_feed_forward_length": experts.hidden_dim,
            "expert_gating_func": SIGMOID,
            "expert_weights_norm": experts.normalised,
            "expert_weights_scale": float(experts.scale),
        }

    def llama_cpp_lacks(self, config: Config) -> Iterator[str]:
        yield from super().llama_cpp_lacks(config)
        if experts := config.experts:
            if not experts.normalised:
                yield "norm_topk_prob set to false"
            if not experts.biased:
                yield "use_expert_bias set to false"
            if experts.scale != 1:
                yield "a routed_scaling_factor"


class Lfm3(Lfm):
    """LFM2 with sliding windows, and optionally post-norms and a gate on each head."""

    refused_keys = ("conv_bias",)
    layer_types = (CONV, FULL, SLIDING)

    def normalise_hf(self, settings: Settings) -> dict[str, Any]:
        period = SLIDING, CONV, FULL, CONV
        types = [period[n % 4] if n else CONV for n in range(layer_count(settings))]
        return {
            "layer_types": settings.get("layer_types", types),
            "rms_norm_eps": settings.get("norm_eps", settings["rms_norm_eps"]),
        }

    def read_hf(self, settings: Settings) -> Fields:
        return super().read_hf(settings) | {
            "post_norms": get_flag(settings, "use_sandwich_norm"),
            "attention_gate": "head" if get_flag(settings, "use_attention_gate") else None,
        }

    def write_hf(self, config: Config) -> dict[str, Any]:
        return super().write_hf(config) | {
            "use_sandwich_norm": config.post_norms,
            "use_attention_gate": bool(config.attention_gate),
        }

    def read_gguf(self, settings: Settings, config: Config, tensors: Collection[str]) -> Fields:
        return super().read_gguf(settings, config, tensors) | {
            "post_norms": "post_attention_norm" in tensors,
            "attention_gate": "head" if "attn_gate" in tensors else None,
        }

    def llama_cpp_lacks(self, config: Config) -> Iterator[str]:
        yield from super().llama_cpp_lacks(config)
        if not config.attention_gate:
            yield "use_attention_gate set to false"
        if not {FULL, SLIDING} <= {*layer_types_of(config)}:
            yield "attention that is all full or all sliding"
        if isinstance(config.rope_scaling, LinearScaling):
            yield "linear RoPE scaling"


def _kinds(is_conv: Sequence[bool]) -> tuple[LayerKind, ...]:
    return tuple(LayerKind("conv" if flag else "attention") for flag in is_conv)


def _with_experts(fields: Fields, experts: ExpertSpec, n_dense: int, n_layers: int) -> Fields:
    kinds = fields["layer_kinds"] or (LayerKind(),) * n_layers
    routed = tuple(kind._replace(routed=n >= n_dense) for n, kind in enumerate(kinds))
    return fields | {"layer_kinds": routed, "experts": experts}


def _n_dense(config: Config) -> int:
    return config.n_layers - sum(kind.routed for kind in config.layer_kinds)


def _ffn_width(settings: Settings) -> int:
    """Return the FFN's real width, which LFM2 derives from the stated one."""
    key = "block_ff_dim" if "block_ff_dim" in settings else "intermediate_size"
    width = get_int(settings, key, highest=2 * LIMITS["hidden_dim"])
    if not settings.get("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if "block_ffn_dim_multiplier" not in settings:
        return width
    width = int(get_positive(settings, "block_ffn_dim_multiplier") * width)
    return width + -width % get_int(settings, "block_multiple_of")
