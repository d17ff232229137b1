"""What GGUF calls a model's tensors."""

from __future__ import annotations

ROPE_DIVISORS = "rope_freqs.weight"  # float32 (head_dim / 2): what divides each pair's frequency

_TENSORS = {
    "embedding": "token_embd",
    "attention_norm": "attn_norm",
    "wq": "attn_q",
    "wk": "attn_k",
    "wv": "attn_v",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "attention_post_norm": "post_attention_norm",
    "ffn_post_norm": "post_ffw_norm",
    "wo": "attn_output",
    "ffn_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "final_norm": "output_norm",
    "classifier": "output",
}


def tensor_name(name: str) -> str:
    """GGUF's name for one of ours: ``layers.3.wq`` is ``blk.3.attn_q.weight``."""
    layer, dot, kind = name.removesuffix("_bias").rpartition(".")
    ending = "bias" if name.endswith("_bias") else "weight"
    return f"{layer.replace('layers', 'blk')}{dot}{_TENSORS[kind]}.{ending}"
