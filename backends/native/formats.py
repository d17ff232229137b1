"""The weight formats of api.h, and which tensors each can hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from harness.checkpoint import Tensor


class WeightFormat(NamedTuple):
    name: str  # its WeightFormat in api.h
    source: str  # the type that it is loaded from: a DType, or a GGUF block type such as Q4_K
    scales: str | None = None  # the type of a quantised source's scales
    group: int | None = 1  # the columns per quantisation block; None for the tensor's group_size

    def keeps(self, tensor: Tensor) -> bool:
        """True if this format holds the tensor's values as they are stored."""
        if tensor.packed:
            return tensor.packed.type == self.source
        if tensor.dtype != self.source:
            return False
        if self.scales is None:
            return True
        # Dot-product instructions take four weights at a time.
        return tensor.group_size % 4 == 0 and tensor.scales(0, 1).dtype.name == self.scales


F32 = WeightFormat("W_F32", "float32")
F16 = WeightFormat("W_F16", "float16")
BF16 = WeightFormat("W_BF16", "bfloat16")
INT8_F32 = WeightFormat("W_INT8_F32", "int8", "float32", group=None)
INT8_F16 = WeightFormat("W_INT8_F16", "int8", "float16", group=None)
# This one is quantised while loading. Its group size must equal OWN_GROUP in api.h.
INT8_OWN = WeightFormat("W_INT8_OWN", "float32", group=32)
GGUF_BLOCKS = {
    name: WeightFormat(f"W_{name}", name, group=256 if name.endswith(("K", "XS")) else 32)
    for name in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
}


class Formats(NamedTuple):
    """The weight formats that one backend uses."""

    kept: Sequence[WeightFormat]  # for tensors that are already stored in one of these
    converted: WeightFormat  # for any other, from float32

    def for_tensors(self, tensors: Sequence[Tensor], separable: bool) -> list[WeightFormat]:
        """Choose a format for each of the tensors of a fused matmul, such as Q, K and V.

        If the matmul is not ``separable`` into one per format, a mix of formats is all converted.
        """
        chosen = []
        for tensor in tensors:
            kept = next((each for each in self.kept if each.keeps(tensor)), self.converted)
            chosen.append(kept._replace(group=kept.group or tensor.group_size))
        return chosen if separable or len(set(chosen)) == 1 else [self.converted] * len(tensors)
