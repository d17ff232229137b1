"""Random weights of any shape, for golden tests and for timing models that are not on disk."""

from __future__ import annotations

import math
import zlib

import numpy as np
from numpy.typing import NDArray

from harness.checkpoint import Checkpoint, Config, Tensor, TensorSpec

RANDOM_TAG = "random-weights"  # in a GGUF file's general.tags, which llama-quantize keeps


def seeded_checkpoint(config: Config, seed: int = 0) -> Checkpoint:
    """Return a model whose weights are made as they are read, and are the same on every machine.

    Matrices keep their input's variance and norm weights scatter around 1, so attention is
    neither flat nor one-hot and every tensor affects the logits.
    """
    specs = config.tensor_specs()
    return Checkpoint(
        config, {name: _tensor(config, name, spec, seed) for name, spec in specs.items()}
    )


def uniform_tensor(
    name: str, shape: tuple[int, ...], seed: int, centre: float, radius: float
) -> Tensor:
    """Return values in ``centre`` +- ``radius``, which depend only on the seed and the name."""
    width = math.prod(shape[1:])

    def read_rows(start: int, stop: int) -> NDArray[np.float32]:
        # NumPy guarantees a bit generator's raw stream, but not that of its distributions.
        # Each 64-bit draw gives two values.
        first, last = start * width, stop * width
        generator = np.random.PCG64([seed, zlib.crc32(name.encode())]).advance(first // 2)
        draws = generator.random_raw((last + 1) // 2 - first // 2).view(np.int32)
        values = draws[first % 2 :][: last - first].astype(np.float32)
        values *= np.float32(radius / 2**31)
        values += np.float32(centre)
        return values.reshape(-1, *shape[1:])

    return Tensor(name, shape, "float32", read_rows)


def _tensor(config: Config, name: str, spec: TensorSpec, seed: int) -> Tensor:
    radius = 0.5 if spec.is_vector else math.sqrt(3 / spec.shape[1])
    centre = {"gain": 1.0, "rate": -0.5}.get(spec.role, 0.0)
    if name.endswith(".k_norm") and config.attention_scale:
        # Gemma 4 does not scale its scores. Gains near 1 would make its attention one-hot.
        gain = min(1.0, 1 / (config.attention_scale * math.sqrt(spec.shape[0])))
        centre, radius = gain * centre, gain * radius
    return uniform_tensor(name, spec.shape, seed, centre, radius)
