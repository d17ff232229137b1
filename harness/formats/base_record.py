"""What our adapters record of their base, so that no other is taken for it."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from harness.checkpoint import Checkpoint, Tensor
from harness.errors import CheckpointError
from harness.files.atomic import atomic_write
from harness.files.reading import read_json

FILE = "base_model.json"
SAMPLED = 16  # values of each matrix
# How far storing a matrix in each way may move it, relative to its size.
ROUNDING = {"float32": 1e-6, "float16": 1e-3, "bfloat16": 5e-3, "int8": 0.03, "packed": 0.3}


class BaseRecord(msgspec.Struct, kw_only=True):
    """The hash decides. The sample is for the same model stored in another way."""

    version: Literal[1] = 1
    name: str
    sha256: str
    storage: list[str]  # of each tensor
    sample: list[float]
    gains: list[float]  # a sample of those, which quantising leaves as they are

    @classmethod
    def of(cls, base: Checkpoint, name: str) -> BaseRecord:
        digest = hashlib.sha256()
        tensors = [base.tensors[each] for each in base.config.tensor_specs()]
        for tensor in tensors:
            read = tensor.packed.read_rows if tensor.packed else tensor.stored
            for rows in tensor.blocks():
                digest.update(np.ascontiguousarray(read(*rows)).data)
        sample = [it.float32(0, 1)[0, :SAMPLED] for it in tensors if len(it.shape) == 2]
        storage, values = list(map(_storage, tensors)), np.concatenate(sample).tolist()
        gains = np.concatenate(
            [it.float32()[:SAMPLED] for it in tensors if len(it.shape) == 1]
        ).tolist()
        return cls(
            name=name, sha256=digest.hexdigest(), storage=storage, sample=values, gains=gains
        )

    @classmethod
    def read(cls, folder: Path) -> BaseRecord | None:
        """None for an adapter that another program made."""
        if not (folder / FILE).exists():
            return None
        try:
            return msgspec.convert(read_json(folder / FILE, CheckpointError), cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(
                f"{folder / FILE} is damaged or of a later version ({error}). Upgrade "
                "llama-harness, or delete the file to use the adapter unchecked."
            ) from None

    def write(self, folder: Path) -> None:
        with atomic_write(folder / FILE) as file:
            file.write(msgspec.json.encode(self))

    def require_match(self, other: BaseRecord, adapter: Path, exactly: bool = False) -> None:
        if exactly or self.storage == other.storage:
            is_same = self.sha256 == other.sha256
        else:
            kinds = {*self.storage, *other.storage}
            of_gains = ROUNDING["bfloat16" if kinds & {"float16", "bfloat16"} else "float32"]
            is_same = _near(self.gains, other.gains, of_gains) and _near(
                self.sample, other.sample, max(ROUNDING.get(kind, 0) for kind in kinds)
            )
        if not is_same:
            raise CheckpointError(
                f"{adapter} is an adapter for another base: it was trained on {self.name:.200} as "
                f"that was then, and {other.name} has other weights. Use it with its own base."
            )


def _near(ours: list[float], theirs: list[float], share: float) -> bool:
    norm = np.linalg.norm
    return len(ours) == len(theirs) and bool(norm(np.subtract(ours, theirs)) <= share * norm(ours))


def _storage(tensor: Tensor) -> str:
    return "packed" if tensor.packed else tensor.dtype
