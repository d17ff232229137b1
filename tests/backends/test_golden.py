import numpy as np
import pytest

import harness
from harness.conformance import check_backend
from harness.conformance.ablations import ABLATED_MODELS
from harness.conformance.golden_models import GOLDEN_ENCODERS, GOLDEN_MODELS, LAYER_MODELS
from support.backends import BACKENDS, INT8, select_backend
from support.oracle import transformers_encoding, transformers_logits


@pytest.mark.parametrize("parameter", [*BACKENDS, *INT8])
def test_every_backend_passes_on_every_kernel_set(parameter, monkeypatch):
    report = check_backend(select_backend(parameter, monkeypatch))
    assert report.passed, report


@pytest.mark.lengthy
def test_the_recorded_logits_are_what_transformers_gives_today():
    pytest.importorskip("transformers")
    from support.grafts import grafted_logits

    for golden in (GOLDEN_MODELS | ABLATED_MODELS).values():
        oracle = grafted_logits if golden.name in LAYER_MODELS else transformers_logits
        # In float32, the oracle's own rounding depends on the CPU.
        fresh = oracle(golden.checkpoint(), golden.tokens(), "float64")
        np.testing.assert_allclose(golden.logits(), fresh, rtol=0, atol=2e-5)
    for golden in GOLDEN_ENCODERS.values():
        fresh = transformers_encoding(golden.checkpoint(), golden.texts(), "float64")
        np.testing.assert_allclose(golden.logits(), fresh, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("version", "key"), [(0, "logits"), (1, "logits"), (2, "logits_v2")])
def test_the_toy_model_gives_the_logits_of_llama2c(backend, data, version, key):
    expected = np.load(data / "toy" / "toy_expected.npz")
    with harness.load(data / "toy" / f"toy_v{version}.bin", backend=backend.name) as model:
        logits = model.logits(expected["tokens"].ravel())
    np.testing.assert_allclose(logits, expected[key].reshape(logits.shape), rtol=0, atol=1e-4)


@pytest.mark.parametrize("length", [7, 8, 9, 17])
def test_chunks_of_eight_give_the_logits_of_single_tokens(backend, tiny_model, monkeypatch, length):
    tokens, results = list(range(3, 3 + length)), []
    with harness.load(tiny_model, backend=backend.name) as model:
        for size in (8, 1):
            monkeypatch.setattr(model._runner.scheduler, "chunk_size", size)
            model.share(prefix_memory=0)
            first = model.generate(tokens, max_tokens=4, temperature=0)
            results.append((model.logits(tokens), "".join(first), first.tokens))
    np.testing.assert_allclose(results[0][0], results[1][0], rtol=0, atol=1e-5)
    assert results[0][1:] == results[1][1:]
