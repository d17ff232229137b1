"""Layers whose query, key and value matrices are stored in different formats."""

import numpy as np
import pytest

from harness.checkpoint import Checkpoint
from harness.conformance.golden_models import GOLDEN_MODELS
from harness.conformance.tolerances import first_wrong_row
from harness.contracts import Options
from harness.numpy_pass import reference_logits
from support.backends import INT8, NATIVE, select_backend

# The golden models that wq, wk and wv are taken from, and the matrices that they should make.
FLOAT_MIXES = [
    (("plain", "float16", "bfloat16"), 3),
    (("float16", "float16", "plain"), 2),
    (("float16", "int8", "float16"), 3),
]
INT8_MIXES = [
    (("int8", "int8_float16_scales", "int8"), 3),
    (("int8_groups_of_4", "int8", "int8"), 2),  # other groups, so the input is quantised twice
    (("int8", "plain", "int8"), 3),
]


@pytest.mark.parametrize(
    ("parameter", "sources", "n_matrices"),
    [(name, *mix) for name in NATIVE for mix in FLOAT_MIXES]
    + [(name, *mix) for name in INT8 for mix in INT8_MIXES],
)
def test_each_keeps_its_format(parameter, sources, n_matrices, monkeypatch):
    backend, plain = select_backend(parameter, monkeypatch), GOLDEN_MODELS["plain"]
    tensors = dict(plain.checkpoint().tensors)
    for name, source in zip(("wq", "wk", "wv"), sources, strict=True):
        tensors[f"layers.0.{name}"] = GOLDEN_MODELS[source].checkpoint().layer(0, name)
    checkpoint, tokens = Checkpoint(plain.config, tensors), plain.tokens()
    with backend.load(checkpoint, Options(threads=2)) as engine:
        assert engine._weights.model.layers[0].n_qkv == n_matrices
        whole, cache = engine.forward([(engine.new_cache(), tokens, "all")]), engine.new_cache()
        singly = [engine.forward([(cache, [token], "last")])[0] for token in tokens]
    [expected] = reference_logits(checkpoint, [tokens])
    assert first_wrong_row(expected, whole, backend.precision) is None
    np.testing.assert_array_equal(singly, whole)
