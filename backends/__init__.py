"""The built-in backends, installed as ``harness_backends``, and the little that they share."""

import numpy as np

from harness import rope
from harness.checkpoint import Config
from harness.system.machine import zeroed_pages

FEATURES = frozenset(
    {
        *("qkv_bias", "qk_norm", "window", "rope_by_layer", "gelu", "post_norms"),
        *("embedding_scale", "attention_scale", "residual_scale", "logit_divisor"),
    }
)
TRAINING_FEATURES = FEATURES | {"lora"}
# Those that only pure_python and the C backends have, and only for inference.
ALL_FEATURES = FEATURES | {
    *("conv", "delta", "experts", "sizes_by_layer", "shared_kv", "v_norm", "attention_gate"),
    *("per_layer_embeddings", "layer_scale", "logit_softcap", "encoder"),
}


ROPE_BLOCK = 512  # positions computed at a time


class RopeTables:
    """RoPE's cosines and sines, computed only as far as the longest sequence so far.

    Each is (tables, positions, pairs). A table for smaller heads fills only the start of each row.
    """

    def __init__(self, config: Config) -> None:
        sizes = [*map(config.rope_head_dim, range(len(config.rope_bases)))]
        shape = 2, len(sizes), config.seq_len, max(sizes) // 2
        pages = zeroed_pages(4 * int(np.prod(shape)), "RoPE tables")
        self.cos, self.sin = np.frombuffer(pages, np.float32).reshape(shape)
        self._config, self._filled = config, 0

    def extend_to(self, length: int) -> None:
        """Fill the tables up to ``length``. Threads may race, since they write the same values."""
        while (start := self._filled) < length:
            stop = min(start + ROPE_BLOCK, self._config.seq_len)
            for which in range(len(self.cos)):
                cos, sin = rope.tables(self._config.rope_frequencies(which), start, stop)
                part = which, slice(start, stop), slice(cos.shape[1])
                self.cos[part], self.sin[part] = cos, sin
            self._filled = stop
