"""The weights that a new model starts from."""

from __future__ import annotations

import math

from harness.checkpoint import Checkpoint, Config, Tensor, TensorSpec
from harness.formats.seeded import uniform_tensor


def initial_checkpoint(config: Config, seed: int, rule: str = "xavier") -> Checkpoint:
    """Norm gains of 1, biases of 0, and uniform matrices.

    "xavier" is llama2-notorch's. "scaled" lets the embedding outweigh the blocks at first.
    """

    def tensor(name: str, spec: TensorSpec) -> Tensor:
        reach = 0.0 if spec.is_vector else math.sqrt(6 / sum(spec.shape))
        if rule == "scaled" and name.endswith((".wo", ".down")):
            reach /= math.sqrt(2 * config.n_layers)
        elif rule == "scaled" and spec.role == "embedding" and not config.tied:
            reach = 1.0
        return uniform_tensor(name, spec.shape, seed, float(spec.role == "gain"), reach)

    return Checkpoint(config, {n: tensor(n, spec) for n, spec in config.tensor_specs().items()})
