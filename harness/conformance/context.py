"""What a case runs in: a backend is fed golden models' tokens, and every logit is judged."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from harness.adapters import Adapters
from harness.checkpoint import Checkpoint
from harness.conformance.golden_models import GoldenModel
from harness.conformance.tolerances import Rows, first_wrong_row
from harness.contracts import Backend, Cache, CacheType, Engine, Options, TrainingPrecision, Wanted
from harness.errors import UsageError
from harness.plugins import open_engine, open_trainer
from harness.system.cores import thread_count
from harness.trainer import Trainer

# The cache takes this many more of the model's tokens.
Part = tuple[Cache, GoldenModel, int, Wanted]


class Mismatch(Exception):
    """The backend did something other than what the case expects."""


class CaseContext(ExitStack):
    """One case's dealings with a backend. Leaving it closes its engines and trainers."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self._backend = backend
        self._cache: CacheType = "float32"  # of the latest engine

    def load(self, model: GoldenModel, threads: int = 2, cache: CacheType = "float32") -> Engine:
        options = Options(threads=thread_count(threads), cache=cache)
        self._cache = cache
        return self.enter_context(open_engine(self._backend, model.checkpoint(), options))

    def trainer(
        self,
        checkpoint: Checkpoint,
        precision: TrainingPrecision = "float32",
        adapters: Adapters | None = None,
    ) -> Trainer:
        options = Options(threads=thread_count(2), training_precision=precision, adapters=adapters)
        return self.enter_context(open_trainer(self._backend, checkpoint, options))

    def feed(self, engine: Engine, *parts: Part) -> Rows:
        """Make one forward call, and compare its logits with the golden ones."""
        feeds, rows = [], []
        for cache, model, count, wanted in parts:
            stop = cache.length + count
            feeds.append((cache, model.tokens()[cache.length : stop], wanted))
            rows.append(range(stop - {"none": 0, "last": 1, "all": count}[wanted], stop))
        logits = rest = engine.forward(feeds)
        for index, ((_, model, _, _), positions) in enumerate(zip(parts, rows, strict=True)):
            actual, rest = rest[: len(positions)], rest[len(positions) :]
            expected = model.logits()[positions.start : positions.stop]
            if wrong := first_wrong_row(expected, actual, self._backend.precision, self._cache):
                row, error = wrong
                sequence = f" of sequence {index}" if len(parts) > 1 else ""
                raise Mismatch(f"first wrong at position {positions[row]}{sequence}: {error}")
        return logits


def require_refusal(what: str, action: Callable[[], object]) -> None:
    try:
        action()
    except UsageError:
        return
    raise Mismatch(f"{what} did not raise UsageError")
