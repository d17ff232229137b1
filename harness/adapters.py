"""LoRA: a frozen matrix W acts as W + scale * B A, where A and B have low rank."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint, Config, Tensor, TensorSpec

__all__ = ["Adapters"]


@dataclass(frozen=True)
class Adapters:
    """LoRA on every matrix of every layer. NAME's tensors are NAME.lora_a and NAME.lora_b."""

    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def tensor_specs(self, config: Config) -> dict[str, TensorSpec]:
        specs = {}
        for name, spec in config.tensor_specs().items():
            if spec.role == "matrix":
                outputs, inputs = spec.shape
                specs[f"{name}.lora_a"] = spec._replace(shape=(self.rank, inputs), rotated=False)
                specs[f"{name}.lora_b"] = spec._replace(shape=(outputs, self.rank))
        return specs


class LowRank(NamedTuple):
    a: Tensor  # (rank, inputs)
    b: Tensor  # (outputs, rank)
    scale: float

    @property
    def n_values(self) -> int:
        return math.prod(self.a.shape) + math.prod(self.b.shape)


def merged(base: Checkpoint, updates: Mapping[str, LowRank]) -> Checkpoint:
    """Return the model with the updates added. Each changed matrix is computed as it is read."""

    def updated(tensor: Tensor, update: LowRank) -> Tensor:
        def read_rows(start: int, stop: int) -> NDArray[np.float32]:
            change = (update.b.float32(start, stop) * np.float32(update.scale)) @ update.a.float32()
            return np.asarray(tensor.float32(start, stop) + change)

        return Tensor(tensor.name, tensor.shape, "float32", read_rows)

    changed = {name: updated(base.tensors[name], update) for name, update in updates.items()}
    return Checkpoint(base.config, {**base.tensors, **changed})
