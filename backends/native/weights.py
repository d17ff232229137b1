"""Packs a Checkpoint's weights into the C ``Model`` of api.h."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint, Config, DeltaSpec, Tensor
from harness.contracts import MAX_SELF_DRAFT_SIZE, CacheType
from harness_backends import RopeTables
from harness_backends.native._native import ffi, lib
from harness_backends.native.formats import F32, Formats, WeightFormat
from harness_backends.native.loading import Placement, fill
from harness_backends.native.runtimes import Pointer, Runtimes, zeroed_pages

CACHE_TYPES = {"float32": lib.FLOAT32, "float16": lib.FLOAT16}
MATRICES = ("wq", "wk", "wv", "wo", "gate", "up", "down")
MIXERS = {"attention": lib.ATTENTION_MIXER, "conv": lib.CONV_MIXER, "delta": lib.DELTA_MIXER}
# Those of them that a layer has are its ``qkv``, in this order.
MIXER_INPUTS = (
    *("wq", "wk", "wv", "wg", "conv_in"),
    *("delta_qkv", "delta_z", "delta_alpha", "delta_beta"),
)
FLOAT32_ONLY = Formats(kept=(), converted=F32)


class PackingPlan(NamedTuple):
    """Tensors with the same columns, to be stored as one matrix."""

    matrix: Pointer
    format: WeightFormat
    tensors: list[Tensor]
    interleaved: bool = False  # a panel of each in turn, and not one after another


class MatrixParts(NamedTuple):
    """The tensors that one matrix was packed from."""

    rows: dict[str, int]  # of each tensor, by its name
    columns: int
    interleaved: bool
    is_quantised: bool

    def in_panel_order(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Join an array for each tensor, whose first axis is its panels, as the matrix does."""
        if self.interleaved:
            return np.stack(arrays, axis=1).reshape(-1, *arrays[0].shape[1:])
        return np.concatenate(arrays)


class Weights:
    """Owns ``model`` and all the memory that it points to."""

    def __init__(self, rope: RopeTables) -> None:
        self.rope = rope
        self._owned: list[Pointer] = []
        self.model = ffi.new("Model *")
        self.parts: list[MatrixParts] = []  # by Matrix.index
        # This table can be half of a model, and a token reads one row, so it stays in its file.
        self.ple_embedding: Tensor | None = None

    def read(
        self, checkpoint: Checkpoint, runtimes: Runtimes, formats: Formats, cache: CacheType
    ) -> None:
        config, model, tensors = checkpoint.config, self.model, checkpoint.tensors
        self._describe(config, cache)
        gains = tensors["final_norm"].float32() / np.float32(config.logit_divisor)
        model.final_norm = self._own(padded_rows(gains))
        model.layers = layers = self._own(ffi.new("Layer[]", config.n_layers))

        plans: list[PackingPlan] = []  # in order of use, so that prefetching runs into the next
        if config.ple_dim:
            self.ple_embedding = tensors["ple_embedding"]
            model.ple_norm = self._own(padded_rows(tensors["ple_norm"].float32()))
            plans.append(plan_for(formats, model, "ple_projection", tensors["ple_projection"]))
        for index, layer in enumerate(layers):
            own = {name: checkpoint.layer(index, name) for name in config.layer_tensors(index)}
            self._describe_layer(config, index, own)
            plans += self._layer_plans(formats, layer, own)
        plans.append(plan_for(formats, model, "classifier", checkpoint.classifier))
        if not config.tied:
            plans.append(plan_for(formats, model, "embedding", tensors["embedding"]))
        names = {id(tensor): name for name, tensor in tensors.items()}
        for matrix, weight_format, fused, interleaved in plans:
            matrix.index, rows = len(self.parts), {names[id(it)]: it.shape[0] for it in fused}
            is_quantised = weight_format.group != 1
            self.parts.append(MatrixParts(rows, fused[0].shape[1], interleaved, is_quantised))
        self._own(pack(runtimes, plans, checkpoint.while_loading))
        self._link_for_prefetch()
        if config.tied:
            model.embedding = model.classifier
        lib.lay_out(model)

    def _describe(self, config: Config, cache: CacheType) -> None:
        model = self.model
        model.shape, model.logit_softcap = shape_of(config, cache), config.logit_softcap or 0
        model.conv_taps, model.ple_dim = config.conv_taps, config.ple_dim
        if delta := config.delta:
            # k gets a length of 1, and q of 1 / sqrt(key_dim). An RMSNorm gives sqrt(key_dim).
            gains = np.full((2, delta.key_dim), [[1 / delta.key_dim], [delta.key_dim**-0.5]], "f")
            model.delta = (*delta, self._own(padded_rows(gains)))
        if it := config.experts:
            model.routing = (
                it.n_experts,
                it.n_used,
                it.scoring == "sigmoid",
                it.normalised,
                it.scale,
            )

    def _describe_layer(self, config: Config, index: int, tensors: Mapping[str, Tensor]) -> None:
        """Fill in all of a layer but its matrices."""
        layer, kind = self.model.layers[index], config.layer_kind(index)
        layer.shape, layer.mixer, layer.window = (
            self.model.shape,
            MIXERS[kind.mixer],
            config.window(index),
        )
        layer.shape.head_dim = kind.head_dim
        for name, tensor in tensors.items():
            if len(tensor.shape) == 1:
                setattr(layer, name, self._own(padded_rows(tensor.float32())))
        if (table := config.layer_spec(index).rope) is not None:
            layer.rope_cos = self._own(ffi.from_buffer("float[]", self.rope.cos[table]))
            layer.rope_sin = self._own(ffi.from_buffer("float[]", self.rope.sin[table]))
            layer.rope_stride = self.rope.cos.shape[-1]
        if config.v_norm:
            layer.v_norm = self._own(padded_rows(np.ones(kind.head_dim, np.float32)))
        if "wg" in tensors:
            layer.n_gates = tensors["wg"].shape[0]
        if kind.kv_from is not None:
            layer.kv_layers_back = index - kind.kv_from
        if "conv" in tensors:
            taps, delta = tensors["conv"].float32().T, kind.mixer == "delta" and config.delta
            layer.conv = self._own(padded_rows(_by_key_head(taps, delta) if delta else taps))

    def _layer_plans(
        self, formats: Formats, layer: Pointer, tensors: Mapping[str, Tensor]
    ) -> list[PackingPlan]:
        plans = qkv_plans(formats, layer, [tensors[it] for it in MIXER_INPUTS if it in tensors])
        plans.append(plan_for(formats, layer, "wo", tensors["wo"]))
        ffns = {"": layer.ffn}
        if "router" in tensors:
            plans.append(plan_for(FLOAT32_ONLY, layer, "router", tensors["router"]))
            layer.experts = experts = self._own(ffi.new("FeedForward[]", self.model.routing.count))
            ffns = {f"experts.{index}.": it for index, it in enumerate(experts)}
        for prefix, ffn in ffns.items():
            gate, up, down = (tensors[prefix + name] for name in ("gate", "up", "down"))
            plans += (
                plan_for(formats, ffn, "gate_up", gate, up),
                plan_for(formats, ffn, "down", down),
            )
        names = [name for name in ("ple_gate", "ple_down") if name in tensors]
        return plans + [plan_for(formats, layer, name, tensors[name]) for name in names]

    def quantized(
        self, runtimes: Runtimes, formats: Sequence[WeightFormat], room: int
    ) -> Weights | None:
        """Return a copy with re-quantised matmul weights, sharing all else. It reads no file."""
        if self.model.routing.count:  # Each draft token reads other experts, so drafts do not pay.
            return None
        copy, n_layers = Weights(self.rope), self.model.shape.n_layers
        copy.ple_embedding = self.ple_embedding
        copy.model[0] = copy._own(self).model[0]
        copy.model.layers = copy._own(ffi.new("Layer[]", list(self.model.layers[0:n_layers])))
        sources, matrices = self._matmul_weights(), copy._matmul_weights()
        room = min(room, int(MAX_SELF_DRAFT_SIZE * sum(map(lib.matrix_bytes, sources))))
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
        """The matrices that every token uses, in order."""
        matrices = [ffi.addressof(self.model, "ple_projection")]
        for layer in self.model.layers[0 : self.model.shape.n_layers]:
            matrices += [layer.qkv + index for index in range(layer.n_qkv)]
            fields = (
                ["wo"],
                ["router"],
                ["ffn", "gate_up"],
                ["ffn", "down"],
                ["ple_gate"],
                ["ple_down"],
            )
            matrices += [ffi.addressof(layer, *field) for field in fields]
        return [it for it in (*matrices, ffi.addressof(self.model, "classifier")) if it.n_panels]

    def _link_for_prefetch(self) -> None:
        for matrix, following in pairwise(self._matmul_weights()):
            matrix.next = following

    def _own(self, memory: Pointer) -> Pointer:
        self._owned.append(memory)
        return memory


def plan_for(formats: Formats, owner: Pointer, field: str, *tensors: Tensor) -> PackingPlan:
    """Plan the matrix ``owner.field``: one tensor, or two whose panels alternate."""
    shared = formats.for_tensors(tensors, separable=False)[0]
    return PackingPlan(ffi.addressof(owner, field), shared, list(tensors), interleaved=True)


def qkv_plans(formats: Formats, layer: Pointer, tensors: Sequence[Tensor]) -> list[PackingPlan]:
    """Plan ``layer.qkv``, in which neighbours of one format are one matrix."""
    chosen, plans = zip(formats.for_tensors(tensors, separable=True), tensors, strict=True), []
    for shared, run in groupby(chosen, key=lambda pair: pair[0]):
        plans.append(PackingPlan(layer.qkv + layer.n_qkv, shared, [tensor for _, tensor in run]))
        layer.n_qkv += 1
    return plans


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


def weight_bytes(checkpoint: Checkpoint, formats: Formats) -> int:
    """The memory that the weights will take once they are packed."""
    total = 0
    for name, spec in checkpoint.config.tensor_specs().items():
        if not spec.is_quantisable:
            total += 4 * math.prod(spec.shape)
        if not spec.is_quantisable or name == "ple_embedding":
            continue
        tensor = checkpoint.tensors[name]
        [chosen], (rows, columns) = formats.for_tensors([tensor], separable=True), tensor.shape
        matrix = ffi.NULL, panels_for(rows), columns, getattr(lib, chosen.name), chosen.group
        total += lib.matrix_bytes([matrix])
    return total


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


def padded_rows(values: NDArray[np.float32]) -> Pointer:
    """Copy a vector, or each row of an array, with zeros up to a whole number of panels."""
    *rows, width = values.shape
    padded = np.zeros((*rows, panels_for(width) * lib.PANEL), np.float32)
    padded[..., :width] = values
    return ffi.from_buffer("float[]", padded)


def _by_key_head(taps: NDArray[np.float32], delta: DeltaSpec) -> NDArray[np.float32]:
    """Rearrange (taps, channels) as (key heads, taps, the channels of a record in delta.c)."""
    n_heads, keys = delta.n_key_heads, 2 * delta.n_key_heads * delta.key_dim
    parts = []
    for channels, size in (taps[:, :keys], delta.key_dim), (taps[:, keys:], delta.value_dim):
        heads = channels.reshape(len(taps), -1, n_heads, size).transpose(2, 0, 1, 3)
        heads = np.pad(heads, [(0, 0)] * 3 + [(0, -size % lib.PANEL)])
        parts.append(heads.reshape(n_heads, len(taps), -1))
    return np.concatenate(parts, axis=-1)
