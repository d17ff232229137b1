"""Fills matrices from tensors. C reads those that lie in a file, and Python reads the others."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from harness.checkpoint import FileRows, Tensor
from harness.errors import BackendError, CheckpointError
from harness_backends.native._native import ffi, lib
from harness_backends.native.formats import WeightFormat
from harness_backends.native.runtimes import Pointer, Runtimes

CHUNK_BYTES = 1 << 18  # A thread reads this much at a time, which stays in its L2 cache.
OUT_OF_RESOURCES = "Memory or threads ran out while loading the model."


class Placement(NamedTuple):
    """A tensor, and the panels of a matrix that it fills: ``panel``, ``panel + step`` and so on."""

    tensor: Tensor
    format: WeightFormat
    matrix: Pointer
    memory: Pointer  # It owns the matrix's panels.
    panel: int
    step: int

    def panel_of(self, row: int) -> int:
        return self.panel + row // int(lib.PANEL) * self.step

    def file_rows(self) -> FileRows | None:
        """Return where the rows are, if a file has them in the type that the format packs."""
        tensor = self.tensor
        rows = tensor.packed.read_rows if tensor.packed else tensor.read_rows
        stored_type = tensor.packed.type if tensor.packed else tensor.dtype
        if not isinstance(rows, FileRows) or stored_type != self.format.source:
            return None
        if self.format.scales:  # C reads scales only from Q8_0's blocks.
            scales = tensor.read_scales
            is_beside = isinstance(scales, FileRows) and scales.offset == rows.offset
            return rows if rows.is_q8_0 and is_beside else None
        return rows if tensor.packed or self.format.group == 1 else None  # It is not requantised.

    def pack_rows(self, runtimes: Runtimes, start: int, stop: int) -> None:
        """Read the rows in Python, and pack them. ``start`` must be the first row of a panel."""
        tensor, source = self.tensor, {"n_rows": stop - start}
        if tensor.packed and self.format.source == tensor.packed.type:
            rows = tensor.packed.read_rows(start, stop)
            source["row_bytes"] = rows.shape[1]
        else:
            read = tensor.float32 if self.format.source == "float32" else tensor.stored
            rows = read(start, stop)
        if self.format.scales:
            source["scales"] = ffi.from_buffer(tensor.scales(start, stop))
        source["values"] = ffi.from_buffer(rows)
        if not runtimes.call(lib.pack_matrix, self.matrix, self.panel_of(start), self.step, source):
            raise BackendError(OUT_OF_RESOURCES)


def fill(
    runtimes: Runtimes, placements: Sequence[Placement], meanwhile: Callable[[], object]
) -> None:
    """Pack every tensor. The calling thread runs ``meanwhile`` while C reads the files."""
    ranges, fields, modified = [], [], dict[int, int]()
    for it in placements:
        if rows := it.file_rows():
            modified[rows.descriptor] = rows.modified
            unit = math.lcm(lib.PANEL, rows.head_dim or 1)  # A chunk has whole panels and heads.
            size, n_rows = max(1, CHUNK_BYTES // rows.row_bytes // unit) * unit, it.tensor.shape[0]
            shared = it.matrix[0], it.step, rows.descriptor, rows.row_bytes, rows.head_dim
            for start in range(0, n_rows, size):
                count, offset = min(size, n_rows - start), rows.offset + start * rows.row_bytes
                ranges.append((it, start, start + count))
                fields.append((*shared, it.panel_of(start), count, offset))
        else:
            for start, stop in it.tensor.blocks():
                it.pack_rows(runtimes, start, stop)
    if fields:
        chunks = ffi.new("FileChunk[]", fields)
        _FileLoader(runtimes, chunks, placements).run_beside(meanwhile)
        for chunk, (it, start, stop) in zip(chunks, ranges, strict=True):
            if not chunk.packed:  # Python's reader raises the error that says why.
                it.pack_rows(runtimes, start, stop)
    if any(os.fstat(file).st_mtime_ns != before for file, before in modified.items()):
        raise CheckpointError(
            "The model's file changed while it was being read. "
            "Wait until nothing is writing to it, then load it again."
        )


class _FileLoader(threading.Thread):
    """Makes the one native call, which leaves the calling thread free for work and for Ctrl-C."""

    def __init__(
        self, runtimes: Runtimes, chunks: Pointer, placements: Sequence[Placement]
    ) -> None:
        super().__init__(name="harness-load")
        self._runtimes, self._load = runtimes, ffi.new("FileLoad *", (chunks, len(chunks)))
        self._in_use = chunks, placements  # The files and the memory must outlive the call.

    def run(self) -> None:
        with suppress(BackendError):  # Every chunk then stays unpacked.
            self._runtimes.call(lib.pack_from_files, self._load)

    def run_beside(self, work: Callable[[], object]) -> None:
        try:
            try:
                self.start()
            except RuntimeError:
                raise BackendError(OUT_OF_RESOURCES) from None
            work()
            while self.is_alive():
                self.join(0.1)  # On Windows, Ctrl-C cannot interrupt a wait.
        finally:
            self._load.cancelled = True
