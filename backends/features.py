"""The operations beyond a Llama's that every built-in backend computes. Config defines them."""

FEATURES = frozenset(
    {
        *("qkv_bias", "qk_norm", "window", "rope_by_layer", "gelu", "post_norms"),
        *("embedding_scale", "attention_scale", "residual_scale", "logit_divisor"),
    }
)
TRAINING_FEATURES = FEATURES | {"lora"}
