"""Draft models: a coarser copy of the model's weights, or a smaller model that the user names."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress

from harness.config import Config
from harness.contracts import MAX_SELF_DRAFT_SIZE, Cache, Engine, Precision
from harness.engine.prefix_cache import shared_length
from harness.engine.request import GenerationRequest
from harness.engine.speculative.costs import AcceptanceRate, Draft, PassCost
from harness.errors import HarnessError
from harness.system.machine import available_bytes

# The acceptance rates to assume at first, by the margin in logits with which a token was chosen.
MARGIN_PRIORS = {0: 0.5, 0.03: 0.65, 0.1: 0.8, 0.2: 0.9, 0.4: 0.95, 0.8: 0.98, 1.6: 0.99, 3.2: 0.99}


class ModelRates:
    """The acceptance rates of one draft model at one temperature."""

    def __init__(self, temperature: float) -> None:
        self.overall = AcceptanceRate(0.8 if temperature else 0.92)
        self.by_margin = list(map(AcceptanceRate, MARGIN_PRIORS.values()))

    def draft(self, token: int, margin: float) -> Draft:
        rate = self.by_margin[bisect_right(list(MARGIN_PRIORS), margin) - 1]

        def record(accepted: bool) -> None:
            rate.record(accepted)
            self.overall.record(accepted)

        return Draft(token, rate.value, record)


class DraftModel(ABC):
    def __init__(self, engine: Engine | None, relative_cost: float) -> None:
        self.engine = engine
        self.relative_cost = relative_cost  # of a pass, beside the model's, until one is timed
        self.cost = PassCost()
        self.rates = functools.cache(ModelRates)  # by temperature

    @abstractmethod
    def can_draft(self, request: GenerationRequest) -> bool:
        """True if the request has run long enough to repay this model's set-up."""

    @abstractmethod
    def cache_at(self, target: Cache) -> Cache | None:
        """A KV cache of ``engine`` that holds the same tokens as the model's cache."""


class SelfDraft(DraftModel):
    """A copy of the weights at fewer bits. It shares the model's KV cache, so it has no prefill."""

    # Building it takes as long as about ten tokens. A request must have generated this many, and
    # have room for as many again.
    BUILT_AFTER = 48
    MEMORY_SHARE = 0.5  # of the free memory

    def __init__(
        self, build: Callable[[int], Engine | None], precision: Precision = "float32"
    ) -> None:
        """``build`` is given the bytes that it may use. ``precision`` is the model's."""
        super().__init__(None, relative_cost=0.62 if precision == "int8" else 0.45)
        self._build: Callable[[int], Engine | None] | None = build  # None once it has been tried

    @staticmethod
    def most_bytes(config: Config, weight_bytes: int) -> int:
        """The most memory that the self-draft of a model takes, beside its weights."""
        if config.experts:
            return 0
        return int(min(config.loaded_parameters * 5.5 / 8, weight_bytes * MAX_SELF_DRAFT_SIZE))

    def can_draft(self, request: GenerationRequest) -> bool:
        generated = len(request.output_ids)
        is_long = min(generated, request.max_tokens - generated) >= self.BUILT_AFTER
        return bool(self.engine or (self._build and is_long))

    def cache_at(self, target: Cache) -> Cache | None:
        if self._build:
            with suppress(HarnessError):
                self.engine = self._build(int(available_bytes() * self.MEMORY_SHARE))
            self._build = None
        return target.lend(self.engine) if self.engine else None


class SmallerModel(DraftModel):
    """The user's ``--draft`` model. It has one KV cache, for the request that it last served."""

    PREFILL_PER_TOKEN = 16  # tokens that it may prefill for each that the request has generated
    PREFILL_CHUNK = 256

    def __init__(self, engine: Engine, relative_cost: float) -> None:
        super().__init__(engine, relative_cost)
        self._engine, self._cache = engine, engine.new_cache()

    def can_draft(self, request: GenerationRequest) -> bool:
        tokens = request.token_ids
        kept = self._cache.resume_point(shared_length(self._cache.tokens, tokens))
        missing = len(tokens) - 1 - kept
        is_affordable = missing <= self.PREFILL_PER_TOKEN * len(request.output_ids)
        return is_affordable and len(tokens) <= self._cache.capacity

    def cache_at(self, target: Cache) -> Cache | None:
        cache = self._cache
        kept = cache.truncate(shared_length(cache.tokens, target.tokens))
        for start in range(kept, target.length, self.PREFILL_CHUNK):
            chunk = target.tokens[start : start + self.PREFILL_CHUNK]
            self._engine.forward([(cache, chunk, "none")])
        return cache
