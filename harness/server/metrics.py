"""The server's Prometheus metrics."""

from __future__ import annotations

from functools import partial

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from harness.server.pool import ModelPool

FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)  # seconds


class Metrics:
    def __init__(self, models: ModelPool) -> None:
        self._registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="harness", registry=registry)
        gauge = partial(Gauge, namespace="harness", registry=registry)
        self.active_choices = gauge("active_choices", "Choices that are running or waiting.")
        self.requests = counter("requests", 'Requests by status, or "disconnected".', ["status"])
        self.first_token_seconds = Histogram(
            "harness_first_token_seconds",
            "The time from a request to its first token.",
            buckets=FIRST_TOKEN_BUCKETS,
            registry=registry,
        )
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of ended choices.")
        self._cached_tokens = counter("cached_prompt_tokens", "Those from the prefix cache.")
        self._generated_tokens = counter("generated_tokens", "Tokens that ended choices generated.")
        held = gauge("kv_cache_bytes", "KV caches of running and of finished requests.", ["state"])
        held.labels("running").set_function(lambda: models.kv_memory().running)
        held.labels("cached").set_function(lambda: models.kv_memory().cached)
        budget = gauge("kv_cache_budget_bytes", "The limit on their sum.")
        budget.set_function(lambda: models.kv_memory().budget)
        for name, description, read in [
            ("loaded_models", "Models whose weights are in memory.", lambda: models.n_loaded),
            ("model_loads", "Times that weights have been loaded.", lambda: models.n_loads),
            ("memory_reserved_bytes", "Their weights and KV budgets.", lambda: models.reserved),
            ("memory_budget_bytes", "The limit on the reserved bytes.", lambda: models.budget),
        ]:
            gauge(name, description).set_function(read)

    def count_tokens(self, prompt: int, cached: int = 0, generated: int = 0) -> None:
        self._prompt_tokens.inc(prompt)
        self._cached_tokens.inc(cached)
        self._generated_tokens.inc(generated)

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)
