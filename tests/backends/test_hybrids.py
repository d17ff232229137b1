"""Models whose layers differ, with random weights, on every kernel set of the C backends."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from harness import plugins
from harness.contracts import Options, TreeFeed
from harness.errors import BackendError
from harness.formats.seeded import seeded_checkpoint
from harness.sources import load_catalogue
from support.backends import INT8, NATIVE, select_backend
from support.hybrids import odd_sized_hybrids

CONFIGS = odd_sized_hybrids(vocab_size=83, seq_len=300)
TOKENS = [(index * 37) % 83 for index in range(300)]
pytestmark = pytest.mark.skipif(not NATIVE, reason="The C backends are not built.")


def load(backend, kind, threads=1):
    engine = backend.load(seeded_checkpoint(CONFIGS[kind]), Options(threads=threads))
    engine.fix_settings(threads=threads)
    return engine


def in_chunks(engine, size, tokens=TOKENS):
    cache = engine.new_cache()
    chunks = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    return np.concatenate([engine.forward([(cache, chunk, "all")]) for chunk in chunks])


@functools.cache
def defined(kind):
    backend = plugins.installed().backend("pure_python")
    length = 9 if kind == "conv" else 24  # past the taps, or the window
    return in_chunks(backend.load(seeded_checkpoint(CONFIGS[kind]), Options()), 1, TOKENS[:length])


@pytest.mark.parametrize("name", NATIVE + INT8[:1])
@pytest.mark.parametrize("kind", CONFIGS)
def test_c_agrees_with_the_definition_in_any_chunks_and_threads(kind, name, monkeypatch):
    backend, expected = select_backend(name, monkeypatch), defined(kind)
    logits = in_chunks(load(backend, kind), 300)
    errors = logits[: len(expected)] - expected
    if backend.precision == "float32":
        assert np.abs(errors).max() < 1e-4
    else:  # The logits have a variance of about 1. Rounding may change a token's experts.
        assert np.median(np.sqrt(np.mean(errors**2, axis=1))) < 0.08
    for threads, size in [(2, 1), (3, 5), (2, 47)]:
        np.testing.assert_array_equal(in_chunks(load(backend, kind, threads), size), logits)


@pytest.mark.parametrize("kind", CONFIGS)
def test_rows_that_want_no_logits_change_no_other(kind, monkeypatch):
    engine = load(select_backend(NATIVE[0], monkeypatch), kind, 2)
    expected, caches = in_chunks(engine, 300), [engine.new_cache() for _ in range(3)]
    engine.forward([(caches[0], TOKENS[:130], "none")])
    feeds = zip(caches, (TOKENS[130:140], TOKENS[:7], TOKENS[:50]), (2, 0, 1), strict=True)
    np.testing.assert_array_equal(engine.forward([*feeds]), expected[[138, 139, 49]])


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_tree_gives_the_logits_of_its_branches_or_is_refused(kind, monkeypatch):
    engine = load(select_backend(NATIVE[0], monkeypatch), kind, 2)
    tree = TreeFeed(engine.new_cache(), [1, 2, 3, 4, 5, 6], 6, [0, 1, 2, 1, 2, 2])
    if kind in ("delta", "shared kv"):
        with pytest.raises(BackendError, match="tree"):
            engine.forward([tree])
        return
    branches = [in_chunks(engine, 3, it) for it in ([1, 2, 3], [1, 4, 5], [1, 4, 6])]
    expected = np.concatenate([branches[0], branches[1][1:], branches[2][2:]])
    np.testing.assert_array_equal(engine.forward([tree]), expected)


def test_a_recurrent_state_goes_back_to_recent_tokens_and_to_its_snapshots(monkeypatch):
    engine = load(select_backend(NATIVE[0], monkeypatch), "delta")
    cache = engine.new_cache()
    cache.snapshot_at = [40, 77, 100, 150]  # The earliest and the latest two are kept.
    engine.forward([(cache, TOKENS[:203], "none")])
    lengths = [0, 39, 40, 99, 100, 160, 203 - engine.max_rewind, 202, 203]
    assert [*map(cache.resume_point, lengths)] == [0, 0, 40, 40, 100, 150, *lengths[-3:]]
    assert cache.copy(length=120).length == cache.truncate(120) == 100


def test_the_cores_estimate_covers_a_real_recurrent_state_and_its_snapshots(monkeypatch):
    real = load_catalogue().find("qwen3.5-0.8b").config
    small = {"dim": 16, "hidden_dim": 16, "vocab_size": 16, "n_layers": 4}
    config = replace(real, **small, layer_kinds=real.layer_kinds[:4])
    engine = select_backend(NATIVE[0], monkeypatch).load(seeded_checkpoint(config), Options())
    assert 0.9 < engine.cache_bytes(2048) / config.cache_bytes(2048) <= 1
