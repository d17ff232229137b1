"""Planted faults are located and named, and right ports pass."""

from dataclasses import replace

import numpy as np
import pytest

from harness.checkpoint import Packed
from harness.diff.compare import diff
from harness.diff.report import as_json
from harness.numpy_pass.steps import steps_of
from harness.sources.model_files import ModelFiles
from support.faulty_port import model_of, run_port, write_dump
from support.hybrids import HYBRIDS
from support.oracle import transformers_logits

TOKENS = [(7 + 37 * index) % 200 for index in range(16)]
FAULTS = [
    ("llama", "pairing", "layers.0.q_rope", "rope_pairing"),
    ("llama", "base 10000", "layers.0.q_rope", "rope_base"),
    ("llama", "modulo", "layers.0.attention", "kv_head_mapping"),
    ("llama", "no scale", "layers.0.attention", "attention_scale"),
    ("llama", "no mask", "layers.0.attention", "causal_mask"),
    ("llama", "epsilon", "layers.0.attention_norm", "norm_epsilon"),
    ("llama", "w1 and w3", "layers.0.gate", "gate_up_swapped"),
    ("llama", "activated up", "layers.0.ffn_hidden", "gate_up_swapped"),
    ("llama", "wo transposed", "layers.0.attention_out", "transposed_matrix"),
    ("llama", "wv of layer 0", "layers.1.v", "wrong_layer"),
    ("llama", "down tail", "layers.0.ffn_out", "dropped_tail"),
    ("llama", "no residual", "layers.0.attention_residual", "missing_residual"),
    ("llama", "tied", "logits", "tied_classifier"),
    ("llama", "exponent over dim", "layers.0.q_rope", "rope_base"),
    ("llama", "integer exponent", "layers.0.q_rope", "rope_base"),
    ("llama", "rotated in place", "layers.0.q_rope", "rope_rotation"),
    ("llama", "one head rotated", "layers.0.q_rope", "rope_rotation"),
    ("llama", "t < pos", "layers.0.attention", "attention_span"),
    ("llama", "no cache", "layers.0.attention", "attention_span"),
    ("llama", "scale twice", "layers.0.attention", "attention_scale"),
    ("llama", "heads first", "layers.0.attention", "transposed_heads"),
    ("llama", "layer norm", "layers.0.attention_norm", "norm_formula"),
    ("llama", "sum of squares", "layers.0.attention_norm", "norm_formula"),
    ("llama", "one norm", "layers.0.ffn_norm", "wrong_tensor"),
    ("llama", "wk and wv", "layers.0.k", "wrong_tensor"),
    ("llama", "activated product", "layers.0.ffn_hidden", "activation"),
    ("llama", "norm in place", "layers.0.attention_residual", "missing_residual"),
    ("llama", "ids from 1", "embedding", "token_offset"),
    ("llama", "scaled embedding", "embedding", "embedding_scale"),
    ("qwen3", "norm across heads", "layers.0.q_norm", "norm_formula"),
    ("granite", "scaled sum", "layers.0.attention_residual", "residual_scale"),
    ("qwen2", "no wk bias", "layers.0.k", "missing_bias"),
    ("qwen3", "no k_norm", "layers.0.k_norm", "missing_norm"),
    ("qwen3", "pairing", "layers.0.q_rope", "rope_pairing"),
    ("qwen3", "wq transposed", "layers.0.q", "transposed_matrix"),
    ("qwen3", "ffn_norm of layer 0", "layers.1.ffn_norm", "wrong_layer"),
    ("qwen3", "modulo", "layers.0.attention", "kv_head_mapping"),
    ("gemma3", "gains less one", "layers.0.attention_norm", "norm_offset"),
    ("gemma3", "no embedding scale", "embedding", "embedding_scale"),
    ("gemma3", "no window", "layers.0.attention", "sliding_window"),
    ("gemma3", "global base everywhere", "layers.0.q_rope", "rope_base"),
    ("gemma3", "other activation", "layers.0.ffn_hidden", "activation"),
    ("gemma3", "no ffn_post_norm", "layers.0.ffn_post_norm", "missing_norm"),
    ("granite", "usual scale", "layers.0.attention", "attention_scale"),
    ("granite", "no residual scale", "layers.0.attention_residual", "residual_scale"),
    ("granite", "no logit divisor", "logits", "logit_scale"),
    ("lfm2_moe", "taps reversed", "layers.0.conv", "conv_taps"),
    ("lfm2_moe", "no conv state", "layers.0.conv", "conv_taps"),
    ("lfm2_moe", "C before B", "layers.0.conv", "conv_order"),
    ("lfm2_moe", "conv activation", "layers.0.conv", "conv_activation"),
    ("lfm2_moe", "bias in weights", "layers.1.expert_weights", "expert_bias"),
    ("lfm2_moe", "no expert bias", "layers.1.expert_weights", "expert_bias"),
    ("lfm2_moe", "no renormalising", "layers.1.expert_weights", "expert_weights"),
    ("lfm2_moe", "no routed scale", "layers.1.expert_weights", "expert_weights"),
    ("lfm3", "taps transposed", "layers.0.conv", "conv_taps"),
    ("lfm3", "no gate", "layers.1.attention_gated", "attention_gate"),
    ("granitemoe", "softmax first", "layers.0.expert_weights", "expert_weights"),
    ("granitemoe", "activated up", "layers.0.ffn_out", "gate_up_swapped"),
    ("qwen3_5", "taps late", "layers.0.delta_conv", "conv_taps"),
    ("qwen3_5", "conv activation", "layers.0.delta_conv", "conv_activation"),
    ("qwen3_5", "decay last", "layers.0.delta", "delta_update"),
    ("qwen3_5", "recall first", "layers.0.delta", "delta_update"),
    ("qwen3_5", "no recall", "layers.0.delta", "delta_update"),
    ("qwen3_5", "exp twice", "layers.0.delta", "delta_gates"),
    ("qwen3_5", "no dt_bias", "layers.0.delta", "delta_gates"),
    ("qwen3_5", "no query scale", "layers.0.delta", "delta_scale"),
    ("qwen3_5", "long keys", "layers.0.delta", "delta_scale"),
    ("qwen3_5", "key head", "layers.0.delta", "value_head_order"),
    ("qwen3_5", "gate before norm", "layers.0.delta_gated", "gated_norm"),
    ("qwen3_5", "SiLU gate", "layers.1.attention_gated", "attention_gate"),
    ("qwen3_5", "whole head", "layers.1.q_rope", "rope_fraction"),
    ("qwen3_5", "pairing", "layers.1.q_rope", "rope_pairing"),
    ("gemma4", "whole head", "layers.2.q_rope", "rope_fraction"),
    ("gemma4", "partial RoPE", "layers.2.q_rope", "rope_fraction"),
    ("gemma4", "base 10000", "layers.2.q_rope", "rope_base"),
    ("gemma4", "no v_norm", "layers.0.v_norm", "missing_norm"),
    ("gemma4", "first cache", "layers.3.attention", "shared_kv_layer"),
    ("gemma4", "first input", "layers.1.ple_hidden", "per_layer_embeddings"),
    ("gemma4", "no ple scale", "ple_embedding", "per_layer_embeddings"),
    ("gemma4", "no layer scale", "layers.0.out", "layer_scale"),
    ("gemma4", "no softcap", "logits", "logit_softcap"),
]
# These show only in their own step: attention sees differences of positions, and a norm no scale.
UNSEEN_LATER = [
    ("qwen3", "position from 1", "layers.0.q_rope", "rope_position"),
    ("gemma4", "no root 2", "ple_inputs", "per_layer_embeddings"),
]
PRECISIONS = ["float32", "float16", "bf16", "int8"]


def judged(folder, checkpoint, kinds=None, tokens=TOKENS, **port):
    write_dump(folder, tokens, run_port(checkpoint, tokens, **port), kinds)
    return as_json(diff(checkpoint, folder))


@pytest.mark.lengthy
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "granite"])
def test_the_port_without_faults_computes_what_transformers_does(family):
    checkpoint = model_of(family)
    logits = run_port(checkpoint, TOKENS)["logits"]
    np.testing.assert_allclose(logits, transformers_logits(checkpoint, TOKENS), atol=1e-4)


@pytest.mark.parametrize(
    ("precision", "halves"),
    [
        ("float32", False),
        *(pytest.param(*it, marks=pytest.mark.lengthy) for it in [("bf16", True), ("int8", False)]),
    ],
)
@pytest.mark.parametrize(("family", "fault", "step", "cause"), FAULTS + UNSEEN_LATER)
def test_a_fault_is_located_and_named(tmp_path, family, fault, step, cause, precision, halves):
    found = judged(tmp_path, model_of(family), fault=fault, precision=precision, halves=halves)
    assert (found["first_wrong"], found["cause"], found["precision"]) == (step, cause, precision)


@pytest.mark.lengthy
@pytest.mark.parametrize("kinds", [{"out", "logits"}, {"logits"}], ids=["layers", "logits"])
@pytest.mark.parametrize(("family", "fault", "step", "cause"), FAULTS)
def test_a_fault_is_named_from_a_partial_dump(tmp_path, family, fault, step, cause, kinds):
    found = judged(tmp_path, model_of(family), kinds, fault=fault)
    layer = step.rpartition(".")[0] or "layers.0"
    first = "logits" if step == "logits" or "out" not in kinds else f"{layer}.out"
    assert (found["first_wrong"], found["cause"], found["precision"]) == (first, cause, "float32")
    assert step in found["cause_steps"] or fault == "w1 and w3"  # It equals "activated up".


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.lengthy) for n in range(1, 8))]
)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3"])
def test_a_right_port_passes(tmp_path, family, precision, seed):
    tokens = np.random.default_rng(seed).integers(200, size=[16, 1, 40, 3][seed % 4]).tolist()
    checkpoint = model_of(family, seed)
    found = judged(tmp_path, checkpoint, None, tokens, precision=precision, halves=seed % 2)
    assert (found["first_wrong"], found["precision"]) == (None, precision)
    for name, kinds in ("layers", {"out"}), ("logits", {"logits"}):
        found = judged(tmp_path / name, checkpoint, kinds, tokens, precision=precision)
        assert found["first_wrong"] is None and found["doubtful"] is None
        assert bool(found["add"]) == (precision != "float32")


@pytest.mark.parametrize(
    "precision",
    ["float32", *(pytest.param(it, marks=pytest.mark.lengthy) for it in PRECISIONS[1:])],
)
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_right_port_of_a_newer_family_passes(tmp_path, family, precision):
    checkpoint = model_of(family)
    found = judged(tmp_path, checkpoint, precision=precision, halves=True)
    assert (found["first_wrong"], found["precision"]) == (None, precision)
    assert len(found["steps"]) == len(steps_of(checkpoint))
    assert (
        judged(tmp_path / "layers", checkpoint, {"out"}, precision=precision)["first_wrong"] is None
    )


def test_inherited_error_is_not_blamed(tmp_path):
    found = judged(tmp_path, model_of("llama"), fault="no scale", layer=1)
    assert [step["name"] for step in found["steps"] if step["wrong"]] == ["layers.1.attention"]
    logits = found["steps"][-1]
    assert logits["added_error"] < 1e-5 and logits["total_error"] > 0.1


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_unusual_fault_is_located_and_gets_no_cause(tmp_path, precision):
    found = judged(tmp_path, model_of("llama"), fault="late head 4", precision=precision)
    assert (found["first_wrong"], found["cause"]) == ("layers.0.attention", None)
    assert (found["positions"], found["heads"]) == (list(range(5, 16)), [4])
    found = judged(tmp_path, model_of("llama"), fault="up last rows", precision=precision)
    assert (found["first_wrong"], found["cause"]) == ("layers.0.up", None)
    assert found["columns"] == [147, 148, 149]


@pytest.mark.parametrize("fault", ["base 25000", "slow angles", "sharper"])
@pytest.mark.parametrize("kinds", [{"out"}, {"logits"}], ids=["layers", "logits"])
def test_a_mild_unusual_fault_is_not_taken_for_int8(tmp_path, fault, kinds):
    found = judged(tmp_path, model_of("llama", 1), kinds, fault=fault, precision="int8")
    first = "logits" if "logits" in kinds else "layers.0.out"
    assert (found["doubtful"], found["cause"]) == (first, None) and found["add"]


def test_a_fault_in_most_positions_needs_less_error(tmp_path):
    found = judged(tmp_path, model_of("llama", 1), {"logits"}, fault="late head 4")
    assert (found["first_wrong"], found["positions"][0]) == ("logits", 5)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_a_port_may_scale_its_queries_and_not_its_scores(tmp_path, precision):
    checkpoint = model_of("granite")
    tensors = run_port(checkpoint, TOKENS, precision=precision, halves=True)
    for name in (name for name in tensors if name.endswith("q_rope")):
        tensors[name] = tensors[name] * checkpoint.config.score_scale
    assert diff(checkpoint, write_dump(tmp_path, TOKENS, tensors)).first_wrong is None
    tensors["layers.1.k_rope"] *= checkpoint.config.score_scale
    found = as_json(diff(checkpoint, write_dump(tmp_path, TOKENS, tensors)))
    assert found["first_wrong"] == "layers.1.k_rope"


def test_a_tensor_dumped_with_its_heads_first_is_named(tmp_path):
    tensors = run_port(model_of("llama"), TOKENS, halves=True)
    tensors["layers.0.q_rope"] = tensors["layers.0.q_rope"].reshape(16, 6, 16).swapaxes(0, 1)
    found = as_json(diff(model_of("llama"), write_dump(tmp_path, TOKENS, tensors)))
    assert (found["first_wrong"], found["cause"]) == ("layers.0.q_rope", "transposed_heads")


def test_a_q_proj_that_is_split_in_two_is_named(tmp_path):
    found = judged(tmp_path, model_of("qwen3_5"), fault="q_proj in two", halves=True)
    assert (found["first_wrong"], found["cause"]) == ("layers.1.q", "attention_gate")


def test_the_order_of_nibbles_is_suspected_only_in_q4_0(tmp_path):
    checkpoint = model_of("llama")
    assert judged(tmp_path, checkpoint, fault="wo nibbles")["cause"] is None
    wo = replace(checkpoint.layer(0, "wo"), packed=Packed("Q4_0", None))
    checkpoint = replace(checkpoint, tensors={**checkpoint.tensors, "layers.0.wo": wo})
    assert judged(tmp_path, checkpoint, fault="wo nibbles")["cause"] == "nibble_order"


def test_a_fault_that_starts_late_is_named_from_the_logits(tmp_path):
    gemma = model_of("gemma3")
    pattern = (gemma.config.layer_pattern[0]._replace(window=12), gemma.config.layer_pattern[1])
    checkpoint = replace(gemma, config=replace(gemma.config, layer_pattern=pattern))
    found = judged(tmp_path, checkpoint, {"logits"}, TOKENS * 2, fault="no window")
    assert (found["cause"], found["positions"][0]) == ("sliding_window", 12)


def test_a_partial_dump_says_what_to_add(tmp_path):
    checkpoint, kinds, asked = model_of("llama"), {"logits"}, []
    for _ in range(3):
        found = judged(tmp_path, checkpoint, kinds, fault="late head 4", layer=2)
        kinds |= {name.rpartition(".")[2] for name in found["add"]}
        asked.append((found["first_wrong"], len(found["add"])))
    # In the logits alone, this fault is no larger than int8's rounding.
    assert asked == [(None, 5), ("layers.2.out", 14), ("layers.2.attention", 0)]


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_real_weights_pass_and_their_faults_are_named(tmp_path, smollm2, precision):
    files = ModelFiles(smollm2)
    text = "<|im_start|>user\nName the 3 largest cities of France, and say in one line what "
    tokens = files.tokenizer.encode(text + "each is known for.<|im_end|>\n")
    for name, kinds in ("whole", None), ("layers", {"out"}):
        right = judged(tmp_path / name, files.checkpoint, kinds, tokens, precision=precision)
        assert right["first_wrong"] is None and (kinds or right["precision"] == precision)
        wrong = judged(
            tmp_path / name,
            files.checkpoint,
            kinds,
            tokens,
            precision=precision,
            fault="base 10000",
        )
        assert wrong["cause"] == "rope_base"
        assert kinds or wrong["first_wrong"] == "layers.0.q_rope"
