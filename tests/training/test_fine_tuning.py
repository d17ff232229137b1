import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import harness as library
from harness.plugins import installed
from support.chats import chat
from support.commands import harness

pytestmark = pytest.mark.usefixtures("workspace")


def tune(model, *flags, out="run", dataset="chats.jsonl", status=0):
    arguments = ["--init-from", model, "--dataset", dataset, "--out", out, "-j", 1]
    return harness("train", *arguments, *flags, status=status)


def weights(run):
    return Path(run, "latest", "model.safetensors").read_bytes()


@pytest.mark.parametrize("form", ["llama2c", "llama2c-int8", "hf", "gguf"])
def test_a_run_starts_from_the_model_and_keeps_its_shape_and_tokenizer(form, tiny_model):
    harness("convert", tiny_model, "model", "--format", form)
    tune("model", "--steps", 1, "--warmup", 1, "--ctx", 16, dataset="text.txt")  # at a rate of 0
    widened = installed().backend().name  # as training widens a quantised model
    with library.load("model", widened) as before, library.load("run") as after:
        ids = before.tokenizer.encode("<|im_start|>a line, naïve")
        assert after.tokenizer.encode("<|im_start|>a line, naïve") == ids
        assert after.config == before.config and after.config.seq_len == 40
        assert np.array_equal(after.logits(ids), before.logits(ids))


def test_a_model_learns_its_replies_and_when_to_stop_in_its_own_template(tiny_model):
    harness("convert", tiny_model, "model", "--format", "hf")
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )
    Path("model/tokenizer.bin").unlink()  # which would be loaded in place of the rest
    Path("model/chat_template.jinja").write_text(template)
    said = tune("model", "--lr", 0.01, "--steps", 200).stderr
    assert "harness run run --prompts" in said  # Its few replies make it a classifier.
    shutil.rmtree("model")
    assert Path("run/best/chat_template.jinja").read_text() == template
    for question, reply in [("a", "ok"), ("aaa", "ok go go")]:
        assert harness("chat", "run", "-t", 0, "-i", question).stdout.strip() == reply


def test_a_resume_is_bit_identical_and_needs_neither_the_model_nor_the_cache(tiny_model):
    harness("convert", tiny_model, "model.gguf")
    assert "for 50 steps" in tune("model.gguf", out="whole").stderr
    tune("model.gguf", "--pause-at", 7, out="parts")
    Path("model.gguf").unlink()
    shutil.rmtree("parts/data")
    assert weights("whole") != weights("parts")
    harness("train", "--resume", "parts")
    assert weights("whole") == weights("parts")
    tune("parts", "--steps", 1, out="again")  # a run is a model too


def test_conversations_longer_than_the_models_context_are_cut_or_left_out(tiny_model):
    chats = [chat("a", "ok " * 99), chat("a " * 99, "ok"), chat("a", "ok")]
    Path("long.jsonl").write_text("\n".join(json.dumps({"messages": c}) for c in chats))
    said = tune(tiny_model, "--steps", 2, dataset="long.jsonl").stderr
    assert "longer than --ctx 40: 1 cut short there, and 1 left out" in said
    assert "Sample at step 2" in said


def test_a_new_model_trains_on_conversations():
    shape = ["--dim", 32, "--layers", 1, "--heads", 2, "--ctx", 64, "--optimizer", "adamw"]
    flags = ["--dataset", "chats.jsonl", "--steps", 100, "--batch", 4, "--lr", 0.01]
    assert "Llama 2's" in harness("train", *shape, *flags, "--out", "run", "-j", 1).stderr
    assert harness("chat", "run", "-t", 0, "-i", "a").stdout.split()[0] == "ok"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dim", 64], "has --dim 32"),
        (["--multiple-of", 64], "width of 48"),
        (["--ctx", 41], "context of 40"),
        (["--tokenizer", "bpe:400"], "own vocabulary"),
        (["--documents", "line"], "Leave out --documents"),
        (["--val-dataset", "text.txt"], "cannot be mixed"),
        (["--precision", "bf16", "--backend", "pure_python"], "Use --precision float32"),
    ],
)
def test_a_conflicting_flag_is_refused(flags, message, tiny_model):
    assert message in tune(tiny_model, *flags, status=1).stderr
    assert not Path("run").exists()


def test_the_precision_reaches_the_backend_is_stored_and_may_change(tiny_model, monkeypatch):
    backend, seen = type(installed().training_backend()), []
    make = backend.trainer

    def trainer(self, checkpoint, options):
        seen.append(options.training_precision)
        return make(self, checkpoint, type(options)())

    monkeypatch.setattr(backend, "trainer", trainer)
    monkeypatch.setattr(backend, "training_precisions", lambda self: ("float32", "bf16"))
    tune(tiny_model, "--precision", "bf16", "--steps", 3, "--pause-at", 1)
    harness("train", "--resume", "run", "--pause-at", 2)
    harness("train", "--resume", "run", "--precision", "float32")
    assert seen == ["bf16", "bf16", "float32"]
    assert json.loads(Path("run/run.json").read_bytes())["settings"]["precision"] == "float32"
