"""LoRA, with PEFT as the judge."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import harness as library
from harness.adapters import Adapters
from harness.checkpoint import Checkpoint, Tensor
from harness.contracts import Options
from harness.formats import read_checkpoint
from harness.formats.seeded import seeded_checkpoint
from harness.plugins import installed, open_trainer
from harness.sources.adapters import with_adapter
from harness.sources.resolve import demo_folder
from harness.training.optimizers import AdamW
from support.checkpoints import write_hf
from support.commands import harness
from support.oracle import PeftAutograd
from support.scripted import TINY

pytestmark = pytest.mark.usefixtures("workspace")

GROUPED = replace(TINY, n_heads=4, n_kv_heads=2, head_dim=8, n_layers=2, hidden_dim=64)
TOKENS = np.random.default_rng(0).integers(TINY.vocab_size, size=(20, 2, 12))
ADAPTERS = Adapters(3, 6)


@pytest.fixture
def base(tiny_model):
    write_hf("base", seeded_checkpoint(GROUPED))
    shutil.copy(tiny_model.with_name("tokenizer.bin"), "base")
    return "base"


def tune(base, *flags, out="run", status=0):
    data = ["--dataset", "chats.jsonl", "--lr", 0.02, "--out", out, "-j", 1]
    return harness("train", "--init-from", base, "--lora", 4, *data, *flags, status=status)


def ours(model, **more):
    with library.load(model, **more) as loaded:
        return loaded.logits(TOKENS[0, 0])


def theirs(model):
    return model(pytest.importorskip("torch").tensor(TOKENS[0, :1])).logits[0].detach().numpy()


def pretrained(folder):
    return pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(folder)


def peft_adapter(base, **settings):
    peft = pytest.importorskip("peft")
    pytest.importorskip("torch").manual_seed(0)
    config = peft.LoraConfig(**{"init_lora_weights": False} | settings)
    (model := peft.get_peft_model(pretrained(base), config)).save_pretrained("adapter")
    return model.eval()


def randomised(trainer):
    views = trainer.named(trainer.parameters)
    for view in views.values():
        view[:] = np.random.default_rng(view.size).normal(0, 0.1, view.shape)
    return views


@pytest.mark.parametrize("name", [pytest.param("c_ref", marks=pytest.mark.needs_c), "numba"])
def test_twenty_steps_of_adamw_are_those_of_peft(name):
    checkpoint = seeded_checkpoint(GROUPED)
    with open_trainer(installed().backend(name), checkpoint, Options(adapters=ADAPTERS)) as trainer:
        views, optimizer = randomised(trainer), AdamW(trainer, 1.0, 0.1)
        oracle = PeftAutograd(checkpoint, ADAPTERS, views)
        trained = [it for it in oracle.model.parameters() if it.requires_grad]
        adamw = oracle.torch.optim.AdamW(trained, 0.01, (0.9, 0.95), weight_decay=0.1)
        for batch in TOKENS:
            loss = trainer.backward(batch[:, :-1], batch[:, 1:])
            assert loss == pytest.approx(oracle.backward(batch[:, :-1], batch[:, 1:]), abs=1e-4)
            optimizer.step(0.01, loss)
            oracle.torch.nn.utils.clip_grad_norm_(trained, 1.0)
            adamw.step()
            adamw.zero_grad()
        for key, expected in oracle.named(lambda it: it).items():
            np.testing.assert_allclose(views[key], expected, atol=1e-4, err_msg=key)


@pytest.mark.needs_c
@pytest.mark.parametrize("precision", ["float32", "bf16"])
@pytest.mark.parametrize("form", ["hf-bf16", "hf-f16", "gguf-q8_0", "gguf-q4_0"])
def test_a_frozen_base_is_computed_as_it_is_stored(form, precision, base):
    backend = installed().backend("c_ref")
    if precision not in backend.training_precisions():
        pytest.skip("this CPU has no bf16")
    calibration = "text.txt" if "q4" in form else None
    library.convert(base, "narrow", format=form, calibration=calibration)
    stored = read_checkpoint(Path("narrow"))
    widened = {name: Tensor.from_array(name, it.float32()) for name, it in stored.tensors.items()}
    options = Options(adapters=ADAPTERS, training_precision=precision)
    with open_trainer(backend, stored, options) as trainer:
        oracle = PeftAutograd(Checkpoint(stored.config, widened), ADAPTERS, randomised(trainer))
        for side in (trainer, oracle):
            side.backward(TOKENS[0, :, :-1], TOKENS[0, :, 1:])
        expected, limit = oracle.named(lambda it: it.grad.clone()), 1e-4

        def worst_error(gradients):
            norm = np.linalg.norm
            return max(norm(gradients[key] - it) / norm(it) for key, it in expected.items())

        if precision == "bf16":  # of the size of PyTorch's own rounding
            oracle.model.zero_grad()
            with oracle.torch.autocast("cpu"):
                oracle.backward(TOKENS[0, :, :-1], TOKENS[0, :, 1:])
            limit = 2 * worst_error(oracle.named(lambda it: it.grad))
        assert worst_error(trainer.named(trainer.gradients)) < limit


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "r": 4},
        {
            "target_modules": ["q_proj", "k_proj", "down_proj"],
            "rank_pattern": {"k_proj": 2},
            "alpha_pattern": {r"layers\.1\..*q_proj": 20},
        },
    ],
)
def test_an_adapter_of_peft_gives_its_logits_also_when_merged(settings, base):
    expected = theirs(peft_adapter(base, **settings))
    assert np.abs(ours(base) - expected).max() > 0.01
    harness("convert", base, "merged", "--adapter", "adapter")
    for logits in (ours(base, adapter="adapter"), ours("adapter"), theirs(pretrained("merged"))):
        np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_peft_loads_a_run(base):
    tune(base, "--steps", 10)
    model = pytest.importorskip("peft").AutoPeftModelForCausalLM.from_pretrained("run/best")
    assert np.abs(ours(base) - ours("run")).max() > 0.1
    np.testing.assert_allclose(ours("run"), theirs(model), atol=1e-4)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_an_option_that_we_lack_is_named(settings, base):
    peft_adapter(base, **settings)
    assert next(iter(settings)) in harness("run", base, "--adapter", "adapter", status=1).stderr


def test_another_base_is_refused_and_the_same_one_in_another_format_is_not(base, tiny_model):
    tune(base, "--steps", 2)
    shutil.copytree(base, "other")
    write_hf("other", seeded_checkpoint(GROUPED, seed=1))
    for other in ("other", tiny_model):
        assert "another base" in harness("run", other, "--adapter", "run", status=1).stderr
    library.convert(base, "same-q8_0.gguf")
    harness("run", "same-q8_0.gguf", "--adapter", "run", "--max-tokens", 2)


def test_a_resume_is_bit_identical_even_if_the_base_has_moved(base):
    tune(base, "--epochs", 1, out="whole")
    tune(base, "--epochs", 1, "--pause-at", 5, out="parts")
    Path(base).rename("moved")
    harness("train", "--resume", "parts", status=1)
    harness("train", "--resume", "parts", "--init-from", "moved")
    whole, parts = (Path(it, "latest/adapter_model.safetensors") for it in ("whole", "parts"))
    assert whole.read_bytes() == parts.read_bytes()
    assert not list(Path("whole").rglob("model.safetensors"))


def test_after_a_resume_every_checkpoint_knows_where_the_base_has_moved(base):
    tune(base, "--steps", 4)
    before = ours("run/best")
    Path(base).rename("moved")
    harness("train", "--resume", "run", "--init-from", "moved")  # it has no steps left
    np.testing.assert_array_equal(ours("run/best"), before)
    assert stated_base("run/best") == "./moved"


def stated_base(adapter):
    return json.loads(Path(adapter, "adapter_config.json").read_text())["base_model_name_or_path"]


@pytest.mark.parametrize("first", [[], ["--lora", 2]])
def test_an_adapter_on_another_runs_checkpoint_outlives_that_run(base, first):
    flags = "--dataset", "chats.jsonl", "--steps", 6, "--pause-at", 2, "--lr", 0.02
    harness("train", "--init-from", base, *first, *flags, "--out", "first")
    tune("first", "--steps", 4, out="whole")
    tune("first", "--steps", 4, "--pause-at", 2, out="parts")
    expected = ours("whole")
    harness("train", "--resume", "first")
    np.testing.assert_array_equal(ours("whole"), expected)
    shutil.rmtree("first")
    harness("train", "--resume", "parts")
    np.testing.assert_array_equal(ours("parts"), expected)


@pytest.mark.parametrize(("moved", "run"), [("project", "there/run"), ("project/run", "there")])
def test_a_run_moves_with_its_project_or_without_it(base, moved, run):
    Path("project").mkdir()
    for name in (base, "chats.jsonl"):
        Path(name).rename(Path("project", name))
    flags = "--dataset", "project/chats.jsonl", "--lora", 2, "--steps", 4, "--pause-at", 2
    harness("train", "--init-from", "project/base", *flags, "--out", "project/run")
    for shared in Path("project/run/latest").iterdir():
        assert Path.cwd().name.encode() not in shared.read_bytes()
    before = ours("project/run")
    Path(moved).rename("there")
    np.testing.assert_array_equal(ours(run), before)
    harness("train", "--resume", run)
    assert stated_base(f"{run}/latest") == ("./base" if moved == "project" else "./project/base")
    shutil.copytree(f"{run}/latest", copy := Path(run).with_name("adapter"))
    np.testing.assert_array_equal(ours(copy), ours(run))


@pytest.mark.lengthy
def test_the_gain_is_shown_beside_the_base(base):
    said = tune(base, "--steps", 150).stderr
    first = json.loads(Path("run/metrics.jsonl").read_text().partition("\n")[0])
    assert first.keys() >= {"step", "loss", "lr", "gradient_norm", "tokens_per_s", "start_val_loss"}
    assert f"before training: {first['start_val_loss']:.4f}" in said and "harness eval run" in said
    flags = ["run", "chats.jsonl", "--generate", "--against", base]
    result = json.loads(harness("eval", *flags, "--json").stdout)
    assert result["bits_per_byte"] < result["against"]["bits_per_byte"] - 1
    assert result["matches"] + len(result["misses"]) == 60
    assert result["against"]["misses"][0]["expected"] == "ok"
    assert "exact match of base: 0 of 60" in harness("eval", *flags).stdout


def test_an_adapter_with_a_tokenizer_keeps_the_stop_tokens_of_its_base():
    peft_adapter(demo_folder())
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(demo_folder() / name, "adapter")
    assert library.load("demo", adapter="adapter").tokenizer.stop_ids == {1, 2}


def test_an_adapter_of_peft_that_names_another_model_on_the_hub_is_refused(base):
    peft_adapter(base)
    path = Path("adapter/adapter_config.json")
    named = {"base_model_name_or_path": "HuggingFaceTB/SmolLM2-135M"}
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    with_adapter(read_checkpoint(Path(base)), "mirror/SmolLM2-135M", path.parent)
    with pytest.raises(library.CheckpointError, match="another base"):
        with_adapter(read_checkpoint(Path(base)), "smollm2-135m", path.parent)


def test_a_shared_adapter_does_not_spell_out_the_users_home(base, monkeypatch):
    (home := Path("alice").absolute()).mkdir()
    monkeypatch.setattr(Path, "home", lambda: home)
    tune(Path(base).rename(home / "secret"), "--steps", 1)
    assert stated_base("run/latest") == "./secret"
    ours("run")


UNMERGED = [
    {"r": 4, "target_modules": "all-linear"},
    {"r": 3, "lora_alpha": 9, "target_modules": ["q_proj", "v_proj", "up_proj"]},
    {"r": 20, "use_rslora": True, "target_modules": "all-linear", "rank_pattern": {"k_proj": 2}},
    {"r": 2, "target_modules": ["down_proj"], "layers_to_transform": [1]},
]


@pytest.fixture
def unmerged(base):
    """The logits that PEFT gives with each of several adapters, by its folder."""
    expected = {}
    for number, settings in enumerate(UNMERGED):
        logits = theirs(peft_adapter(base, **settings))
        expected[Path("adapter").rename(f"adapter{number}")] = logits
    return expected


@pytest.mark.needs_c
@pytest.mark.parametrize(("name", "tolerance"), [("c_ref", 1e-5), ("quant_int8", 0.05)])
def test_an_unmerged_adapter_gives_pefts_logits_whatever_its_batch(base, unmerged, name, tolerance):
    with library.load(base, backend=name) as model:
        models, tokens = [*map(model.with_adapter, unmerged), model], TOKENS[0, 0]
        alone = [it.logits(tokens) for it in models]
        for logits, expected in zip(
            alone, [*unmerged.values(), theirs(pretrained(base))], strict=True
        ):
            assert np.linalg.norm(logits - expected) < tolerance * np.linalg.norm(expected)
        assert np.linalg.norm(alone[0] - alone[-1]) > 0.2 * np.linalg.norm(alone[-1])
        draw = np.random.default_rng(0)
        for size in (2, 3, 5, 9, 17):
            chosen = draw.integers(len(models), size=size)
            sequences = [models[at].sequence() for at in chosen]
            for start, stop in [(0, 7), (7, 8), (8, 10)]:
                rows = model.step([(it, tokens[start:stop]) for it in sequences])
                np.testing.assert_array_equal(rows, [alone[at][stop - 1] for at in chosen])
                sequences = [it.fork() for it in sequences]


@pytest.mark.needs_c
def test_the_prefix_cache_keeps_adapters_apart(base, unmerged):
    prompt, settings = TOKENS[0, 0].tolist(), {"max_tokens": 20, "temperature": 0}
    with library.load(base) as model:
        for folder in [None, *unmerged]:
            adapted = model.with_adapter(folder) if folder else model
            list(first := adapted.generate(prompt, **settings))
            list(second := adapted.generate(prompt, **settings))
            assert (first.cached_tokens, second.cached_tokens) == (0, len(prompt) - 1)
            with library.load(base, adapter=folder) as merged:
                assert first.text == second.text == "".join(merged.generate(prompt, **settings))


@pytest.mark.needs_c
def test_an_adapter_that_cannot_share_weights_is_refused(base):
    peft_adapter(base, target_modules=["q_proj"], modules_to_save=["lm_head"])
    with library.load(base) as model, pytest.raises(library.UsageError, match="cannot share"):
        model.with_adapter("adapter")
