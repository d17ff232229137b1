"""Choosing a token when the settings ask for more than a temperature and top-p."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from harness import samplers
from harness.errors import UsageError
from harness.generation.settings import DRAWN, GenerationSettings, sampler_steps
from harness.sampling.drawing import COLDEST, likeliest, sample
from harness.sampling.probabilities import Logits, Transform
from harness.sampling.xorshift import Xorshift


class Chooser:
    """One text's samplers. ``first`` runs before the others, so that they see only its tokens."""

    def __init__(self, settings: GenerationSettings, first: samplers.Sampler | None = None) -> None:
        rows = sampler_steps(settings)
        drawn_from = [name for name, _, _ in rows].index(DRAWN[0])
        self._draw = settings["temperature"], settings["top_p"]
        if settings["temperature"] < COLDEST or len(rows) == drawn_from + len(DRAWN):
            del rows[drawn_from:]  # nothing that follows could change the draw
        else:
            self._draw = 1.0, 1.0
        steps: list[Transform] = [first] if first else []
        steps += [getattr(samplers, sampler)(value) for _, sampler, value in rows]
        self._chain = samplers.Chain(*steps)
        self._chain.reset()

    def choose(self, logits: Logits, tokens: Sequence[int], random: Xorshift) -> int:
        likeliest(logits)  # blames the model if its own logits are not finite
        with np.errstate(invalid="ignore"):
            logits = self._chain(logits.copy(), tokens)
        if not math.isfinite(logits.max()):
            raise UsageError(
                "No token is left to choose: the samplers, logit bias or constraint ruled out "
                "every one, or gave NaN or infinity. Loosen them."
            )
        token = sample(logits, *self._draw, random)
        self._chain.accept(token)
        return token
