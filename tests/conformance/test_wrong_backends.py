"""The suite can fail: each fault, put into the tutorial's backend, is caught and named."""

import dataclasses
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from harness.conformance import check_backend, make_test
from harness.conformance.context import Cause
from harness.conformance.suite import ABLATIONS, run_case
from harness.contracts import Backend
from harness.errors import BackendError

EXAMPLE = Path(__file__).parents[2] / "examples" / "numpy_backend" / "harness_numpy.py"
NumpyLlama = runpy.run_path(str(EXAMPLE))["NumpyLlama"]
PRECISIONS = ["float32", "int8"]


def quantise(rows, size=32):
    """Whole numbers within ±127 as (rows, groups, size), and a scale for each group."""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % size)])
    groups = padded.reshape(len(rows), padded.shape[1] // size, size)
    scales = np.abs(groups).max(axis=2) / 127
    return np.rint(groups / np.where(scales, scales, 1)[..., None]), scales


class Int8Llama(NumpyLlama):
    """Grouped int8 weights and activations. float32 holds each group's integer sum exactly."""

    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.matrices = {name: quantise(w) for name, w in self.weights.items() if w.ndim == 2}
        values, scales = self.matrices["embedding"]
        embedding = (values * scales[..., None]).reshape(len(values), -1)
        self.weights["embedding"] = embedding[:, : self.config.dim]

    def linear(self, name, x):
        (w, w_scales), (x, x_scales) = self.matrices[name], quantise(x)
        return (np.einsum("tgi,ogi->tog", x, w) * w_scales * x_scales[:, None]).sum(axis=2)


class NoFault:
    pass


class RopePairsHalves:
    def apply_rope(self, heads, start):
        order = np.arange(heads.shape[2]).reshape(2, -1).T.ravel()
        return super().apply_rope(np.ascontiguousarray(heads[..., order]), start)


class KvHeadByRemainder:
    def repeat_kv(self, cache):
        return cache[:, :, np.arange(self.config.n_heads) % self.config.n_kv_heads]


class DroppedTail:
    def linear(self, name, x):
        return super().linear(name, x * (np.arange(x.shape[1]) < x.shape[1] // 8 * 8))


class WrongEpsilon:
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.config = dataclasses.replace(self.config, norm_eps=1e-6)


class StaleCache:
    """Appends after all that it has ever stored."""

    def run(self, step):
        stored = int(step.state[0, 0].any(axis=(1, 2)).sum())
        room = step.state.shape[2] - len(step.tokens)
        return super().run(dataclasses.replace(step, position=min(stored, room)))


class ZeroLogits:
    def compute(self, steps):
        return np.zeros_like(super().compute(steps))


class TiedClassifier:
    def linear(self, name, x):
        return super().linear("embedding" if name == "classifier" else name, x)


class SharedCopy:
    def duplicate(self, state, length):
        return state


class ReusedBuffer:
    def compute(self, steps):
        logits = super().compute(steps).ravel()
        buffer = vars(self).setdefault("buffer", np.empty(1 << 15, np.float32))[: logits.size]
        buffer[:] = logits
        return buffer


class NotANumber:
    def compute(self, steps):
        return super().compute(steps) * np.float32("nan")


class RaisesOnGroupedHeads:
    def repeat_kv(self, cache):
        if self.config.n_kv_heads < self.config.n_heads:
            raise NotImplementedError("no groups yet")
        return cache


class Faulty(Backend):
    name = summary = "faulty"

    def __init__(self, precision, *faults, arithmetic=None):
        base = Int8Llama if (arithmetic or precision) == "int8" else NumpyLlama
        self.precision, self.engine = precision, type("Engine", (*faults, base), {})

    def load(self, checkpoint, options):
        return self.engine(checkpoint)


SIX_FAULTS = {
    RopePairsHalves: Cause.ROPE,
    KvHeadByRemainder: Cause.GROUPED_HEADS,
    DroppedTail: Cause.VECTOR_TAIL,
    WrongEpsilon: Cause.EPSILON,
    StaleCache: Cause.CACHE,
    ZeroLogits: Cause.MATMUL,
}
FAULTS = SIX_FAULTS | {TiedClassifier: Cause.CLASSIFIER}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_same_backend_without_a_fault_passes(precision):
    report = check_backend(Faulty(precision, NoFault))
    assert report.passed, report
    assert report.causes() == []


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.lengthy
def test_a_wrong_backend_fails_with_the_right_cause(fault, precision):
    for quick in (False, True):
        report = check_backend(Faulty(precision, fault), quick=quick)
        assert report.causes() == [FAULTS[fault]], report
        assert all("first wrong at position" in text for text in report.failures.values()), report


@pytest.mark.parametrize(
    ("fault", "case"), [(SharedCopy, "copied_cache"), (ReusedBuffer, "kept_logits")]
)
def test_shared_memory_fails_its_own_case(fault, case):
    assert list(check_backend(Faulty("float32", fault)).failures) == [case]


def test_right_int8_arithmetic_passes_every_ablation():
    backend = Faulty("int8", NoFault)
    assert not [it for name in ABLATIONS if (it := run_case(backend, name)).failure]


def test_a_failure_names_the_case_the_position_and_the_error():
    text = str(check_backend(Faulty("float32", StaleCache), quick=True))
    assert re.match(r"FAILED truncated_cache: first wrong at position 5: largest error \d", text)
    assert text.splitlines()[1].startswith("  Likely cause: the KV cache")


def test_wrong_hidden_states_fail_their_own_case():
    class LeavesThemOut:
        gives_hidden_states = True

    assert check_backend(Faulty("float32", LeavesThemOut)).causes() == [Cause.HIDDEN_STATES]


def test_two_faults_are_both_named():
    report = check_backend(Faulty("float32", KvHeadByRemainder, WrongEpsilon), quick=True)
    assert report.causes() == [Cause.GROUPED_HEADS, Cause.EPSILON]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nan_is_not_within_any_tolerance(precision):
    assert "NaN" in check_backend(Faulty(precision, NotANumber), quick=True).failures["plain"]


def test_int8_arithmetic_does_not_pass_as_float32():
    assert not check_backend(Faulty("float32", arithmetic="int8"), quick=True).passed


def test_a_backend_cannot_invent_a_precision():
    with pytest.raises(BackendError, match="'float32' or 'int8'"):
        check_backend(Faulty("int2"))


def test_an_exception_fails_its_case_and_the_rest_go_on():
    report = check_backend(Faulty("float32", RaisesOnGroupedHeads), quick=True)
    assert list(report.failures) == ["grouped_heads"]
    assert re.match(r"NotImplementedError at test_\w+.py:\d+: no", report.failures["grouped_heads"])


def test_the_pytest_function_fails_where_the_suite_does():
    test = make_test(Faulty("float32", DroppedTail))
    test("plain")
    with pytest.raises(pytest.fail.Exception, match="odd_hidden: first wrong at position 0"):
        test("odd_hidden")
