"""docs/classifying.md, as it is written, but without installing anything."""

import csv
import re
import shlex
from pathlib import Path

import pytest

import harness as library
from harness.errors import DownloadError
from harness.sources import locate_model
from support.commands import harness

ROOT = Path(__file__).parents[1]
LABELS = {"account", "billing", "delivery", "returns"}


@pytest.fixture(autouse=True)
def in_a_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")


def follow(heading):
    """Run a section's commands and code. Return what each command printed, by its name."""
    page = (ROOT / "docs/classifying.md").read_text(encoding="utf-8")
    section, printed = page.split(f"\n## {heading}\n")[1].split("\n## ")[0], {}
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", section, re.M | re.S):
        if language == "python":
            exec(block, {})
            continue
        for program, *words in map(shlex.split, block.replace("\\\n", "").splitlines()):
            if program != "pip":
                printed[words[0]] = harness(*words).stdout
    return printed


def right_answers(name):
    """Check that a file is the test set with predictions, and count those that are right."""
    given, written = (
        list(csv.DictReader(Path(it).read_text(encoding="utf-8-sig").splitlines()))
        for it in ("examples/tickets_test.csv", name)
    )
    assert [{key: row[key] for key in given[0]} for row in written] == given
    assert all(
        row["answer"] in LABELS and 0.25 <= float(row["probability"]) <= 1 for row in written
    )
    return sum(row["answer"] == row["category"] for row in written)


def follow_with_a_chat_model(heading, name):
    printed, right = follow(heading), right_answers(name)
    assert f", {right} of 16;" in printed["eval"]
    return right


@pytest.mark.lengthy
def test_the_commands_work_on_the_demo_under_the_name_of_the_model(capsys):
    library.convert("demo", "smollm2-135m")
    follow_with_a_chat_model("With no training", "untrained.csv")
    follow_with_a_chat_model("With LoRA", "by_lora.csv")
    assert capsys.readouterr().out.split()[0] in LABELS


@pytest.mark.lengthy
def test_embeddings_learn_the_task():
    pytest.importorskip("sklearn")
    try:
        locate_model("all-minilm-l6-v2")
    except DownloadError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")
    follow("With embeddings")
    assert right_answers("by_embeddings.csv") >= 13


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_real_model_learns_the_task(smollm2):
    untrained = follow_with_a_chat_model("With no training", "untrained.csv")
    assert follow_with_a_chat_model("With LoRA", "by_lora.csv") >= max(10, untrained)
