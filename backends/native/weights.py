"""Lays a Checkpoint out as the C ``Model``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from harness.checkpoint import Checkpoint, Config, Tensor
from harness.contracts import CacheType
from harness_backends.native._native import ffi, lib
from harness_backends.native.memory import Pointer, zeroed_pages

NUMBER_TYPES = {"float32": lib.FLOAT32, "float16": lib.FLOAT16, "bfloat16": lib.BFLOAT16}
LAYER_MATRICES = {
    "qkv": ("wq", "wk", "wv"),
    "wo": ("wo",),
    "gate_up": ("gate", "up"),
    "down": ("down",),
}


class Packer(Protocol):
    """Stores tensors that have the same columns as one matrix, in a backend's number format."""

    def choose_format(self, matrix: Pointer, tensors: Sequence[Tensor]) -> None:
        """Set the matrix's ``type`` and ``group``."""

    def pack(self, matrix: Pointer, panel: int, step: int, tensor: Tensor, rows: range) -> None:
        """Pack those rows into panels ``panel``, ``panel + step`` and so on."""


def panels_for(rows: int) -> int:
    return int(-(-rows // lib.PANEL))


def shape_of(config: Config, cache: CacheType = "float32") -> dict[str, float]:
    values = vars(config) | {"cache_type": NUMBER_TYPES[cache]}
    return {field: values[field] for field, _ in ffi.typeof("Shape").fields}


class Weights:
    """Owns ``model`` and all the memory that it points to."""

    def __init__(self, checkpoint: Checkpoint, packer: Packer, cache: CacheType) -> None:
        config = checkpoint.config
        self._owned: list[Pointer] = []
        self.model = model = ffi.new("Model *")
        model.shape = shape_of(config, cache)
        cos, sin = checkpoint.rope_tables()
        model.rope_cos = self._own(ffi.from_buffer("float[]", cos))
        model.rope_sin = self._own(ffi.from_buffer("float[]", sin))
        model.final_norm = self._vector(checkpoint.tensors["final_norm"])
        model.layers = layers = self._own(ffi.new("Layer[]", config.n_layers))

        # In the order of use, so that prefetching past one matrix fetches the next.
        matrices: list[tuple[Pointer, list[Tensor], bool]] = []
        for index, layer in enumerate(layers):
            layer.attention_norm = self._vector(checkpoint.layer(index, "attention_norm"))
            layer.ffn_norm = self._vector(checkpoint.layer(index, "ffn_norm"))
            for field, names in LAYER_MATRICES.items():
                tensors = [checkpoint.layer(index, name) for name in names]
                matrices.append((ffi.addressof(layer, field), tensors, field == "gate_up"))
        matrices.append((ffi.addressof(model, "classifier"), [checkpoint.classifier], False))
        if not config.tied:
            embedding = checkpoint.tensors["embedding"]
            matrices.append((ffi.addressof(model, "embedding"), [embedding], False))
        self._pack(matrices, packer)
        if config.tied:
            model.embedding = model.classifier

    def _own(self, memory: Pointer) -> Pointer:
        self._owned.append(memory)
        return memory

    def _vector(self, tensor: Tensor) -> Pointer:
        padded = np.zeros(panels_for(tensor.shape[0]) * lib.PANEL, np.float32)
        padded[: tensor.shape[0]] = tensor.float32()
        return self._own(ffi.from_buffer("float[]", padded))

    def _pack(self, matrices: list[tuple[Pointer, list[Tensor], bool]], packer: Packer) -> None:
        for matrix, tensors, _ in matrices:
            matrix.columns = tensors[0].shape[1]
            matrix.n_panels = sum(panels_for(tensor.shape[0]) for tensor in tensors)
            packer.choose_format(matrix, tensors)
        size = sum(lib.matrix_bytes(matrix) for matrix, _, _ in matrices)
        free = self._own(zeroed_pages(size, "weights", huge=True))

        for matrix, tensors, alternate in matrices:
            matrix.panels = free
            free += lib.matrix_bytes(matrix)
            first, step = 0, len(tensors) if alternate else 1
            for tensor in tensors:
                for start, stop in tensor.blocks():
                    panel = first + panels_for(start) * step
                    packer.pack(matrix, panel, step, tensor, range(start, stop))
                first += 1 if alternate else panels_for(tensor.shape[0])
