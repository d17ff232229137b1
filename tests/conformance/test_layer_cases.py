"""The cases of the newer kinds of layer can fail, and a backend without them declines."""

from dataclasses import replace

import numpy as np
import pytest

import harness
from harness import numpy_pass
from harness.conformance.cases import CASES, LAYER_CAUSES
from harness.conformance.golden_models import LAYER_MODELS
from harness.conformance.suite import cases_for, run_case
from harness.contracts import Cache, Options
from harness.plugins import installed, open_engine, open_trainer
from harness_backends import ALL_FEATURES, FEATURES
from harness_backends.pure_python import llama

NEW_FEATURES = sorted(ALL_FEATURES - FEATURES - {"encoder"})
Llama = llama.Llama


def with_spec(**changes):
    return lambda route: lambda logits, bias, spec: route(logits, bias, spec._replace(**changes))


def without_weights(name, value):
    def wrong(init):
        def load(self, checkpoint):
            init(self, checkpoint)
            for key in [key for key in self.weights if key.endswith(name)]:
                self.weights[key] = [[value] * len(row) for row in self.weights[key]]

        return load

    return Llama, "__init__", wrong


def with_config(**changes):
    def wrong(init):
        def load(self, checkpoint):
            init(self, checkpoint)
            self.config = replace(self.config, **changes)

        return load

    return Llama, "__init__", wrong


# By the case that must catch it: what to patch in pure_python, and how to make the wrong version.
FAULTS = {
    "conv": (llama, "causal_convolution", lambda f: lambda w, x: f([it[::-1] for it in w], x)),
    "conv_odd_sizes": (llama, "causal_convolution", lambda f: lambda w, x: f(w, x[-3:])),
    "delta": (llama, "delta_update", lambda f: lambda s, k, v, decay, b: f(s, k, v, 1, b)),
    "delta_grouped_heads": (llama, "unit_length", lambda f: lambda x: x),
    "experts": (llama, "route", with_spec(scoring="sigmoid")),
    "experts_sigmoid": without_weights("expert_bias", 0.0),
    "shared_kv": with_config(
        layer_kinds=tuple(
            kind._replace(kv_from=kind.kv_from and 0)
            for kind in LAYER_MODELS["shared_kv"].config.layer_kinds
        )
    ),
    "v_norm": with_config(v_norm=False),
    "attention_gate": with_config(attention_gate=None),
    "attention_gate_by_head": without_weights(".wg", 0.0),
    "per_layer_embeddings": without_weights("ple_embedding", 0.0),
    "layer_scale": with_config(layer_scale=False),
    "logit_softcap": with_config(logit_softcap=None),
}


@pytest.fixture
def lenient(monkeypatch):
    """pure_python, held only to int8's limits."""
    backend = installed().backend("pure_python")
    monkeypatch.setattr(backend, "precision", "int8")
    return backend


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_fails_its_case_even_at_the_limits_of_int8(lenient, monkeypatch, case):
    owner, name, wrong = FAULTS[case]
    monkeypatch.setattr(owner, name, wrong(getattr(owner, name)))
    assert "first wrong at position" in run_case(lenient, case).failure


@pytest.mark.parametrize("case", ["conv_truncated", "delta_truncated", "delta_copied"])
def test_a_state_that_is_not_cut_back_fails(lenient, monkeypatch, case):
    hidden_states = Llama.hidden_states

    def stale(self, state, token, position):
        for index, cache in enumerate(state):
            if self.config.layer_kind(index).mixer != "attention":
                for by_position in cache:
                    del by_position[: max(0, len(by_position) - position)]
        return hidden_states(self, state, token, position)

    monkeypatch.setattr(Llama, "hidden_states", stale)
    assert "first wrong at position" in run_case(lenient, case).failure


@pytest.mark.parametrize(
    ("case", "reach", "passes"),
    [("delta_truncated", 16, True), ("delta_truncated", 15, False), ("conv_truncated", 16, False)],
)
def test_only_a_recurrent_state_may_keep_fewer_tokens(lenient, monkeypatch, case, reach, passes):
    truncate = Cache.truncate
    monkeypatch.setattr(
        Cache, "truncate", lambda self, n: truncate(self, n if self.length - n <= reach else 0)
    )
    assert (run_case(lenient, case).failure is None) == passes


@pytest.mark.parametrize("name", LAYER_CAUSES)
def test_the_numpy_reference_gives_the_logits_of_transformers(name):
    golden = LAYER_MODELS[name]
    for step, values in numpy_pass.trace(golden.checkpoint(), np.array(golden.tokens())):
        if step.kind == "router":
            logits = values
        elif step.kind == "expert_weights":  # Tokens choose differently, and none is near a tie.
            scores, used = (
                -np.sort(-step.operation.biased_scores(logits)),
                step.operation.spec.n_used,
            )
            assert (scores[:, used - 1] - scores[:, used]).min() > 0.2 * scores.std()
            assert values.any(axis=0).sum() >= used + 2
    np.testing.assert_allclose(values, golden.logits(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("feature", NEW_FEATURES)
def test_numba_and_the_trainers_decline_and_name_a_backend_that_can(feature):
    assert CASES[feature].needs == {feature}
    checkpoint, registry = LAYER_MODELS[feature].checkpoint(), installed()
    with pytest.raises(harness.BackendError, match=f"cannot train .*{feature}"):
        open_trainer(registry.backend("pure_python"), checkpoint, Options())
    pytest.importorskip("numba")
    assert feature not in cases_for(registry.backend("numba"))
    with pytest.raises(
        harness.BackendError, match=f"numba cannot .*{feature}.* can: .*pure_python"
    ):
        open_engine(registry.backend("numba"), checkpoint, Options())
