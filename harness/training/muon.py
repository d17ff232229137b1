"""Muon: each matrix moves along its momentum, made nearly orthogonal. AdamW moves the rest.

It is ``torch.optim.Muon`` with ``match_rms_adamw``, so one rate serves both, but in float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import ThreadpoolController

from harness.trainer import Buffer, Trainer
from harness.training.optimizer import AdamW

MOMENTUM = 0.9
ITERATIONS, (A, B, C) = 5, (3.4445, -4.7750, 2.0315)


def orthogonalised(matrix: Buffer) -> Buffer:
    """Newton-Schulz iteration, which brings the singular values near 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / max(np.linalg.norm(matrix), np.float32(1e-7))
    for _ in range(ITERATIONS):
        gram = x @ x.T
        factor = B * gram + C * (gram @ gram.T)  # NumPy halves the work of a symmetric product
        factor.flat[:: len(factor) + 1] += A
        x = factor @ x
    return np.asarray(x.T if is_tall else x)


class Muon(AdamW):
    """A matrix's momentum is kept in its first moment."""

    def __init__(self, trainer: Trainer, clip: float, weight_decay: float, threads: int) -> None:
        super().__init__(trainer, clip, weight_decay)
        buffers = trainer.parameters, trainer.gradients, trainer.first_moments
        self._weights, self._gradients, self._momenta = map(trainer.named, buffers)
        self._matrices = [name for name, spec in trainer.specs.items() if spec.role == "matrix"]
        self._threads, self._libraries = threads, ThreadpoolController()

    def rehearse(self) -> None:
        self._for_each_matrix(lambda name: orthogonalised(self._weights[name]))

    def _update(self, rate: float, loss: float, norms: Mapping[str, float], scale: float) -> None:
        def move(name: str) -> None:
            weights, gradient = self._weights[name], self._gradients[name]
            momentum = self._momenta[name]
            gradient *= scale * (1 - MOMENTUM)
            momentum *= MOMENTUM
            momentum += gradient
            direction = orthogonalised(gradient + MOMENTUM * momentum)  # Nesterov's
            weights *= 1 - rate * self._weight_decay
            weights -= rate * 0.2 * math.sqrt(max(weights.shape)) * direction
            gradient.fill(0)

        self._for_each_matrix(move)
        rest = {name: norm for name, norm in norms.items() if name not in self._matrices}
        super()._update(rate, loss, rest, scale)

    def _for_each_matrix(self, task: Callable[[str], object]) -> None:
        """A matrix stays on one thread, so that the count of threads changes no bit."""
        with self._libraries.limit(limits=1), ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(np.errstate(all="ignore")(task), self._matrices))
