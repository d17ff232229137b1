from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.conformance.golden_models import GOLDEN_MODELS, HIDDEN_STATES_MODEL
from harness.contracts import Options
from harness.engine.request import HiddenStatesRequest
from harness.errors import BackendError
from harness.plugins import installed
from support.oracle import transformers_hidden_states

EXAMPLE = Path(__file__).parents[2] / "examples" / "numpy_backend" / "harness_numpy.py"
TOKENS = list(range(3, 20))


@cache
def from_transformers(name):
    golden = GOLDEN_MODELS[name]
    return transformers_hidden_states(golden.checkpoint(), golden.tokens())


def assert_close(actual, expected, limit=1e-4):
    """The limit is a share of each row's length, since the residual stream has any size."""
    assert actual.shape == expected.shape and actual.dtype == np.float32
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < limit


@pytest.mark.parametrize("chunk_size", [1, 23, 48])
def test_they_are_the_recorded_ones_in_any_chunks(backend, chunk_size):
    golden = HIDDEN_STATES_MODEL
    with harness.Model(backend, golden.checkpoint(), Options()) as model:
        model._runner.scheduler.chunk_size = chunk_size
        assert_close(model.hidden_states(golden.tokens()), golden.hidden_states().swapaxes(0, 1))


@pytest.mark.lengthy
@pytest.mark.parametrize("name", ["odd_dim", "embedding_scale", "logit_divisor", "post_norms"])
def test_scales_and_norms_are_where_transformers_has_them(backend, name):
    golden = GOLDEN_MODELS[name]
    with harness.Model(backend, golden.checkpoint(), Options()) as model:
        assert_close(model.hidden_states(golden.tokens()), from_transformers(name))


@pytest.mark.lengthy
@pytest.mark.needs_c
def test_smollm2_gives_those_of_transformers(smollm2):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    with harness.load(smollm2, backend="c_ref") as model, torch.no_grad():
        tokens = model.tokenizer.encode("The capital of France is Paris, on the Seine. " * 30)
        expected = oracle(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        assert len(tokens) > model._runner.scheduler.chunk_size
        assert_close(model.hidden_states(tokens), torch.cat(expected).numpy())


def test_no_logits_are_computed(model, monkeypatch):
    wanted, compute = [], model._engine.compute
    monkeypatch.setattr(
        model._engine, "compute", lambda steps: wanted.append(steps[0].n_logits) or compute(steps)
    )
    assert model.hidden_states([5]).shape == (model.config.n_layers + 1, 1, model.config.dim)
    assert wanted == [0]


@pytest.mark.needs_c
def test_sharing_a_pass_changes_no_bit_of_either_request(model, passes):
    alone = model.hidden_states(TOKENS), model.logits(TOKENS[::-1])
    request = HiddenStatesRequest(TOKENS, model._info, logits_from=0, use_prefix_cache=False)
    model._runner.want(request, 1, reader=0)  # as another thread would
    logits = model.logits(TOKENS[::-1])
    assert passes[-1] == [len(TOKENS)] * 2
    assert np.array_equal(request.outputs[0].swapaxes(0, 1), alone[0])
    assert np.array_equal(logits, alone[1])


@pytest.mark.needs_c
def test_a_preempted_request_goes_on_where_it_was(model):
    expected, scheduler = model.hidden_states(TOKENS), model._runner.scheduler
    request = HiddenStatesRequest(TOKENS, model._info, logits_from=0, use_prefix_cache=False)
    scheduler.chunk_size, blocks = 5, model._runner.logits(request)
    first = next(blocks)
    scheduler.recover()
    scheduler.chunk_size = 3
    assert np.array_equal(np.concatenate([first, *blocks]).swapaxes(0, 1), expected)


@pytest.mark.needs_c
def test_threads_get_their_own(model):
    texts = [TOKENS[start:] for start in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(model.hidden_states, texts))
    assert all(map(np.array_equal, together, map(model.hidden_states, texts)))


def test_a_backend_without_them_names_one_with_them(tiny_model, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)  # so that loading it leaves sys.path as it was
    message = f"numpy cannot give hidden states. .* backend='{installed().backend().name}'"
    with harness.load(tiny_model, EXAMPLE) as model, pytest.raises(BackendError, match=message):
        model.hidden_states(TOKENS)


@pytest.mark.parametrize("tokens", [[], [-1], [3] * 41])
def test_bad_tokens_are_refused(model, tokens):
    with pytest.raises(harness.UsageError):
        model.hidden_states(tokens)


def test_an_array_that_the_engine_would_overrun_is_refused(model):
    engine, config = model._engine, model.config
    right = np.empty((2, config.n_layers + 1, config.dim), np.float32)
    for wrong in right[:, 1:].copy(), right[::-1], right.astype(np.float16), right.repeat(2, 0):
        with pytest.raises(harness.UsageError, match="contiguous float32"):
            engine.forward([(engine.new_cache(), [3, 4], wrong)])
