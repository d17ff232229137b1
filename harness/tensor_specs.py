"""The name, shape and role of each tensor that a Config calls for.

Callers use the methods of ``Config``. Plugins import ``TensorSpec`` from ``harness.checkpoint``.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from harness.config import Config, EncoderSpec, LayerKind

# The classifier is the output projection (lm_head), and a gain is an RMSNorm weight or a scale.
Role = Literal["embedding", "classifier", "matrix", "gain", "bias", "rate", "conv", "router"]


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    role: Role
    layer: int | None = None
    rotated: bool = False  # its rows are the features that RoPE rotates in pairs

    @property
    def is_vector(self) -> bool:
        """True for norm gains and biases, which are never quantised and have no weight decay."""
        return self.role in ("gain", "bias", "rate")

    @property
    def is_quantisable(self) -> bool:
        """False for vectors, convolution taps and routers, which always stay in float32."""
        return self.role in ("embedding", "classifier", "matrix")


def outer_tensors(config: Config) -> dict[str, TensorSpec]:
    """Return the tensors that belong to no layer."""
    if config.encoder:
        return _outer_encoder_tensors(config, config.encoder)
    specs = {
        "embedding": TensorSpec((config.vocab_size, config.dim), "embedding"),
        "final_norm": TensorSpec((config.dim,), "gain"),
    }
    if not config.tied:
        specs["classifier"] = TensorSpec((config.vocab_size, config.dim), "classifier")
    if width := config.n_layers * config.ple_dim:
        specs["ple_embedding"] = TensorSpec((config.vocab_size, width), "embedding")
        specs["ple_projection"] = TensorSpec((width, config.dim), "matrix")
        specs["ple_norm"] = TensorSpec((config.ple_dim,), "gain")
    return specs


def _outer_encoder_tensors(config: Config, encoder: EncoderSpec) -> dict[str, TensorSpec]:
    dim = config.dim
    tables = {
        "embedding": TensorSpec((config.vocab_size, dim), "embedding"),
        "position_embedding": TensorSpec((config.seq_len, dim), "embedding"),
        "token_type_embedding": TensorSpec((encoder.n_token_types, dim), "embedding"),
    }
    specs = {"embedding_norm": TensorSpec((dim,), "gain")}
    if encoder.n_scores:  # The scores are score(tanh(pooler(the first token's output))).
        specs["pooler"] = TensorSpec((dim, dim), "classifier")
        specs["score"] = TensorSpec((encoder.n_scores, dim), "classifier")
    return tables | _with_biases(specs)


def _encoder_layer_tensors(config: Config, layer: int) -> dict[str, TensorSpec]:
    dim, hidden_dim = config.dim, config.hidden_dim
    specs = dict.fromkeys(("wq", "wk", "wv", "wo"), TensorSpec((dim, dim), "matrix", layer))
    specs["attention_out_norm"] = TensorSpec((dim,), "gain", layer)
    specs["up"] = TensorSpec((hidden_dim, dim), "matrix", layer)
    specs["down"] = TensorSpec((dim, hidden_dim), "matrix", layer)
    specs["ffn_out_norm"] = TensorSpec((dim,), "gain", layer)
    return _with_biases(specs)


def layer_tensors(config: Config, layer: int) -> dict[str, TensorSpec]:
    """Return the specs of one layer's tensors, by their names within the layer."""
    if config.encoder:
        return _encoder_layer_tensors(config, layer)
    dim, kind = config.dim, config.layer_kind(layer)
    gain = TensorSpec((dim,), "gain")
    mixer = _mixer_tensors(config, kind)
    specs = {"attention_norm": gain} | {n: it for n, it in mixer.items() if not it.is_vector}
    specs |= {"ffn_norm": gain} | _ffn_tensors(config, kind) | mixer
    if config.post_norms:
        specs |= {"attention_post_norm": gain, "ffn_post_norm": gain}
    if config.ple_dim:
        specs["ple_gate"] = TensorSpec((config.ple_dim, dim), "matrix")
        specs["ple_down"] = TensorSpec((dim, config.ple_dim), "matrix")
        specs["ple_post_norm"] = gain
    if config.layer_scale:
        specs["layer_scale"] = TensorSpec((1,), "gain")
    return {name: spec._replace(layer=layer) for name, spec in specs.items()}


def _mixer_tensors(config: Config, kind: LayerKind) -> dict[str, TensorSpec]:
    dim = config.dim
    if kind.mixer == "conv":
        return {
            "conv_in": TensorSpec((3 * dim, dim), "matrix"),  # the gates B and C, and then x
            "conv": TensorSpec((dim, config.conv_taps), "conv"),
            "wo": TensorSpec((dim, dim), "matrix"),
        }
    if kind.mixer == "delta" and (delta := config.delta):
        n_heads, width = delta.n_value_heads, delta.n_value_heads * delta.value_dim
        return {
            "delta_qkv": TensorSpec((delta.channels, dim), "matrix"),
            "delta_z": TensorSpec((width, dim), "matrix"),
            "delta_alpha": TensorSpec((n_heads, dim), "matrix"),
            "delta_beta": TensorSpec((n_heads, dim), "matrix"),
            "conv": TensorSpec((delta.channels, config.conv_taps), "conv"),
            "wo": TensorSpec((dim, width), "matrix"),
            "delta_alpha_bias": TensorSpec((n_heads,), "bias"),  # dt_bias
            "delta_rate": TensorSpec((n_heads,), "rate"),  # of decay: -exp(A_log)
            "delta_norm": TensorSpec((delta.value_dim,), "gain"),
        }
    return _attention_tensors(config, kind)


def _attention_tensors(config: Config, kind: LayerKind) -> dict[str, TensorSpec]:
    q_dim, kv_dim = config.n_heads * kind.head_dim, config.n_kv_heads * kind.head_dim
    rows = {"q": q_dim} | ({"k": kv_dim, "v": kv_dim} if kind.kv_from is None else {})
    specs = {
        f"w{n}": TensorSpec((size, config.dim), "matrix", rotated=n != "v")
        for n, size in rows.items()
    }
    if config.attention_gate:
        gates = q_dim if config.attention_gate == "element" else config.n_heads
        specs["wg"] = TensorSpec((gates, config.dim), "matrix")
    specs["wo"] = TensorSpec((config.dim, q_dim), "matrix")
    for n, size in rows.items() if config.qkv_bias else ():
        specs[f"w{n}_bias"] = TensorSpec((size,), "bias", rotated=n != "v")
    for n in [*rows][:2] if config.qk_norm else ():
        specs[f"{n}_norm"] = TensorSpec((kind.head_dim,), "gain", rotated=True)
    return specs


def _ffn_tensors(config: Config, kind: LayerKind) -> dict[str, TensorSpec]:
    experts = config.experts if kind.routed else None
    shape = experts.hidden_dim if experts else kind.hidden_dim, config.dim
    ffn = dict.fromkeys(("gate", "up"), TensorSpec(shape, "matrix"))
    ffn["down"] = TensorSpec(shape[::-1], "matrix")
    if not experts:
        return ffn
    specs = {"router": TensorSpec((experts.n_experts, config.dim), "router")}
    if experts.biased:
        specs["expert_bias"] = TensorSpec((experts.n_experts,), "bias")
    for expert in range(experts.n_experts):
        specs |= {f"experts.{expert}.{name}": spec for name, spec in ffn.items()}
    return specs


def count_parameters(specs: dict[str, TensorSpec]) -> int:
    return sum(math.prod(spec.shape) for spec in specs.values())


def _with_biases(specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
    biases = {f"{n}_bias": TensorSpec(it.shape[:1], "bias", it.layer) for n, it in specs.items()}
    return specs | biases
