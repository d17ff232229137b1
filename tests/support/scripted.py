"""Models whose output is known by construction."""

import numpy as np

from harness.checkpoint import Checkpoint, Config, Tensor
from support.checkpoints import write_llama2c
from support.vocabularies import write_tokenizer

TINY = Config(
    dim=32, hidden_dim=48, n_layers=2, n_heads=4, n_kv_heads=2, vocab_size=320, seq_len=40
)
CHATML = ("<|im_start|>", "<|im_end|>")
IM_START, IM_END = TINY.vocab_size - 2, TINY.vocab_size - 1
BOS, EOS = 1, 2


def byte_tokens(data):
    return [3 + byte for byte in data]


def write_scripted(folder, script, seq_len=40):
    """A model that follows each token of ``script`` with the next. No token may repeat."""
    config = Config(32, 16, 1, 2, 2, TINY.vocab_size, seq_len, tied=False)
    assert len(set(script)) == len(script) <= config.dim
    arrays = {
        name: np.full(shape, len(shape) == 1, np.float32)
        for name, shape in config.tensor_shapes().items()
    }
    for axis, token in enumerate(script[:-1]):
        arrays["embedding"][token, axis] = 1
        arrays["classifier"][script[axis + 1], axis] = 10
    tensors = {name: Tensor.from_array(name, values) for name, values in arrays.items()}
    write_tokenizer(folder / "tokenizer.bin", config.vocab_size, extra=CHATML)
    return write_llama2c(folder / "scripted.bin", Checkpoint(config, tensors))
