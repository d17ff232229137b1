"""Choosing a token when the settings ask for more than a temperature and top-p."""

from __future__ import annotations

import copy
import math
from array import array
from collections.abc import Sequence

import numpy as np

from harness import samplers
from harness.errors import UsageError
from harness.generation.settings import DRAWN, GenerationSettings, sampler_steps
from harness.sampling.drawing import COLDEST, likeliest, sample
from harness.sampling.probabilities import Logits
from harness.sampling.xorshift import Xorshift


class History:
    """The tokens so far. Our own samplers need only the distinct ones, whose number is bounded."""

    def __init__(self, prompt: list[int], settings: GenerationSettings) -> None:
        self._all = None if all(map(samplers.is_built_in, settings["samplers"])) else list(prompt)
        self._seen = set(prompt)
        self.distinct = array("q", self._seen)  # which NumPy reads in place

    def append(self, token: int) -> None:
        if self._all is not None:
            self._all.append(token)
        if token not in self._seen:
            self._seen.add(token)
            self.distinct.append(token)

    def for_samplers(self) -> Sequence[int]:
        """A user's sampler gets a list of its own, which it may keep or change."""
        return self.distinct if self._all is None else list(self._all)


class Chooser:
    """One text's samplers. ``first`` runs before the others, so that they see only its tokens."""

    def __init__(self, settings: GenerationSettings, first: samplers.Sampler | None = None) -> None:
        rows = sampler_steps(settings)
        drawn_from = [name for name, _, _ in rows].index(DRAWN[0])
        self.draw = settings["temperature"], settings["top_p"]
        if settings["temperature"] < COLDEST or len(rows) == drawn_from + len(DRAWN):
            del rows[drawn_from:]  # nothing that follows could change the draw
        else:
            self.draw = 1.0, 1.0
        self._steps = {name: getattr(samplers, sampler)(value) for name, sampler, value in rows}
        self._chain = samplers.Chain(*filter(None, [first]), *self._steps.values())
        self._chain.reset()

    def built_in_steps(self, first: samplers.Sampler | None) -> samplers.Chain:
        """Copies in their present state, without the user's own, which must never see a guess."""
        steps = [copy.copy(step) for name, step in self._steps.items() if name != "samplers"]
        return samplers.Chain(*filter(None, [first]), *steps)

    def choose(self, logits: Logits, tokens: Sequence[int], random: Xorshift) -> int:
        likeliest(logits)  # blames the model if its own logits are not finite
        with np.errstate(invalid="ignore"):
            logits = self._chain(logits.copy(), tokens)
        if not math.isfinite(logits.max()):
            raise UsageError(
                "No token is left to choose: the samplers, logit bias or constraint ruled out "
                "every one, or gave NaN or infinity. Loosen them."
            )
        token = sample(logits, *self.draw, random)
        self._chain.accept(token)
        return token
