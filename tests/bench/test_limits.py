"""The roofline counts only what a token reads. The expected counts are worked out by hand."""

import pytest

from harness.bench.contracts import Workload
from harness.bench.limits import Limits, ceiling
from harness.bench.plan import BenchModel
from support.hybrids import HYBRIDS

ATTENTION, CLASSIFIER = 48 * (64 + 32 + 32 + 64), 200 * 48


class Probe:
    def read_bandwidth(self, n_bytes, threads):
        return 1e9

    def peak_flops(self, threads):
        return 1e9


def limit_of(family, precision="int8"):
    return Limits([Probe()]).measure(BenchModel(family, HYBRIDS[family]), precision, 1)


def test_a_token_reads_only_its_chosen_experts():
    layer = 2 * 48 + ATTENTION + 8 * 48 + 3 * (3 * 32 * 48)  # norms, router, 3 of 8 experts
    assert limit_of("granitemoe")["weight_bytes"] == CLASSIFIER + 48 + 2 * layer


def test_a_token_does_not_read_the_per_layer_embeddings():
    assert limit_of("gemma4")["weight_bytes"] == HYBRIDS["gemma4"].n_parameters - 200 * 5 * 8


def test_a_prompt_skips_the_layers_that_share_a_cache():
    limit = limit_of("gemma4", "float32")
    rest = 3 * 160 * 48 + 2 * 8 * 48 + 5 * 48 + 1  # FFN, per-layer input, norms, scale
    shared = sum(2 * 48 * 4 * size + size + rest for size in (16, 32))  # wq, wo and q_norm
    weights = limit["weight_bytes"] / 4 - (CLASSIFIER + shared) * 31 / 32
    found = ceiling(limit, HYBRIDS["gemma4"], Workload("prefill", 32))
    assert found == pytest.approx(1e9 / (2 * weights), rel=1e-4)


def test_each_sequence_reads_its_recurrent_state():
    limit, state = limit_of("qwen3_5"), 2 * 4 * (6 * 16 * 8 + 4 * (64 + 48))
    found = ceiling(limit, HYBRIDS["qwen3_5"], Workload("batch", 8, batch=3))
    assert found == pytest.approx(3e9 / (limit["weight_bytes"] + 3 * state))
