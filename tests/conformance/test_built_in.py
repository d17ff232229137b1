import numpy as np
import pytest

from harness.conformance import check_backend
from harness.conformance.specimens import SPECIMENS
from support.backends import BACKENDS, INT8, select_backend
from support.oracle import transformers_logits


@pytest.mark.parametrize("parameter", [*BACKENDS, *INT8])
def test_every_backend_passes_on_every_kernel_set(parameter, monkeypatch):
    report = check_backend(select_backend(parameter, monkeypatch))
    assert report.passed, report


def test_the_recorded_logits_are_what_transformers_gives_today():
    for specimen in SPECIMENS.values():
        fresh = transformers_logits(specimen.checkpoint(), specimen.tokens())
        np.testing.assert_allclose(specimen.logits(), fresh, rtol=0, atol=2e-5)
