import numpy as np
import pytest

from harness.checkpoint import Checkpoint, Config, Tensor
from harness.conformance.golden_models import GOLDEN_MODELS
from harness.contracts import Options
from support.backends import NATIVE, select_backend


@pytest.fixture(params=NATIVE)
def backend(request, monkeypatch):
    return select_backend(request.param, monkeypatch)


@pytest.mark.parametrize("name", ["grouped_heads", "odd_dim", "long_context"])
def test_logits_stay_near_the_golden_ones_and_do_not_depend_on_chunks(backend, name):
    golden = GOLDEN_MODELS[name]
    with backend.load(golden.checkpoint(), Options(threads=2, cache="float16")) as engine:
        whole = engine.forward([(engine.new_cache(), golden.tokens(), "all")])
        cache = engine.new_cache()
        first = engine.forward([(cache, golden.tokens()[:5], "all")])
        cache = cache.copy()
        rest = [engine.forward([(cache, [token], "last")]) for token in golden.tokens()[5:]]
    np.testing.assert_array_equal(np.concatenate([first, *rest]), whole)
    assert 1e-4 < np.abs(whole - golden.logits()).max() < 1e-2  # float16 has 11 bits


def test_values_are_rounded_as_numpy_rounds_them_and_held_within_range(backend):
    """At position 0 attention returns the cached value, and these weights pass it to the logits."""
    values = np.float32([1 + 2**-11, 1 + 3 * 2**-11, -0.1, 3e-6, -2e-8, 65519, 1e6, -1e6, 0, 7])
    config = Config(10, 1, 1, 1, 1, vocab_size=10, seq_len=1, tied=False, norm_eps=1e-30)
    arrays = {n: np.full(s, len(s) == 1, np.float32) for n, s in config.tensor_shapes().items()}
    arrays["embedding"][:] = 2.0**-20
    arrays["layers.0.wv"] = np.diag(values)
    arrays["layers.0.wo"] = np.eye(10, dtype=np.float32) * 2.0**30  # drowns the embedding
    arrays["classifier"] = np.eye(10, dtype=np.float32)
    checkpoint = Checkpoint(config, {n: Tensor.from_array(n, a) for n, a in arrays.items()})
    with backend.load(checkpoint, Options(cache="float16")) as engine:
        logits = engine.forward([(engine.new_cache(), [0], "last")])[0]
    expected = values.clip(-65504, 65504).astype(np.float16).astype(np.float32)
    np.testing.assert_allclose(logits * 7 / logits[-1], expected, rtol=1e-6, atol=1e-12)
