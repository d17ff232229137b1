"""The Trainer of ``c_ref``. Its results are bit-identical whatever the thread count."""

from __future__ import annotations

import numpy as np

from harness.checkpoint import Checkpoint
from harness.errors import BackendError
from harness.trainer import TOKENS_PER_PASS, AdamStep, Buffer, Tokens, Trainer
from harness_backends.native._native import ffi, lib
from harness_backends.native.memory import Pointer
from harness_backends.native.weights import panels_for, shape_of


class NativeTrainer(Trainer):
    def __init__(self, checkpoint: Checkpoint, runtime: Pointer, bf16: bool = False) -> None:
        super().__init__(checkpoint)
        config, starts = self.config, {name: span.start for name, span in self.spans.items()}
        cos, sin = map(_as_panels, checkpoint.rope_tables())
        arrays = {"rope_cos": cos, "rope_sin": sin}
        for name in ("parameters", "gradients", "first_moments", "second_moments"):
            arrays[name] = getattr(self, name)
        names = [name for name, _ in ffi.typeof("LayerOffsets").fields]
        layers = [[starts[f"layers.{i}.{name}"] for name in names] for i in range(config.n_layers)]

        self._runtime = runtime
        self._memory = {name: ffi.from_buffer("float[]", array) for name, array in arrays.items()}
        self._memory["layers"] = ffi.new("LayerOffsets[]", layers)
        self._model = model = ffi.new("TrainingModel *", self._memory)
        model.shape, model.bf16 = shape_of(config), bf16
        model.embedding, model.final_norm = starts["embedding"], starts["final_norm"]
        model.classifier = starts.get("classifier", model.embedding)

    def compute(self, tokens: Tokens, targets: Tokens, weight: float | None) -> float:
        batch, time = tokens.shape
        size = max(1, TOKENS_PER_PASS // (panels_for(time) * lib.PANEL))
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

    def release(self) -> None:
        del self._runtime, self._model, self._memory

    def _call(self, function: Pointer, *arguments: object) -> None:
        if not function(self._runtime, self._model, *arguments):
            raise BackendError("Memory or threads ran out. Train with a shorter context.")


def _as_panels(table: Buffer) -> Buffer:
    """From (positions, width) to (panels, width, PANEL)."""
    whole = np.pad(table, [(0, -len(table) % lib.PANEL), (0, 0)])
    return np.ascontiguousarray(whole.reshape(-1, lib.PANEL, table.shape[1]).swapaxes(1, 2))
