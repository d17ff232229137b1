"""The weights that a new model starts from."""

from __future__ import annotations

import math

from harness.checkpoint import Checkpoint, Config, Tensor
from harness.formats.seeded import uniform_tensor


def initial_checkpoint(config: Config, seed: int) -> Checkpoint:
    """Norm gains of 1, and Xavier-uniform matrices, as in llama2-notorch."""

    def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
        centre, reach = (1.0, 0.0) if len(shape) == 1 else (0.0, math.sqrt(6 / sum(shape)))
        return uniform_tensor(name, shape, seed, centre, reach)

    return Checkpoint(config, {n: tensor(n, shape) for n, shape in config.tensor_shapes().items()})
