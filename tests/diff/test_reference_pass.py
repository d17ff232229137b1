"""The NumPy pass agrees with pure_python, which defines the maths, and serves the quantiser."""

import numpy as np
import pytest

from harness import numpy_pass
from harness.contracts import Options
from harness.formats.seeded import seeded_checkpoint
from harness.numpy_pass.operations import matmul
from harness.plugins import installed, open_engine
from support.hybrids import HYBRIDS

TOKENS = [(7 + 37 * index) % 200 for index in range(9)]


@pytest.mark.parametrize("family", HYBRIDS)
def test_it_gives_the_logits_of_pure_python(family):
    checkpoint = seeded_checkpoint(HYBRIDS[family])
    with open_engine(installed().backend("pure_python"), checkpoint, Options()) as engine:
        expected = engine.forward([(engine.new_cache(), TOKENS, "all")])
    for step, values in numpy_pass.trace(checkpoint, np.array(TOKENS)):
        assert (values.dtype, values.shape) == (np.float32, (9, step.width)), step.name
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-4)
    [short] = numpy_pass.reference_logits(checkpoint, [TOKENS[:2]])  # fewer tokens than taps
    np.testing.assert_allclose(short, expected[:2], rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_quantiser_is_given_each_matrix_once_with_its_input(family):
    checkpoint, sequences = seeded_checkpoint(HYBRIDS[family]).untied(), [TOKENS, TOKENS[::-1]]
    forward = numpy_pass.forward(checkpoint, checkpoint.tensors["embedding"], sequences)
    (names, x), seen = next(forward), []
    while names != ["classifier"]:
        seen += names
        names, x = forward.send([matmul(x, checkpoint.tensors[name]) for name in names])
    specs = checkpoint.config.tensor_specs()
    assert sorted(seen) == sorted(name for name in specs if specs[name].role == "matrix")
    outputs = {step.name: it for step, it in numpy_pass.trace(checkpoint, np.array(sequences))}
    np.testing.assert_allclose(x, outputs["final_norm"], rtol=0, atol=1e-4)
