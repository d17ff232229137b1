"""Choosing a token when the settings ask for more than a temperature and top-p."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence

import numpy as np

from harness import samplers
from harness.errors import UsageError
from harness.generation.sampling import COLDEST, Logits, likeliest, sample
from harness.generation.settings import Settings
from harness.generation.xorshift import Xorshift


class Chooser:
    """One text's samplers. ``first`` runs before the others, so that they see only its tokens."""

    def __init__(self, settings: Settings, first: samplers.Sampler | None = None) -> None:
        steps: list[samplers.Transform] = [first] if first else []
        if settings.logit_bias:
            steps.append(samplers.LogitBias(settings.logit_bias))
        if settings.repetition_penalty != 1:
            steps.append(samplers.RepetitionPenalty(settings.repetition_penalty))
        if settings.samplers:
            steps.append(copy.deepcopy(samplers.Chain(*settings.samplers)))
        if settings.top_k:
            steps.append(samplers.TopK(settings.top_k))  # the same before a temperature as after
        # The draw applies the temperature and top-p quickly, unless other steps must follow them.
        self._draw = settings.temperature, settings.top_p
        if settings.temperature >= COLDEST and (settings.min_p or settings.mirostat is not None):
            steps += [samplers.Temperature(settings.temperature), samplers.TopP(settings.top_p)]
            steps.append(samplers.MinP(settings.min_p))
            if settings.mirostat is not None:
                steps.append(samplers.Mirostat(settings.mirostat))
            self._draw = 1.0, 1.0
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
