"""The sampling state of one request: its constraint, its samplers and its random numbers."""

from __future__ import annotations

import copy
import math
from array import array
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.contracts import Sampling
from harness.engine.params import FUSED_SETTINGS, GenerationSettings, sampler_steps
from harness.errors import UsageError
from harness.sampling import (
    COLDEST,
    Draw,
    Logits,
    Xorshift,
    draw,
    likeliest,
    sample,
    sample_with_margin,
)

if TYPE_CHECKING:
    from harness.constraints.matcher import Constraint
    from harness.samplers import Chain


class TokenSampler:
    """Applies the constraint, then the samplers in their order, and draws a token."""

    def __init__(
        self,
        settings: GenerationSettings,
        seed: int,
        prompt: list[int],
        constraint: Constraint | None,
        draw: Draw = draw,
    ) -> None:
        self._draw = draw
        self.constraint, self._random = constraint, Xorshift(seed)
        self._temperature, self._top_p = settings["temperature"], settings["top_p"]
        # sampling.sample applies the temperature and top-p itself, unless a step must follow them.
        steps = sampler_steps(settings)
        first_fused = [name for name, _, _ in steps].index(FUSED_SETTINGS[0])
        if self._temperature < COLDEST or len(steps) == first_fused + len(FUSED_SETTINGS):
            del steps[first_fused:]  # When greedy, no later step could change the token.
        else:
            self._temperature = self._top_p = 1.0
        self._chain: Chain | None = None
        if steps or constraint:
            self._build_chain(steps, settings, prompt)

    def _build_chain(
        self, steps: list[tuple[str, str, Any]], settings: GenerationSettings, prompt: list[int]
    ) -> None:
        from harness import samplers  # Most requests need none, and start sooner without it.

        self._steps = {name: getattr(samplers, sampler)(value) for name, sampler, value in steps}
        if penalty := self._steps.get("repetition_penalty"):
            penalty.window = settings["repetition_window"]
        self._chain = samplers.Chain(*filter(None, [self.constraint]), *self._steps.values())
        self._chain.reset()
        self._has_user_steps = not all(map(samplers.is_built_in, settings["samplers"]))
        # Where the order of past tokens does not matter, only distinct ones are kept.
        self._is_ordered = self._has_user_steps or settings["repetition_window"] is not None
        self._seen = set(prompt)
        self._history = array("q", prompt if self._is_ordered else self._seen)

    def sample(self, logits: Logits) -> int:
        if self._chain is None:
            return sample(logits, self._temperature, self._top_p, self._random, self._draw)
        likeliest(logits)  # This blames the model if its own logits are not finite.
        # A user's sampler gets a list of its own, which it may keep or change.
        history = list(self._history) if self._has_user_steps else self._history
        with np.errstate(invalid="ignore"):
            logits = np.ascontiguousarray(self._chain(logits.copy(), history))
        if not math.isfinite(logits.max()):
            raise UsageError(
                "No token is left to choose: the samplers, logit bias or constraint ruled out "
                "every one, or gave NaN or infinity. Loosen them."
            )
        token = sample(logits, self._temperature, self._top_p, self._random, self._draw)
        self._chain.accept(token)
        if self._is_ordered or token not in self._seen:
            self._seen.add(token)
            self._history.append(token)
        return token

    @property
    def plain_sampling(self) -> Sampling | None:
        """The settings with which an engine could sample for it, unless it has other steps."""
        if self._chain:
            return None
        return Sampling(0 if self._temperature < COLDEST else self._temperature, self._top_p)

    def next_uniforms(self, count: int) -> list[float]:
        """Use up the random numbers of so many tokens."""
        if self._temperature < COLDEST:
            return [0.0] * count
        return [self._random.uniform() for _ in range(count)]

    def for_drafting(self) -> TokenSampler:
        """A copy for a draft model to sample with. It leaves out the user's own samplers.

        Each position gets the random number that it will really get, so that a draft token is
        accepted whenever the two models' logits are close.
        """
        other = copy.copy(self)
        other._random = copy.copy(self._random)
        if self._chain:
            other.constraint = self.constraint and self.constraint.copy()
            steps = [copy.copy(step) for name, step in self._steps.items() if name != "samplers"]
            other._chain = type(self._chain)(*filter(None, [other.constraint]), *steps)
            other._history = copy.copy(self._history)
        return other

    def sample_draft(self, logits: Logits) -> tuple[int, float]:
        """A draft token, and roughly how far the logits would have to move to change it."""
        logits = logits.copy()
        if self._chain:
            with np.errstate(invalid="ignore"):
                logits = self._chain(logits, self._history)
        token, margin = sample_with_margin(logits, self._temperature, self._top_p, self._random)
        if self._chain:
            self._chain.accept(token)
            self._history.append(token)
        return token, margin
