"""Writing a Hugging Face folder that transformers loads as it is."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.atomic import atomic_write
from harness.checkpoint import Checkpoint, Tensor
from harness.errors import TokenizerError
from harness.formats.huggingface import CONFIG, ROTATED, WEIGHTS, stored_name
from harness.formats.huggingface_config import config_settings
from harness.formats.safetensors_file import write_tensors
from harness.text.saving import as_json, save_tokenizer, special_ids
from harness.text.tokenizer import Tokenizer


def write_model(folder: Path, checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> None:
    """Write into an existing empty folder. 16-bit weights stay so, and the rest are float32."""
    config = checkpoint.config
    if tokenizer is not None and tokenizer.vocab_size > config.vocab_size:
        raise TokenizerError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, but the model only "
            f"{config.vocab_size:,}. Use the tokenizer that the model was trained with."
        )
    tensors = {}
    for name in config.tensor_shapes():
        tensor = checkpoint.tensors[name]
        if tensor.dtype == "int8":
            tensor = Tensor(name, tensor.shape, "float32", tensor.float32)
        if name.endswith(ROTATED):
            tensor = _halve_rows(tensor, config.head_dim)
        tensors[stored_name(name)] = tensor
    write_tensors(folder / WEIGHTS, tensors)

    if tokenizer is None:
        with atomic_write(folder / "generation_config.json") as file:
            file.write(as_json({}))
    else:
        save_tokenizer(folder, tokenizer)
    dtypes = {tensor.dtype for tensor in tensors.values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    with atomic_write(folder / CONFIG) as file:
        file.write(as_json(config_settings(config, dtype) | special_ids(tokenizer)))


def _halve_rows(tensor: Tensor, head_dim: int) -> Tensor:
    """Put each head's even rows before its odd ones, so that RoPE turns (i, i + head_dim / 2)."""

    def read_rows(start: int, stop: int) -> NDArray[Any]:
        first = start - start % head_dim
        heads = tensor.read_rows(first, stop + -stop % head_dim)
        pairs = heads.reshape(-1, head_dim // 2, 2, tensor.shape[1])
        return np.swapaxes(pairs, 1, 2).reshape(heads.shape)[start - first : stop - first]

    return replace(tensor, read_rows=read_rows)
