"""The Trainer of ``c_ref``. Its results are bit-identical whatever the thread count."""

from __future__ import annotations

import numpy as np

from harness import rope
from harness.checkpoint import Checkpoint
from harness.contracts import Options
from harness.errors import BackendError
from harness.trainer import AdamStep, Buffer, Tokens, Trainer
from harness_backends.native._native import ffi, lib
from harness_backends.native.formats import BF16, F16, F32, GGUF_BLOCKS, INT8_F16, INT8_F32, Formats
from harness_backends.native.runtimes import Pointer, Runtimes
from harness_backends.native.weights import (
    MATRICES,
    PackingPlan,
    pack,
    padded_rows,
    panels_for,
    shape_of,
)

BUFFERS = "parameters", "gradients", "first_moments", "second_moments"
NORMS = "attention_norm", "ffn_norm", "attention_post_norm", "ffn_post_norm", "q_norm", "k_norm"
# A frozen matrix keeps its stored size, and is converted to float32 a few rows at a time.
FROZEN = Formats(kept=(F32, F16, BF16, INT8_F32, INT8_F16, *GGUF_BLOCKS.values()), converted=F32)


class NativeTrainer(Trainer):
    def __init__(self, checkpoint: Checkpoint, runtimes: Runtimes, options: Options) -> None:
        super().__init__(checkpoint, options.adapters)
        config, self._runtimes = self.config, runtimes
        buffers = {name: ffi.from_buffer("float[]", getattr(self, name)) for name in BUFFERS}
        self._model = model = ffi.new("TrainingModel *", buffers)
        model.layers = self._layers = ffi.new("TrainingLayer[]", config.n_layers)
        model.shape, model.bf16 = shape_of(config), options.training_precision == "bf16"
        if self.adapters:
            model.rank, model.adapter_scale = self.adapters.rank, self.adapters.scale
        self._memory: list[Pointer] = [buffers]
        self._rope: list[Pointer] = []
        self._positions = 0  # that the RoPE tables hold

        matrices = {"embedding": model.embedding}
        if not config.tied:
            matrices["classifier"] = model.classifier
        model.final_norm = self._parameter("final_norm")
        for index, layer in enumerate(self._layers):
            layer.window = config.window(index)
            for name in NORMS:
                setattr(layer, name, self._parameter(f"layers.{index}.{name}"))
            structs = *layer.qkv, layer.wo, *layer.gate_up, layer.down
            matrices |= {f"layers.{index}.{n}": it for n, it in zip(MATRICES, structs, strict=True)}
        self._describe(checkpoint, matrices)
        if config.tied:
            model.classifier = model.embedding

    def _describe(self, checkpoint: Checkpoint, matrices: dict[str, Pointer]) -> None:
        plans = []
        for name, matrix in matrices.items():
            tensor = checkpoint.tensors[name]
            matrix.outputs, matrix.inputs = tensor.shape
            matrix.bias = self._parameter(f"{name}_bias")
            matrix.lora_a, matrix.lora_b = (self._parameter(f"{name}.lora_{it}") for it in "ab")
            if name in self.frozen:
                [kept] = FROZEN.for_tensors([tensor], separable=True)
                plans.append(PackingPlan(ffi.new("Matrix *"), kept, [tensor]))
                matrix.frozen = plans[-1].matrix
            else:
                matrix.weights = self._parameter(name)
        if plans:
            self._memory += [plans, pack(self._runtimes, plans)]

    def _parameter(self, name: str) -> dict[str, Pointer]:
        if name in self.spans:
            model, start = self._model, self.spans[name].start
            return {"values": model.parameters + start, "gradient": model.gradients + start}
        if name in self.frozen:
            self._memory.append(padded_rows(self.frozen[name].float32()))
            return {"values": self._memory[-1]}
        return {}

    def _extend_rope(self, positions: int) -> None:
        config, self._positions = self.config, positions
        self._rope = [
            [
                _as_panels(table)
                for table in rope.tables(config.rope_frequencies(which), 0, positions)
            ]
            for which in range(len(config.rope_bases))
        ]
        for index, layer in enumerate(self._layers):
            if (which := config.layer_spec(index).rope) is not None:
                layer.rope_cos, layer.rope_sin = self._rope[which]

    def compute(self, tokens: Tokens, targets: Tokens, weight: float | None) -> float:
        batch, time = tokens.shape
        if time > self._positions:
            self._extend_rope(time)
        size = max(1, self.tokens_per_pass // (panels_for(time) * lib.PANEL))
        loss, total = ffi.new("double *"), 0.0
        for first in range(0, batch, size):
            part = [ffi.from_buffer("int32_t[]", ids[first:]) for ids in (tokens, targets)]
            sequences = min(size, batch - first)
            self._call(
                lib.train_pass, *part, sequences, time, weight is not None, weight or 0, loss
            )
            total += loss[0]
        return total

    def sum_squares(self, span: slice) -> float:
        total = ffi.new("double *")
        self._call(lib.gradient_squares, span.start, span.stop - span.start, total)
        return float(total[0])

    def apply(self, span: slice, step: AdamStep) -> None:
        self._call(lib.adam_update, span.start, span.stop - span.start, step._asdict())

    def release_activations(self) -> None:
        self._runtimes.call(lib.runtime_free_activations)

    def release(self) -> None:
        del self._runtimes, self._model, self._layers, self._memory

    def _call(self, function: Pointer, *arguments: object) -> None:
        if not self._runtimes.call(function, self._model, *arguments):
            raise BackendError("Memory or threads ran out. Train with a shorter context.")


def _as_panels(table: Buffer) -> Pointer:
    """Rearrange a RoPE table from (positions, width) to (panels, width, PANEL)."""
    whole = np.pad(table, [(0, -len(table) % lib.PANEL), (0, 0)])
    panels = whole.reshape(-1, lib.PANEL, table.shape[1]).swapaxes(1, 2)
    return ffi.from_buffer("float[]", np.ascontiguousarray(panels))
