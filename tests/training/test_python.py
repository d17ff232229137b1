"""harness.train, evaluate and convert."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import harness as library
from support.commands import harness

pytestmark = pytest.mark.usefixtures("workspace")


def weights(run):
    return next(Path(run, "latest").glob("*model.safetensors")).read_bytes()


def test_rows_in_memory_on_another_thread_train_as_their_file_does(tiny_model):
    flags = ["--init-from", tiny_model, "--lora", 2, "--steps", 6, "--out", "cli"]
    harness("train", "--dataset", "chats.jsonl", *flags)
    rows, seen = list(map(json.loads, Path("chats.jsonl").read_text().splitlines())), []
    settings = {"init_from": tiny_model, "lora": 2, "steps": 6, "pause_at": 4, "out": "run"}
    with ThreadPoolExecutor() as pool:
        paused = pool.submit(library.train, iter(rows), on_step=seen.append, **settings).result()
    assert [it.step for it in seen] == [1, 2, 3, 4] and (paused.step, paused.total_steps) == (4, 6)
    Path("run").rename("moved")
    result = library.train(resume="moved")
    assert weights(result) == weights("cli")
    reports = library.evaluate(result, rows), library.evaluate("cli", "chats.jsonl")
    for miss in (miss for report in reports for miss in report["classification"]["misses"]):
        del miss["place"]  # It names the file, if there is one.
    assert reports[0] == reports[1]
    library.convert(result, "tuned.gguf")
    loss = library.evaluate("tuned.gguf", rows)["loss"]
    assert loss == pytest.approx(library.evaluate(result, rows)["loss"], abs=1e-5)


def test_an_exception_in_on_step_saves_first():
    def stop(measurement):
        if measurement.step == 3:
            raise InterruptedError

    texts = [f"line {n}" for n in range(99)]
    with pytest.raises(InterruptedError):
        library.train(texts, dim=16, layers=1, heads=1, ctx=8, steps=9, out="run", on_step=stop)
    assert json.loads(Path("run/run.json").read_bytes())["progress"]["saved_step"] == 3


@pytest.mark.parametrize(
    ("dataset", "settings", "message"),
    [
        ("text.txt", {"rank": 4}, "no setting 'rank'"),
        ("text.txt", {"steps": 0}, "steps cannot be 0"),
        ("text.txt", {"lora": 4}, "--init-from"),
        (["missing.txt"], {}, "missing.txt"),
        ({"text": ["a"]}, {}, "not a dict"),
        ([], {}, "empty"),
    ],
)
def test_a_mistake_is_named(dataset, settings, message):
    with pytest.raises(library.UsageError, match=message):
        library.train(dataset, out="run", **settings)
    assert not Path("run").exists()


def test_muon_resumes_to_the_same_bits_on_any_threads():
    small = {"dim": 32, "layers": 1, "heads": 2, "ctx": 8, "steps": 6, "optimizer": "muon"}
    library.train("text.txt", out="whole", threads=2, **small)
    library.train("text.txt", out="parts", threads=1, pause_at=3, **small)
    assert weights(library.train(resume="parts")) == weights("whole")


def test_evaluating_takes_another_template(tiny_model):
    counts = [
        library.evaluate(tiny_model, "chats.jsonl", template=it, generate=True)["tokens"]
        for it in ("chatml", "llama2")
    ]
    assert counts[0] < counts[1]  # Llama 2's puts spaces around a reply
