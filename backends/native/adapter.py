"""Packs a LoRA adapter into the C ``Adapter`` of api.h, to be applied beside a model's weights."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from harness.adapters import LowRank
from harness_backends.native._native import ffi, lib
from harness_backends.native.runtimes import Pointer
from harness_backends.native.weights import MatrixParts, Weights, allocate, panels_for


class NativeAdapter:
    """Owns ``pointer`` and all the memory that it points to."""

    def __init__(self, weights: Weights, updates: Mapping[str, LowRank]) -> None:
        self._owned: list[Pointer] = []
        self._panels: list[tuple[Pointer, NDArray[np.generic]]] = []
        self._updates = ffi.new("LowRankUpdate[]", len(weights.parts))
        for update, parts in zip(self._updates, weights.parts, strict=True):
            if not updates.keys().isdisjoint(parts.rows):
                self._fill(update, parts, updates)
        # Each matrix is small, so on pages of its own it would start with a TLB miss.
        self._owned.append(allocate([matrix for matrix, _ in self._panels], huge=True))
        while self._panels:
            matrix, values = self._panels.pop()
            ffi.memmove(matrix.panels, values, values.nbytes)
        width = max(update.a.n_panels for update in self._updates) * lib.PANEL
        self.pointer = ffi.new("Adapter *", (self._updates, width))

    def _fill(self, update: Pointer, parts: MatrixParts, updates: Mapping[str, LowRank]) -> None:
        """Stack the tensors' A. A tensor with a lower rank, or with no update, gets zeros."""
        own = {name: updates[name] for name in parts.rows if name in updates}
        rank = max(it.a.shape[0] for it in own.values())
        a = np.zeros((len(own), rank, parts.columns), np.float32)
        b_panels, offsets = [], []
        for name, n_rows in parts.rows.items():
            b, slot = np.zeros((n_rows, rank), np.float32), 0
            if it := own.get(name):
                slot, its_rank = list(own).index(name), it.a.shape[0]
                a[slot, :its_rank], b[:, :its_rank] = it.a.float32(), it.b.float32() * it.scale
            b_panels.append(_panels(b))
            offsets.append(np.full(panels_for(n_rows), slot * rank, np.int32))
        self._store(update.a, _panels(a.reshape(-1, parts.columns)), parts)
        self._store(update.b, parts.in_panel_order(b_panels), parts)
        update.offsets = owned = ffi.from_buffer("int[]", parts.in_panel_order(offsets))
        self._owned.append(owned)

    def _store(self, matrix: Pointer, panels: NDArray[np.float32], parts: MatrixParts) -> None:
        """Beside quantised weights, float16 loses nothing and halves the bytes to read."""
        is_half = parts.is_quantised and np.abs(panels).max() <= np.finfo(np.float16).max
        matrix.format, matrix.group = lib.W_F16 if is_half else lib.W_F32, 1
        matrix.n_panels, matrix.columns = panels.shape[:2]
        values = np.ascontiguousarray(panels, np.float16 if is_half else np.float32)
        self._panels.append((ffi.addressof(matrix), values))


def _panels(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """(rows, columns) -> (panels, columns, PANEL)"""
    padded = np.pad(rows, [(0, -len(rows) % lib.PANEL), (0, 0)])
    return padded.reshape(-1, lib.PANEL, rows.shape[1]).transpose(0, 2, 1)
