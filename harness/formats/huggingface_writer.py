"""Writing a Hugging Face folder that transformers loads as it is."""

from __future__ import annotations

from pathlib import Path

from harness.checkpoint import Checkpoint, DType, Tensor
from harness.files.atomic import atomic_write
from harness.formats.huggingface import CONFIG, WEIGHTS, shifted, stored_name
from harness.formats.huggingface_config import config_settings, family_of
from harness.formats.narrowing import narrowed
from harness.formats.row_order import with_split_pairs
from harness.formats.safetensors_file import write_tensors
from harness.text.description import as_json
from harness.text.exporting import require_rows
from harness.text.saving import save_tokenizer, special_ids
from harness.text.settings import GENERATION
from harness.text.tokenizer import Tokenizer


def write_model(
    folder: Path, checkpoint: Checkpoint, tokenizer: Tokenizer | None, vectors: DType | None = None
) -> None:
    """Write into an existing empty folder. 16-bit weights stay so, and the rest are float32.

    Gains and biases are rounded to ``vectors``, if it is given, after any offset is taken off.
    """
    config = checkpoint.config
    offset = family_of(config).gain_offset  # refuses before anything is written
    if tokenizer is not None:
        require_rows(tokenizer, config.vocab_size)
    tensors = {}
    for name, spec in config.tensor_specs().items():
        tensor = checkpoint.tensors[name]
        if tensor.dtype == "int8":
            tensor = Tensor(name, tensor.shape, "float32", tensor.float32)
        if spec.rotated:
            tensor = with_split_pairs(tensor, config.head_dim)
        if spec.role == "gain" and offset:
            tensor = shifted(tensor, -offset)
        tensors[stored_name(name, config)] = (
            tensor if vectors is None or not spec.is_vector else narrowed(tensor, vectors)
        )
    write_tensors(folder / WEIGHTS, tensors)

    if tokenizer is None:
        with atomic_write(folder / GENERATION) as file:
            file.write(as_json({}))
    else:
        save_tokenizer(folder, tokenizer)
    dtypes = {tensor.dtype for tensor in tensors.values() if len(tensor.shape) > 1}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    with atomic_write(folder / CONFIG) as file:
        file.write(as_json(config_settings(config, dtype) | special_ids(tokenizer)))
