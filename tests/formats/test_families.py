"""Each family, as a tiny model of random weights that transformers itself made and saved."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import harness as library
from harness.checkpoint import Checkpoint, Tensor
from harness.conformance.tolerances import first_wrong_row
from harness.contracts import Options
from harness.formats import read_checkpoint
from harness.formats.gguf_writer import write_gguf
from harness.formats.seeded import seeded_checkpoint
from harness.plugins import installed, open_engine, open_trainer
from support.checkpoints import hf_arrays
from support.commands import harness
from support.families import (
    FAMILIES,
    FULL,
    LINEAR,
    LLAMA_LIKE,
    SHAPE,
    TOKENS,
    llama_cpp_logits,
    logits_of,
    make,
    ours,
    reloaded,
)
from support.scripted import TINY

BACKENDS = [name for name, it in installed().backends.items() if not it.unavailable()]


@pytest.fixture(scope="module", params=FAMILIES)
def made(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = make(folder, request.param)
    return folder, model, logits_of(model)


@pytest.mark.parametrize("name", BACKENDS)
def test_logits_are_those_of_transformers_in_chunks(made, name):
    folder, _, expected = made
    backend, checkpoint = installed().backend(name), read_checkpoint(folder)
    if name == "numba" and not checkpoint.config.features <= backend.features:
        pytest.skip("numba declines this family")
    with open_engine(backend, checkpoint, Options()) as engine:
        cache, parts = engine.new_cache(), np.split(np.array(TOKENS), [7, 8, 9])
        logits = np.concatenate([engine.forward([(cache, part, "all")]) for part in parts])
    assert first_wrong_row(expected, logits, backend.precision) is None


@pytest.mark.parametrize("name", [it for it in BACKENDS if installed().backend(it).trains])
@pytest.mark.parametrize("made", LLAMA_LIKE, indirect=True)
def test_gradients_are_those_of_transformers(made, name):
    folder, model, _ = made
    ids = pytest.importorskip("torch").tensor([TOKENS[:9]])
    model.zero_grad()
    model(ids, labels=ids).loss.backward()
    with open_trainer(installed().backend(name), read_checkpoint(folder), Options()) as trainer:
        trainer.backward([TOKENS[:8]], [TOKENS[1:9]])
        named = {n: Tensor.from_array(n, it) for n, it in trainer.named(trainer.gradients).items()}
        gradients = hf_arrays(Checkpoint(trainer.config, named))
    for n in range(trainer.config.n_layers):  # Granite 4 has other names, and fuses two.
        mlp, shared = f"model.layers.{n}.mlp.", f"model.layers.{n}.shared_mlp."
        gate, up, down = (gradients[f"{mlp}{it}_proj.weight"] for it in ("gate", "up", "down"))
        gradients[shared + "input_linear.weight"] = np.concatenate([gate, up])
        gradients[shared + "output_linear.weight"] = down
    for key, weight in model.named_parameters():
        np.testing.assert_allclose(gradients[key], weight.grad, atol=2e-5, rtol=1e-3, err_msg=key)


def through_gguf(model):
    """How many of TOKENS its GGUF file holds: llama.cpp has no window for Mistral."""
    return 5 if model.config.model_type == "mistral" else len(TOKENS)


@pytest.mark.needs_c
def test_it_survives_gguf_and_a_folder_of_ours(made, tmp_path):
    folder, model, expected = made
    harness("convert", folder, tmp_path / "a.gguf")
    harness("convert", tmp_path / "a.gguf", tmp_path / "again")
    theirs, count = reloaded(tmp_path / "again"), through_gguf(model)
    in_gguf = {"granitemoehybrid": "granite"}.get(model.config.model_type, model.config.model_type)
    assert theirs.config.model_type == in_gguf
    np.testing.assert_allclose(logits_of(theirs), expected, atol=1e-4)
    for name in ("a.gguf", "again"):
        np.testing.assert_allclose(ours(tmp_path / name, count), expected[:count], atol=1e-4)


def assert_right_in_llama_cpp(path, expected, context):
    """At every position of the context that llama.cpp takes the file to have."""
    logits, found = llama_cpp_logits(path)
    assert found == context
    limit = 5e-3 if read_checkpoint(path).config.gelu else 1e-4  # Its GELU is a table of float16.
    np.testing.assert_allclose(logits[:context], expected[:context], atol=limit)


def test_our_gguf_matches_in_llama_cpp(made, tmp_path):
    folder, model, expected = made
    said = harness("convert", folder, tmp_path / "a.gguf").stderr
    is_cut = model.config.model_type == "mistral"
    assert ("context is cut from 64 tokens to the sliding window of 5" in said) == is_cut
    assert_right_in_llama_cpp(tmp_path / "a.gguf", expected, 5 if is_cut else 64)


WINDOWED = {"use_sliding_window": True, "sliding_window": 3}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("family", "settings", "outcome"),
    [
        ("qwen2", WINDOWED | {"max_window_layers": 1}, 3),
        ("smollm3", WINDOWED, 3),
        ("mistral", {"sliding_window": 100}, 64),
        ("granite", {"rope_scaling": LLAMA3}, 64),
        ("gemma3_text", {"sliding_window_pattern": 3, "rope_local_base_freq": 50}, 64),
        ("qwen3", {"rope_scaling": LLAMA3}, "RoPE scaling"),
        ("qwen2", {"head_dim": 12}, "head size"),
        ("smollm3", {"no_rope_layer_interval": 2}, "rope_pattern"),
        ("gemma3_text", {"query_pre_attn_scalar": 40}, "attention.scale"),
        ("gemma3_text", {"num_hidden_layers": 62}, "attention.scale"),  # It assumes the 27B's.
        ("granitemoe", {"rope_scaling": LLAMA3}, 64),
        ("lfm2", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, 64),
        ("lfm2", {"head_dim": 16}, "head size"),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor"),
        ("lfm2_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("lfm2_moe", {"use_expert_bias": False}, "use_expert_bias"),
        ("lfm3", {"use_sandwich_norm": False}, 64),
        ("lfm3", {"use_attention_gate": False}, "use_attention_gate"),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "final_logit_softcapping": None}, 64),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("qwen3_5_text", {"layer_types": [LINEAR, FULL, FULL, LINEAR]}, 64),
        ("qwen3_5_text", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, 64),
        ("qwen3_5_text", {"linear_value_head_dim": 8}, "linear_value_head_dim"),
    ],
)
def test_a_gguf_file_is_right_in_llama_cpp_or_is_not_written(tmp_path, family, settings, outcome):
    """The outcome is the file's context, or the setting that is refused."""
    model, path = make(tmp_path / "m", family, **settings), tmp_path / "a.gguf"
    if isinstance(outcome, str):
        assert outcome in harness("convert", tmp_path / "m", path, status=1).stderr
        assert not path.exists()
    else:
        harness("convert", tmp_path / "m", path)
        assert_right_in_llama_cpp(path, logits_of(model), outcome)


@pytest.mark.needs_c
def test_quantised_rows_keep_their_order(made, tmp_path):
    folder, model, expected = made
    harness("convert", folder, tmp_path / "a-q8_0.gguf")
    harness("convert", tmp_path / "a-q8_0.gguf", tmp_path / "b-q8_0.gguf")
    logits = ours(tmp_path / "b-q8_0.gguf", through_gguf(model))
    assert first_wrong_row(expected[: len(logits)], logits, "int8") is None


CONVERT_WITHOUT_VOCABULARY = """
import runpy, sys
from conversion import get_model_class
get_model_class(sys.argv.pop()).set_vocab = lambda self: self._set_vocab_none()
runpy.run_path("convert_hf_to_gguf.py", run_name="__main__")
"""


@pytest.mark.slow
def test_a_file_from_the_converter_of_llama_cpp_matches_here(made, tmp_path):
    folder, model, expected = made
    if not (source := os.environ.get("HARNESS_LLAMA_CPP_SOURCE")):
        pytest.skip("set HARNESS_LLAMA_CPP_SOURCE to a checkout of llama.cpp")
    folder = shutil.copytree(folder, tmp_path / "m")
    if model.config.model_type == "granitemoehybrid":  # It knows only the published spelling.
        text = (folder / "config.json").read_text()
        (folder / "config.json").write_text(text.replace(FULL, "attention"))
    vocabulary = {"model": {"vocab": dict.fromkeys(map(str, range(64)))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # which it counts
    arguments = [
        folder,
        "--outfile",
        tmp_path / "a.gguf",
        "--outtype",
        "f32",
    ]
    if model.config.model_type == "qwen3_5_text":
        arguments.append("--no-mtp")
    command = [sys.executable, "-c", CONVERT_WITHOUT_VOCABULARY, *arguments, type(model).__name__]
    gguf_py = {"PYTHONPATH": str(Path(source, "gguf-py"))}  # The installed gguf may be older.
    subprocess.run(command, cwd=source, check=True, env=os.environ | gguf_py)
    rows = slice(5 if model.config.model_type == "mistral" else None)
    np.testing.assert_allclose(ours(tmp_path / "a.gguf")[rows], expected[rows], atol=1e-4)


@pytest.mark.needs_c
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", WINDOWED | {"max_window_layers": 1}),
        ("qwen3", {"sliding_window": 3, "max_window_layers": 0}),
        ("mistral", {"sliding_window": None}),
        ("smollm3", WINDOWED | {"no_rope_layer_interval": 2}),
        (
            "gemma3_text",
            {"query_pre_attn_scalar": 40, "rope_local_base_freq": 50, "sliding_window_pattern": 3},
        ),
        ("granitemoehybrid", {"shared_intermediate_size": 48}),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [2], "block_ff_dim": 100}),
        ("lfm2", {"tie_embedding": False, "block_ffn_dim_multiplier": 1.7, "norm_eps": 0.01}),
        ("lfm2_moe", {"routed_scaling_factor": 2.0, "norm_topk_prob": False}),
        ("lfm2_moe", {"use_expert_bias": False, "num_dense_layers": 0}),
        ("lfm3", {"layer_types": None, "num_hidden_layers": 5, "use_attention_gate": False}),
        ("gemma4_text", {"num_kv_shared_layers": 1, "use_bidirectional_attention": "vision"}),
        ("gemma4_text", {"rope_parameters": None}),
        ("qwen3_5_text", {"full_attention_interval": 2, "linear_value_head_dim": 8}),
    ],
)
def test_a_config_of_transformers_4_means_the_same(tmp_path, family, settings):
    expected = logits_of(model := make(tmp_path / "m", family, **settings))
    old = {"model_type": family, "architectures": [type(model).__name__]}
    Path(tmp_path, "m/config.json").write_text(
        json.dumps(old | SHAPE | FAMILIES[family] | settings)
    )
    write_gguf(tmp_path / "a.gguf", read_checkpoint(tmp_path / "m"))  # with every setting kept
    harness("convert", tmp_path / "m", tmp_path / "again")
    theirs = reloaded(tmp_path / "again")
    assert type(theirs) is type(model)
    for logits in (ours(tmp_path / "m"), ours(tmp_path / "a.gguf"), logits_of(theirs)):
        np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_logit_softcapping": 50.0},
        {"final_logit_softcapping": 30.0},
        {"use_bidirectional_attention": True},
        {"attention_bias": True},
        {"layer_types": ["linear_attention"] * 4},
        {"sliding_window": "5"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, settings):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma3_text"} | SHAPE | settings)
    )
    with pytest.raises(library.CheckpointError, match=next(iter(settings))):
        library.load(tmp_path)


@pytest.mark.parametrize("name", [it for it in BACKENDS if it != "pure_python"])
def test_a_long_context_costs_only_what_is_used(name, monkeypatch):
    config = replace(TINY, seq_len=1 << 20)
    monkeypatch.setattr("harness.contracts.FIRST_POSITIONS", 3)
    with open_engine(installed().backend(name), seeded_checkpoint(config), Options()) as engine:
        sizes, allocate = [], engine.allocate
        monkeypatch.setattr(engine, "allocate", lambda n: sizes.append(n) or allocate(n))
        cache = engine.new_cache()
        stepwise = np.concatenate([engine.forward([(cache, [it], "all")]) for it in TOKENS])
        assert sizes == [3, 12, 48]
        assert np.allclose(
            stepwise, engine.forward([(engine.new_cache(), TOKENS, "all")]), atol=1e-5
        )
