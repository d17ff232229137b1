"""What GGUF calls a Llama's tensors and settings. Its RoPE pairs and row order are ours."""

from __future__ import annotations

ROPE_DIVISORS = "rope_freqs.weight"  # float32 (head_dim / 2): what divides each pair's frequency

# Config's fields, by their keys. In a file, each key follows the architecture's name and a dot.
WHOLE_SETTINGS = {
    "embedding_length": "dim",
    "feed_forward_length": "hidden_dim",
    "block_count": "n_layers",
    "attention.head_count": "n_heads",
    "attention.head_count_kv": "n_kv_heads",
    "vocab_size": "vocab_size",
    "context_length": "seq_len",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.dimension_count": "head_dim",
}
REAL_SETTINGS = {
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "rope.freq_base": "rope_base",
}

_TENSORS = {
    "embedding": "token_embd",
    "attention_norm": "attn_norm",
    "wq": "attn_q",
    "wk": "attn_k",
    "wv": "attn_v",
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
    layer, dot, kind = name.rpartition(".")
    return f"{layer.replace('layers', 'blk')}{dot}{_TENSORS[kind]}.weight"
