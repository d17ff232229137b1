"""``harness run --prompts --out``: the written table, and going on after an interruption."""

import csv
import datetime
import decimal
import json
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

import harness as library
from harness.data.writers import TableRow, write_table
from harness.formats.labels import LabelRecord
from harness.formats.seeded import seeded_checkpoint
from support.checkpoints import write_llama2c
from support.commands import HARNESS, harness

JOURNAL = Path("out.csv.unfinished")
TEXTS = ["a", "b c", "c", "d", "e a", "f"]
SHORT = ["-s", 1, "--max-tokens", 3]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv("in.csv", [["id", "text"], *enumerate(TEXTS)])


@pytest.fixture(scope="module")
def model(tiny_model):
    with library.load(tiny_model) as loaded:
        yield loaded


@pytest.fixture
def run(tiny_model):
    def run(*flags, rows="in.csv", out="out.csv", model=tiny_model, **keywords):
        return harness("run", model, "--prompts", rows, "--out", out, *flags, **keywords)

    return run


def write_csv(name, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def read_csv(name):
    with Path(name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def read_lines(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def interrupt(model, after=3, **settings):
    def stop(done, total):
        if done == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        library.answer_file(model, "in.csv", "out.csv", on_progress=stop, slide=False, **settings)


def test_the_columns_are_kept_as_they_were_and_the_answer_follows(run, model):
    rows = [["", "Text", "Answer", "note", "note"], ["007", "a", "x", 'b "c"\nd', "1.50"]]
    write_csv("in.csv", rows)
    run(*SHORT, "--input-column", "text", "-m", "generate", out="out.jsonl")
    run(*SHORT, "--input-column", "text", "-m", "generate")
    answer = model.generate_batch(["a"], seed=1, max_tokens=3)[0].text
    assert read_csv("out.csv") == [[*rows[0], "answer_2"], [*rows[1], answer]]
    names = ["", "Text", "Answer", "note", "note_2", "answer_2"]
    assert [[*it.items()] for it in read_lines("out.jsonl")] == [
        [*zip(names, [*rows[1], answer], strict=True)]
    ]
    assert sorted(it.name for it in Path().iterdir()) == ["in.csv", "out.csv", "out.jsonl"]


def test_choices_give_the_likeliest_with_its_probability(run, model, tiny_model):
    write_csv("in.csv", [["text", "category"], *([it, "x"] for it in TEXTS)])
    Path("choices.txt").write_bytes("\ufeffa\r\n b \r\n\r\n".encode())
    run("--choices", "choices.txt", "-m", "generate")
    results = [model.choose(it, ["a", "b"]) for it in TEXTS]
    expected = [(it.choice, pytest.approx(it.probabilities[it.choice], 1e-4)) for it in results]
    header, *rows = read_csv("out.csv")
    assert header == ["text", "category", "answer", "probability"]
    assert [(row[2], float(row[3])) for row in rows] == expected
    printed = harness("run", tiny_model, "--prompts", "in.csv", "--choices=a,b", "-m", "generate")
    lines = map(json.loads, printed.stdout.splitlines())
    assert [(it["text"], it["probability"]) for it in lines] == expected


@pytest.mark.parametrize("header", [["Query", "intent"], ["Query"], ["text", "category"]])
def test_a_classifier_needs_no_flags(run, model, tiny_model, header):
    library.convert(tiny_model, "tuned", format="hf")
    LabelRecord(("a", "b"), "query", "intent", "s").write(Path("tuned"))
    write_csv("in.csv", [header, ["c", "b"][: len(header)]])
    assert "2 labels" in run(model="tuned").stderr
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "c"}]
    with library.load("tuned") as tuned:
        expected = tuned.choose(messages, ["a", "b"])
    answer, probability = read_csv("out.csv")[1][-2:]
    assert (answer, float(probability)) == (
        expected.choice,
        pytest.approx(expected.probabilities[answer], 1e-4),
    )
    run("--no-choices", "--force", *SHORT, model="tuned")
    assert read_csv("out.csv")[0] == [*header, "answer"]


def test_a_row_that_fails_keeps_its_cells_and_its_place(run):
    Path("in.csv").write_text("id,text\n1,a,b\n2,c\n")
    assert "1 of 2 rows failed" in run(*SHORT, status=1).stderr
    header, bad, good = read_csv("out.csv")
    assert (header[-1], bad[:3], good[:2], good[3]) == ("error", ["1", "a,b", ""], ["2", "c"], "")
    assert bad[3].startswith("Line 2: It has more cells")


def test_a_row_with_no_text_gets_no_label(model):
    write_csv("in.csv", [["id", "text"], [1, "a"], [2, ""]])
    assert library.answer_file(model, "in.csv", "out.csv", choices=["a", "b"]) == (2, 1)
    assert read_csv("out.csv")[2] == ["2", "", "", "", 'Line 3: Its "text" is empty.']


def test_a_column_that_is_taken_as_a_setting_is_pointed_out(model):
    write_csv("in.csv", [["city", "temperature"], ["a", 21.5]])
    notes = []
    library.answer_file(
        model, "in.csv", "out.csv", input_column="city", max_tokens=1, on_note=notes.append
    )
    assert 'The field "temperature" is taken as a setting. If it is data, rename it.' in notes


def test_nothing_is_written_if_every_row_fails(run):
    Path("in.csv").write_text("text,category\na,b\n")
    assert "--input-column text" in run(status=1).stderr
    assert [it.name for it in Path().iterdir()] == ["in.csv"]


def test_text_stays_text_in_a_spreadsheet():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "- item"]
    plain = ["-5", "+1.5e3", "-", "a=b", "Привет"]
    rows = [TableRow(["=name"], [it], {"answer": it}) for it in formulas + plain]
    source = library.data.readers.DataFile(Path("in.csv"))
    write_table(Path("out.csv"), lambda: rows, ["answer"], source, print)
    expected = [f"'{it}" for it in formulas] + plain
    assert read_csv("out.csv") == [["'=name", "answer"], *([it, it] for it in expected)]
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")


@pytest.mark.lengthy
def test_parquet_keeps_its_types(run, monkeypatch):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr("harness.data.writers.GROUP_ROWS", 2)
    table = pa.table(
        {
            "Prompt": ["a", "b", "c"],
            "when": pa.array([1, None, 3], pa.timestamp("ns")),
            "day": [datetime.date(2020, 1, 2)] * 3,
            "price": [decimal.Decimal("1.50")] * 3,
            "small": pa.array([1, 2, 3], pa.int8()),
            "nested": [{"a": None, "b": b"\xff"}] * 3,
        }
    )
    pq.write_table(table, "in.parquet")
    for out in ("out.parquet", "out.jsonl", "out.csv"):
        run(*SHORT, rows="in.parquet", out=out)
    written, lines = pq.read_table("out.parquet"), read_lines("out.jsonl")
    assert written.drop(["answer"]).equals(pq.read_table("in.parquet"))
    assert written["answer"].to_pylist() == [it["answer"] for it in lines]
    assert [lines[0][it] for it in ("day", "price")] == ["2020-01-02", "1.50"]
    assert lines[0]["nested"] == {"a": None, "b": "/w=="}
    assert read_csv("out.csv")[1][2:5] == ["2020-01-02", "1.50", "1"]


@pytest.mark.lengthy
def test_json_fields_that_vary_between_rows_are_all_kept(run, monkeypatch):
    pq = pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr("harness.data.writers.GROUP_ROWS", 1)
    rows = [
        {"prompt": "a", "n": 1, "mixed": 1, "big": 2**60 + 1, "empty": {}},
        {"prompt": "b", "n": 1.5, "mixed": "x", "big": 0.5, "tags": ["y"]},
    ]
    Path("in.json").write_text(json.dumps(rows))
    run(*SHORT, rows="in.json", out="out.jsonl")
    lines = read_lines("out.jsonl")
    assert [row | {"answer": it["answer"]} for row, it in zip(rows, lines, strict=True)] == lines
    run(*SHORT, rows="in.json", out="out.parquet")
    assert pq.read_table("out.parquet").drop(["answer", "prompt"]).to_pydict() == {
        "n": [1, 1.5],
        "mixed": ["1", "x"],
        "big": [str(2**60 + 1), "0.5"],
        "empty": ["{}", None],
        "tags": [None, ["y"]],
    }


@pytest.mark.parametrize("cut", [0, 1, 9], ids=["whole", "no line end", "torn"])
def test_an_interrupted_job_goes_on_with_its_own_seed(run, model, cut):
    interrupt(model, max_tokens=3)
    header, *finished = read_lines(JOURNAL)
    assert (len(finished), Path("out.csv").exists()) == (3, False)
    JOURNAL.write_bytes(JOURNAL.read_bytes()[: -cut or None])
    said = run("--max-tokens", 3, "--batch-size", 2).stderr
    assert f"after the {2 if cut else 3} finished rows" in said
    run("--max-tokens", 3, "-s", header["seed"], out="whole.csv")
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert not JOURNAL.exists()


def test_finished_rows_are_not_computed_again(run, model):
    interrupt(model, seed=1, max_tokens=3)
    header, first, *rest = read_lines(JOURNAL)
    first["added"]["answer"] = "kept"
    JOURNAL.write_text("".join(f"{json.dumps(it)}\n" for it in (header, first, *rest)))
    run(*SHORT, rows="-", stdin=Path("in.csv").read_text())
    assert read_csv("out.csv")[1] == ["0", "a", "kept"]


def test_a_job_never_goes_on_from_other_rows(run, model, tiny_model):
    interrupt(model, seed=1, max_tokens=3)
    kept = JOURNAL.read_bytes()
    write_csv("edited.csv", [["id", "text"], *enumerate(["a", "b c", "x", *TEXTS[3:]])])
    write_csv("short.csv", [["id", "text"], [0, "a"]])
    checkpoint = seeded_checkpoint(model.config)
    swapped = {"layers.0.attention_norm": checkpoint.tensors["final_norm"]}
    write_llama2c(Path("other.bin"), replace(checkpoint, tensors=checkpoint.tensors | swapped))
    tokenizer = ["-z", tiny_model.with_name("tokenizer.bin")]
    for flags, keywords, cause in [
        (["-s", 2, "--max-tokens", 3], {}, '"seed"'),
        ([*SHORT, "-t", 0, "--force"], {}, '"temperature"'),
        ([*SHORT, "-y", "s"], {}, '"system"'),
        ([*SHORT, "--choices", "a,b"], {}, '"choices"'),
        ([*SHORT, *tokenizer], {"model": "other.bin"}, "another model"),
        (SHORT, {"rows": "edited.csv"}, "row 3 differs"),
        (SHORT, {"rows": "short.csv"}, "row 2 differs"),
    ]:
        assert cause in run(*flags, **keywords, status=1).stderr
        assert (JOURNAL.read_bytes(), Path("out.csv").exists()) == (kept, False)


def test_no_file_is_destroyed(run):
    before = Path("in.csv").read_bytes()
    Path("link.csv").hardlink_to("in.csv")
    for out in ("in.csv", "link.csv"):
        assert "is the input" in run("--force", out=out, status=1).stderr
    assert Path("in.csv").read_bytes() == before
    for path, remedy in ((Path("out.csv"), "--force"), (JOURNAL, "Move it")):
        path.write_text("mine")
        assert remedy in run(status=1).stderr
        assert path.read_text() == "mine"
        path.unlink()
    assert ".jsonl" in run(out="out.xlsx", model="never loaded", status=1).stderr


def test_two_jobs_cannot_share_an_output(run, model):
    def start_another(done, total):
        if done == 1:
            assert "Another job" in run(*SHORT, status=1).stderr

    summary = library.answer_file(
        model, "in.csv", "out.csv", on_progress=start_another, max_tokens=1
    )
    assert (summary, len(read_csv("out.csv"))) == ((6, 0), 7)


@pytest.mark.lengthy
@pytest.mark.needs_c
def test_a_killed_job_gives_the_table_of_a_whole_one(run, tiny_model):
    write_csv("in.csv", [["id", "text"], *enumerate(TEXTS * 150)])
    flags = ["--prompts", "in.csv", "--out", "out.csv", *map(str, SHORT)]
    with subprocess.Popen([*HARNESS, "run", tiny_model, *flags]) as process:
        while process.poll() is None and not (JOURNAL.exists() and JOURNAL.stat().st_size > 2000):
            time.sleep(0.002)
        process.kill()
    assert "Going on" in run(*SHORT).stderr
    run(*SHORT, out="whole.csv")
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
