"""Samplers change the logits before a token is drawn: ``generate(samplers=[...])``.

A sampler is any function that takes the logits and the tokens so far, including the prompt, and
returns logits. A logit of minus infinity rules its token out. A sampler that keeps state is a
subclass of ``Sampler``.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness import sampling
from harness.errors import UsageError
from harness.sampling import COLDEST, Logits, Transform, log_softmax, nucleus

__all__ = [
    "Chain",
    "FrequencyPenalty",
    "LogitBias",
    "MinP",
    "Mirostat",
    "PresencePenalty",
    "RepetitionPenalty",
    "Sampler",
    "Temperature",
    "TopK",
    "TopP",
]


class Sampler(ABC):
    """The base class of samplers that keep state. A subclass defines ``__call__(logits, tokens)``.

    Each generated text gets its own deep copy, on which ``reset`` is called first.
    """

    @abstractmethod
    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits: ...

    def accept(self, token: int) -> None:  # noqa: B027 - optional
        """Update the state with the token that was drawn. It is called after each draw."""

    def reset(self) -> None:  # noqa: B027 - optional
        """Clear the state, before a new text."""


class Chain(Sampler):
    """Applies several samplers in order."""

    def __init__(self, *steps: Transform) -> None:
        self._steps = steps
        self._samplers = [step for step in steps if isinstance(step, Sampler)]

    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        for step in self._steps:
            result = step(logits, tokens)
            if np.shape(result) != logits.shape:
                raise UsageError(f"The sampler {step!r} must return {len(logits):,} logits.")
            logits = np.asarray(result, np.float32)
        return logits

    def accept(self, token: int) -> None:
        for sampler in self._samplers:
            sampler.accept(token)

    def reset(self) -> None:
        for sampler in self._samplers:
            sampler.reset()

    def __deepcopy__(self, memo: dict[int, object]) -> Chain:
        # Functions are shared: copying a bound method would copy its object too.
        return Chain(
            *(copy.deepcopy(it, memo) if isinstance(it, Sampler) else it for it in self._steps)
        )


def copied_chain(steps: Sequence[Transform]) -> Chain:
    """The caller's steps for one text, which shares no sampler's memory with another."""
    return copy.deepcopy(Chain(*steps))


def is_built_in(step: Transform) -> bool:
    if type(step) is Chain:
        return all(map(is_built_in, step._steps))
    return type(step).__module__ == __name__


@dataclass
class Temperature(Sampler):
    """Divides the logits by ``temperature``. Below 1 favours likely tokens, and 0 is greedy."""

    temperature: float

    def __post_init__(self) -> None:
        sampling.TEMPERATURE.require("The temperature", self.temperature)

    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        if self.temperature < COLDEST:
            return _keep(logits, np.arange(len(logits)) == logits.argmax())
        return logits / np.float32(self.temperature)


@dataclass
class TopK(Sampler):
    """Keeps the ``k`` likeliest tokens, and any that tie with the last. 0 keeps all."""

    k: int

    def __post_init__(self) -> None:
        sampling.COUNT.require("Top-k", self.k)

    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        if not 0 < self.k < len(logits):
            return logits
        return _keep(logits, logits >= np.partition(logits, -self.k)[-self.k])


@dataclass
class TopP(Sampler):
    """Nucleus sampling: keeps the likeliest tokens until their probabilities sum to over ``p``.

    A ``p`` of 0 or 1 keeps all tokens.
    """

    p: float

    def __post_init__(self) -> None:
        sampling.TOP_P.require("Top-p", self.p)

    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        if not 0 < self.p < 1:
            return logits
        if not math.isfinite(highest := logits.max()):
            return logits  # there is nothing to rank, and the draw says why
        weights = np.exp(logits - highest)
        candidates, kept, _ = nucleus(weights, self.p, float(weights.sum(dtype=np.float64)))
        return _keep(logits, logits >= np.sort(logits[candidates])[-len(kept)])


@dataclass
class MinP(Sampler):
    """Keeps the tokens that are at least ``p`` times as likely as the likeliest. 0 keeps all."""

    p: float

    def __post_init__(self) -> None:
        sampling.SHARE.require("Min-p", self.p)

    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        return _keep(logits, logits >= logits.max() + math.log(self.p)) if self.p else logits


@dataclass
class RepetitionPenalty(Sampler):
    """With a ``penalty`` above 1, makes tokens that have already occurred less likely.

    It looks at the latest ``window`` tokens, or by default at all, including the prompt.
    """

    penalty: float
    window: int | None = None

    def __post_init__(self) -> None:
        sampling.PENALTY.require("The repetition penalty", self.penalty)
        if self.window is not None:
            sampling.COUNT.require("The repetition window", self.window)

    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        if self.window is not None:
            tokens = tokens[max(0, len(tokens) - self.window) :]
        seen, logits = np.asarray(tokens, np.intp), logits.copy()
        before = logits[seen]
        logits[seen] = np.where(before < 0, before * self.penalty, before / self.penalty)
        return logits


class LogitBias(Sampler):
    """Adds ``bias[token]`` to the logit of each token id in ``bias``. Minus infinity bans one."""

    def __init__(self, bias: Mapping[int, float]) -> None:
        for token, value in bias.items():
            sampling.TOKEN_ID.require("A token in logit_bias", token)
            sampling.BIAS.require("A value in logit_bias", value)
        self._tokens = np.array(list(bias), np.intp)
        with np.errstate(over="ignore"):  # below float32's range is a ban
            self._values = np.array(list(bias.values()), np.float32)

    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        if (highest := self._tokens.max(initial=0)) >= len(logits):
            raise UsageError(f"Token {highest} is not in a vocabulary of {len(logits):,}.")
        logits = logits.copy()
        logits[self._tokens] += self._values
        return logits


@dataclass
class Mirostat(Sampler):
    """Mirostat v2, which adjusts a cut-off so that the mean surprise is ``target`` bits.

    ``rate`` is its learning rate. Put it last in the list of samplers.
    """

    target: float = 5.0
    rate: float = 0.1

    def __post_init__(self) -> None:
        sampling.SURPRISE.require("Mirostat's target", self.target)
        sampling.SHARE.require("Mirostat's rate", self.rate)
        self.reset()

    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        surprise = _surprise(logits)
        self._kept = _keep(logits, surprise <= max(self._cut_off, surprise.min()))
        return self._kept

    def accept(self, token: int) -> None:
        self._cut_off -= self.rate * (float(_surprise(self._kept)[token]) - self.target)

    def reset(self) -> None:
        self._cut_off = 2.0 * self.target


@dataclass
class FrequencyPenalty(Sampler):
    """Lowers a token's logit by ``penalty`` for each time that it has been generated."""

    penalty: float

    def __post_init__(self) -> None:
        sampling.ADDED_PENALTY.require("The penalty", self.penalty)
        self.reset()

    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        lowered, counts = logits.copy(), np.fromiter(self._counts.values(), np.float32)
        lowered[list(self._counts)] -= np.float32(self.penalty) * counts
        return lowered

    def accept(self, token: int) -> None:
        self._counts[token] = self._counts.get(token, 0) + 1

    def reset(self) -> None:
        self._counts: dict[int, int] = {}

    def __copy__(self) -> FrequencyPenalty:
        other = type(self)(self.penalty)
        other._counts = dict(self._counts)
        return other


class PresencePenalty(FrequencyPenalty):
    """Lowers a token's logit by ``penalty`` if it has been generated, however many times."""

    def accept(self, token: int) -> None:
        self._counts[token] = 1


def _surprise(logits: Logits) -> Logits:
    """Minus the base-2 logarithm of each token's probability."""
    return np.asarray(log_softmax(logits, np.float32) / -math.log(2))


def _keep(logits: Logits, kept: NDArray[np.bool_]) -> Logits:
    return np.where(kept, logits, np.float32(-np.inf))
