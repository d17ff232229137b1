"""Granite 4's dense models, and Granite 3's mixtures of experts."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from harness.checkpoint import Config, ExpertSpec, LayerKind
from harness.formats.dialects import Dialect, Fields
from harness.formats.settings import FULL, Settings, get_int, get_per_layer, layer_count, refusal

MAMBA = ("mamba", "linear_attention")


class Granite4(Dialect):
    """``granitemoehybrid`` with neither Mamba layers nor experts, which computes as Granite 3."""

    def normalise_hf(self, settings: Settings) -> dict[str, Any]:
        count = layer_count(settings)
        types = {"layer_types": settings.get("layers_block_type", [MAMBA[0]] * count), **settings}
        for kind in get_per_layer(types, "layer_types", count, ("attention", FULL, *MAMBA)):
            if kind in MAMBA:
                raise refusal("layer_types has Mamba layers")
        if get_int(settings, "num_local_experts", lowest=0):
            raise refusal("num_local_experts adds routed experts to a shared expert")
        if (positions := settings.get("position_embedding_type")) != "rope":
            raise refusal(f"position_embedding_type is {positions!r:.40} and not 'rope'")
        return {"intermediate_size": get_int(settings, "shared_intermediate_size")}

    def write_hf(self, config: Config) -> dict[str, Any]:
        return {
            "layer_types": ["attention"] * config.n_layers,
            "position_embedding_type": "rope",
            "shared_intermediate_size": config.hidden_dim,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "mamba_n_heads": 1,  # It is unused, but transformers requires it to divide the width.
        }


class GraniteMoe(Dialect):
    """Every layer is routed, and its experts have the width of the FFN."""

    def read_hf(self, settings: Settings) -> Fields:
        count, used = (get_int(settings, it) for it in ("num_local_experts", "num_experts_per_tok"))
        return _routed(
            ExpertSpec(count, used, settings["intermediate_size"]), layer_count(settings)
        )

    def write_hf(self, config: Config) -> dict[str, Any]:
        count, used, *_ = config.experts or (0, 0)
        return {"num_local_experts": count, "num_experts_per_tok": used}

    def normalise_gguf(self, settings: Settings) -> dict[str, Any]:
        if settings.get("expert_shared_feed_forward_length"):
            raise refusal("expert_shared_feed_forward_length adds a shared expert")
        return {"expert_count": 0}

    def read_gguf(self, settings: Settings, config: Config, tensors: Collection[str]) -> Fields:
        count, used = (get_int(settings, it) for it in ("expert_count", "expert_used_count"))
        return _routed(ExpertSpec(count, used, config.hidden_dim), config.n_layers)

    def write_gguf(self, config: Config) -> dict[str, Any]:
        count, used, *_ = config.experts or (0, 0)
        return {"expert_count": count, "expert_used_count": used}


def _routed(experts: ExpertSpec, n_layers: int) -> Fields:
    return {"experts": experts, "layer_kinds": (LayerKind(routed=True),) * n_layers}
