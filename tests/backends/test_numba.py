"""What is particular to the numba backend. It also takes every test of the ``backend`` fixture."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness_backends.numba
from harness import plugins
from harness.checkpoint import Config
from harness.contracts import Options
from harness.formats.seeded import seeded_checkpoint
from support.oracle import transformers_logits

# Large enough for helper threads, with a remainder in every tile.
CONFIG = Config(180, 810, n_layers=2, n_heads=6, n_kv_heads=3, vocab_size=331, seq_len=100)
TOKENS = [(index * 37) % CONFIG.vocab_size for index in range(CONFIG.seq_len)]


def load(threads, config=CONFIG, name="numba"):
    backend = plugins.installed().backend(name)
    return backend.load(seeded_checkpoint(config), Options(threads=threads))


def in_chunks(engine, size, tokens=TOKENS):
    cache = engine.new_cache()
    chunks = [tokens[start : start + size] for start in range(0, len(tokens), size)]
    return np.concatenate([engine.forward([(cache, chunk, "all")]) for chunk in chunks])


def python(code, *arguments, **variables):
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.lengthy
def test_a_pool_gives_the_logits_of_transformers():
    expected = transformers_logits(seeded_checkpoint(CONFIG), TOKENS)
    np.testing.assert_allclose(in_chunks(load(2), 100), expected, rtol=0, atol=1e-4)


def test_threads_and_chunks_change_no_bit():
    expected = in_chunks(load(1), 100)
    for threads, size in [(1, 1), (2, 1), (2, 100), (3, 2), (4, 7), (7, 13)]:
        np.testing.assert_array_equal(in_chunks(load(threads), size), expected)


def test_sequences_of_other_lengths_and_capacities_share_a_call():
    engine = load(2)
    expected = in_chunks(engine, 100)
    short, silent, long = (engine.new_cache(capacity) for capacity in (9, 17, 100))
    engine.forward([(long, TOKENS[:70], "none")])
    feeds = [(short, TOKENS[:9], "last"), (silent, [5] * 17, "none"), (long, TOKENS[70:], "all")]
    np.testing.assert_array_equal(engine.forward(feeds), expected[[8, *range(70, 100)]])


@st.composite
def shapes(draw):
    kv_heads = draw(st.integers(1, 3))
    return Config(
        dim=draw(st.integers(8, 50)),
        hidden_dim=draw(st.integers(1, 150)),
        n_layers=draw(st.integers(1, 2)),
        n_heads=kv_heads * draw(st.integers(1, 3)),
        n_kv_heads=kv_heads,
        head_dim=draw(st.sampled_from([2, 6, 16, 18, 70])),
        vocab_size=draw(st.integers(1, 70)),
        seq_len=draw(st.integers(1, 18)),
        tied=draw(st.booleans()),
    )


@settings(max_examples=20)
@given(config=shapes(), size=st.sampled_from([1, 2, 7]))
def test_any_shape_agrees_with_the_definition(config, size):
    tokens = [token % config.vocab_size for token in TOKENS[: config.seq_len]]
    expected = in_chunks(load(1, config, "pure_python"), 1, tokens)
    logits = in_chunks(load(1, config), size, tokens)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)


def test_swiglu_is_accurate_from_tiny_to_huge_gates():
    from harness_backends.numba.kernels import apply_gate

    gate = np.float32([*np.linspace(-100, 100, 4001), -3e38, -1e-30, 1e-30, 3e38])
    exact = gate.astype(np.float64)
    expected = exact * np.exp(-np.logaddexp(0, -exact))
    apply_gate(gate, np.ones_like(gate), False)
    np.testing.assert_allclose(gate, expected, rtol=1e-6, atol=1e-24)


@pytest.mark.parametrize(
    ("config", "n_helpers"), [(CONFIG, 2), (Config(16, 16, 1, 1, 1, 16, 8), 0)]
)
def test_only_a_large_model_starts_helpers_and_closing_ends_them(config, n_helpers):
    before = set(threading.enumerate())
    with load(3, config) as engine:
        in_chunks(engine, 1, [1, 2])
        helpers = set(threading.enumerate()) - before
    assert len(helpers) == n_helpers
    for helper in helpers:
        helper.join(10)
        assert not helper.is_alive()


def test_no_helper_goes_on_alone_when_the_caller_is_interrupted():
    from harness_backends.numba.thread_pool import ThreadPool

    def kernel(worker):
        entered.append(worker.number)
        if worker.number == 0:
            raise KeyboardInterrupt

    entered, before, pool = [], set(threading.enumerate()), ThreadPool(2)
    with suppress(KeyboardInterrupt):
        pool.run(kernel)
    (helper,) = set(threading.enumerate()) - before
    del pool
    helper.join(10)
    assert not helper.is_alive()
    assert entered == [0]


@pytest.mark.lengthy
def test_without_c_it_is_the_default_and_a_second_start_compiles_nothing(tiny_model):
    load(1)  # the first start, on another shape
    code = """
import sys
sys.modules["harness_backends.native._native"] = None  # importing it now fails
import harness, harness.plugins
print(harness.plugins.installed().backend().name, "numba" in sys.modules)
from numba.core import event
with event.install_recorder("numba:compile") as compilations:
    model = harness.load(sys.argv[1])
    model.logits([1, 2, 3]), list(model.generate([1], max_tokens=3))
print(model.backend, len(compilations.buffer))
"""
    assert python(code, tiny_model) == ["numba", "False", "numba", "0"]


@pytest.mark.lengthy
def test_an_edit_to_a_callee_in_another_file_is_noticed(tmp_path):
    shutil.copy(Path(harness_backends.numba.__file__).with_name("jit.py"), tmp_path)
    (tmp_path / "caller.py").write_text("from callee import inner\ndef outer(): return inner()")
    code = """
from jit import compile_for
from caller import outer
compiled = compile_for(outer)
print(compiled(), len(compiled.stats.cache_hits))
"""
    results = []
    for value in (1, 1, 22):
        source = f"from jit import kernel\n@kernel\ndef inner(): return {value}"
        (tmp_path / "callee.py").write_text(source)
        results.append(python(code, PYTHONPATH=str(tmp_path)))
    assert results == [["1", "0"], ["1", "1"], ["22", "0"]]
