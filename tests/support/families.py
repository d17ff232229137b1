"""Each family, as a tiny model of random weights that transformers itself makes and saves."""

import re

import numpy as np
import pytest

import harness

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "vocab_size": 64}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
SHAPE |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.125}
GRANITE |= {"residual_multiplier": 0.25, "logits_scaling": 2.0}
LFM2 = {"layer_types": ["conv", FULL, "conv", "conv"]}

LLAMA_LIKE = {
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "gemma3_text": {
        **{"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5},
        **{"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    },
    "smollm3": {},
    "granite": GRANITE,
    "granitemoehybrid": {
        **GRANITE,
        **{"layer_types": ["attention"] * 4, "position_embedding_type": "rope"},
        **{"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 64},
        "mamba_n_heads": 1,
    },
}
# These have operations that only some backends compute, and that none trains.
HYBRID = {
    "granitemoe": GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2},
    "lfm2": LFM2 | {"block_multiple_of": 32},
    "lfm2_moe": LFM2 | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "lfm3": {"layer_types": ["conv", SLIDING, FULL, "conv"], "head_dim": 16, "sliding_window": 5},
    "gemma4_text": {
        **{"num_hidden_layers": 5, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL]},
        **{"head_dim": 8, "global_head_dim": 16, "sliding_window": 5},
        **{"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        **{"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 64},
        "final_logit_softcapping": 3.0,
    },
    "qwen3_5_text": {
        **{"head_dim": 16, "partial_rotary_factor": 0.5},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    },
}
FAMILIES = LLAMA_LIKE | HYBRID

# With weights of the usual sizes, these tiny models would magnify int8's rounding.
SENSITIVE = ("granitemoe", "lfm2_moe", "lfm3", "gemma4", "qwen3_5")
SCALES = {
    "q_norm": 0.4,  # Gemma 4 does not scale its attention scores.
    "post_(operator|ffn|feedforward|per_layer|attention)": 0.3,  # Blocks write less.
    "conv1d": 10,  # Queries and keys are mostly positive, so that their products keep their signs.
    r"linear_attn\.norm": 0.25,
    "in_proj_z": 0.5,
    "experts.down_proj": 0.25,  # Rounding may change a close choice of experts.
}
TOKENS = np.random.default_rng(0).integers(64, size=20).tolist()


def make(folder, family, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **SHAPE | FAMILIES[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    randomise(model, config.num_hidden_layers)
    model.save_pretrained(folder, max_shard_size="60KB")
    return model.eval()


def randomise(model, n_layers):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        # Blocks write less the more there are, as in real models, or rounding would snowball.
        writes = any(it in name for it in ("o_proj", "down_proj", "out_proj", ".w2."))
        noise = torch.randn_like(weight) / (2 * n_layers) ** (writes / 2)
        if name.endswith("A_log"):  # The default decays so fast that the state would not matter.
            weight.data = noise - 2
        elif weight.ndim < 2:
            weight.data = weight + noise / 4
        else:
            weight.data = noise / weight.shape[-1] ** 0.5
        if model.config.model_type.removesuffix("_text") in SENSITIVE:
            weight.data *= next((scale for it, scale in SCALES.items() if re.search(it, name)), 1)
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "expert_bias")):
            buffer += torch.randn_like(buffer) / 8


def logits_of(model):
    return model(pytest.importorskip("torch").tensor([TOKENS])).logits[0].detach().numpy()


def reloaded(folder):
    return pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(folder)


def ours(path, count=None, **options):
    with harness.load(path, "c_ref", **options) as model:
        return model.logits(TOKENS[:count])


def llama_cpp_logits(path):
    """Return the logits of TOKENS, and the context that llama.cpp takes the file to have."""
    llama_cpp = pytest.importorskip("llama_cpp")
    f32 = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    model = llama_cpp.Llama(
        str(path), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False, **f32
    )
    model.eval(TOKENS)
    return np.array(model.scores[: len(TOKENS)]), llama_cpp.llama_model_n_ctx_train(model.model)
