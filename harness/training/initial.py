"""The weights that a new model starts from."""

from __future__ import annotations

import math

from harness.checkpoint import Checkpoint, Config, Tensor, TensorSpec
from harness.formats.seeded import uniform_tensor


def initial_checkpoint(config: Config, seed: int) -> Checkpoint:
    """Norm gains of 1, biases of 0, and Xavier-uniform matrices, as in llama2-notorch."""

    def tensor(name: str, spec: TensorSpec) -> Tensor:
        reach = 0.0 if spec.is_vector else math.sqrt(6 / sum(spec.shape))
        return uniform_tensor(name, spec.shape, seed, float(spec.role == "gain"), reach)

    return Checkpoint(config, {n: tensor(n, spec) for n, spec in config.tensor_specs().items()})
