"""Adapters that PEFT saved, held to PEFT's logits, and the check of an adapter's base."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import harness as library
from harness.checkpoint import Config
from harness.formats import read_checkpoint
from harness.formats.seeded import seeded_checkpoint
from harness.rope import Llama3Scaling
from harness.sources.model_files import ModelFiles
from harness.sources.resolve import demo_folder
from support.checkpoints import write_hf
from support.commands import harness
from support.hub import loopback_hub

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": None}
CONFIG = Config(32, 64, 2, 4, 2, 64, 32)
TOKENS = [1, 60, 7, 33, 2, 9]
STORED = Path(__file__).with_name("adapters_0_2")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_base(family="qwen3", tied=True):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    settings = SHAPE | {"tie_word_embeddings": tied, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")


def pretrained(folder="base"):
    return pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(folder)


def save_adapter(folder="adapter", rows=None, **settings):
    """Every parameter that PEFT would train is moved."""
    torch, peft = map(pytest.importorskip, ("torch", "peft"))
    model = pretrained()
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj"]} | settings))
    for weight in (it for it in model.parameters() if it.requires_grad):
        weight.data += torch.randn_like(weight) / 10
    model.save_pretrained(folder)
    return model.eval()


def theirs(model):
    return model(pytest.importorskip("torch").tensor([TOKENS])).logits[0].detach().numpy()


def ours(model, **options):
    with library.load(model, threads=1, **options) as loaded:
        return loaded.logits(TOKENS)


def edit(path, **settings):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | settings))


def plain_adapter(stated_base, folder="adapter"):
    """One for CONFIG, which needs no PEFT to write."""
    Path(folder).mkdir()
    key = "base_model.model.model.layers.0.mlp.up_proj.lora_{}.weight"
    ones = {key.format("A"): np.ones((1, 32), "f4"), key.format("B"): np.ones((64, 1), "f4")}
    save_file(ones, f"{folder}/adapter_model.safetensors")
    settings = {"peft_type": "LORA", "lora_alpha": 1, "base_model_name_or_path": stated_base}
    Path(folder, "adapter_config.json").write_text(json.dumps(settings))


def is_merged(files, seed=0):
    before = seeded_checkpoint(CONFIG, seed=seed).layer(0, "up").float32()
    return np.array_equal(files.checkpoint.layer(0, "up").float32(), before + 1)


TIE = {"ensure_weight_tying": True}


@pytest.mark.parametrize(
    ("family", "tied", "settings"),
    [
        ("llama", False, {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", True, {"target_modules": ["q_proj", "lm_head"]}),
        ("gemma3_text", True, {"target_modules": ["embed_tokens"]}),
        ("llama", True, {"target_modules": ["embed_tokens"], **TIE}),
        ("llama", False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", True, {"modules_to_save": ["lm_head"]}),
        ("llama", True, {"modules_to_save": ["embed_tokens"]}),
        ("llama", True, {"modules_to_save": ["embed_tokens"], **TIE}),
        ("gemma3_text", True, {"modules_to_save": ["norm", "k_proj", "mlp"]}),
        ("qwen2", True, {"bias": "all"}),
        ("llama", True, {"rows": 70}),
        ("llama", True, {"rows": 70, "target_modules": ["lm_head"]}),
        ("llama", True, {"rows": 70, "modules_to_save": ["lm_head"]}),
        ("llama", False, {"rows": 70, "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
    ids=str,
)
def test_embeddings_and_saved_modules_give_the_logits_of_peft(family, tied, settings):
    save_base(family, tied)
    expected = theirs(save_adapter(**settings))
    assert np.abs(ours("base") - expected[:, :64]).max() > 0.01
    library.convert("adapter", "merged")
    for logits in (ours("base", adapter="adapter"), theirs(pretrained("merged"))):
        np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"rows": 70}, {"modules_to_save": ["lm_head"], **TIE}])
def test_an_adapter_that_keeps_the_embedding_tied_adds_no_classifier(settings):
    save_base()
    save_adapter(**settings)
    assert ModelFiles("adapter").config.tied


def test_a_models_folder_that_holds_an_adapter_means_both_as_in_transformers():
    save_base()
    before = theirs(pretrained())
    save_adapter("base")
    expected = theirs(pretrained())
    assert np.abs(before - expected).max() > 0.01
    Path("base").rename("moved")
    for logits in (ours("moved"), ours("moved", adapter="moved")):
        np.testing.assert_allclose(logits, expected, atol=1e-4)
    np.testing.assert_allclose(ours("moved/config.json"), before, atol=1e-4)
    assert "holds an adapter" in harness("bench", "moved", status=1).stderr


def test_several_adapters_add_up_as_in_peft():
    save_base()
    save_adapter("first", target_modules=["q_proj", "lm_head"])
    save_adapter("second", target_modules=["q_proj", "up_proj", "lm_head"], r=2)
    model = pytest.importorskip("peft").PeftModel.from_pretrained(pretrained(), "first")
    model.load_adapter("second", "second")
    model.base_model.set_adapter(["default", "second"])
    np.testing.assert_allclose(ours("base", adapter=["first", "second"]), theirs(model), atol=1e-4)
    harness("convert", "base", "both", "--adapter", "first", "--adapter", "second")
    np.testing.assert_allclose(ours("both"), theirs(model), atol=1e-4)
    with pytest.raises(library.UsageError, match="given twice"):
        ours("base", adapter=["first", "./first"])
    save_adapter("third", modules_to_save=["lm_head"])
    with pytest.raises(library.CheckpointError, match="lm_head, which an earlier adapter"):
        ours("base", adapter=["first", "third"])


@pytest.mark.parametrize(
    ("stated", "given", "fits"),
    [
        ("acme/X-Base", "acme/X", False),
        ("acme/X-Instruct", "acme/X", False),
        ("acme/X", "acme/X-Instruct", False),
        ("acme/X-Instruct-bnb-4bit", "acme/X", False),
        ("acme/X-1.5B", "acme/X-1", False),
        ("/cache/models--acme--X-Base/snapshots/0123/", "acme/X", False),
        ("acme/X-Instruct", "./X", False),
        ("Qwen/Qwen3-0.6B", "./qwen3-0.6b-base", False),
        ("acme/X-4B-Instruct-2507", "./X-4B-Thinking-2507", False),
        ("acme/X-Coder-1B", "./X-1B", False),
        ("/gone/X-it", "acme/X", False),
        ("unsloth/x-bnb-4bit", "acme/X", True),
        ("unsloth/X-unsloth-bnb-4bit", "acme/X", True),
        ("acme/Meta-X", "mirror/X-hf", True),
        ("acme/X", "mirror/acme_X-GGUF", True),
        ("acme/X-Instruct", "./mine", True),
        (None, "acme/X", True),
    ],
)
def test_the_base_that_peft_names_must_be_this_one_or_a_mirror(stated, given, fits):
    write_hf(given if given.startswith(".") else f"models/{given}", seeded_checkpoint(CONFIG))
    plain_adapter(stated)
    if fits:
        assert is_merged(ModelFiles(given, adapter="adapter"))
    else:
        with pytest.raises(library.CheckpointError, match="another base"):
            ModelFiles(given, adapter="adapter")


def test_a_named_base_that_is_on_disk_is_compared_by_its_weights():
    plain_adapter(str(write_hf("original", seeded_checkpoint(CONFIG))))
    assert is_merged(ModelFiles(shutil.copytree("original", "copy"), adapter="adapter"))
    library.convert("original", "copy-q8_0.gguf")
    ModelFiles("copy-q8_0.gguf", adapter="adapter")
    edit("copy/config.json", rms_norm_eps=0.5)
    with pytest.raises(library.CheckpointError, match="rms_norm_eps"):
        ModelFiles("copy", adapter="adapter")
    with pytest.raises(library.CheckpointError, match="another base"):
        ModelFiles(write_hf("other", seeded_checkpoint(CONFIG, seed=1)), adapter="adapter")


def test_a_config_beside_an_adapter_describes_its_base():
    plain_adapter(str(write_hf("base", seeded_checkpoint(CONFIG))))
    shutil.copy("base/config.json", "adapter")
    assert is_merged(ModelFiles("adapter"))
    edit("base/config.json", rope_theta=5e5)
    with pytest.raises(library.CheckpointError, match="rope_theta"):
        ModelFiles("adapter")


def test_an_adapter_on_the_hub_is_fetched_with_the_revision_of_its_base(monkeypatch, tmp_path):
    plain_adapter("acme/X")
    edit("adapter/adapter_config.json", revision="v1")
    with loopback_hub(monkeypatch, tmp_path / "home") as hub:
        hub.add_folder("acme/X", write_hf("old", seeded_checkpoint(CONFIG, seed=1)))
        hub.revisions["v1"] = "1" * 40, dict(hub.files)
        hub.add_folder("acme/X", write_hf("new", seeded_checkpoint(CONFIG)))
        hub.add_folder("me/lora", Path("adapter"))
        assert is_merged(ModelFiles("me/lora"), seed=1)
        with pytest.raises(library.CheckpointError, match="another base: acme/X@v1"):
            ModelFiles("acme/X", adapter="hf.co/me/lora")
    assert is_merged(ModelFiles("acme/X@v1", adapter="me/lora"), seed=1)


def tune(base, *flags, out="run"):
    Path("text.txt").write_text("Once upon a time there was a cat. " * 40)
    harness("train", "--init-from", base, "--dataset", "text.txt", "--out", out, "-j", 1, *flags)


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("lora"))
        scaled = replace(read_checkpoint(demo_folder()).config, rope_scaling=LLAMA3)
        write_hf("base", seeded_checkpoint(scaled))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(demo_folder() / name, "base")
        tune("base", "--lora", 2, "--ctx", 16, "--steps", 2, "--pause-at", 1)
    return folder


LLAMA3 = Llama3Scaling(8.0, 1.0, 4.0, 16)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "change",
    [
        {"rope_theta": 5e5},
        {"rope_scaling": None},
        {"rms_norm_eps": 1e-3},
        {"sliding_window": 4, "model_type": "mistral", "architectures": None},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_base_whose_settings_changed_is_refused_with_the_setting(lora_run, change):
    edit(shutil.copytree(lora_run / "base", Path("base")) / "config.json", **change)
    shutil.copytree(lora_run / "run", "run", symlinks=True)
    for words in (
        ["run", "base", "--adapter", "run"],
        ["train", "--resume", "run", "--init-from", "base"],
    ):
        assert next(iter(change)) in harness(*words, status=1).stderr


@pytest.mark.lengthy
def test_a_base_in_another_format_or_with_a_longer_context_is_the_same(lora_run):
    edit(
        shutil.copytree(lora_run / "base", Path("base")) / "config.json",
        max_position_embeddings=999,
    )
    library.convert("base", "base.gguf")
    for base in ("base", "base.gguf"):
        np.testing.assert_allclose(
            ours(base, adapter=lora_run / "run"), ours(lora_run / "run"), atol=1e-4
        )


@pytest.mark.parametrize(
    "words",
    ["run demo --prompt a --prompt b", "run --draft a --draft b", "check --command a --command b"],
)
def test_a_repeated_name_or_text_is_not_dropped(words):
    assert f"{words.split()[-2]} takes one value" in harness(*words.split(), status=2).stderr


def store_classifier(folder, dtype=np.float32):
    tensors = load_file(f"{folder}/model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].astype(dtype)
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("flag", "stored"), [(True, "float32"), (True, "float16"), (False, "float32")]
)
def test_a_stored_copy_of_the_embedding_is_tied_as_in_transformers(flag, stored):
    store_classifier(write_hf("base", seeded_checkpoint(CONFIG), stored, tie_word_embeddings=flag))
    count = pretrained().num_parameters()
    assert read_checkpoint(Path("base")).config.n_parameters == count
    assert (count == CONFIG.n_parameters) == flag
    library.convert("base", "base.gguf")
    assert read_checkpoint(Path("base.gguf")).config.tied == flag


@pytest.mark.parametrize("run", ["lora", "full", "unsaved"])
@pytest.mark.lengthy
def test_a_run_from_when_such_a_base_was_untied_opens_and_resumes(run):
    """Version 0.2.0 wrote these, and ``expected.json`` has the losses with which it went on."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    assert read_checkpoint(Path("base")).config.tied
    expected = json.loads(Path("expected.json").read_text())[run]
    if "logits" in expected:
        np.testing.assert_allclose(ours(run)[-1, :8], expected["logits"], atol=1e-4)
    harness("train", "--resume", run, "-j", 1)
    last = json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["loss"]) == (4, pytest.approx(expected["loss"], abs=1e-4))
