"""A tuned classifier records its labels, keeps them, and is evaluated by them."""

import csv
import json
import random
import shutil
from pathlib import Path

import gguf
import pytest

import harness as library
from harness.errors import CheckpointError
from harness.formats.labels import GGUF_KEY, LABELS_FILE
from harness.training.classification import Prediction, classification_report
from harness.training.data.labels import LabelCounter
from harness.training.settings import DataSettings
from support.chats import chat
from support.commands import harness

LABELS = ("cat", "catalog", "dog")
ROWS = [(f"{label[-1]} {number}", label) for label in LABELS for number in range(6)]
TRAINED_AS = {"input_column": "Query", "output_column": "kind", "system": "Sort."}
FLAGS = ["--input-column", "Query", "--output-column", "kind", "--system", "Sort."]
QUICK = ["--steps", 2, "-j", 1]


def write_table(path, header, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def labels_of(path, **keywords):
    with library.load(path, threads=1, **keywords) as model:
        return model.labels


def evaluate(*arguments):
    return json.loads(harness("eval", *arguments, "--json", "-j", 1).stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds `base`, a barely trained model, and the classifiers `lora` and `full`."""
    folder = tmp_path_factory.mktemp("labels")
    rows = write_table(folder / "rows.csv", ["Query", "kind"], ROWS)
    text = folder / "text.txt"
    text.write_text("".join(f"{chr(code)} and {code}\n" for code in range(32, 127)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.training.metrics.find_spec", lambda name: None)  # plots are slow
        patch.setattr("harness.training.loop.SAMPLE_TOKENS", 1)
        shape = ["--dim", 32, "--layers", 1, "--heads", 2, "--ctx", 128, "--tokenizer", "bpe:360"]
        harness("train", "--dataset", text, *shape, *QUICK, "--out", folder / "base")
        tuning = ["train", "--init-from", folder / "base", "--dataset", rows, *FLAGS, *QUICK]
        assert "3 labels" in harness(*tuning, "--out", folder / "full").stderr
        harness(*tuning, "--lora", 2, "--out", folder / "lora")
    return folder


def record_of(conversations):
    counter = LabelCounter()
    for messages in conversations:
        counter.add(messages)
    return counter.record(DataSettings())


def replies(texts):
    return [chat(f"prompt {number}", text) for number, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("conversations", "count"),
    [
        (replies(f"intent_{n % 77}" for n in range(10_000)), 77),
        (replies(f"intent {n % 12}" for n in range(96)), 12),
        (replies([*["yes", "no"] * 50, "a rare label"]), 3),
        (replies(["yes", "no", "no "] * 4), 2),
        (replies(["Paris", "Rome", "Oslo"]), None),
        (replies(["yes"] * 50), None),
        (replies(f"fact {n}" for n in range(10)) * 20, None),
        (replies([*["None"] * 90, *(f"name {n}" for n in range(10))]), None),
        (replies(["One line.\nAnother.", "no"] * 20), None),
        (replies(["a long answer " * 10, "no"] * 20), None),
        (replies(["<think>Hm.</think>yes", "<think>Hm.</think>no"] * 20), None),
        (replies(str(n % 1001) for n in range(5005)), None),
    ],
)
def test_only_a_small_fixed_set_of_replies_is_labels(conversations, count):
    record = record_of(conversations)
    assert (record and len(record.labels)) == count


def test_a_system_prompt_that_every_conversation_has_is_recorded():
    system, chats = {"role": "system", "content": "Sort."}, replies([" no", " yes"] * 5)
    assert record_of([system, *it] for it in chats) == ((" no", " yes"), None, None, "Sort.")
    assert record_of([[system, *chats[0]], *chats]).system is None


@pytest.mark.parametrize("run", ["lora", "full"])
def test_labels_are_in_a_checkpoint_and_survive_conversion(folder, run, tmp_path):
    path = folder / run
    for name in ("hf", "model-q8_0.gguf", "back", "again.gguf"):
        path = library.convert(path, tmp_path / name).paths[0]
    stored = {"version": 1, "labels": list(LABELS), **TRAINED_AS}
    assert json.loads((tmp_path / "back" / LABELS_FILE).read_text()) == stored
    assert json.loads(gguf.GGUFReader(path).fields[GGUF_KEY].contents()) == stored
    assert labels_of(path) == labels_of(folder / run) == LABELS

    library.convert(folder / "base", tmp_path / "hf", force=True)
    assert labels_of(tmp_path / "hf") is None


def test_an_adapter_brings_its_labels_and_llama2c_says_that_it_loses_them(folder, tmp_path):
    assert labels_of(folder / "base") is None
    assert labels_of(folder / "base", adapter=folder / "lora") == LABELS
    assert "labels" in " ".join(library.convert(folder / "full", tmp_path / "model.bin").warnings)


@pytest.mark.lengthy
def test_other_programs_open_the_files(folder, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert load(library.convert(folder / "lora", tmp_path / "hf").paths[0]).config.hidden_size == 32
    assert peft.PeftModel.from_pretrained(load(folder / "base/latest"), folder / "lora/latest")
    file = library.convert(folder / "lora", tmp_path / "model-q8_0.gguf").paths[0]
    model = pytest.importorskip("llama_cpp").Llama(str(file), n_ctx=32, verbose=False)
    assert json.loads(model.metadata[GGUF_KEY])["labels"] == list(LABELS)


@pytest.mark.lengthy
@pytest.mark.parametrize("method", [[], ["--lora", 2]])
@pytest.mark.parametrize("run", ["lora", "full"])
def test_a_further_fine_tune_on_free_text_has_no_labels(folder, run, method, workspace):
    write_table("free.csv", ["prompt", "completion"], [(n, f"is {n}") for n in range(20)])
    tuning = ["--init-from", folder / run, "--dataset", "free.csv", *method, *QUICK]
    harness("train", *tuning, "--out", "further")
    assert labels_of("further") is None
    assert labels_of(library.convert("further", "further.gguf")) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "later llama-harness"),
        ({"labels": "cat"}, "damaged"),
        ({"labels": ["a", "a"]}, "damaged"),
        ({"labels": [["a"], "b"]}, "damaged"),
        ({"system": 3}, "damaged"),
    ],
)
def test_a_bad_record_is_refused(folder, tmp_path, change, message):
    file = shutil.copytree(folder / "full/latest", tmp_path / "model") / LABELS_FILE
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(CheckpointError, match=message):
        labels_of(file.parent)


def test_a_classifier_is_prompted_as_it_was_trained(folder, tmp_path):
    plain = shutil.copytree(folder / "full/latest", tmp_path / "plain")
    (plain / LABELS_FILE).unlink()
    rows, choices = folder / "rows.csv", ["--choices", ",".join(LABELS)]
    result = evaluate(folder / "full", rows)
    assert result["classification"]["examples"] == len(ROWS)
    assert result == evaluate(plain, rows, *FLAGS, *choices)
    without_system = evaluate(folder / "full", rows, "--system", "")
    assert result != without_system == evaluate(plain, rows, *FLAGS[:4], *choices)
    usual = write_table(tmp_path / "usual.csv", ["prompt", "completion"], ROWS)
    calibration = result["classification"]["calibration"]
    assert evaluate(folder / "full", usual)["classification"]["calibration"] == calibration

    with library.load(folder / "full", threads=1) as model:
        messages = [{"role": "system", "content": "Sort."}, {"role": "user", "content": "t 0"}]
        expected = model.choose(messages, LABELS).probabilities
        for row in ({"query": "t 0", "note": "x"}, {"Query": "t 0", "kind": "dog"}):
            [done] = model.stream_batch([row], choices=model.labels)
            assert done.probabilities == pytest.approx(expected, rel=1e-5)


def test_a_classifier_is_still_scored_on_text(folder):
    assert "classification" not in evaluate(folder / "lora", folder / "text.txt")
    refusal = harness("eval", folder / "lora", folder / "text.txt", "--choices", "a,b", status=1)
    assert "Leave out --choices" in refusal.stderr


def test_rows_that_cannot_be_right_count_as_misses(folder, tmp_path):
    rows = [*ROWS[:2], ("t 9", "bird"), ("long " * 200, "dog")]
    file = write_table(tmp_path / "rows.csv", ["query", "kind"], rows)
    printed = harness("eval", folder / "lora", file, "--against", folder / "base")
    assert 'count as misses: 1 ("bird")' in printed.stderr
    assert printed.stdout.count("of 4; macro F1") == 2 and "bird -> " in printed.stdout
    report = evaluate(folder / "lora", file)["classification"]
    assert report["labels"]["bird"] == {"precision": None, "recall": 0, "f1": 0, "support": 1}
    assert report["misses"][-1]["got"] is None and report["misses"][-1]["error"]
    assert sum(it["count"] for it in report["calibration"]["bins"]) == 3
    refusal = harness("eval", folder / "lora", file, "--choices", "a,b", status=1)
    assert "No reply" in refusal.stderr


@pytest.mark.lengthy
def test_the_figures_are_those_of_scikit_learn():
    metrics = pytest.importorskip("sklearn.metrics")
    from sklearn.calibration import calibration_curve

    rng, labels = random.Random(0), [f"label {n}" for n in range(77)]
    # One label is never expected, one never predicted, one is neither, and one reply is no label.
    expected = rng.choices([*labels[2:], "other"], k=2000)
    shares = [rng.choice([rng.random(), rng.randint(1, 10) / 10]) for _ in expected]
    shares = [it if it not in (0.3, 0.6, 0.7) else 0.5 for it in shares]  # NumPy's edges differ.
    got = [
        it if it in labels[3:] and rng.random() < share**2 else rng.choice([labels[1], *labels[3:]])
        for it, share in zip(expected, shares, strict=True)
    ]
    rows = [Prediction("", "", *it) for it in zip(expected, got, shares, strict=True)]
    report = classification_report(rows, labels)

    assert report["accuracy"] == pytest.approx(metrics.accuracy_score(expected, got))
    assert report["macro_f1"] == pytest.approx(metrics.f1_score(expected, got, average="macro"))
    names = [*labels, "other"]
    theirs = metrics.precision_recall_fscore_support(
        expected, got, labels=names, zero_division=float("nan")
    )
    for key, values in zip(("precision", "recall", "f1", "support"), theirs, strict=True):
        wanted = [None if value != value else value for value in values.tolist()]
        assert [report["labels"][name][key] for name in names] == pytest.approx(wanted)

    matrix = metrics.confusion_matrix(expected, got, labels=names)
    confusions = {(it["expected"], it["got"]): it["count"] for it in report["confusions"]}
    cells = zip(*matrix.nonzero(), strict=True)
    assert confusions == {(names[i], names[j]): matrix[i, j] for i, j in cells if i != j}
    assert [*confusions.values()] == sorted(confusions.values(), reverse=True)

    right = [a == b for a, b in zip(expected, got, strict=True)]
    accuracies, means = calibration_curve(right, shares, n_bins=10)
    bins = report["calibration"]["bins"]
    assert [it["accuracy"] for it in bins] == pytest.approx(accuracies.tolist())
    assert [it["probability"] for it in bins] == pytest.approx(means.tolist())
    counts = [sum(n / 10 < it <= (n + 1) / 10 for it in shares) for n in range(10)]
    assert [it["count"] for it in bins] == counts
    error = abs(accuracies - means) @ counts / len(rows)
    assert report["calibration"]["expected_error"] == pytest.approx(error)
