"""Writing a Hugging Face folder that transformers loads as it is."""

from __future__ import annotations

from pathlib import Path

from harness.checkpoint import Checkpoint, Tensor
from harness.errors import TokenizerError
from harness.files.atomic import atomic_write
from harness.formats.architectures import architecture_for
from harness.formats.huggingface import CONFIG, WEIGHTS, interleave_rows, stored_name
from harness.formats.huggingface_config import config_settings
from harness.formats.safetensors_file import write_tensors
from harness.text.description import as_json
from harness.text.saving import save_tokenizer, special_ids
from harness.text.settings import GENERATION
from harness.text.tokenizer import Tokenizer


def write_model(folder: Path, checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> None:
    """Write into an existing empty folder. 16-bit weights stay so, and the rest are float32."""
    config = checkpoint.config
    architecture_for(config)  # refuses before anything is written
    if tokenizer is not None and tokenizer.vocab_size > config.vocab_size:
        raise TokenizerError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, but the model only "
            f"{config.vocab_size:,}. Use the tokenizer that the model was trained with."
        )
    tensors = {}
    for name, spec in config.tensor_specs().items():
        tensor = checkpoint.tensors[name]
        if tensor.dtype == "int8":
            tensor = Tensor(name, tensor.shape, "float32", tensor.float32)
        if spec.rotated:
            tensor = interleave_rows(tensor, config.head_dim, config.head_dim // 2)
        tensors[stored_name(name)] = tensor
    write_tensors(folder / WEIGHTS, tensors)

    if tokenizer is None:
        with atomic_write(folder / GENERATION) as file:
            file.write(as_json({}))
    else:
        save_tokenizer(folder, tokenizer)
    dtypes = {tensor.dtype for tensor in tensors.values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    with atomic_write(folder / CONFIG) as file:
        file.write(as_json(config_settings(config, dtype) | special_ids(tokenizer)))
