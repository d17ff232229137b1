"""The C backends' logits do not depend on threads, chunks or the rest of the batch."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import plugins
from harness.checkpoint import Config
from harness.config import LayerSpec
from harness.contracts import Options
from harness.formats.seeded import seeded_checkpoint
from harness_backends.native import NativeBackend
from support.backends import INT8, NATIVE, select_backend

# Large enough for every loop to be shared, with a remainder in every tile, several spans of
# attention, more than one block of tokens and of columns, and fewer KV heads than threads.
CONFIG = Config(180, 810, n_layers=2, n_heads=6, n_kv_heads=3, vocab_size=331, seq_len=300)
TOKENS = [(index * 37) % CONFIG.vocab_size for index in range(CONFIG.seq_len)]


@pytest.fixture(params=NATIVE + INT8)
def backend(request, monkeypatch):
    return select_backend(request.param, monkeypatch)


def load(backend, threads, config=CONFIG):
    engine = backend.load(seeded_checkpoint(config), Options(threads=threads))
    if isinstance(backend, NativeBackend):
        engine.fix_settings(threads=threads)
    return engine


def in_chunks(engine, size, tokens=TOKENS):
    cache = engine.new_cache()
    chunks = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    return np.concatenate([engine.forward([(cache, chunk, "all")]) for chunk in chunks])


def test_threads_and_chunks_change_no_bit(backend):
    expected = in_chunks(load(backend, 1), 300)
    for threads, size in [(1, 1), (2, 1), (2, 2), (2, 300), (3, 3), (2, 5), (4, 7), (7, 100)]:
        np.testing.assert_array_equal(in_chunks(load(backend, threads), size), expected)


@pytest.mark.parametrize("name", NATIVE[:1] + INT8[:1])
@pytest.mark.parametrize("cache_type", ["float32", "float16"])
def test_settings_that_change_between_passes_change_no_bit(name, cache_type, monkeypatch):
    """Every thread count from 1 to 64 is used. Wide heads let them share slices of a span."""
    config = Config(256, 810, 2, n_heads=8, n_kv_heads=2, head_dim=72, vocab_size=331, seq_len=300)
    backend, random = select_backend(name, monkeypatch), np.random.default_rng(0)
    checkpoint = seeded_checkpoint(
        replace(config, layer_pattern=(LayerSpec(window=150), LayerSpec()))
    )
    expected = in_chunks(backend.load(checkpoint, Options(cache=cache_type)), 300)
    engine = backend.load(checkpoint, Options(threads=64, cache=cache_type))
    cache = engine.new_cache()
    for threads in random.permutation(64) + 1:
        engine.fix_settings(
            threads=threads, streams=random.integers(1, 5), prefetch_bytes=random.integers(9000)
        )
        start = (
            cache.truncate(random.integers(cache.length + 1))
            if cache.length > 290
            else cache.length
        )
        tokens = TOKENS[start : start + random.choice([1, 1, 1, 2, 5, 7, 20, 110])]
        logits = engine.forward([(cache, tokens, "all")])
        np.testing.assert_array_equal(logits, expected[start : cache.length])


def test_other_sequences_in_the_batch_change_no_bit(backend):
    engine = load(backend, 2)
    expected = in_chunks(engine, 300)
    ours, short, long = (engine.new_cache() for _ in range(3))
    engine.forward([(long, TOKENS[::-1][:200], "none"), (ours, TOKENS[:120], "none")])
    for start in range(120, 150, 3):
        feeds = [(short, [5], "last"), (ours, TOKENS[start : start + 3], "all")]
        logits = engine.forward([*feeds, (long, [1, 2], "last")])
        np.testing.assert_array_equal(logits[1:4], expected[start : start + 3])


@st.composite
def shapes(draw):
    kv_heads = draw(st.integers(1, 3))
    return Config(
        dim=draw(st.integers(8, 50)),
        hidden_dim=draw(st.integers(1, 70)),
        n_layers=draw(st.integers(1, 2)),
        n_heads=kv_heads * draw(st.sampled_from([1, 2, 3, 25])),
        n_kv_heads=kv_heads,
        head_dim=draw(st.sampled_from([2, 6, 16, 18, 70])),
        vocab_size=draw(st.integers(1, 70)),
        seq_len=draw(st.integers(1, 7)),
        tied=draw(st.booleans()),
    )


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(config=shapes())
def test_any_shape_agrees_with_the_definition(backend, config):
    tokens = [token % config.vocab_size for token in TOKENS[: config.seq_len]]
    expected = in_chunks(load(plugins.installed().backend("pure_python"), 1, config), 1, tokens)
    logits = in_chunks(load(backend, 2, config), 7, tokens)
    if backend.precision == "float32":
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)
    else:  # these models' logits have a variance of about 1
        assert np.sqrt(np.mean((logits - expected) ** 2)) < 0.08
    np.testing.assert_array_equal(in_chunks(load(backend, 3, config), 1, tokens), logits)
