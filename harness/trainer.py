"""The training contract. The core owns the weights and the optimizer; a backend does the maths."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from harness.adapters import Adapters, LowRank, merged
from harness.checkpoint import Checkpoint, Tensor
from harness.errors import UsageError
from harness.system.resources import SharedResource

__all__ = ["ALIGNMENT", "IGNORED", "AdamStep", "Buffer", "Tokens", "Trainer"]

Buffer = NDArray[np.float32]
Tokens = NDArray[np.int32]  # (batch, time), C-contiguous

IGNORED = -1  # a target that adds nothing to the loss
ALIGNMENT = 16  # floats: a cache line, and the widest vector
# A trainer takes at most this many tokens in one pass, or one sequence. memory.py relies on that.
TOKENS_PER_PASS, ADAPTER_TOKENS_PER_PASS = 512, 256


class AdamStep(NamedTuple):
    """One tensor's update. With g = gradient_scale * gradient, element by element:

    first  = beta1 * first + (1 - beta1) * g
    second = beta2 * second + (1 - beta2) * g * g
    weight = keep * weight - rate * first / (sqrt(second_scale * second) + epsilon)
    gradient = 0
    """

    rate: float  # the learning rate, over the first moment's bias correction
    beta1: float
    beta2: float
    second_scale: float  # 1 over the second moment's bias correction
    epsilon: float
    keep: float = 1.0  # 1 - learning rate * weight decay
    gradient_scale: float = 1.0  # below 1 when gradients are clipped


class Trainer(SharedResource):
    """A model in training. Calls from several threads take turns.

    Its four flat buffers are laid out alike: each tensor is row-major at ``spans[name]``, which
    starts and ends at a multiple of ALIGNMENT and is padded with zeros. They never move. Callers
    may write to them between calls, so a backend must not keep a copy of the weights.

    With ``adapters`` the buffers hold those alone, at first all zero, and the model is ``frozen``.
    """

    def __init__(self, checkpoint: Checkpoint, adapters: Adapters | None = None) -> None:
        super().__init__("The trainer is closed. Start a new one.")
        self.config = checkpoint.config
        self.adapters = adapters
        self.frozen: Mapping[str, Tensor] = checkpoint.tensors if adapters else {}
        self.tokens_per_pass = ADAPTER_TOKENS_PER_PASS if adapters else TOKENS_PER_PASS
        self.specs = adapters.tensor_specs(self.config) if adapters else self.config.tensor_specs()
        self._shapes = {name: spec.shape for name, spec in self.specs.items()}
        self.spans: dict[str, slice] = {}
        size = 0
        for name, shape in self._shapes.items():
            start, size = size, size + -(-math.prod(shape) // ALIGNMENT) * ALIGNMENT
            self.spans[name] = slice(start, size)
        self.parameters, self.gradients = _aligned_zeros(size), _aligned_zeros(size)
        self.first_moments, self.second_moments = _aligned_zeros(size), _aligned_zeros(size)
        if adapters is None:
            for name, view in self.named(self.parameters).items():
                for start, stop in checkpoint.tensors[name].blocks():
                    view[start:stop] = checkpoint.tensors[name].float32(start, stop)

    @abstractmethod
    def compute(self, tokens: Tokens, targets: Tokens, weight: float | None) -> float:
        """Return the sum of the cross-entropies at the targets that are not IGNORED.

        Unless ``weight`` is None, also add that multiple of its gradient to ``gradients``.
        """

    @abstractmethod
    def sum_squares(self, span: slice) -> float:
        """Return the sum of the squares of ``gradients[span]``."""

    @abstractmethod
    def apply(self, span: slice, step: AdamStep) -> None:
        """Update that span of all four buffers."""

    def loss(self, tokens: ArrayLike, targets: ArrayLike) -> float:
        """Return the mean cross-entropy in nats. Both arguments are (batch, time)."""
        return self._mean_loss(tokens, targets, None)

    def backward(self, tokens: ArrayLike, targets: ArrayLike, scale: float = 1.0) -> float:
        """Return the same loss, and add ``scale`` times its gradient to ``gradients``."""
        return self._mean_loss(tokens, targets, scale)

    def gradient_norm(self, name: str) -> float:
        with self._lock:
            self._require_open()
            return math.sqrt(self.sum_squares(self.spans[name]))

    def update(self, name: str, step: AdamStep) -> None:
        """Take an optimizer step on one tensor, and clear its gradient."""
        with self._lock:
            self._require_open()
            self.apply(self.spans[name], step)

    def named(self, buffer: Buffer) -> dict[str, Buffer]:
        """Return a view of each tensor in one of the flat buffers."""
        return {
            name: buffer[self.spans[name]][: math.prod(shape)].reshape(shape)
            for name, shape in self._shapes.items()
        }

    def checkpoint(self) -> Checkpoint:
        """Return the weights as a model. It is a view, which changes as training goes on."""
        views = {n: Tensor.from_array(n, it) for n, it in self.named(self.parameters).items()}
        if self.adapters is None:
            return Checkpoint(self.config, views)
        updates = {
            name: LowRank(views[f"{name}.lora_a"], views[f"{name}.lora_b"], self.adapters.scale)
            for name in self.frozen
            if f"{name}.lora_a" in views
        }
        return merged(Checkpoint(self.config, self.frozen), updates)

    def free_activations(self) -> None:
        with self._lock:
            self._require_open()
            self.release_activations()

    def release_activations(self) -> None:
        """Optional: give back the memory that is kept from one pass to the next."""

    def _mean_loss(self, tokens: ArrayLike, targets: ArrayLike, scale: float | None) -> float:
        inputs, wanted = self._ids("Tokens", tokens, 0), self._ids("Targets", targets, IGNORED)
        if inputs.shape != wanted.shape:
            raise UsageError(f"Tokens are {inputs.shape}, but targets are {wanted.shape}.")
        count = int(np.count_nonzero(wanted != IGNORED))
        if not count:
            raise UsageError("Every target is ignored, so there is no loss to compute.")
        with self._lock:
            self._require_open()
            return self.compute(inputs, wanted, None if scale is None else scale / count) / count

    def _ids(self, what: str, values: ArrayLike, lowest: int) -> Tokens:
        ids, config = np.asarray(values), self.config
        if ids.ndim != 2 or ids.dtype.kind not in "iu" or not ids.size:
            raise UsageError(f"{what} must be whole numbers, shaped (batch, time).")
        if ids.shape[1] > config.seq_len:
            raise UsageError(
                f"{what} are {ids.shape[1]} long, but the context is {config.seq_len}."
            )
        if ids.min() < lowest or ids.max() >= config.vocab_size:
            raise UsageError(f"{what} must be from {lowest} to {config.vocab_size - 1:,}.")
        return np.array(ids, np.int32, order="C")


def _aligned_zeros(size: int) -> Buffer:
    memory = np.zeros(size + ALIGNMENT, np.float32)
    start = -memory.ctypes.data // memory.itemsize % ALIGNMENT
    return memory[start : start + size]
