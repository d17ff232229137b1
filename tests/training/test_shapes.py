"""The same examples give the same tokens, in whichever shape and kind of file."""

import csv
import gzip
import json
from collections import Counter
from pathlib import Path

import pytest

import harness as library
from harness.training.data.conversations import Conversations
from harness.training.data.corpus import Corpus
from harness.training.settings import DataSettings
from support.chats import chat
from support.commands import harness

pytestmark = pytest.mark.usefixtures("workspace")

PAIRS = [('Say hi,\n\n"twice"', "hi; hi"), ("2 + 2?", "4"), ("naïve", "a\tb\nc")]
ORDER = "Extract the order as JSON."


@pytest.fixture(scope="module")
def tokenizer():
    with library.load("demo") as model:
        return model.tokenizer


def rows(path, tokenizer, **settings):
    """Each example's tokens, with the learnt ones marked."""
    conversations = Conversations(Corpus(str(path), DataSettings(**settings)), 4096)
    return [row.tolist() for row in conversations.rows(tokenizer, Counter())]


def lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def as_messages(tokenizer, chats, **more):
    return rows(lines("plain.jsonl", [{"messages": it, **more} for it in chats]), tokenizer)


SHAPES = {
    "pair": lambda q, a: {"prompt": q, "completion": a, "id": 7},
    "lists": lambda q, a: {"prompt": chat(q), "completion": chat(q, a)[1:]},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "alpaca with input": lambda q, a: {
        "instruction": q.partition("\n\n")[0],
        "input": q.partition("\n\n")[2],
        "output": a,
    },
    "sharegpt": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
    "parts": lambda q, a: {
        "messages": chat([{"type": "text", "text": q}], [{"type": "text", "text": a}])
    },
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.jsonl.gz", "a.json.gz", "a.parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_kind_of_file(shape, name, tokenizer):
    records = [SHAPES[shape](*pair) for pair in PAIRS]
    text = "\n".join(map(json.dumps, records)) if "jsonl" in name else json.dumps(records, indent=1)
    Path(name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(text.encode()))
    if name.endswith("parquet"):
        parquet = pytest.importorskip("pyarrow.parquet")
        parquet.write_table(pytest.importorskip("pyarrow").Table.from_pylist(records), name)
    assert rows(name, tokenizer) == as_messages(tokenizer, [chat(*pair) for pair in PAIRS])


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", [("prompt", "completion"), ("Instruction ", "OUTPUT")])
def test_a_table_as_a_spreadsheet_saves_it(header, delimiter, tokenizer):
    table = [("", "", ""), (*header, "Notes"), PAIRS[0], ("", "", ""), *PAIRS[1:], ()]
    with Path("a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(table)
    assert rows("a.csv", tokenizer) == as_messages(tokenizer, [chat(*pair) for pair in PAIRS])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,completion\na,b,c\n", "line 2: It has more cells"),
        ("a.csv", "prompt,completion,Prompt\na,b,c\n", "two columns named prompt"),
        ("a.csv", 'prompt,completion\n"a,b\n', "not valid CSV"),
        ("a.csv", "prompt,chosen,rejected\na,b,c\n", "preference data"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "label": false}', "preference data"),
        ("a.csv", "prompt,completion,label\na,b,1\nc,d,0\n", 'line 3: Its "label" is 0'),
        ("a.csv", "instruction,output,kto_tag\na,b,False\n", '"kto_tag" is false'),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "weight": 0}', '"weight" is 0'),
        ("a.jsonl", json.dumps({"messages": chat("a", "b"), "label": False}), '"label" is false'),
        *[
            ("a.csv", f"text,{it}\na,1\n", f"--output-column {it}")
            for it in ("class_id", "label_id", "category_index")
        ],
        (
            "a.jsonl",
            json.dumps({"messages": chat("a", "b", "c"), "response": "d"}),
            "--input-column messages --output-column response",
        ),
        ("a.jsonl", json.dumps({"messages": chat("a", "b"), "context": "c"}), 'has "context"'),
        ("a.csv", f'prompt,completion\n"{chat("a")}",b\n', "json.dumps"),
        ("a.jsonl", '{"question": "a", "answer": "b"}', '"question", "answer"'),
        ("a.json", '[{"prompt": "a", "completion": "b"}, {"prompt": ', "line 1, is not valid"),
        (
            "a.jsonl",
            '{"conversations": [{"from": "human", "value": "a"}], "rejected": "b"}',
            "preference",
        ),
        ("a.jsonl.gz", "{}", "not whole gzip"),
    ],
)
def test_what_cannot_be_learnt_is_named(name, text, message):
    Path(name).write_text(text)
    assert message in harness("train", "--init-from", "demo", "--dataset", name, status=1).stderr


TURNS = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
UNLEARNT = [*chat("h"), {"role": "assistant", "content": "i", "weight": 0}, *chat("a", "b")]


def with_key(messages, place, **keys):
    return [it | keys if at == place else it for at, it in enumerate(messages)]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        (
            {"instruction": "a", "output": "b", "system": "s", "history": [["h", "i"]]},
            chat("h", "i", "a", "b", system="s"),
        ),
        ({"conversations": TURNS, "system": "s"}, chat("a", "b", system="s")),
        ({"Prompt": "a", "Completion": True, "system_prompt": "s"}, chat("a", "true", system="s")),
        ({"instruction": "a", "context": "c", "output": "b"}, chat("a\n\nc", "b")),
        *[
            ({first: "a", second: "c", "output": "b"}, chat("a\n\nc", "b"))
            for first, second in [
                *[("prompt", it) for it in ("input", "context", "text")],
                *[("instruction", it) for it in ("prompt", "text")],
            ]
        ],
        (
            {"instruction": "a", "input": "a", "context": "c", "output": "b"},
            chat("a\n\na\n\nc", "b"),
        ),
        ({"instruction": "a", "input": "c", "prompt": "a: c", "output": "b"}, chat("a: c", "b")),
        ({"instruction": "a", "output": "b", "text": "Q: a A: b"}, chat("a", "b")),
        ({"prompt": "a", "completion": "b", "label": True}, chat("a", "b")),
        ({"messages": chat("a", "b", system="t"), "system": "s"}, chat("a", "b", system="s\n\nt")),
        (
            {
                "messages": [
                    *chat(system="s"),
                    {"role": "developer", "content": "t"},
                    *chat("a", "b"),
                ]
            },
            chat("a", "b", system="s\n\nt"),
        ),
        ({"messages": with_key(chat("h", "i", "a", "b"), 1, loss=False)}, UNLEARNT),
        ({"messages": with_key(chat("h", "i", "a", "b"), 1, train=False)}, UNLEARNT),
    ],
)
def test_a_record_s_other_fields_are_used(record, messages, tokenizer):
    assert rows(lines("a.jsonl", [record]), tokenizer) == as_messages(tokenizer, [messages])


def test_a_class_s_number_beside_its_name_marks_nothing_as_bad(tokenizer):
    lines("a.jsonl", [{"text": "a", "label": 0, "category": "b"}])
    read = rows("a.jsonl", tokenizer, output_column="category")
    assert read == as_messages(tokenizer, [chat("a", "b")])


@pytest.mark.parametrize("empty", ["", " ", None, float("nan")])
def test_empty_replies_are_skipped_and_counted(empty, tokenizer):
    records = [{"prompt": "q", "completion": it} for it in (empty, "a", empty)]
    records += [{"prompt": empty, "completion": "b"}]
    assert rows(lines("a.jsonl", records), tokenizer) == as_messages(tokenizer, [chat("q", "a")])
    notes = library.evaluate("demo", "a.jsonl")["notes"]
    assert "Skipped empty replies: 2. The first is at a.jsonl, line 1." in notes


def test_a_text_field_is_read_alone_beside_metadata_or_when_named():
    stories = [{"id": 1, "url": "a", "text": "Once upon a time"}]
    expected = library.evaluate("demo", stories)["loss"]
    labelled = [stories[0] | {"label": 1}]
    assert library.evaluate("demo", labelled, input_column="text")["loss"] == expected
    assert (
        library.evaluate("demo", [{"b": stories[0]["text"]}], input_column="b")["loss"] == expected
    )
    with pytest.raises(library.UsageError, match="--output-column answer"):
        library.evaluate("demo", [{"question": "a", "answer": "b"}], input_column="question")


def order_chats(data, system=None, prefix=""):
    records = map(json.loads, (data / "datasets/messages.jsonl").read_text().splitlines())
    turns = ([message["content"] for message in it["messages"][1:]] for it in records)
    return [chat(prefix + asked, answer, system=system) for asked, answer in turns]


PUBLISHED = {
    **dict.fromkeys(["alpaca.json", "alpaca.jsonl"], (None, ORDER + "\n\n")),
    **dict.fromkeys(["content_parts.jsonl", "pairs.csv", "prompt_completion.jsonl"], ()),
    **dict.fromkeys(["developer_role.jsonl", "messages.jsonl.gz", "messages_array.json"], (ORDER,)),
    "messages.parquet": (ORDER,),
    "sharegpt.jsonl": (),
}


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.lengthy
def test_the_sample_orders_are_the_same_turns(name, data, tokenizer):
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow")
    expected = as_messages(tokenizer, order_chats(data, *PUBLISHED[name]))
    assert len(expected) == 40 and rows(data / "datasets" / name, tokenizer) == expected


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("tool_calls_empty.jsonl", '⟦ <tool_call>\n{"name": "order", "arguments": {"name": "'),
        ("tool_calls_null.jsonl", "</tool_response> [/INST]⟦ Done."),
        ("alpaca_with_text.jsonl", 'these fields are not read: "text"'),
        ("names.txt", "Each line is a document"),
    ],
)
@pytest.mark.lengthy
def test_a_dry_run_shows_how_the_other_samples_are_read(name, shown, data):
    shape = ["--dim", 16, "--layers", 1, "--heads", 1, "--ctx", 1024, "--steps", 2]
    said = harness("train", "--dataset", data / "datasets" / name, *shape, "--dry-run").stdout
    assert shown in said and "Time needed" in said and not Path("runs").exists()


def test_preference_data_is_refused(data):
    said = harness("train", "--dataset", data / "datasets/dpo.jsonl", status=1).stderr
    assert "preference data" in said


def test_what_pandas_and_arrow_add_is_not_learnt(tokenizer):
    lines("a.jsonl", [{"instruction": "Add", "input": float("nan"), "output": "x"}])
    assert rows("a.jsonl", tokenizer) == as_messages(tokenizer, [chat("Add", "x")])
    calls = [[{"name": "f", "arguments": it}] for it in ({"city": "Oslo"}, {"q": "x"})]
    chats = [[*chat("Hi"), {"role": "assistant", "tool_calls": it}] for it in calls]
    table = pytest.importorskip("pyarrow").Table.from_pylist([{"messages": it} for it in chats])
    pytest.importorskip("pyarrow.parquet").write_table(table, "a.parquet")
    turns = [{"from": "human", "value": "Hi"}]
    lines(
        "a.jsonl",
        [
            {"conversations": [*turns, {"from": "function_call", "value": json.dumps(it[0])}]}
            for it in calls
        ],
    )
    assert (
        rows("a.parquet", tokenizer) == rows("a.jsonl", tokenizer) == as_messages(tokenizer, chats)
    )
