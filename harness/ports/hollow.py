"""A model for the cases that are not about the maths."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint, Config, Tensor


def hollow_checkpoint(embedding: NDArray[np.float32], seq_len: int) -> Checkpoint:
    """A model whose one layer adds nothing, so that hardly any fault in the maths can show.

    The logit of token j after token i is the mean of ``embedding[j] * rms_normed(embedding[i])``.
    """
    vocab_size, dim = embedding.shape
    config = Config(dim, dim, 1, n_heads=1, n_kv_heads=1, vocab_size=vocab_size, seq_len=seq_len)
    arrays = {name: np.zeros(shape, np.float32) for name, shape in config.tensor_shapes().items()}
    for name, array in arrays.items():  # a port that quantises may divide by a vector's maximum
        if name.endswith(("attention_norm", "ffn_norm")):
            array += 1
        elif name.endswith(("wv", "gate", "up")):
            np.fill_diagonal(array, 1)
    arrays["embedding"] += embedding
    arrays["final_norm"] += 1 / dim
    return Checkpoint(config, {name: Tensor.from_array(name, a) for name, a in arrays.items()})
