"""Each fault, written into a copy of the tutorial's backend, is named in a short report."""

from pathlib import Path

import pytest

from harness.conformance import check_backend
from harness.conformance.context import Cause
from harness.conformance.suite import ABLATIONS, run_case
from support.backends import BACKENDS, INT8, select_backend

EXAMPLE = Path(__file__).parents[2] / "examples" / "numpy_backend" / "harness_numpy.py"
WEIGHTS = "self.weights.setdefault("
ATTENTION = 'self.attention(layer, self.norm(layer + "attention_norm", x), cache, step.position)'
FFN = 'self.feed_forward(layer, self.norm(layer + "ffn_norm", x))'
SILU = "gate * (0.5 + 0.5 * np.tanh(gate / 2))"
MASK = "np.arange(stop) > np.arange(start, stop)[:, None]"


def transposed(suffix):
    """The matrices whose names end so are read as column-major."""
    wrong = f"w.reshape(w.shape[::-1]).T if n.endswith({suffix!r}) else w"
    return WEIGHTS, f"self.weights = {{n: {wrong} for n, w in self.weights.items()}}; {WEIGHTS}"


# The cause that must be named, then the example's text and what replaces it.
FAULTS = {
    "embedding off by one": (Cause.EMBEDDING, "[step.tokens]", "[np.array(step.tokens) - 1]"),
    "classifier transposed": (
        Cause.MATMUL,
        "x @ self.weights[name].T",
        'x @ (self.weights[name] if name == "classifier" else self.weights[name].T)',
    ),
    "tied classifier transposed": (
        Cause.TIED,
        '"classifier", self.weights["embedding"]',
        '"classifier", self.weights["embedding"].T',
    ),
    "norm sums": (Cause.FINAL_NORM, "np.square(x).mean(", "np.square(x).sum("),
    "norm adds one": (Cause.FINAL_NORM, "self.weights[name] * x", "(1 + self.weights[name]) * x"),
    "no gains": (Cause.FINAL_NORM, "self.weights[name] * x", "x"),
    "no final norm": (Cause.FINAL_NORM, 'self.norm("final_norm", ', "("),
    "norm over all tokens": (Cause.NORM_STATISTIC, "mean(axis=-1, keepdims=True)", "mean()"),
    "variance": (Cause.NORM_STATISTIC, "np.square(x).mean(", "x.var("),
    "no ffn norm": (Cause.FFN_NORM, 'self.norm(layer + "ffn_norm", x)', "x"),
    "ffn's gains": (Cause.FFN_NORM, '"ffn_norm"', '"attention_norm"'),
    "no attention norm": (Cause.ATTENTION_NORM, 'self.norm(layer + "attention_norm", x)', "x"),
    "no attention residual": (Cause.RESIDUAL, "x += self.attention", "x = self.attention"),
    "no ffn residual": (Cause.RESIDUAL, "x += self.feed_forward", "x = self.feed_forward"),
    "norm in place": (
        Cause.RESIDUAL,
        f"x += {FFN}",
        f'x = self.norm(layer + "ffn_norm", x) + {FFN}',
    ),
    "ffn added twice": (Cause.RESIDUAL, f"x += {FFN}", f"x += 2 * {FFN}"),
    "parallel blocks": (Cause.BLOCK_ORDER, f"{ATTENTION}\n            x +=", f"{ATTENTION} +"),
    "down transposed": (Cause.DOWN, *transposed("down")),
    "up transposed": (Cause.UP, *transposed("up")),
    "gate transposed": (Cause.GATE, *transposed("gate")),
    "relu": (Cause.ACTIVATION, SILU, "np.maximum(gate, 0)"),
    "no activation": (Cause.ACTIVATION, SILU, "gate"),
    "gelu": (Cause.ACTIVATION, "gate / 2", "0.851 * gate"),
    "gate and up swapped": (Cause.GATE_AND_UP, "gate, up =", "up, gate ="),
    "wo transposed": (Cause.OUTPUT_PROJECTION, *transposed("wo")),
    "wv transposed": (Cause.VALUES, *transposed("wv")),
    "v rotated": (Cause.VALUES, "start), v\n", "start), self.apply_rope(v, start)\n"),
    "heads interleaved": (Cause.VALUES, "shd->thd", "shd->tdh"),
    "no mask": (Cause.MASK, MASK, "[]"),
    "mask sees one ahead": (Cause.MASK, MASK, f"{MASK} + 1"),
    "mask hides the token": (Cause.NOT_FINITE, MASK, MASK.replace(">", ">=")),
    "softmax not divided": (Cause.SOFTMAX, "attn_weights /= ", ""),
    "wk transposed": (Cause.SCORES, *transposed("wk")),
    "q and k swapped": (Cause.SCORES, "q, k, v =", "k, q, v ="),
    "no scale": (Cause.SCORE_SCALE, " / size**0.5", ""),
    "scale by dim": (Cause.SCORE_SCALE, "size**0.5", "self.config.dim**0.5"),
    "kv head by remainder": (
        Cause.GROUPED_HEADS,
        "cache.repeat(self.config.n_heads // self.config.n_kv_heads, axis=2)",
        "cache[:, :, np.arange(self.config.n_heads) % self.config.n_kv_heads]",
    ),
    "rope backwards": (Cause.ROPE, "cos + 1j", "cos - 1j"),
    "keys not rotated": (Cause.ROPE, "self.apply_rope(k, start)", "k"),
    "rope from 0": (
        Cause.ROPE_POSITION,
        "[start : start + len(heads), None]",
        "[: len(heads), None]",
    ),
    "first layer's weights": (Cause.LAYERS, "layers.{index}.", "layers.0."),
    "layers reversed": (Cause.LAYERS, "{index}", "{len(step.state) - 1 - index}"),
    "first layer's cache": (
        Cause.LAYER_CACHE,
        "cache, step.position",
        "step.state[0], step.position",
    ),
    "cache forgotten": (Cause.CACHE, "cache, step.position", "0 * cache, step.position"),
    "a tile of 16 tokens": (
        Cause.MANY_TOKENS,
        "return x @",
        "return x * (np.arange(len(x)) < 16)[:, None] @",
    ),
    "an exception": (Cause.ERROR, "silu * up", "silu @ up"),
}


def faulty_copy(folder, *replacements):
    source = EXAMPLE.read_text(encoding="utf-8")
    for right, wrong in replacements:
        assert source.count(right) == 1
        source = source.replace(right, wrong)
    (folder / "mine.py").write_text(source, encoding="utf-8")
    return folder / "mine.py"


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_in_a_short_report(tmp_path, fault):
    cause, *replacement = FAULTS[fault]
    report = check_backend(faulty_copy(tmp_path, replacement), quick=True)
    assert report.causes() == [cause], report
    assert len(str(report).splitlines()) <= 5, report


def test_the_root_comes_first_and_the_rest_are_folded(tmp_path):
    report = check_backend(faulty_copy(tmp_path, FAULTS["no scale"][1:]))
    root, cause, folded, count = str(report).splitlines()
    assert root.startswith("FAILED score_scale: first wrong at position 1: ")
    assert cause.startswith("  Likely cause: the attention scores' scale.")
    more = len(report.failures) - 4
    assert folded == f"  That also explains plain, no_rotation, rope_base and {more} more."
    assert count.startswith("0 of ")


def test_a_fault_that_the_root_does_not_explain_is_kept(tmp_path):
    faults = FAULTS["kv head by remainder"][1:], FAULTS["rope from 0"][1:]
    report = check_backend(faulty_copy(tmp_path, *faults))
    assert report.causes() == [Cause.GROUPED_HEADS, Cause.ROPE_POSITION]


@pytest.mark.parametrize("parameter", [*BACKENDS, *INT8])
def test_a_right_backend_passes_every_ablation(parameter, monkeypatch):
    backend = select_backend(parameter, monkeypatch)
    assert not [it for name in ABLATIONS if (it := run_case(backend, name)).failure]
