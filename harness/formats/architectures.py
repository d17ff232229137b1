"""The table of supported model families."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from harness.checkpoint import Config, LayerSpec
from harness.errors import CheckpointError
from harness.formats.dialects import Dialect
from harness.formats.dialects.gemma4 import Gemma4
from harness.formats.dialects.granite import Granite4, GraniteMoe
from harness.formats.dialects.lfm import Lfm2, Lfm2Moe, Lfm3
from harness.formats.dialects.qwen35 import Qwen35
from harness.formats.settings import FULL, SLIDING, Settings

ROPE_FREQS = "rope_freqs.weight"  # a GGUF tensor (head_dim / 2) that divides RoPE's frequencies

NOTHING: Mapping[str, Any] = MappingProxyType({})

SWITCHES = ("qkv_bias", "qk_norm", "gelu", "post_norms")  # features that are flags in Config
SCALES = ("embedding_scale", "attention_scale", "residual_scale", "logit_divisor")


class Architecture(NamedTuple):
    """How Hugging Face's config.json and GGUF describe one model family."""

    model_type: str  # in config.json
    classes: tuple[str, ...]  # in config.json; the first is written
    gguf_name: str
    features: frozenset[str] = frozenset()  # It may have these, and must if they are SWITCHES.
    defaults: Settings = NOTHING  # transformers' defaults, where they differ from Llama's
    # Whether a layer has the sliding_window, if config.json has no layer_types.
    is_windowed: Callable[[Settings, int], bool] = lambda settings, layer: False
    lists_layers: bool = True  # whether transformers reads its layer_types
    scale_keys: Mapping[str, str] = NOTHING  # config.json's key for each of Config's SCALES
    activation_key: str = "hidden_act"
    rope_interval: int = 0  # By default, every nth layer has no RoPE.
    window_interval: int = 0  # By default in GGUF, every nth layer has no sliding window.
    local_rope: bool = False  # windowed layers have a RoPE base of their own
    scales_embedding: bool = False  # by sqrt(dim)
    gain_offset: float = 0  # In safetensors, each norm weight is stored minus this.
    gguf_pairs_adjacent: bool = True  # If not, GGUF keeps transformers' order of Q and K rows.
    llama_cpp_keys: tuple[str, ...] = ()  # the optional GGUF keys and tensors that llama.cpp reads
    dialect: Dialect = Dialect()  # It translates the settings that this table cannot describe.
    modules: Mapping[str, str] = NOTHING  # transformers' names, where they are not layouts.py's
    gguf_tensors: Mapping[str, str] = NOTHING  # the same for GGUF
    aliases: Mapping[str, str] = NOTHING  # other spellings within names in safetensors
    unused: str | None = None  # a regex for tensors that either format may hold, and text skips
    multimodal: tuple[str, str] | None = None  # the model_type and class with it as text_config

    @property
    def has_rope_by_type(self) -> bool:
        """True if config.json has RoPE parameters for each layer type, and GGUF has ROPE_FREQS."""
        return "rope_parameters" in self.defaults

    def is_unused(self, key: str) -> bool:
        return bool(self.unused and re.search(self.unused, key))

    def current_name(self, key: str) -> str:
        """Return the name that we use for a tensor in safetensors."""
        for alias, name in self.aliases.items():
            key = key.replace(alias, name)
        return key

    @property
    def switches(self) -> dict[str, bool]:
        return {name: name in self.features for name in SWITCHES}

    def layer_pattern(
        self, window: int | None, windowed: Sequence[bool], has_rope: Sequence[int]
    ) -> tuple[LayerSpec, ...]:
        """Build Config.layer_pattern from a flag of each kind for each layer."""
        layers = []
        for is_windowed, is_rotated in zip(windowed, has_rope, strict=True):
            table = 1 if is_windowed and self.local_rope else 0
            layers.append(LayerSpec(window if is_windowed else None, table if is_rotated else None))
        return tuple(layers)


def _qwen_window(settings: Settings, layer: int) -> bool:
    return bool(settings.get("use_sliding_window") and layer >= settings["max_window_layers"])


def _smollm3_window(settings: Settings, layer: int) -> bool:
    return bool(settings.get("use_sliding_window") and not settings["no_rope_layers"][layer])


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
_QWEN |= {"sliding_window": 4096, "max_window_layers": 28}

_GRANITE = Architecture(
    "granite",
    ("GraniteForCausalLM",),
    "granite",
    frozenset(SCALES),
    {"attention_multiplier": 1.0},
    scale_keys={
        "embedding_scale": "embedding_multiplier",
        "attention_scale": "attention_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_divisor": "logits_scaling",
    },
    llama_cpp_keys=(
        *("embedding_scale", "attention.scale", "residual_scale", "logit_scale"),
        ROPE_FREQS,
    ),
)
_GEMMA_MODULES = {"ffn_norm": "pre_feedforward_layernorm"}
_WINDOW_KEYS = "attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa"
_TEXT_MODEL = {"model.language_model.": "model."}

_LFM = {"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6}
_LFM |= {"tie_word_embeddings": True}
_LFM_MODULES = {
    "final_norm": "model.embedding_norm",
    "attention_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "gate": "feed_forward.w1",
    "up": "feed_forward.w3",
    "down": "feed_forward.w2",
}
_LFM2 = Architecture(
    "lfm2",
    ("Lfm2ForCausalLM", "LFM2ForCausalLM"),
    "lfm2",
    frozenset({"qk_norm", "conv"}),
    {
        **_LFM,
        **{"norm_eps": 1e-5, "conv_L_cache": 3, "intermediate_size": 12288},
        **{"block_auto_adjust_ff_dim": True, "block_multiple_of": 256},
        "block_ffn_dim_multiplier": 1.0,
    },
    gguf_pairs_adjacent=False,
    dialect=Lfm2(),
    modules={
        **_LFM_MODULES,
        "q_norm": "self_attn.q_layernorm",
        "k_norm": "self_attn.k_layernorm",
        "wo": "self_attn.out_proj",
    },
    gguf_tensors={"final_norm": "token_embd_norm"},
)


def _proportional_rope(fraction: float) -> Settings:
    full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": fraction}
    return {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": 1e4}}


ARCHITECTURES = (
    Architecture(
        "llama", ("LlamaForCausalLM", "LLaMAForCausalLM"), "llama", llama_cpp_keys=(ROPE_FREQS,)
    ),
    Architecture(
        "mistral",
        ("MistralForCausalLM",),
        "llama",
        frozenset({"window"}),
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
        is_windowed=lambda settings, layer: True,
        lists_layers=False,
        llama_cpp_keys=(ROPE_FREQS,),
    ),
    Architecture(
        "qwen2",
        ("Qwen2ForCausalLM",),
        "qwen2",
        frozenset({"qkv_bias", "window"}),
        _QWEN,
        is_windowed=_qwen_window,
        gguf_pairs_adjacent=False,
    ),
    Architecture(
        "qwen3",
        ("Qwen3ForCausalLM",),
        "qwen3",
        frozenset({"qk_norm", "window"}),
        _QWEN | {"head_dim": 128},
        is_windowed=_qwen_window,
        gguf_pairs_adjacent=False,
    ),
    Architecture(
        "gemma3_text",
        ("Gemma3ForCausalLM",),
        "gemma3",
        frozenset({"qk_norm", "gelu", "post_norms", "window", "rope_by_layer", *SCALES[:2]}),
        {
            "vocab_size": 262208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
        },
        is_windowed=lambda settings, layer: bool((layer + 1) % settings["sliding_window_pattern"]),
        scale_keys={"attention_scale": "query_pre_attn_scalar"},
        activation_key="hidden_activation",
        window_interval=6,
        local_rope=True,
        scales_embedding=True,
        gain_offset=1,
        gguf_pairs_adjacent=False,
        llama_cpp_keys=_WINDOW_KEYS,
        modules=_GEMMA_MODULES,
    ),
    Architecture(
        "smollm3",
        ("SmolLM3ForCausalLM",),
        "smollm3",
        frozenset({"rope_by_layer", "window"}),
        {
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "tie_word_embeddings": True,
            "rope_theta": 2e6,
        },
        is_windowed=_smollm3_window,
        rope_interval=4,
    ),
    _GRANITE,
    _GRANITE._replace(
        model_type="granitemoehybrid",
        classes=("GraniteMoeHybridForCausalLM",),
        defaults={**_GRANITE.defaults, "num_local_experts": 8, "shared_intermediate_size": 1024},
        dialect=Granite4(),
        modules={
            **dict.fromkeys(("gate", "up"), "shared_mlp.input_linear"),
            "down": "shared_mlp.output_linear",
        },
    ),
    _GRANITE._replace(
        model_type="granitemoe",
        classes=("GraniteMoeForCausalLM",),
        gguf_name="granitemoe",
        features=_GRANITE.features | {"experts"},
        defaults={**_GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
        dialect=GraniteMoe(),
        modules={
            "router": "block_sparse_moe.router.layer",
            **dict.fromkeys(("experts.gate", "experts.up"), "block_sparse_moe.input_linear"),
            "experts.down": "block_sparse_moe.output_linear",
        },
        aliases={
            "experts.gate_up_proj": "input_linear.weight",
            "experts.down_proj": "output_linear.weight",
            "router.weight": "router.layer.weight",
        },
    ),
    _LFM2,
    _LFM2._replace(
        model_type="lfm2_moe",
        classes=("Lfm2MoeForCausalLM",),
        gguf_name="lfm2moe",
        features=_LFM2.features | {"experts"},
        defaults={
            **_LFM,
            **{"norm_eps": 1e-5, "conv_L_cache": 3, "num_dense_layers": 2},
            **{"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792},
            **{"use_expert_bias": True, "norm_topk_prob": True, "routed_scaling_factor": 1.0},
        },
        dialect=Lfm2Moe(),
    ),
    Architecture(
        "lfm3",
        ("Lfm3ForCausalLM",),
        "lfm3",
        _LFM2.features | {"post_norms", "attention_gate", "window", "rope_by_layer"},
        {
            **_LFM,
            **{"num_key_value_heads": 4, "head_dim": 128, "rms_norm_eps": 1e-5},
            **{"conv_L_cache": 7, "sliding_window": 256},
            **{"use_sandwich_norm": True, "use_attention_gate": True},
            "rope_parameters": _proportional_rope(0.5),
        },
        local_rope=True,
        gguf_pairs_adjacent=False,
        llama_cpp_keys=(*_WINDOW_KEYS, ROPE_FREQS),
        dialect=Lfm3(),
        modules={
            **_LFM_MODULES,
            "attention_post_norm": "post_operator_norm",
            "ffn_post_norm": "post_ffn_norm",
        },
        aliases={"self_attn.gate_proj": "self_attn.g_proj"},
    ),
    Architecture(
        "gemma4_text",
        ("Gemma4ForCausalLM",),
        "gemma4",
        frozenset(
            {"qk_norm", "gelu", "post_norms", "window", "rope_by_layer", *SCALES[:2], "v_norm"}
            | {"sizes_by_layer", "shared_kv", "per_layer_embeddings", "layer_scale"}
            | {"logit_softcap"}
        ),
        {
            **{"vocab_size": 262144, "vocab_size_per_layer_input": 262144},
            **{"num_attention_heads": 8, "num_key_value_heads": 4},
            **{"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 256},
            **{"max_position_embeddings": 131072, "sliding_window": 512},
            **{"tie_word_embeddings": True, "num_kv_shared_layers": 0},
            "rope_parameters": _proportional_rope(0.25),
        },
        activation_key="hidden_activation",
        local_rope=True,
        scales_embedding=True,
        gguf_pairs_adjacent=False,
        llama_cpp_keys=(*_WINDOW_KEYS, ROPE_FREQS),
        dialect=Gemma4(),
        modules=_GEMMA_MODULES,
        aliases=_TEXT_MODEL,
        # A layer that shares a KV cache may still have weights for keys and values.
        unused=r"^model\.((vision|audio)_tower|embed_(vision|audio))\."
        r"|\.(self_attn\.|attn_)([kv]_proj|k_norm|[kv])\.weight$",
        multimodal=("gemma4", "Gemma4ForConditionalGeneration"),
    ),
    Architecture(
        "qwen3_5_text",
        ("Qwen3_5ForCausalLM",),
        "qwen35",
        frozenset({"qk_norm", "delta", "attention_gate"}),
        {
            **{"vocab_size": 248320, "max_position_embeddings": 32768},
            **{"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25},
            **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
            **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
            "linear_conv_kernel_dim": 4,
        },
        gain_offset=1,
        gguf_pairs_adjacent=False,
        dialect=Qwen35(),
        modules={"wg": "self_attn.q_proj"},
        gguf_tensors={"wg": "attn_q", "ffn_norm": "post_attention_norm"},
        aliases=_TEXT_MODEL,
        unused=r"^(model\.)?(visual|mtp)\.",
        multimodal=("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    ),
)

# Of two families with one GGUF name, the later has all the features of the earlier, and wins.
BY_GGUF_NAME = {family.gguf_name: family for family in ARCHITECTURES}
BY_MODEL_TYPE = {family.model_type: family for family in ARCHITECTURES}
BY_MULTIMODAL_TYPE = {it.multimodal[0]: it for it in ARCHITECTURES if it.multimodal}


def naming_family(config: Config) -> Architecture:
    """Return the family whose tensor names suit a model, even one that no family can hold."""
    if config.family in BY_MODEL_TYPE:
        return BY_MODEL_TYPE[config.family]
    switches = {name: getattr(config, name) for name in SWITCHES}
    fitting = (
        it for it in ARCHITECTURES if config.features <= it.features and it.switches == switches
    )
    return next(fitting, ARCHITECTURES[0])


def architecture_for(config: Config, read_back: Callable[[Architecture], Config]) -> Architecture:
    """Choose the family to write a model as, preferring the one that it was read as.

    ``read_back`` writes the settings as a given family and parses them again. That must give the
    same model.
    """
    for family in sorted(ARCHITECTURES, key=lambda family: family.model_type != config.family):
        with suppress(CheckpointError):
            if config.features <= family.features and is_same_model(read_back(family), config):
                return family
    raise CheckpointError(
        f"No architecture that can be written has {' and '.join(sorted(config.features))} as this "
        "model does, so the file would compute something else. Keep it in its own format."
    )


def is_same_model(copy: Config, config: Config) -> bool:
    """Compare two configs, allowing for an attention scale that was rounded to float32."""
    close = math.isclose(copy.score_scale, config.score_scale, rel_tol=1e-6)
    return close and replace(copy, attention_scale=config.attention_scale) == config
