"""Packs a Checkpoint's weights into the C ``Model`` of api.h."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint, Config, Tensor
from harness.contracts import CacheType
from harness_backends import RopeTables
from harness_backends.native._native import ffi, lib
from harness_backends.native.formats import Formats, WeightFormat
from harness_backends.native.loading import Placement, fill
from harness_backends.native.runtimes import Pointer, Runtimes, zeroed_pages

CACHE_TYPES = {"float32": lib.FLOAT32, "float16": lib.FLOAT16}
MAX_DRAFT_SIZE = 0.6  # of the model's size: a larger self-draft model is too slow to pay
MATRICES = ("wq", "wk", "wv", "wo", "gate", "up", "down")
VECTORS = (
    *("attention_norm", "ffn_norm", "attention_post_norm", "ffn_post_norm"),
    *("wq_bias", "wk_bias", "wv_bias", "q_norm", "k_norm"),
)


class PackingPlan(NamedTuple):
    """Tensors with the same columns, to be stored as one matrix."""

    matrix: Pointer
    format: WeightFormat
    tensors: list[Tensor]
    interleaved: bool = False  # a panel of each in turn, and not one after another


class Weights:
    """Owns ``model`` and all the memory that it points to."""

    def __init__(self, rope: RopeTables) -> None:
        self.rope = rope
        self._owned: list[Pointer] = []
        self.model = ffi.new("Model *")

    def read(
        self, checkpoint: Checkpoint, runtimes: Runtimes, formats: Formats, cache: CacheType
    ) -> None:
        config, model = checkpoint.config, self.model
        model.shape = shape_of(config, cache)
        gains = checkpoint.tensors["final_norm"].float32() / np.float32(config.logit_divisor)
        model.final_norm = self._own(padded_vector(gains))
        model.layers = layers = self._own(ffi.new("Layer[]", config.n_layers))

        def plan(owner: Pointer, field: str, *tensors: Tensor) -> PackingPlan:
            shared = formats.for_tensors(tensors, separable=False)[0]
            return PackingPlan(ffi.addressof(owner, field), shared, list(tensors), interleaved=True)

        plans: list[PackingPlan] = []  # in order of use, so that prefetching runs into the next
        for index, layer in enumerate(layers):
            for name in VECTORS:
                if tensor := checkpoint.tensors.get(f"layers.{index}.{name}"):
                    setattr(layer, name, self._own(padded_vector(tensor.float32())))
            if (table := config.layer_spec(index).rope) is not None:
                layer.rope_cos = self._own(ffi.from_buffer("float[]", self.rope.cos[table]))
                layer.rope_sin = self._own(ffi.from_buffer("float[]", self.rope.sin[table]))
            layer.window = config.window(index)
            *qkv, wo, gate, up, down = (checkpoint.layer(index, name) for name in MATRICES)
            chosen = zip(formats.for_tensors(qkv, separable=True), qkv, strict=True)
            for shared, run in groupby(chosen, key=lambda pair: pair[0]):
                plans.append(
                    PackingPlan(layer.qkv + layer.n_qkv, shared, [tensor for _, tensor in run])
                )
                layer.n_qkv += 1
            plans += (
                plan(layer, "wo", wo),
                plan(layer, "gate_up", gate, up),
                plan(layer, "down", down),
            )
        plans.append(plan(model, "classifier", checkpoint.classifier))
        if not config.tied:
            plans.append(plan(model, "embedding", checkpoint.tensors["embedding"]))
        self._own(pack(runtimes, plans, checkpoint.while_loading))
        self._link_for_prefetch()
        if config.tied:
            model.embedding = model.classifier

    def quantized(
        self, runtimes: Runtimes, formats: Sequence[WeightFormat], room: int
    ) -> Weights | None:
        """Return a copy with re-quantised matmul weights, sharing all else. It reads no file."""
        copy, n_layers = Weights(self.rope), self.model.shape.n_layers
        copy.model[0] = copy._own(self).model[0]
        copy.model.layers = copy._own(ffi.new("Layer[]", list(self.model.layers[0:n_layers])))
        sources, matrices = self._matmul_weights(), copy._matmul_weights()
        room = min(room, int(MAX_DRAFT_SIZE * sum(map(lib.matrix_bytes, sources))))
        for weight_format in formats:
            for matrix in matrices:
                matrix.format, matrix.group = getattr(lib, weight_format.name), weight_format.group
            if sum(map(lib.matrix_bytes, matrices)) <= room:
                break
        else:
            return None
        copy._own(allocate(matrices, huge=False))  # huge pages are slow to get; a request waits
        copy._link_for_prefetch()
        pairs = zip(matrices, sources, strict=True)
        return copy if all(runtimes.call(lib.quantize_matrix, *pair) for pair in pairs) else None

    def _matmul_weights(self) -> list[Pointer]:
        matrices = []
        for layer in self.model.layers[0 : self.model.shape.n_layers]:
            matrices += [layer.qkv + index for index in range(layer.n_qkv)]
            matrices += [ffi.addressof(layer, field) for field in ("wo", "gate_up", "down")]
        return [*matrices, ffi.addressof(self.model, "classifier")]

    def _link_for_prefetch(self) -> None:
        for matrix, following in pairwise(self._matmul_weights()):
            matrix.next = following

    def _own(self, memory: Pointer) -> Pointer:
        self._owned.append(memory)
        return memory


def pack(
    runtimes: Runtimes, plans: Sequence[PackingPlan], meanwhile: Callable[[], object] = lambda: None
) -> Pointer:
    """Fill the matrices, and return the memory that they lie in."""
    for matrix, weight_format, tensors, interleaved in plans:
        matrix.paired = interleaved and len(tensors) == 2
        matrix.format, matrix.group = getattr(lib, weight_format.name), weight_format.group
        matrix.columns = tensors[0].shape[1]
        matrix.n_panels = sum(panels_for(tensor.shape[0]) for tensor in tensors)
    memory = allocate([plan.matrix for plan in plans], huge=True)

    placements = []
    for matrix, weight_format, tensors, interleaved in plans:
        first, step = 0, len(tensors) if interleaved else 1
        for tensor in tensors:
            placements.append(Placement(tensor, weight_format, matrix, memory, first, step))
            first += 1 if interleaved else panels_for(tensor.shape[0])
    fill(runtimes, placements, meanwhile)
    return memory


def panels_for(rows: int) -> int:
    return int(-(-rows // lib.PANEL))


def allocate(matrices: Sequence[Pointer], huge: bool) -> Pointer:
    memory = free = zeroed_pages(sum(map(lib.matrix_bytes, matrices)), "weights", huge)
    for matrix in matrices:
        matrix.panels = free
        free += lib.matrix_bytes(matrix)
    return memory


def shape_of(config: Config, cache: CacheType = "float32") -> dict[str, float]:
    scale = config.attention_scale or 1 / np.sqrt(np.float32(config.head_dim))
    values = vars(config) | {"cache_type": CACHE_TYPES[cache], "score_scale": float(scale)}
    return {field: values[field] for field, _ in ffi.typeof("Shape").fields}


def padded_vector(values: NDArray[np.float32]) -> Pointer:
    padding = np.zeros(-len(values) % lib.PANEL, np.float32)
    return ffi.from_buffer("float[]", np.concatenate([values, padding]))
