"""Writing GGUF files for llama.cpp, a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from harness import rope
from harness.checkpoint import Checkpoint, Tensor
from harness.errors import CheckpointError
from harness.files.atomic import atomic_write
from harness.formats.architectures import ROPE_FREQS
from harness.formats.gguf import NO_ROTATION, metadata_for, unscaled_frequencies
from harness.formats.layouts import GgufLayout
from harness.formats.tokenizer_export import gguf_metadata
from harness.tokenizer.base import Vocabulary
from harness.tokenizer.bpe import BPETokenizer

Precision = Literal["stored", "float32", "q8_0", "q4_0", "q4_k_m"]

_HALF_TYPES = {"float16": Type.F16, "bfloat16": Type.BF16}
_FILE_TYPES = {
    Type.F32: gguf.LlamaFileType.ALL_F32,
    Type.F16: gguf.LlamaFileType.MOSTLY_F16,
    Type.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    Type.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}
_MIXES = {"q4_0": gguf.LlamaFileType.MOSTLY_Q4_0, "q4_k_m": gguf.LlamaFileType.MOSTLY_Q4_K_M}


def write_gguf(
    path: Path,
    checkpoint: Checkpoint,
    precision: Precision = "stored",
    vocabulary: Vocabulary | Mapping[str, Any] | None = None,
    title: str | None = None,
    extra_metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write a model. Without a vocabulary, llama.cpp runs it on token ids alone.

    ``vocabulary`` may also be a tokenizer's metadata, from ``gguf_metadata``.
    ``stored`` changes no value: 16-bit matrices stay so, and the rest are float32. ``q8_0`` keeps
    a matrix as float16 if its rows are no multiple of 32. Vectors, convolution taps and routers are
    always float32.
    The 4-bit precisions take matrices that the quantiser has rounded already.
    """
    config = checkpoint.config
    family, metadata = metadata_for(config)
    layout, tensors = GgufLayout(config, family), {}
    for key, stored in layout.stored.items():
        tensor, [spec, *_] = layout.write(key, checkpoint.tensors), stored.parts.values()
        kind = _matrix_type(tensor, precision) if spec.is_quantisable else Type.F32
        tensors[key] = tensor, kind, stored.shape

    writer = gguf.GGUFWriter(None, family.gguf_name)
    if title:
        writer.add_name(title.encode(errors="replace").decode())
    writer.add_file_type(
        _MIXES.get(precision) or _FILE_TYPES[_matrix_type(checkpoint.classifier, precision)]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_metadata(writer, {f"{writer.arch}.{key}": value for key, value in metadata.items()})
    if isinstance(vocabulary, Vocabulary):
        vocabulary = gguf_metadata(BPETokenizer(vocabulary), config.vocab_size)
    _add_metadata(writer, vocabulary or {"tokenizer.ggml.model": "no_vocab"})
    _add_metadata(writer, extra_metadata or {})
    if isinstance(config.rope_scaling, rope.LinearScaling):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_scaling.factor)
    elif config.rope_scaling is not None or family.has_rope_by_type:
        scaling = config.rope_scaling or rope.LinearScaling(1)
        divisors = np.minimum(scaling.divisors(unscaled_frequencies(config)), NO_ROTATION)
        tensors[ROPE_FREQS] = Tensor.from_array("RoPE scaling", divisors), Type.F32, divisors.shape
    for name, (_, kind, shape) in tensors.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)

    with atomic_write(path) as file:
        # The library writes the header. It takes only whole tensors, so the data is ours to write.
        writer.fout, writer.state = [file], gguf.WriterState.EMPTY  # type: ignore[list-item]
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.write_padding(file, file.tell())
        for tensor, kind, _ in tensors.values():
            file.writelines(_encode(tensor, kind, *rows).data for rows in tensor.blocks())
            writer.write_padding(file, file.tell())


def _matrix_type(tensor: Tensor, precision: Precision) -> Type:
    if precision in _MIXES and tensor.packed:
        return Type[tensor.packed.type]
    if precision == "float32":
        return Type.F32
    if precision == "stored":
        return _HALF_TYPES.get(tensor.dtype, Type.F32)
    group_size, _ = gguf.GGML_QUANT_SIZES[Type.Q8_0]
    return Type.F16 if tensor.shape[1] % group_size else Type.Q8_0


def _encode(tensor: Tensor, kind: Type, start: int, stop: int) -> NDArray[Any]:
    if kind == _HALF_TYPES.get(tensor.dtype):
        return tensor.stored(start, stop)
    if tensor.packed and tensor.packed.type == kind.name:
        return tensor.packed.read_rows(start, stop)
    if kind == Type.Q8_0 and tensor.group_size == 32 and tensor.scales(0, 1).dtype == np.float16:
        scales = tensor.scales(start, stop)[..., None].view(np.int8)
        return np.concatenate([scales, tensor.stored(start, stop).reshape(len(scales), -1, 32)], 2)
    try:
        with np.errstate(over="raise"):
            return gguf.quantize(_flush_tiny(tensor.float32(start, stop), kind), kind)
    except FloatingPointError:
        raise CheckpointError(
            f"The tensor {tensor.name} has values too large for {kind.name}. "
            "Write this model as float32."
        ) from None


def _flush_tiny(rows: NDArray[np.float32], kind: Type) -> NDArray[np.float32]:
    """Zero tiny values, because the library divides by each block's scale and would overflow."""
    return np.where(np.abs(rows) < 1e-30, np.float32(0), rows) if kind == Type.Q8_0 else rows


def _add_metadata(writer: gguf.GGUFWriter, metadata: Mapping[str, Any]) -> None:
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
