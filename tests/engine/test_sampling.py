from functools import partial

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import sampling
from harness.checkpoint import Config
from harness.contracts import Options
from harness.errors import CheckpointError
from harness.formats.seeded import seeded_checkpoint
from support.backends import NATIVE, select_backend


@pytest.fixture(params=["numpy", *NATIVE])
def sample(request, monkeypatch):
    if request.param == "numpy":
        return sampling.sample
    checkpoint = seeded_checkpoint(Config(8, 8, 1, 1, 1, 8, 8))
    engine = select_backend(request.param, monkeypatch).load(checkpoint, Options())
    return partial(sampling.sample, draw=engine.sample)


class Fixed:
    def __init__(self, value):
        self.value = value

    def uniform(self):
        return self.value


def by_the_book(logits, temperature, top_p, uniform):
    """llama2.c's rule, spelt out with a full sort in float64."""
    p = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    p /= p.sum()
    if not 0 < top_p < 1:
        return int(np.argmax(p.cumsum() > uniform))
    order = np.argsort(-p, kind="stable")
    running = p[order].cumsum()
    return int(order[np.argmax(running > uniform * running[np.argmax(running > top_p)])])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    size=st.sampled_from([1, 7, 256, 2000, 2001]),
    banned=st.sampled_from([0, 0.9]),
    seed=st.integers(0, 10_000),
    spread=st.sampled_from([0, 0.1, 2, 4, 30]),
    ties=st.booleans(),
    temperature=st.sampled_from([0.3, 1, 1.7]),
    top_p=st.sampled_from([0, 0.0123, 0.5003, 0.9001, 0.9991, 1]),
)
def test_sampling_follows_the_rule(sample, size, banned, seed, spread, ties, temperature, top_p):
    random = np.random.default_rng(seed)
    logits = (random.normal(size=size) * spread).astype(np.float32)
    logits[1:][random.random(size - 1) < banned] = -np.inf
    logits, uniform = logits.round() if ties else logits, random.random()
    expected = by_the_book(logits, temperature, top_p, uniform)
    assert sample(logits, temperature, top_p, Fixed(uniform)) == expected


@pytest.mark.parametrize(("temperature", "top_p"), [(0, 0.9), (1e-9, 0.9), (1e-60, 1), (1, 1e-12)])
def test_extreme_settings_are_greedy(sample, temperature, top_p):
    logits = np.array([0, 1, 1.001, 1.001, 0.5], np.float32)
    assert sample(logits, temperature, top_p, Fixed(0.999)) == 2


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_are_an_error(sample, temperature, bad):
    with pytest.raises(CheckpointError, match="NaN or infinite"):
        sample(np.array([3, bad, 1], np.float32), temperature, 0.9, Fixed(0.5))


@pytest.mark.parametrize("top_p", [1, 0.9, 1 - 1e-16])
@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
def test_the_ends_of_the_range_draw_no_banned_token(sample, top_p, uniform):
    logits = np.full(1000, -np.inf, np.float32)
    logits[[300, 700]] = 0
    assert sample(logits, 1e30, top_p, Fixed(uniform)) == (700 if uniform else 300)


def test_light_tokens_beside_a_heavy_one_keep_their_weight(sample):
    logits = np.full(256, np.log(4e-8), np.float32)  # Added to 1 in float32, each would vanish.
    logits[0] = 0
    for token in 1, 100, 255:
        uniform = (1 + (token - 0.5) * 4e-8) / (1 + 255 * 4e-8)
        assert sample(logits, 1, 1, Fixed(uniform)) == token
