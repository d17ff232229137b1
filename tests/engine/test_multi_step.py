"""A tiny model decodes several steps in one native call, with the text of one step at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.errors import CheckpointError

pytestmark = pytest.mark.needs_c


@pytest.fixture(scope="module")
def models():
    with harness.load("demo", threads=1) as several, harness.load("demo", threads=1) as single:
        single._runner.scheduler.max_steps = 1
        yield several, single


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0, 1e-9, 0.8, 1.5]),
    top_p=st.sampled_from([0.9, 1]),
    max_tokens=st.integers(1, 400),
    stop=st.sampled_from([None, ".", "e t"]),
    room=st.sampled_from([1, 5, 40, 200]),
    slide=st.booleans(),
)
def test_the_text_is_that_of_single_steps(models, room, **settings):
    results = []
    for model in models:
        prompt = model.tokenizer.encode("Once upon a time, " * 200)[: model.config.seq_len - room]
        stream = model.generate(prompt, **settings)
        results.append((list(stream), stream.tokens, stream.finish_reason))
    assert results[0] == results[1]


def test_a_stop_token_ends_the_call(models):
    engine = models[0]._engine
    tokens = engine.decode(engine.new_cache(), 1, (0, 1), [0] * 9, ())
    cache = engine.new_cache()
    end = tokens.index(tokens[4]) + 1
    assert engine.decode(cache, 1, (0, 1), [0] * 9, {tokens[4]}) == tokens[:end]
    assert len(tokens) == 9 and cache.tokens == [1, *tokens[: end - 1]]


def test_few_calls_are_made(models, monkeypatch):
    engine, calls = models[0]._engine, []
    run = engine._run_tuned
    monkeypatch.setattr(engine, "_run_tuned", lambda *given: calls.append(run(*given)))
    stream = models[0].generate("Once upon a time", max_tokens=60, temperature=0)
    list(stream)
    assert len(stream.tokens) > 4 * len(calls)


def test_logits_that_stop_being_finite_are_an_error():
    with harness.load("demo", threads=1) as model:
        stream = model.generate("Once upon a time", temperature=0)
        next(stream)
        model._engine._weights.rope.cos[:, 20:] = np.nan
        with pytest.raises(CheckpointError, match="NaN"):
            list(stream)
