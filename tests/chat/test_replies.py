"""Tool calls, reasoning and control tokens in a chat reply: what is allowed, and how it is read."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pydantic
import pytest

from harness.errors import UsageError
from support.call_templates import CALLS, FORMATS, TEXT, THINK, TOOLS, template
from support.chats import chat
from support.replies import RuledOut, assistant, calls_of, load_chat_model, say, saying, tool

HERMES = FORMATS["hermes"]
CALL = '<tool_call>\n{"name": "note_all", "arguments": {}}\n</tool_call>'
PAD = "<|vision_pad|>"


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    loaded = {}

    def load(source, tokens=(), **more):
        if (key := (source, *tokens)) not in loaded:
            special = ["<|im_start|>", PAD, *tokens]
            loaded[key] = load_chat_model(tmp_path_factory.mktemp("chat"), source, special, **more)
        return loaded[key]

    yield load
    for model in loaded.values():
        model.close()


@pytest.fixture
def hermes(model_with):
    return model_with(HERMES.template)


def prompt_of(model, messages, **keywords):
    return model.tokenizer.decode(model.chat(messages, **keywords).prompt_tokens)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_calls_are_parsed_and_render_as_they_were_written(model_with, name, special, choice):
    source, tokens, spelt = FORMATS[name]
    model = model_with(source, tokens if special or name == "python" else [])
    reply = say(model, spelt, tools=TOOLS, tool_choice=choice, parallel_tool_calls=True)
    assert (reply.text, reply.finish_reason) == ("", "stop")
    assert calls_of(reply) == CALLS[: 1 if name == "bare json" else 2]
    returned = {"role": "assistant", "content": None, "tool_calls": reply.tool_calls}
    assert spelt in prompt_of(model, [*chat("Hi"), returned], tools=TOOLS)


def streamed_arguments(reply):
    """The first call's arguments after each token. No token may take any of a call back."""
    seen = [reply.streamed_calls for _ in reply.deltas()]
    assert list(seen[-1]) == reply.tool_calls
    for calls in seen:
        for call, final in zip(calls, reply.tool_calls, strict=False):
            assert (call["id"], call["function"]["name"]) == (
                final["id"],
                final["function"]["name"],
            )
            assert final["function"]["arguments"].startswith(call["function"]["arguments"])
    return [calls[0]["function"]["arguments"] for calls in seen if calls]


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"list with ids"}))  # Its ids come last.
def test_arguments_stream_as_they_are_made(model_with, name):
    source, tokens, spelt = FORMATS[name]
    model, words = model_with(source, tokens), "one, 2, 三, " + "and more, " * 6
    sampler = saying(model.tokenizer, spelt.replace("12", words))
    reply = model.chat(chat("Hi"), tools=TOOLS, samplers=[sampler])
    steps = streamed_arguments(reply)
    assert calls_of(reply)[0][1]["text"] == words
    assert len({it.count("more") for it in steps}) > 4


def test_an_escape_is_never_streamed_in_halves(hermes):
    call = CALL.replace(
        '_all", "arguments": {}', r'", "arguments": {"text": "a\n\"b\" \\ \u0001 c"}'
    )
    reply = hermes.chat(chat("Hi"), tools=TOOLS, samplers=[saying(hermes.tokenizer, call)])
    assert len(set(streamed_arguments(reply))) > 4
    assert calls_of(reply) == [("note", {"text": 'a\n"b" \\ \x01 c'})]


def any_allowed_token(seed):
    random = np.random.default_rng(seed)
    return lambda logits, _: np.where(logits > -np.inf, random.gumbel(size=len(logits)), -np.inf)


SHORT = {"type": "string", "maxLength": 3}
SMALL = {"type": "integer", "minimum": -5, "maximum": 20}
BOUNDED = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "pattern": "^[a-c/]{2}$"},
        "size": {"enum": ["12", 12, "big", None]},
        "maybe": {"anyOf": [SHORT | {"minLength": 1}, {"type": "null"}]},
        "pairs": {"type": "array", "items": {"$ref": "#/$defs/pair"}, "minItems": 1, "maxItems": 2},
        "flag": {"type": "boolean"},
    },
    "required": ["pairs", "word"],
    "$defs": {
        "pair": {"properties": {"n": SMALL, "s": SHORT}, "type": "object", "required": ["n"]}
    },
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.lengthy
def test_whatever_the_constraint_allows_is_a_valid_call(model_with, name):
    model = model_with(*FORMATS[name][:2])
    tools = [{"name": "f", "parameters": BOUNDED}]
    for seed in range(12):
        keywords = {"samplers": [any_allowed_token(seed)], "temperature": 0}
        keywords |= {"regex": "never"} if name == "hermes" else {}
        messages = chat("Hi", "<think>a</think>") if name == "hermes" else chat("Hi")
        reply = model.chat(messages, tools=tools, tool_choice="required", **keywords)
        streamed_arguments(reply)
        [(called, arguments)] = calls_of(reply)
        jsonschema.validate(arguments, BOUNDED)
        assert (called, reply.text) == ("f", "")


@pytest.mark.parametrize(
    ("rest", "allowed"),
    [
        ('"other", "arguments": {}}', '"'),
        ('"note", "arguments": {}}', '"note", "arguments": {'),
        ('"note", "arguments": {"text": 1}}', '"note", "arguments": {"text": '),
        ('"note", "arguments": {"text": "", "text"', '"note", "arguments": {"text": "", "t'),
        ('"note_all"', '"note_all"'),
    ],
)
def test_once_a_call_opens_it_follows_a_tools_schema(hermes, rest, allowed):
    opening = 'Sure. <tool_call>\n{"name": '
    with pytest.raises(RuledOut) as stopped:
        say(hermes, opening + rest, tools=TOOLS)
    assert stopped.value.args[0] == opening + allowed


def test_text_around_calls_is_kept_and_a_cut_call_stays_text(hermes):
    reply = say(hermes, f"<think>a {CALL}</think>Now.\n{CALL}\nThen\n{CALL}\n", tools=TOOLS)
    assert (reply.reasoning, reply.text) == (f"a {CALL}", "Now.\nThen")
    assert len({call["id"] for call in reply.tool_calls}) == 2
    cut = say(hermes, f"So {CALL}", tools=TOOLS, max_tokens=17)
    assert (cut.text, cut.tool_calls, cut.finish_reason) == ('So <tool_call>\n{"na', [], "length")


def test_a_reply_ends_after_one_call_unless_several_are_allowed(hermes):
    for keywords in ({"parallel_tool_calls": False}, {"tool_choice": "required"}):
        assert len(say(hermes, CALL * 2, tools=TOOLS, **keywords).tool_calls) == 1


def test_allowed_tools_limit_the_calls_but_not_the_prompt(hermes):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "note"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    assert "note_all" in prompt_of(hermes, chat("Hi"), tools=TOOLS, tool_choice=choice)
    assert say(hermes, "No.", tools=TOOLS, tool_choice=choice).text == "No."
    with pytest.raises(RuledOut):
        say(hermes, CALL, tools=TOOLS, tool_choice=choice)


@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        ('<|python_tag|>{"name": "note_all", "parameters": {}}', True),
        ('{"type": "function", "name": "note_all", "parameters": {}}', True),
        ('{\n  "name": "note_all", "parameters": {}}', True),
        ('{"name": "Ada", "age": 36}', False),
        ('{"name": "notebook", "price": 3}', False),
        ('Try {"name": "note_all", "parameters": {}}', False),
    ],
)
def test_bare_json_is_a_call_if_it_starts_the_reply_and_names_a_tool(model_with, text, is_call):
    reply = say(model_with(*FORMATS["bare json"][:2]), text, tools=TOOLS)
    assert (reply.text, calls_of(reply)) == (("", CALLS[1:]) if is_call else (text, []))


def test_two_calls_are_accepted_by_a_template_that_takes_one(model_with):
    results = [{"role": "tool", "tool_call_id": f"callid00{n}", "content": f"R{n}"} for n in (0, 1)]
    messages = [*chat("Hi"), assistant(("note_all", {}), ("note", {"text": "a"})), *results]
    turns = prompt_of(model_with(*FORMATS["bare json"][:2]), messages, tools=TOOLS).split("\n")
    assert [turn.partition("<|im_end|>")[0] for turn in turns[2:6]] == [
        '{"name": "note_all", "parameters": {}}',
        "R0",
        '{"name": "note", "parameters": {"text": "a"}}',
        "R1",
    ]


def test_text_that_spells_a_control_token_opens_no_call(model_with):
    model = model_with(*FORMATS["name, id, arguments"][:2])
    text = "[TOOL_CALLS]note_all[CALL_ID]a[ARGS]{}"
    reply = say(model, model.tokenizer.encode_parts([text]), tools=TOOLS)
    assert (reply.text, reply.tool_calls) == (text, [])


def test_gemmas_wait_for_a_result_ends_the_reply(model_with):
    source, tokens, spelt = FORMATS["gemma"]
    for special in (tokens, []):
        reply = say(model_with(source, special), f"{spelt}{tokens[-1]}made up", tools=TOOLS)
        assert (reply.text, calls_of(reply)) == ("", CALLS)


def test_a_format_that_cannot_be_parsed_refuses_tools(model_with):
    for source in (template("Call {{ f.name }}, please."), template()):
        with pytest.raises(UsageError, match="format that cannot be parsed"):
            model_with(source).chat(chat("Hi"), tools=TOOLS)
        assert say(model_with(source), "Hello", tools=TOOLS, tool_choice="none").text == "Hello"


def test_the_tool_use_template_serves_chats_with_tools(model_with):
    model = model_with("Plain" + template(system=""), other_templates={"tool_use": HERMES.template})
    assert prompt_of(model, chat("Hi")).startswith("Plain")
    assert prompt_of(model, chat("Hi"), tools=TOOLS).startswith(json.dumps(TOOLS))


@pytest.mark.parametrize("keywords", [{}, {"tools": TOOLS}])
def test_control_tokens_are_left_out_but_can_stop_a_reply(hermes, keywords):
    assert say(hermes, f"A{PAD}B", **keywords).text == "AB"
    assert say(hermes, f"A{PAD}B", special_tokens=True, **keywords).text == f"A{PAD}B"
    for stop in (PAD, f"{PAD}B", "B"):
        assert say(hermes, f"A{PAD}BC", stop=stop, **keywords).text == "A"
    assert say(hermes, f"A{PAD}BC", stop=["|", ">x"], **keywords).text == "ABC"


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>\na < b\n</think>\n\nYes, <b>. ", "a < b", "Yes, <b>. "),
        ("<think>Hm </thi", "Hm </thi", ""),
        ("<thin ice", "", "<thin ice"),
        ("No <think>", "", "No <think>"),
    ],
)
def test_reasoning_is_set_apart(hermes, text, reasoning, answer):
    reply = say(hermes, text)
    assert (reply.reasoning, reply.text) == (reasoning, answer)


def test_reasoning_has_the_tags_that_the_template_writes(model_with):
    tags = ["[PONDER]", "[/PONDER]"]
    model = model_with(template(reasoning="{{ m.reasoning_content }}".join(tags)), tags)
    reply = say(model, "[PONDER]Hm[/PONDER]So")
    assert (reply.reasoning, reply.text) == ("Hm", "So")
    replayed = [*chat("Hi"), {"role": "assistant", "content": "So", "reasoning": "Hm"}, *chat("?")]
    assert "[PONDER]Hm[/PONDER]So" in prompt_of(model, replayed)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>a</think><response>b</response>", "b"),
        ("<think>a</think><response>\n<response>b</response>\n</response>\n", None),
        (
            "```xml\n<response>\n  <a/>\n</response>\n```",
            "```xml\n<response>\n  <a/>\n</response>\n```",
        ),
        ("<response>\n<a/>\n</response>", "<response>\n<a/>\n</response>"),
    ],
)
def test_a_wrapper_is_dropped_only_around_a_reasoned_answer(model_with, text, answer):
    asks = "{{ 'Use <think></think> and <response></response>.' if thinking }}"
    assert say(model_with(template(system=asks)), text).text == (answer or "<response>b</response>")


CONSTRAINTS = [
    ({"regex": "yes|no"}, "yes"),
    ({"grammar": 'root ::= "(" root ")" | "x"'}, "((x))"),
    ({"schema": {"properties": {"a": TEXT}}}, '{"a": "<tool_call></think>"}'),
]


@pytest.mark.parametrize(("constraint", "answer"), CONSTRAINTS)
@pytest.mark.parametrize("prompt", ["", "<think>\n"])
def test_a_constraint_binds_the_answer_and_not_the_reasoning(
    model_with, constraint, answer, prompt
):
    model = model_with(template(reasoning=THINK, prompt=prompt))
    reasoned = "<think>\n".removeprefix(prompt) + f"Let me {PAD}see.\n</think>\n\n"
    reply = say(model, reasoned + answer, **constraint)
    assert (reply.reasoning, reply.text) == ("Let me see.", answer)
    for wrong in (reasoned + "Maybe", reasoned, reasoned[:-10]):
        with pytest.raises(RuledOut):
            say(model, wrong, **constraint)


def test_a_constraint_leaves_no_room_for_reasoning_that_is_turned_off(model_with):
    model = model_with(template(reasoning=THINK, prompt="<think>\n\n</think>\n\n"))
    assert say(model, "yes", regex="yes|no").text == "yes"
    with pytest.raises(RuledOut):
        say(model, "<think>", regex="yes|no")


@pytest.mark.parametrize("name", ["hermes", "bare json", "list with ids"])
def test_with_a_format_a_reply_is_a_call_or_matches_it(model_with, name):
    source, tokens, spelt = FORMATS[name]
    model, asked = model_with(source, tokens), {"tools": TOOLS, "schema": {"type": "object"}}
    assert calls_of(say(model, spelt, **asked))[0] == CALLS[0]
    for answer in ('{"name": "Ada"}', '{"a": "<tool_call>"}'):
        assert say(model, answer, **asked).text == answer
    with pytest.raises(RuledOut):
        say(model, "Hello", **asked)


def test_a_stop_string_ends_constrained_output(hermes):
    reply = say(hermes, '{"a": 1, "b": 2}', schema={"type": "object"}, stop=",")
    assert (reply.text, reply.finish_reason) == ('{"a": 1', "stop")


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_tools_references_and_constants_keep_their_meaning(model_with, name):
    inner = {"$id": "inner", "properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"]}
    inner |= {"type": "object", "$defs": {"n": {"const": 7}}}
    tools = [tool("f", inner=inner, fixed={"const": {"$ref": "#/x"}})]
    model, prefill = model_with(*FORMATS[name][:2]), ["<think>a</think>"] * (name == "hermes")
    list(reply := model.chat(chat("Hi", *prefill), tools=tools, tool_choice="required", seed=1))
    assert calls_of(reply) == [("f", {"inner": {"n": 7}, "fixed": {"$ref": "#/x"}})]


def test_only_a_strict_tool_is_refused_for_a_schema_that_cannot_be_enforced(hermes):
    odd = tool("f", a={"not": {"const": 1}}, b={"type": "integer"})
    opening = '<tool_call>{"name": "f", "arguments": {"a": 2, "b": '
    assert calls_of(say(hermes, opening + "3}}</tool_call>", tools=[odd])) == [
        ("f", {"a": 2, "b": 3})
    ]
    with pytest.raises(RuledOut):
        say(hermes, opening + "true", tools=[odd])
    with pytest.raises(UsageError, match="tool f cannot be enforced"):
        hermes.chat(chat("Hi"), tools=[odd["function"] | {"strict": True}])


class Upload(pydantic.BaseModel):
    tags: set[str]
    file: Path
    price: pydantic.condecimal()
    counts: dict[pydantic.constr(pattern="^[a-z]$"), int]


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (
            Upload.model_json_schema(),
            '{"tags": ["a"], "file": "/a", "price": 1.5, "counts": {"a": 1}}',
            '{"tags": [], "file": "", "price": 1, "counts": {"a": "1"}}',
        ),
        ({"propertyNames": TEXT, "additionalProperties": TEXT}, '{"a": "b"}', '{"a": 1}'),
        ({"propertyNames": {"type": "string", "enum": ["a"]}}, '{"a": 1}', '{"b": 1}'),
        (TEXT | {"format": "email", "pattern": "^(?!\\.).*$"}, '"a@b.cd"', '"a"'),
    ],
)
def test_schemas_from_pydantic_and_zod_are_served(hermes, schema, right, wrong):
    assert say(hermes, right, schema=schema).text == right
    with pytest.raises(RuledOut):
        say(hermes, wrong, schema=schema)


def test_a_last_message_of_the_assistants_is_continued(hermes):
    assert prompt_of(hermes, chat("Hi", "It is ")).endswith("assistant\nIt is ")
    assert prompt_of(hermes, chat("Hi", "")) == prompt_of(hermes, chat("Hi"))
    new_turn = prompt_of(hermes, chat("Hi", "It is"), variables={"add_generation_prompt": True})
    assert new_turn.endswith("It is<|im_end|><|im_start|>assistant\n")
    assert say(hermes, "1}", chat("Hi", '{"a": '), schema={"type": "object"}).text == "1}"
    for begun in ({"content": "<think>Hm,"}, {"content": "", "reasoning_content": "Hm,"}):
        reply = say(hermes, " so</think>No", [*chat("Hi"), {"role": "assistant", **begun}])
        assert (reply.reasoning, reply.text) == (" so", "No")


def test_what_a_prefill_has_begun_is_continued(hermes):
    asked = {"schema": {"properties": {"city": TEXT}}}
    for begun in ('{"city":"', '{\n  "city": "', '<think>a</think>\n\n{"city": "'):
        assert say(hermes, 'Rome"}', chat("Hi", begun), **asked).text == 'Rome"}'
    with pytest.raises(UsageError, match="does not begin JSON"):
        hermes.chat(chat("Hi", "Sure: "), **asked)
    assert say(hermes, "yes", chat("Hi", "I say "), regex="yes|no").text == "yes"
    reply = say(hermes, CALL[22:], chat("Hi", CALL[:22]), tools=TOOLS, tool_choice="required")
    assert (reply.text, calls_of(reply)) == ("", CALLS[1:])


def test_a_prefill_keeps_a_system_prompt_that_only_a_last_user_turn_shows(model_with):
    source = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}"
        "[{{ messages[0].content if loop.last }}{{ m.content }}]{% else %}{{ m.content }}"
        "{% endif %}{% endfor %}"
    )
    assert prompt_of(model_with(source), chat("Hi", "So", system="Sir:")) == "[Sir:Hi]So"


def test_a_stop_string_ends_the_answer_and_not_reasoning_or_a_call(hermes):
    reply = say(hermes, "<think>\na\n\nb</think>\n\nyes\nno", stop="\n")
    assert (reply.reasoning, reply.text) == ("a\n\nb", "yes")
    for stop in ("\n", "</tool_call>"):
        assert calls_of(say(hermes, CALL, tools=TOOLS, stop=stop)) == CALLS[1:]
    reply = say(hermes, "<think>a</think>yes", stop="</think>")
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("a", "", "stop")


def test_a_pattern_that_spells_the_tags_governs_the_reasoning_too(hermes):
    text = "<think>abc</think>yes"
    assert say(hermes, text, regex="<think>[a-z]+</think>(yes|no)").text == text


def test_naming_the_wrapper_in_a_message_does_not_drop_it(model_with):
    model = model_with(template(system="{{ '<think> and <response>' if thinking }}"))
    text = "<response>\n <a/>\n</response>"
    assert say(model, text, chat("Write XML rooted at <response>.")).text == text


def test_llama_3_may_call_after_text_or_twice(model_with):
    model, call = model_with(*FORMATS["bare json"][:2]), '{"name": "note_all", "parameters": {}}'
    reply = say(model, f"Let me see. <|python_tag|>{call}; {call}", tools=TOOLS)
    assert (reply.text, calls_of(reply)) == ("Let me see.", CALLS[1:] * 2)
    with pytest.raises(RuledOut):
        say(model, '<|python_tag|>{"name": "other"', tools=TOOLS)


class Tree(pydantic.BaseModel):
    name: str
    children: list["Tree"] = []


def xml_call(**arguments):
    written = (f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{''.join(written)}</function>\n</tool_call>"


MANY = {f"k{n}": {"type": "integer"} for n in range(70)}


@pytest.mark.parametrize(
    ("schema", "right", "meant", "wrong"),
    [
        (Tree.model_json_schema(), {"name": 12}, {"name": "12"}, {"bogus": 1}),
        (
            {"properties": {"a": {"oneOf": [{"const": "x"}, {"const": "y"}]}}},
            {"a": "y"},
            None,
            {"a": "z"},
        ),
        ({"properties": {"a": {"allOf": [{"enum": ["x"]}]}}}, {"a": "x"}, None, {"a": "z"}),
        ({"properties": {"kg (net)": {"type": "integer"}}}, {"kg (net)": 1}, None, {"kg": 1}),
        ({"properties": {"a": TEXT | {"pattern": r"(?i)^a\$"}}}, {"a": "A$1"}, None, {"a": "b"}),
        (
            {"properties": {"a": {"type": "array"}}},
            {"a": '["</parameter>"]'},
            {"a": ["</parameter>"]},
            {"a": 1},
        ),
        ({"properties": MANY}, {"k69": 1}, None, {"k70": 1}),
    ],
)
def test_xml_arguments_follow_their_schema(model_with, schema, right, meant, wrong):
    model, tools = (
        model_with(FORMATS["xml"].template),
        [{"name": "f", "parameters": schema, "strict": True}],
    )
    assert calls_of(say(model, xml_call(**right), tools=tools)) == [("f", meant or right)]
    with pytest.raises(RuledOut):
        say(model, xml_call(**wrong), tools=tools)


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize(
    "odd", [TEXT | {"enum": []}, {"type": "integer", "minimum": 2, "maximum": 1}, {"$ref": "#/no"}]
)
def test_an_argument_that_nothing_fits_does_not_refuse_the_tool(model_with, name, odd):
    call = CALL.replace("note_all", "f") if name == "hermes" else xml_call()
    reply = say(model_with(FORMATS[name].template), call, tools=[tool("f", [], a=odd)])
    assert calls_of(reply) == [("f", {})]


def test_a_template_gets_the_optional_fields_that_it_needs(model_with):
    needs = "{% for t in tools or [] %}{{ t.function.description + t.function.parameters.type }}"
    needs += "{% endfor %}"
    needs += "{% for m in messages %}{{ raise_exception('Empty') if m.role == 'assistant' "
    model = model_with(
        needs + "and not m.content and not m.tool_calls }}{% endfor %}" + HERMES.template
    )
    silent = [*chat("Hi"), {"role": "assistant", "content": None}, *chat("Hello?")]
    assert prompt_of(model, silent, tools=[{"name": "f"}]).startswith("object")


GEMMA4_TOKENS = ["<|channel>", "<channel|>"]


@pytest.mark.parametrize("prompt", ["", "<|channel>thought\n"])
def test_gemma_4s_thought_channel_is_known_to_a_template_that_only_strips_it(model_with, prompt):
    source = template(system="{% set thought_end = '<channel|>' %}", prompt=prompt)
    thought = "<|channel>thought\nHm\n<channel|>".removeprefix(prompt)
    reply = say(model_with(source, GEMMA4_TOKENS), thought + "yes", regex="yes|no")
    assert (reply.reasoning, reply.text) == ("Hm", "yes")


def test_text_beside_a_call_is_left_out_if_it_would_end_the_turn(model_with):
    """As in Gemma 4, calls, results and the answer share one turn, which any text ends."""
    source = (
        "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}<|im_start|>"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
        "{{ messages[-1].content if m.tool_calls and messages[-1].role == 'tool' }}"
        "{{ m.content + '<|im_end|>' if m.content }}{% endfor %}"
    )
    result = {"role": "tool", "tool_call_id": "callid000", "content": "R0"}
    messages = [*chat("Hi"), assistant(("note_all", {}), content="Let me see."), result]
    assert prompt_of(model_with(source), messages, tools=TOOLS).endswith("</tool_call>R0")
    assert "Let me see." in prompt_of(model_with(source), [*messages, *chat("?")], tools=TOOLS)
    assert "Let me see." in prompt_of(model_with(HERMES.template), messages, tools=TOOLS)


@pytest.mark.parametrize("keywords", [{}, {"tools": TOOLS}])
def test_a_template_that_takes_one_system_message_gets_one(model_with, hermes, keywords):
    refusal = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('No') }}"
    strict = model_with(refusal + "{% endfor %}" + HERMES.template)
    a, b, c = ({"role": "system", "content": it} for it in "ABC")
    assert prompt_of(strict, [a, b, *chat("Hi"), c], **keywords).endswith(
        "<|im_start|>system\nA\n\nB<|im_end|><|im_start|>user\nHi<|im_end|>"
        "<|im_start|>user\nC<|im_end|><|im_start|>assistant\n"
    )
    assert prompt_of(hermes, [a, b, *chat("Hi"), c], **keywords).count("system") == 3


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("'it's the dogs' bone'", "it's the dogs' bone"),
        ('"say "hi""', 'say "hi"'),
        ("'one\ntwo'", "one\ntwo"),
        ("''", ""),
        (r"'f(\'a\')\n\\ \d \xe9\u00e9'", "f('a')\n\\ \\d éé"),
    ],
)
def test_a_template_that_escapes_nothing_lets_strings_hold_quotes(model_with, written, meant):
    model = model_with(*FORMATS["python, unescaped"][:2])
    call = f"<|tool_call_start|>[note(text={written}, tags=[{written}])]<|tool_call_end|>"
    reply = model.chat(chat("Hi"), tools=TOOLS, samplers=[saying(model.tokenizer, call)])
    streamed_arguments(reply)
    assert calls_of(reply) == [("note", {"text": meant, "tags": [meant]})]


def test_reasoning_is_continued_although_the_template_keeps_it_only_before_calls(model_with):
    kept = "{% if m.tool_calls %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
    source = template(reasoning=kept, prompt="<|channel>thought\n<channel|>")
    model = model_with(source, GEMMA4_TOKENS)
    reply = say(model, " so<channel|>No", [*chat("Hi"), assistant(reasoning_content="Hm,")])
    assert model.tokenizer.decode(reply.prompt_tokens).endswith("assistant\n<|channel>thought\nHm,")
    assert (reply.reasoning, reply.text) == (" so", "No")


@pytest.mark.parametrize("keywords", [{}, {"tool_choice": "required"}, {"regex": "yes"}])
def test_granite_3_may_open_its_calls_with_plain_text(model_with, keywords):
    source, tokens, spelt = FORMATS["described, not written"]
    model, asked = model_with(source, tokens), {"tools": TOOLS, "parallel_tool_calls": True}
    before = "" if keywords else "Let me see."
    reply = say(model, before + spelt.replace(tokens[0], "<tool_call>"), **asked, **keywords)
    assert (reply.text, calls_of(reply)) == (before, CALLS)
    for opening in ("<tool_call>", tokens[0]):
        with pytest.raises(RuledOut):
            say(model, f'{before}{opening}[{{"name": "other"', **asked, **keywords)
