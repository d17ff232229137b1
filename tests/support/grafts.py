"""transformers as the judge of models that have one operation of a newer family, and no other.

No family is so plain. So this takes Gemma 4, removes the parts that the model lacks, and grafts on
the modules of LFM2, Qwen3.5 and Granite. All of the arithmetic is that of transformers.
"""

from types import SimpleNamespace

import numpy as np
import torch
import transformers
from torch import nn
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextMLP
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE
from transformers.models.lfm2.modeling_lfm2 import Lfm2ShortConv
from transformers.models.lfm2_moe.modeling_lfm2_moe import Lfm2MoeSparseMoeBlock
from transformers.models.lfm3.modeling_lfm3 import Lfm3Attention
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5Attention, Qwen3_5GatedDeltaNet

LAYER_TYPES = "full_attention", "sliding_attention"  # by RoPE table


def grafted_logits(checkpoint, tokens, dtype="float32"):
    config = checkpoint.config
    assert not config.features & {"qk_norm", "post_norms", "gelu", "window", "embedding_scale"}
    model = transformers.Gemma4ForCausalLM(_gemma4_config(config))
    weights = {name: tensor.float32() for name, tensor in checkpoint.tensors.items()}
    state = {"embed_tokens": weights["embedding"], "norm": weights["final_norm"]}
    model.model.embed_tokens.embed_scale.fill_(1)
    if config.ple_dim:
        state["embed_tokens_per_layer"] = weights["ple_embedding"]
        state["per_layer_model_projection"] = weights["ple_projection"]
        state["per_layer_projection_norm"] = weights["ple_norm"]
    for name, values in state.items():
        model.model.get_submodule(name).weight.data = torch.tensor(values)
    model.lm_head.weight = model.model.embed_tokens.weight
    for index, layer in enumerate(model.model.layers):
        own = {name: weights[f"layers.{index}.{name}"] for name in config.layer_tensors(index)}
        _fill_layer(layer, config, index, own)
    model = model.to(getattr(torch, dtype)).eval()
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def _settings(config):
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.dim,
        "num_hidden_layers": config.n_layers,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.n_kv_heads,
        "attn_implementation": "eager",
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
    }


def _gemma4_config(config):
    bases = config.rope_base, config.local_rope_base or config.rope_base
    return transformers.Gemma4TextConfig(
        **_settings(config),
        intermediate_size=config.hidden_dim,
        hidden_activation="silu",
        rms_norm_eps=config.norm_eps,
        layer_types=[LAYER_TYPES[config.layer_spec(it).rope] for it in range(config.n_layers)],
        rope_parameters={
            kind: {"rope_type": "default", "rope_theta": base}
            for kind, base in zip(LAYER_TYPES, bases, strict=True)
        },
        sliding_window=config.seq_len,
        head_dim=config.head_dim,
        global_head_dim=config.layer_kind(config.n_layers - 1).head_dim,
        vocab_size_per_layer_input=config.vocab_size,
        hidden_size_per_layer_input=config.ple_dim,
        final_logit_softcapping=config.logit_softcap,
    )


def _fill_layer(layer, config, index, w):
    kind = config.layer_kind(index)
    mixer = {"attention": _attention, "conv": _conv, "delta": _delta}[kind.mixer]
    layer.self_attn, mixer_state = mixer(layer.self_attn, config, index, w)
    layer.mlp, ffn_state = _experts(config, w) if kind.routed else _ffn(config, kind, w)
    layer.post_attention_layernorm = layer.post_feedforward_layernorm = nn.Identity()
    state = {"input_layernorm": w["attention_norm"], "pre_feedforward_layernorm": w["ffn_norm"]}
    if config.ple_dim:
        state |= {"per_layer_input_gate": w["ple_gate"], "per_layer_projection": w["ple_down"]}
        state["post_per_layer_input_norm"] = w["ple_post_norm"]
    state = _as_weights(state) | {"layer_scalar": w.get("layer_scale", np.ones(1, np.float32))}
    state |= {f"self_attn.{name}": values for name, values in mixer_state.items()}
    state |= {f"mlp.{name}": values for name, values in ffn_state.items()}
    layer.load_state_dict({name: torch.tensor(values) for name, values in state.items()})


def _as_weights(state):
    return {f"{name}.weight": values for name, values in state.items()}


def _called_as_attention(module, *keywords):
    """Give it Gemma 4's calling convention, and pass on only these of the arguments."""
    forward = module.forward

    def adapted(hidden_states, **given):
        output = forward(hidden_states, **{name: given[name] for name in keywords})
        return output if isinstance(output, tuple) else (output, None)

    module.forward = adapted
    return module


def _attention(attention, config, index, w):
    kind, settings = config.layer_kind(index), _settings(config) | {"head_dim": config.head_dim}
    state = {f"{it}_proj": w[f"w{it}"] for it in "qkvo" if f"w{it}" in w}
    for name in state.keys() & {"q_proj", "k_proj"}:  # from adjacent pairs to halves
        pairs = state[name].reshape(-1, kind.head_dim // 2, 2, config.dim)
        state[name] = pairs.swapaxes(1, 2).reshape(-1, config.dim)
    if config.attention_gate == "element":
        attention = Qwen3_5Attention(transformers.Qwen3_5TextConfig(**settings), index)
        heads = [it.reshape(config.n_heads, -1) for it in (state["q_proj"], w["wg"])]
        state["q_proj"] = np.hstack(heads).reshape(-1, config.dim)
    elif config.attention_gate:
        settings["layer_types"] = ["full_attention"] * config.n_layers
        attention, state["g_proj"] = (
            Lfm3Attention(transformers.Lfm3Config(**settings), index),
            w["wg"],
        )
    else:  # Gemma 4 files the keys and values that it shares under layer_type.
        attention.is_kv_shared_layer = kind.kv_from is not None
        attention.store_full_length_kv = kind.kv_from is None
        attention.layer_type = index if kind.kv_from is None else kind.kv_from
        attention.scaling = config.attention_scale or kind.head_dim**-0.5
        if kind.kv_from is not None:
            del attention.k_proj, attention.v_proj
        if not config.v_norm:
            attention.v_norm = nn.Identity()
    attention.q_norm = attention.k_norm = nn.Identity()
    if config.attention_gate:
        _called_as_attention(attention, "position_embeddings", "attention_mask")
    return attention, _as_weights(state)


def _conv(_, config, index, w):
    settings = transformers.Lfm2Config(**_settings(config), conv_L_cache=config.conv_taps)
    state = {"in_proj": w["conv_in"], "conv": w["conv"][:, None], "out_proj": w["wo"]}
    return _called_as_attention(Lfm2ShortConv(settings, index)), _as_weights(state)


def _delta(_, config, index, w):
    spec = config.delta
    settings = transformers.Qwen3_5TextConfig(
        **_settings(config),
        rms_norm_eps=config.norm_eps,
        linear_conv_kernel_dim=config.conv_taps,
        linear_num_key_heads=spec.n_key_heads,
        linear_num_value_heads=spec.n_value_heads,
        linear_key_head_dim=spec.key_dim,
        linear_value_head_dim=spec.value_dim,
    )

    def grouped(rows, start=0):
        """Put the value heads that share a key head side by side."""
        heads = rows[start:].reshape(spec.n_value_heads // spec.n_key_heads, spec.n_key_heads, -1)
        return np.concatenate([rows[:start], heads.swapaxes(0, 1).reshape(rows[start:].shape)])

    n_qk = 2 * spec.n_key_heads * spec.key_dim
    state = {
        "in_proj_qkv": grouped(w["delta_qkv"], n_qk),
        "conv1d": grouped(w["conv"], n_qk)[:, None],
        "in_proj_z": grouped(w["delta_z"]),
        "in_proj_a": grouped(w["delta_alpha"]),
        "in_proj_b": grouped(w["delta_beta"]),
        "norm": w["delta_norm"],
        "out_proj": grouped(w["wo"].T).T,
    }
    bare = {"A_log": np.log(-grouped(w["delta_rate"])), "dt_bias": grouped(w["delta_alpha_bias"])}
    return _called_as_attention(Qwen3_5GatedDeltaNet(settings, index)), _as_weights(state) | bare


def _ffn(config, kind, w):
    settings = SimpleNamespace(
        hidden_size=config.dim,
        intermediate_size=kind.hidden_dim,
        hidden_activation="silu",
        use_double_wide_mlp=False,
        kv_sharing_modes=[None],
    )
    state = {f"{name}_proj": w[name] for name in ("gate", "up", "down")}
    return Gemma4TextMLP(settings, 0), _as_weights(state)


def _experts(config, w):
    spec, settings = config.experts, _settings(config) | {"experts_implementation": "eager"}
    gate, up, down = (
        np.stack([w[f"experts.{expert}.{name}"] for expert in range(spec.n_experts)])
        for name in ("gate", "up", "down")
    )
    state = {"experts.gate_up_proj": np.concatenate([gate, up], 1), "experts.down_proj": down}
    settings["num_experts_per_tok"] = spec.n_used
    if spec.scoring == "softmax":
        settings |= {"num_local_experts": spec.n_experts, "intermediate_size": spec.hidden_dim}
        module = GraniteMoeMoE(transformers.GraniteMoeConfig(**settings))
        return module, state | {"router.weight": w["router"]}
    settings |= {"num_experts": spec.n_experts, "moe_intermediate_size": spec.hidden_dim}
    settings |= {"norm_topk_prob": spec.normalised, "routed_scaling_factor": spec.scale}
    module = Lfm2MoeSparseMoeBlock(transformers.Lfm2MoeConfig(**settings))
    return module, state | {"gate.weight": w["router"], "expert_bias": w["expert_bias"]}
