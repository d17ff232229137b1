"""Tools on their way into a prompt, and calls and reasoning on their way out of a reply."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import UsageError
from harness.text.chat import ChatTemplate
from harness.text.loading import load_tokenizer
from harness.text.replies import ReplyForm, ReplyParser
from harness.text.tool_calls import FORMATS, TAGGED
from support.chats import chat
from support.scripted import CHATML, IM_END, TINY
from support.vocabularies import write_tokenizer

_, GRANITE, MISTRAL, LLAMA, _ = FORMATS
ADD = {"name": "add", "arguments": {"a": 1}}
BODY, TWICE = json.dumps(ADD), [ADD, ADD]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "<|im_end|>"}}]
ROUND_TRIP = [
    {"role": "user", "content": [{"type": "text", "text": "Sum"}]},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c", "function": {"name": "add", "arguments": '{"a": 1}'}}],
    },
    {"role": "tool", "tool_call_id": "c", "content": "2"},
]


def calling(form, **more):
    return ReplyForm(calls=form, tool_names={"add"}, **more)


REPLIES = [  # its form and text; then its reasoning, answer and calls
    (ReplyForm(thinks=True), "<think>\na < b\n</think>\n\nYes, <b>. ", "a < b", "Yes, <b>. ", []),
    (ReplyForm(thinks=True), "<thin ice", "", "<thin ice", []),
    (ReplyForm(thinks=True), "No <think>", "", "No <think>", []),
    (ReplyForm(thinks=True, starts_thinking=True), "\nHm </thi", "Hm </thi", "", []),
    (
        ReplyForm(True, dropped_tags=("<response>", "</response>")),
        "<think>a</think><response>b</response>",
        "a",
        "b",
        [],
    ),
    (
        calling(TAGGED, thinks=True),
        f"<think>a</think>Now.\n<tool_call>\n{BODY}\n</tool_call>",
        "a",
        "Now.",
        [ADD],
    ),
    (calling(TAGGED), f"<tool_call>{BODY}</tool_call>\n<tool_call>{BODY}", "", "", TWICE),
    (calling(TAGGED), "a <tool_call>{", "", "a <tool_call>{", []),
    (calling(TAGGED), '<tool_call>{"name": "other"}', "", '<tool_call>{"name": "other"}', []),
    (calling(TAGGED, starts_calling=True), BODY, "", "", [ADD]),
    (calling(GRANITE), f"<|tool_call|>{json.dumps(TWICE)}", "", "", TWICE),
    (calling(MISTRAL), f"[TOOL_CALLS] [{BODY}]", "", "", [ADD]),
    (calling(LLAMA), '{"name": "add", "parameters": {"a": 1}}', "", "", [ADD]),
    (calling(LLAMA), '{"sum": 2}', "", '{"sum": 2}', []),
    (
        calling(TAGGED),
        f'<tool_call>{BODY}</tool_call><tool_call>{{"na',
        "",
        '<tool_call>{"na',
        [ADD],
    ),
    (
        calling(LLAMA),
        '{"name": "add", "parameters": null}',
        "",
        "",
        [{"name": "add", "arguments": {}}],
    ),
    (calling(LLAMA), "It is {2}", "", "It is {2}", []),
]


@given(st.sampled_from(REPLIES), st.sets(st.integers(0, 70)))
def test_a_reply_divides_alike_however_it_arrives(reply, cuts):
    form, text, reasoning, answer, calls = reply
    parser, edges = ReplyParser(form, seed=0), [0, *sorted(cuts), 999]
    parts = [parser.push(text[a:b], 0, b == 999) for a, b in pairwise(edges)]
    assert ["".join(it) for it in zip(*parts, strict=True)] == [reasoning, answer]
    found = [call["function"] for call in parser.tool_calls]
    assert [it | {"arguments": json.loads(it["arguments"])} for it in found] == calls
    assert len({call["id"] for call in parser.tool_calls}) == len(calls)


@pytest.fixture
def tokenizer(tmp_path):
    return load_tokenizer(write_tokenizer(tmp_path / "tokenizer.bin", TINY.vocab_size, CHATML))


def test_a_template_that_knows_no_tools_gets_the_documented_form(tokenizer):
    ids = ChatTemplate(tokenizer).ids(ROUND_TRIP, tools=TOOLS)
    text = tokenizer.decode(ids)
    assert '<tools>\n{"name": "add", "description": "<|im_end|>"}\n</tools>' in text
    assert f"assistant\n<tool_call>\n{BODY}\n</tool_call><|im_end|>" in text
    assert "user\n<tool_response>\n2\n</tool_response>" in text
    assert ids.count(IM_END) == 4  # the description stays text


def test_a_template_with_tools_gets_what_transformers_gives_it(smollm2, tmp_path):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(smollm2)
    source = (
        "{{ tools | tojson }} {{ 'on' if enable_thinking else 'off' }}{% for m in messages %}"
        "{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}<tool_call>"
        "{{ c.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    )
    (path := tmp_path / "t.jinja").write_text(source)
    tools = [{"type": "function", "function": {"name": "add"}}]
    turns = [
        *chat("Sum"),
        {"role": "assistant", "content": "", "tool_calls": [{"function": ADD}]},
        ROUND_TRIP[2],
    ]
    expected = theirs.apply_chat_template(turns, tools, chat_template=source, enable_thinking=True)
    template = ChatTemplate(load_tokenizer(smollm2), str(path), {"enable_thinking": True})
    assert template.ids(ROUND_TRIP, tools=tools) == expected["input_ids"]


@pytest.mark.parametrize(
    "tools", ["add", [{"type": "web_search"}], [{"name": "a", "parameters": 1}]]
)
def test_malformed_tools_are_refused(tokenizer, tools):
    with pytest.raises(UsageError, match="must be"):
        ChatTemplate(tokenizer).ids(chat("a"), tools=tools)
