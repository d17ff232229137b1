"""What the optimizers share, and AdamW. They decide the numbers; a Trainer moves the weights."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import msgspec

from harness.errors import HarnessError
from harness.trainer import AdamStep, Trainer
from harness.training.settings import Whole

BETA1, EPSILON = 0.9, 1e-8


class Diverged(HarnessError):
    """The loss or its gradient is no longer finite."""


def adam_step(rate: float, updates: int, beta2: float, gradient_scale: float) -> AdamStep:
    """A tensor's ``updates``-th update, counting from 1."""
    first, second = 1 - BETA1**updates, 1 - beta2**updates
    return AdamStep(rate / first, BETA1, beta2, 1 / second, EPSILON, 1.0, gradient_scale)


class Optimizer(ABC):
    def __init__(self, trainer: Trainer, clip: float) -> None:
        self.trainer, self.clip = trainer, clip

    def step(self, rate: float, loss: float) -> float:
        """Clip, update and clear the gradients. Returns their norm before clipping."""
        norms = {name: self.trainer.gradient_norm(name) for name in self.trainer.spans}
        total = math.hypot(*norms.values())
        if not math.isfinite(loss + total):
            raise Diverged(f"the loss is {loss:g} and its gradient's norm is {total:g}")
        scale = self.clip / (total + 1e-6) if 0 < self.clip < total else 1.0
        self._update(rate, loss, norms, scale)
        return total

    def rehearse(self) -> None:  # noqa: B027 - optional
        """Do the work of an update, if that is much, and change nothing."""

    @abstractmethod
    def _update(self, rate: float, loss: float, norms: Mapping[str, float], scale: float) -> None:
        """``norms`` are each gradient's, before it is multiplied by ``scale``."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a resume needs besides the moments, fit for JSON."""

    @abstractmethod
    def restore(self, state: Mapping[str, Any]) -> None: ...


class AdamW(Optimizer):
    """PyTorch's rule, with the second beta usual for language models. Only matrices decay."""

    BETA2 = 0.95

    def __init__(self, trainer: Trainer, clip: float, weight_decay: float) -> None:
        super().__init__(trainer, clip)
        self._weight_decay, self._updates = weight_decay, 0
        self._specs = trainer.specs

    def _update(self, rate: float, loss: float, norms: Mapping[str, float], scale: float) -> None:
        self._updates += 1
        step = adam_step(rate, self._updates, self.BETA2, scale)
        decaying = step._replace(keep=1 - rate * self._weight_decay)
        for name in norms:
            self.trainer.update(name, step if self._specs[name].is_vector else decaying)

    def state(self) -> dict[str, Any]:
        return {"updates": self._updates}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._updates = msgspec.convert(state["updates"], Whole)
