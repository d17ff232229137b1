"""What Engine and Cache do for every backend."""

import gc
import weakref

import numpy as np
import pytest

from harness.conformance.golden_models import GOLDEN_MODELS
from harness.contracts import Options, TokenEngine
from harness.errors import BackendError, UsageError

PLAIN = GOLDEN_MODELS["plain"]


@pytest.fixture
def engine(backend):
    with backend.load(PLAIN.checkpoint(), Options()) as engine:
        yield engine


@pytest.mark.parametrize(
    ("tokens", "wanted", "message"),
    [
        ([1, 64], "last", "Token 64 is not in a vocabulary of 64"),
        ([-1], "last", "Token -1"),
        ([1.5], "last", "whole numbers"),
        ([], "last", "no tokens"),
        ([1] * 5, "last", "5 more tokens do not fit"),
        ([1], "first", "'none', 'last' or 'all'"),
    ],
)
def test_a_bad_feed_is_refused_and_changes_no_cache(engine, tokens, wanted, message):
    good, bad = engine.new_cache(4), engine.new_cache(4)
    with pytest.raises(UsageError, match=message):
        engine.forward([(good, [1], "last"), (bad, tokens, wanted)])
    assert good.length == bad.length == 0


def test_a_cache_is_fed_once_a_call_and_by_its_own_engine(backend, engine):
    cache = engine.new_cache()
    with pytest.raises(UsageError, match="only once"):
        engine.forward([(cache, [1], "last")] * 2)
    with pytest.raises(UsageError, match="another model"):
        backend.load(PLAIN.checkpoint(), Options()).forward([(cache, [1], "last")])


def test_a_dropped_engine_is_freed_without_the_cycle_collector(backend):
    gc.disable()
    try:
        engine = backend.load(PLAIN.checkpoint(), Options(threads=2))
        cache, watcher = engine.new_cache(), weakref.ref(engine)
        del engine, cache
        assert watcher() is None
    finally:
        gc.enable()


def test_logits_of_the_wrong_size_are_blamed_on_the_backend():
    class Doubles(TokenEngine):
        def allocate(self, capacity):
            return None

        def step(self, state, token, position):
            return np.zeros(self.config.vocab_size, np.float64)

    engine = Doubles(PLAIN.config)
    with pytest.raises(BackendError, match="512 bytes of logits"):
        engine.forward([(engine.new_cache(), [1], "last")])
