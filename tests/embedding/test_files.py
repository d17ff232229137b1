"""``harness embed``: row i of the array belongs to row i of the file. The weights are random."""

from pathlib import Path

import numpy as np
import pytest

import harness as library
from support.commands import harness
from support.encoders import TEXTS

ROWS = ["the cat", "", "a, b"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(embedder):
    with library.load(embedder) as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("in.csv", 'id,text\n1,the cat\n,\n\n3,"a, b"\n'),
        ("in.CSV", "\ufeffExport\r\n\r\nID;Text \r\n1;the cat\r\n2;\r\n3;a, b"),
        ("in.jsonl", '{"text": "the cat"}\n{"text": null}\n\n{"text": "a, b"}\n'),
        ("in.txt", "the cat\n\na, b\n"),
    ],
)
def test_an_empty_row_keeps_its_place(model, name, contents, monkeypatch):
    monkeypatch.setattr("harness.jobs.vectors.BATCH_TEXTS", 2)
    Path(name).write_bytes(contents.encode())
    notes, expected = [], model.embed(ROWS)
    assert library.embed_file(model, name, "out.npy", on_note=notes.append) == expected.shape
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-6)
    assert any("Rows with no text (1," in note for note in notes)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("id,text\n", "has no rows"),
        ("id,text\n1,\n2,\n", "Every text in in.csv is empty"),
        ("id,body\n1,a\n", "--input-column"),
        (f'text\na\n"{TEXTS[-1]}"\n', "line 3.*row 2 is longer.*--truncate"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(model, contents, message):
    Path("in.csv").write_text(contents)
    with pytest.raises(library.UsageError, match=message):
        library.embed_file(model, "in.csv", "out.npy")
    assert [it.name for it in Path().iterdir()] == ["in.csv"]


def test_the_command_replaces_a_file_only_with_force(embedder, model):
    Path("in.csv").write_text(f'id,body\n1,"{TEXTS[-1]}"\n')
    Path("out.npy").write_text("mine")
    command = ["embed", embedder, "in.csv", "--out", "out.npy", "--input-column", "body"]
    command += ["--truncate", "--prompt", "a: "]
    assert "--force" in harness(*command, status=1).stderr
    assert Path("out.npy").read_text() == "mine"
    harness(*command, "--force")
    np.testing.assert_allclose(np.load("out.npy"), model.embed(TEXTS[-1:], True, "a: "), atol=1e-6)
