"""A model's shape and weights, in the one layout that every format and backend agrees on.

Matrices are row-major, (outputs, inputs). RoPE rotates adjacent pairs (2i, 2i + 1) of each head.
Query head ``i`` reads key/value head ``i // (n_heads // n_kv_heads)``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness import rope
from harness.config import (
    LIMITS,
    Config,
    DeltaSpec,
    EncoderSpec,
    ExpertSpec,
    LayerKind,
    LayerSpec,
)
from harness.errors import CheckpointError
from harness.tensor_specs import Role, TensorSpec

__all__ = [
    "LIMITS",
    "Checkpoint",
    "Config",
    "DType",
    "DeltaSpec",
    "EncoderSpec",
    "ExpertSpec",
    "LayerKind",
    "LayerSpec",
    "Packed",
    "Role",
    "Tensor",
    "TensorSpec",
]

DType = Literal["float32", "float16", "bfloat16", "int8"]
RowReader = Callable[[int, int], NDArray[Any]]

BLOCK_VALUES = 1 << 18  # a block of rows this large stays in the CPU's cache while it is packed


@dataclass(frozen=True)
class Checkpoint:
    """A Config and exactly the tensors that its ``tensor_shapes()`` lists."""

    config: Config
    tensors: Mapping[str, Tensor]
    # A GGUF file's metadata, from which its tokenizer is built.
    metadata: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    # A backend that loads the weights on other threads, without the GIL, may call this meanwhile.
    while_loading: Callable[[], object] = field(default=lambda: None, compare=False, repr=False)

    def __post_init__(self) -> None:
        expected = self.config.tensor_shapes()
        for name in [*expected, *self.tensors]:
            found = self.tensors[name].shape if name in self.tensors else None
            if found != expected.get(name):
                raise CheckpointError(
                    f"The tensor {name} is {found or 'missing'}, but the model's configuration "
                    f"needs it to be {expected.get(name, 'absent')}. "
                    "Check that the weights and the configuration belong together."
                )

    @property
    def classifier(self) -> Tensor:
        return self.tensors["embedding" if self.config.tied else "classifier"]

    def untied(self) -> Checkpoint:
        """Return the same model, with a classifier that is apart from the embedding."""
        tensors = {**self.tensors, "classifier": replace(self.classifier, name="classifier")}
        return Checkpoint(replace(self.config, tied=False), tensors)

    def layer(self, index: int, name: str) -> Tensor:
        return self.tensors[f"layers.{index}.{name}"]

    def rope_tables(self, which: int = 0) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return cosines and sines, each (seq_len, head_dim / 2), for a LayerSpec's ``rope``."""
        return rope.tables(self.config.rope_frequencies(which), 0, self.config.seq_len)


@dataclass(frozen=True)
class FileRows:
    """A RowReader that also says where its rows are stored, so that C code can read them itself.

    A transformed tensor has another reader, so it cannot be mistaken for the file's bytes.
    """

    read: RowReader  # It keeps the file open.
    descriptor: int
    modified: int  # the file's st_mtime_ns when it was opened
    offset: int  # of the first row
    row_bytes: int
    is_q8_0: bool = False  # The file has Q8_0 blocks, and ``read`` gives their values or scales.
    # If this is not 0, ``read`` interleaves the two halves of each head of this many rows.
    head_dim: int = 0

    def __call__(self, start: int, stop: int) -> NDArray[Any]:
        return self.read(start, stop)


class Packed(NamedTuple):
    """A tensor's bytes as GGUF stores them, for a backend that computes on those."""

    type: str  # ggml's name, such as Q4_K
    read_rows: RowReader  # -> (rows, bytes), with every scale finite


@dataclass(frozen=True)
class Tensor:
    """Weights that stay in their file until asked for, and are not kept afterwards.

    Every method takes a range of rows, so that a backend can load a model block by block and
    never hold more than its own copy. Results are C-contiguous and free of NaN and infinity.
    """

    name: str
    shape: tuple[int, ...]
    dtype: DType
    read_rows: RowReader  # (start, stop) -> those rows as stored; bfloat16 as uint16 bit patterns
    # For int8 alone. Groups never straddle rows: group_size divides the row length.
    group_size: int = 0
    read_scales: RowReader | None = None  # -> (rows, columns / group_size), float32 or float16
    packed: Packed | None = None  # set for a GGUF block type, whose dtype is given as float32
    is_dequantised: bool = False  # its float32 values are decoded from blocks, packed or not

    @classmethod
    def from_array(cls, name: str, values: NDArray[np.float32]) -> Tensor:
        return cls(name, values.shape, "float32", lambda start, stop: values[start:stop])

    def blocks(self) -> Iterator[tuple[int, int]]:
        """Yield row ranges of a convenient size that cover the tensor."""
        rows = self.shape[0]
        step = max(64, BLOCK_VALUES // math.prod(self.shape[1:]) // 64 * 64)
        return ((start, min(start + step, rows)) for start in range(0, rows, step))

    def stored(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Return rows in their stored type."""
        return self._read_finite(self.read_rows, start, stop)

    def scales(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Return the group scales of int8 rows."""
        if self.read_scales is None:
            raise TypeError(f"{self.name} is {self.dtype}, and only int8 tensors have scales.")
        return self._read_finite(self.read_scales, start, stop)

    def float32(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Return rows as float32, whatever their stored type."""
        values = self.stored(start, stop)
        if self.dtype == "bfloat16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        if self.dtype == "int8":
            scales = self.scales(start, stop).astype(np.float32).reshape(-1, 1)
            with np.errstate(over="ignore"):
                products = values.reshape(-1, self.group_size) * scales
            return self._finite(products.reshape(values.shape))
        return values.astype(np.float32, copy=False)

    def _read_finite(self, read: RowReader, start: int, stop: int | None) -> NDArray[Any]:
        rows = read(start, self.shape[0] if stop is None else stop)
        return self._finite(np.require(rows, requirements=("C", "A")))

    def _finite(self, values: NDArray[Any]) -> NDArray[Any]:
        if not _all_finite(values):
            raise not_finite(self.name)
        return values


def not_finite(name: str) -> CheckpointError:
    return CheckpointError(
        f"The tensor {name} holds NaN or infinity. The file is damaged or its "
        "training diverged; download it again or use an earlier checkpoint."
    )


def _all_finite(values: NDArray[Any]) -> bool:
    if values.itemsize == 2:  # by bit pattern: NumPy has no bfloat16, and its float16 is slow
        infinity = 0x7C00 if values.dtype == np.float16 else 0x7F80
        return bool((values.view(np.uint16) & 0x7FFF).max(initial=0) < infinity)
    return values.dtype == np.int8 or bool(np.isfinite(values).all())
