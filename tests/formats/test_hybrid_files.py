"""What only the files of hybrid models have: fused tensors, towers, draft heads and more settings.

test_families.py holds each family's logits to transformers and llama.cpp.
"""

import shutil
import subprocess
import tracemalloc
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from threadpoolctl import threadpool_limits

import harness as library
from harness.adapters import Adapters
from harness.checkpoint import FileRows
from harness.conversion import calibration
from harness.conversion.quantize import quantise
from harness.formats import read_checkpoint
from harness.formats.gguf_writer import write_gguf
from harness.formats.huggingface import parse_config, write_model
from harness.formats.peft import read_updates, write_adapter
from harness.formats.seeded import seeded_checkpoint
from harness.ports.fixtures import labelled_vocabulary
from harness.sources.model_files import ModelFiles
from support.commands import harness
from support.families import (
    FAMILIES,
    HYBRID,
    SHAPE,
    TOKENS,
    llama_cpp_logits,
    logits_of,
    make,
    ours,
    randomise,
    reloaded,
)
from support.vocabularies import write_tokenizer

pytestmark = [pytest.mark.needs_c, pytest.mark.filterwarnings("ignore::UserWarning")]

VOCABULARY = {"vocab_size": 320, "vocab_size_per_layer_input": 320}  # It can hold all the bytes.


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with threadpool_limits(1):  # On tiny matrices, BLAS's threads only wait for each other.
        yield


def config_of(family, **settings):
    return parse_config({"model_type": family} | SHAPE | FAMILIES[family] | settings)


def rewrite(source, path, settings=(), edit=lambda tensors: None):
    """Copy a float32 GGUF file with the gguf library, changing its settings and tensors."""
    reader = gguf.GGUFReader(source)
    family = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, family)
    fields = {k: it.contents() for k, it in reader.fields.items() if k.startswith(family)}
    for key, value in (fields | {f"{family}.{k}": v for k, v in dict(settings).items()}).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = {it.name: it.data for it in reader.tensors}
    edit(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoehybrid", {"layer_types": ["attention", "mamba"] * 2}),
        ("granitemoehybrid", {"layer_types": None}),  # transformers' default is all Mamba.
        ("granitemoehybrid", {"num_local_experts": 4}),
        ("granitemoehybrid", {"position_embedding_type": "nope"}),
        ("granitemoe", {"attention_bias": True}),
        ("lfm2", {"conv_bias": True}),
        ("lfm2", {"layer_types": ["sliding_attention"] * 4}),
        ("lfm2", {"full_attn_idxs": 2}),
        ("lfm2_moe", {"conv_bias": True}),
        ("lfm2_moe", {"norm_topk_prob": "false"}),
        ("lfm3", {"conv_bias": True}),
        ("lfm3", {"layer_types": ["linear_attention"] * 4}),
        ("lfm3", {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}),
        ("gemma4_text", {"enable_moe_block": True}),
        ("gemma4_text", {"attention_k_eq_v": True}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"num_kv_shared_layers": 3}),
        ("gemma4_text", {"vocab_size_per_layer_input": 32}),
        ("gemma4_text", {"per_layer_config": {"2": {"num_key_value_heads": 1}}}),
        ("gemma4_text", {"num_hidden_layers": 10**12}),
        ("qwen3_5_text", {"attention_bias": True}),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 4}),
        ("qwen3_5_text", {"linear_num_key_heads": "2"}),
    ],
)
def test_a_setting_in_config_json_that_is_not_implemented_is_named(family, settings):
    with pytest.raises(library.CheckpointError, match=next(iter(settings))):
        config_of(family, **settings)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granite", {"attention.head_count_kv": [2, 0, 2, 2]}),
        ("granitemoe", {"expert_shared_feed_forward_length": 64}),
        ("lfm2", {"attention.sliding_window": 4}),
        ("lfm2", {"attention.head_count_kv": [0, 2, 0, 1]}),
        ("lfm2_moe", {"expert_gating_func": 1}),
        ("gemma4_text", {"expert_count": 8}),
        ("gemma4_text", {"rope.dimension_count": 4}),
        ("qwen3_5_text", {"ssm.state_size": None}),
    ],
)
def test_a_setting_in_gguf_that_is_not_implemented_is_named(family, settings):
    write_gguf(Path("a.gguf"), seeded_checkpoint(config_of(family)))
    with pytest.raises(library.CheckpointError, match=next(iter(settings))):
        read_checkpoint(rewrite("a.gguf", "b.gguf", settings))


def test_a_small_file_cannot_ask_for_a_huge_recurrent_state():
    def config(n_layers, n_heads, key_dim, value_dim):
        sizes = {"linear_key_head_dim": key_dim, "linear_value_head_dim": value_dim}
        layers = {"num_hidden_layers": n_layers, "layer_types": None}
        return config_of("qwen3_5_text", linear_num_value_heads=n_heads, **sizes, **layers)

    assert config(64, 64, 128, 128).state_bytes > 200e6
    for shape in (8, 128, 1024, 1024), (100, 1024, 1024, 1), (1000, 1024, 1, 1):
        with pytest.raises(library.CheckpointError, match="recurrent state"):
            config(*shape)


@pytest.mark.parametrize("family", ["lfm3", "gemma4_text"])
def test_the_default_rope_ignores_a_partial_rotary_factor_as_in_transformers(family):
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    by_type = {"full_attention": rope, "sliding_attention": rope | {"rope_theta": 10.0}}
    model = make("m", family, rope_parameters=by_type)
    np.testing.assert_allclose(ours("m"), logits_of(model), atol=1e-4)


def fuse_and_add_a_draft_head(tensors):
    fused = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for name, parts in fused.items():
        rows = [tensors.pop(f"blk.1.{part}.weight") for part in parts]
        tensors[f"blk.1.{name}.weight"] = np.concatenate(rows)
    rows = [tensors.pop(f"blk.3.attn_{part}.weight") for part in "qkv"]
    tensors["blk.3.attn_qkv.weight"] = np.concatenate(rows)
    tensors["blk.4.nextn.enorm.weight"] = np.ones(32, np.float32)


def add_unused_keys(tensors):
    tensors["blk.3.attn_k.weight"] = tensors["blk.0.attn_k.weight"]


@pytest.mark.parametrize(
    ("family", "settings", "edit"),
    [
        ("granite", {"attention.head_count_kv": [2] * 4, "ssm.state_size": 256}, len),
        ("gemma4_text", {}, add_unused_keys),
        (
            "qwen3_5_text",
            {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": None},
            fuse_and_add_a_draft_head,
        ),
    ],
)
def test_other_spellings_of_a_gguf_file_mean_the_same(family, settings, edit):
    write_gguf(Path("a.gguf"), seeded_checkpoint(config_of(family)))
    np.testing.assert_array_equal(ours(rewrite("a.gguf", "b.gguf", settings, edit)), ours("a.gguf"))


VISION = {"hidden_size": 16, "intermediate_size": 16}
TOWERS = {
    "gemma4": VISION | {"num_hidden_layers": 1, "head_dim": 8, "position_embedding_size": 4},
    "qwen3_5": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
}


@pytest.mark.parametrize("family", TOWERS)
def test_the_text_model_in_a_multimodal_folder_and_an_adapter_for_it(family):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    text = SHAPE | HYBRID[f"{family}_text"] | {"pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=TOWERS[family], tie_word_embeddings=True
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    randomise(model, 4)
    model.save_pretrained("m")
    if family == "qwen3_5":  # Published folders also have a draft head.
        tensors = load_file("m/model.safetensors") | {"mtp.norm.weight": np.ones(32, np.float32)}
        save_file(tensors, "m/model.safetensors")
    np.testing.assert_allclose(ours("m"), logits_of(model), atol=1e-4)

    targets = r".*language_model.*\.[qo]_proj"
    lora = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    (adapted := peft.get_peft_model(model, lora)).save_pretrained("lora")
    np.testing.assert_allclose(ours("m", adapter="lora"), logits_of(adapted), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "can_stay_apart"),
    [
        ("granitemoehybrid", {"target_modules": "all-linear"}, True),
        ("lfm2", {"target_modules": "all-linear"}, True),
        ("lfm3", {"target_modules": "all-linear"}, True),
        ("qwen3_5_text", {"target_modules": "all-linear"}, True),
        ("qwen3_5_text", {"target_modules": ["q_proj"], "modules_to_save": ["conv1d"]}, False),
        ("gemma4_text", {"target_modules": ["q_proj", "k_proj", "down_proj"]}, True),
        ("gemma4_text", {"target_modules": "all-linear"}, False),
        ("gemma4_text", {"target_modules": ["embed_tokens_per_layer"]}, False),
    ],
)
def test_an_adapter_gives_the_logits_of_peft(family, settings, can_stay_apart):
    torch, peft = map(pytest.importorskip, ("torch", "peft"))
    write_tokenizer(Path("tokenizer.bin"), 320)
    model = peft.get_peft_model(make("m", family, **VOCABULARY), peft.LoraConfig(r=4, **settings))
    for weight in (it for it in model.parameters() if it.requires_grad):
        weight.data += torch.randn_like(weight) / 20
    model.save_pretrained("lora", save_embedding_layers=False)
    expected = logits_of(model)
    harness("convert", "m", "m.gguf")
    for base in ("m", "m.gguf"):
        np.testing.assert_allclose(ours(base, adapter="lora"), expected, atol=1e-4)
    with library.load("m", "c_ref") as base:
        if can_stay_apart:
            logits = base.with_adapter("lora").logits(TOKENS)
            np.testing.assert_allclose(logits, expected, atol=1e-4)
        else:
            with pytest.raises(library.UsageError, match="cannot share"):
                base.with_adapter("lora")


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
        {"target_modules": ["q_proj", "conv.conv"], "r": 32},
    ],
    ids=["stacked experts", "convolution taps"],
)
def test_an_adapter_that_cannot_be_merged_is_refused_whole(settings):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(make("m", "lfm2_moe"), peft.LoraConfig(**settings)).save_pretrained("lora")
    with pytest.raises(library.CheckpointError, match="merge_and_unload"):
        ours("m", adapter="lora")


def test_our_adapter_for_granite_4_means_the_same_to_peft_and_reads_back():
    peft, base = pytest.importorskip("peft"), make("m", "granitemoehybrid")
    config, adapters = read_checkpoint(Path("m")).config, Adapters(3, 5)
    draw, specs = np.random.default_rng(0), adapters.tensor_specs(config).items()
    values = {name: draw.normal(0, 0.1, it.shape).astype(np.float32) for name, it in specs}
    Path("lora").mkdir()
    write_adapter(Path("lora"), config, "m", adapters, values)
    expected = logits_of(peft.PeftModel.from_pretrained(base, "lora"))
    np.testing.assert_allclose(ours("lora"), expected, atol=1e-4)
    updates = read_updates(Path("lora"), config)
    for name, written in values.items():
        matrix, _, part = name.rpartition(".lora_")
        np.testing.assert_array_equal(getattr(updates[matrix], part).float32(), written)
        assert updates[matrix].scale == pytest.approx(5 / 3)


@pytest.mark.lengthy
@pytest.mark.parametrize("flags", [["--lora", 2], []], ids=["lora", "full"])
def test_granite_4_trains_resumes_and_is_saved_as_granite_4(flags):
    peft, base = pytest.importorskip("peft"), make("m", "granitemoehybrid", **VOCABULARY)
    before = logits_of(base)
    write_tokenizer(Path("tokenizer.bin"), 320)
    Path("text.txt").write_text(topics["specialnames"], "utf-8")
    schedule = ["--ctx", 16, "--steps", 4, "--pause-at", 2, "--lr", 0.01, "-j", 1, *flags]
    harness("train", "--init-from", "m", "--dataset", "text.txt", "--out", "run", *schedule)
    harness("train", "--resume", "run", "-j", 1)
    saved = ModelFiles("run").paths[-1]
    trained = peft.PeftModel.from_pretrained(base, saved) if flags else reloaded(saved)
    assert trained.config.model_type == "granitemoehybrid"
    np.testing.assert_allclose(ours("run"), logits_of(trained), atol=1e-4)
    assert np.abs(logits_of(trained) - before).max() > 0.01


@pytest.mark.parametrize("family", ["granitemoehybrid", *HYBRID])
def test_a_folder_of_bfloat16_is_written_as_transformers_wrote_it(family):
    model = make("m", family).to(pytest.importorskip("torch").bfloat16)
    model.save_pretrained("half")
    harness("convert", "half", "again", "--format", "hf-bf16")
    again, state = reloaded("again"), model.state_dict()
    assert type(again) is type(model)
    for name, weight in again.state_dict().items():
        assert weight.equal(state[name].to(weight.dtype)), name


def with_tokenizer(family, kind):
    """Write m.gguf, a model of random weights with a vocabulary, to be quantised to ``kind``."""
    width = 256 if "k" in kind.lower() else 64  # The K types need rows of 256.
    checkpoint = seeded_checkpoint(config_of(family, **VOCABULARY, hidden_size=width))
    write_gguf(Path("m.gguf"), checkpoint, "stored", labelled_vocabulary(320, {}))


def assert_runs_as_stored(path):
    """Each tensor has the file's type and gguf's values, and both C backends run the model."""
    checkpoint, stored = read_checkpoint(path), gguf.GGUFReader(path).tensors
    sizes = {}
    for name, tensor in checkpoint.tensors.items():
        kind = tensor.packed.type if tensor.packed else tensor.dtype
        kind = {"int8": "Q8_0", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}.get(
            kind, kind
        )
        sizes[kind] = sizes.get(kind, 0) + np.prod(tensor.shape)
        if "experts." in name:  # C reads these straight from the file.
            assert isinstance((tensor.packed or tensor).read_rows, FileRows)
    for tensor in (it for it in stored if it.name != "rope_freqs.weight"):
        sizes[tensor.tensor_type.name] -= tensor.n_elements
    assert not any(sizes.values())

    widened = {it.name: gguf.dequantize(it.data, it.tensor_type) for it in stored}
    expected = ours(rewrite(path, "wide.gguf", edit=lambda tensors: tensors.update(widened)))
    np.testing.assert_allclose(ours(path), expected, atol=1e-4)
    with library.load(path) as model:
        assert model.backend == "quant_int8"
        assert typical_error(model.logits(TOKENS), expected) < 0.08
    return expected


def typical_error(logits, expected):
    """The median over the positions, since rounding may change a close choice of experts."""
    return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", ["q8_0", "q4_0", "q4_k_m"])
@pytest.mark.parametrize("family", ["granitemoehybrid", *HYBRID])
def test_our_quantised_files_keep_their_types_and_run_in_llama_cpp(family, kind, monkeypatch):
    monkeypatch.setattr(calibration, "CALIBRATION_TOKENS", 1024)
    monkeypatch.setattr(calibration, "HELD_OUT_TOKENS", 64)
    with_tokenizer(family, kind)
    Path("text.txt").write_text(topics["specialnames"], "utf-8")
    path = Path(f"m-{kind}.gguf")
    harness("convert", "m.gguf", path, *(["--calibration", "text.txt"] if "4" in kind else []))
    checkpoint = read_checkpoint(path)
    for name, spec in checkpoint.config.tensor_specs().items():
        tensor = checkpoint.tensors[name]
        assert bool(tensor.packed or tensor.dtype == "int8") == spec.is_quantisable, name
    expected = assert_runs_as_stored(path)
    assert typical_error(llama_cpp_logits(path)[0], expected) < 0.08


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
@pytest.mark.parametrize("family", ["granitemoehybrid", *HYBRID])
def test_files_of_llama_quantize_keep_their_types(family, kind):
    if not shutil.which("llama-quantize"):
        pytest.skip("llama-quantize is not on the PATH")
    with_tokenizer(family, kind)
    command = ["llama-quantize", "m.gguf", "q.gguf", kind, "1"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if "unknown model architecture" in done.stderr:
        pytest.skip("this llama.cpp is older than the family")
    assert done.returncode == 0, done.stderr
    assert_runs_as_stored(Path("q.gguf"))


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_text"])
def test_q8_0_blocks_are_split_and_joined_without_rounding_again(family):
    write_gguf(Path("a.gguf"), seeded_checkpoint(config_of(family)), "q8_0")
    write_gguf(Path("b.gguf"), read_checkpoint(Path("a.gguf")), "q8_0")
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()


@pytest.mark.lengthy
def test_the_table_of_per_layer_embeddings_is_never_held_whole():
    config = replace(config_of("gemma4_text"), vocab_size=1 << 14, ple_dim=128)  # 42 MB of float32
    checkpoint = seeded_checkpoint(config)
    Path("folder").mkdir()
    tracemalloc.start()
    write_model(Path("folder"), checkpoint, None)
    rounded = quantise(read_checkpoint(Path("folder")), "q4_0", [TOKENS], lambda *_: None)
    held, _ = tracemalloc.get_traced_memory()
    write_gguf(Path("a.gguf"), rounded, "q4_0")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 3 << 20  # The table is 6 MB in 4 bits.
    assert peak < 30 << 20
    assert read_checkpoint(Path("a.gguf")).tensors["ple_embedding"].packed.type == "Q4_0"
