"""Tiny configs with convolutions, the delta rule, experts and Gemma 4's layers.

``HYBRIDS`` has one for each family. ``odd_sized_hybrids`` has one for each kind of layer.
"""

from harness.checkpoint import Config, DeltaSpec, ExpertSpec, LayerKind, LayerSpec
from harness.rope import ProportionalScaling

_SHAPE = {"dim": 48, "hidden_dim": 80, "n_heads": 4, "n_kv_heads": 2, "head_dim": 16}
_SHAPE |= {"vocab_size": 200, "seq_len": 64}
_ATTENTION, _CONV, _DELTA = LayerKind(), LayerKind("conv"), LayerKind("delta")
_ROUTED = LayerKind(routed=True)
_SLIDING, _WIDE = LayerSpec(window=6, rope=1), LayerKind(head_dim=32)

HYBRIDS = {
    "lfm2_moe": Config(
        **_SHAPE,
        n_layers=3,
        qk_norm=True,
        layer_kinds=(LayerKind("conv"), LayerKind(routed=True), LayerKind("conv", routed=True)),
        conv_taps=3,
        experts=ExpertSpec(6, 2, 32, "sigmoid", normalised=True, biased=True, scale=1.5),
    ),
    "lfm3": Config(
        **_SHAPE,
        n_layers=2,
        post_norms=True,
        layer_kinds=(LayerKind("conv"), LayerKind()),
        conv_taps=7,
        attention_gate="head",
    ),
    "granitemoe": Config(
        **_SHAPE,
        n_layers=2,
        layer_kinds=(LayerKind(routed=True),) * 2,
        experts=ExpertSpec(8, 3, 32),
        residual_scale=0.5,
    ),
    "gemma4": Config(
        **_SHAPE,
        **dict.fromkeys(["qk_norm", "v_norm", "post_norms", "gelu", "layer_scale"], True),
        n_layers=5,
        layer_pattern=(_SLIDING, _SLIDING, LayerSpec(), _SLIDING, LayerSpec()),
        layer_kinds=(
            *(LayerKind(), LayerKind(), _WIDE),
            *(LayerKind(hidden_dim=160, kv_from=1), _WIDE._replace(hidden_dim=160, kv_from=2)),
        ),
        rope_base=1e6,
        rope_scaling=ProportionalScaling(0.25),
        local_rope_base=1e4,
        embedding_scale=48**0.5,
        attention_scale=0.3,
        ple_dim=8,
        logit_softcap=3.0,
    ),
    "qwen3_5": Config(
        **_SHAPE,
        n_layers=3,
        qk_norm=True,
        layer_kinds=(LayerKind("delta"), LayerKind(), LayerKind("delta")),
        conv_taps=4,
        delta=DeltaSpec(n_key_heads=2, n_value_heads=6, key_dim=16, value_dim=8),
        attention_gate="element",
        rope_dim=8,
    ),
}


def odd_sized_hybrids(vocab_size, seq_len):
    """Return configs whose sizes leave a remainder in every panel."""

    def config(kinds, dim=72, **settings):
        sizes = dim, 100, len(kinds), 4, 2, vocab_size, seq_len
        return Config(*sizes, head_dim=18, layer_kinds=kinds, qk_norm=True, **settings)

    local, wide = LayerSpec(window=21, rope=1), LayerKind(head_dim=40)
    return {
        "conv": config(
            (_CONV, _ATTENTION, _CONV), dim=264, conv_taps=7, post_norms=True, attention_gate="head"
        ),
        "softmax experts": config((_ROUTED, _ROUTED), experts=ExpertSpec(19, 4, 40)),
        "sigmoid experts": config(
            (_CONV, _ROUTED, LayerKind("conv", routed=True)),
            conv_taps=3,
            experts=ExpertSpec(6, 3, 50, "sigmoid", normalised=True, biased=True, scale=1.5),
        ),
        "shared kv": config(
            (_ATTENTION, wide, LayerKind(hidden_dim=200, kv_from=0), wide._replace(kv_from=1)),
            layer_pattern=(local, LayerSpec()),
            local_rope_base=100.0,
            attention_scale=0.2,
            logit_softcap=3.0,
            ple_dim=20,
            **dict.fromkeys(("gelu", "post_norms", "v_norm", "layer_scale"), True),
        ),
        "delta": config(
            (_DELTA, _ATTENTION, _DELTA),
            conv_taps=4,
            delta=DeltaSpec(n_key_heads=3, n_value_heads=6, key_dim=20, value_dim=42),
            attention_gate="element",
            rope_dim=6,
        ),
    }
