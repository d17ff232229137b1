"""Responses, Messages and Chat Completions, each held to its own client's types."""

import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from support.chats import chat
from support.forecaster import ANSWER, KEY, PLACE, THOUGHT
from support.servers import serving

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Sky"}
IMAGE = "data:image/png;base64,"


def request(route, text, most=500, tools=False, **more):
    """The same request, in the words of each protocol."""
    function = WEATHER | {"parameters": SCHEMA}
    body, tool = {
        CHAT: (
            {"messages": chat(text, system="Be brief."), "max_tokens": most},
            {"type": "function", "function": function},
        ),
        RESPONSES: (
            {"input": text, "instructions": "Be brief.", "max_output_tokens": most},
            {"type": "function", "strict": None, **function},
        ),
        MESSAGES: (
            {"messages": chat(text), "system": "Be brief.", "max_tokens": most},
            WEATHER | {"input_schema": SCHEMA},
        ),
    }[route]
    return {"model": "any", **body, **({"tools": [tool]} if tools else {}), **more}


def types_of(route):
    """The client's types of a whole reply and of an event."""
    if route == MESSAGES:
        types = pytest.importorskip("anthropic.types")
        return types.Message, types.RawMessageStreamEvent
    return (
        (Response, ResponseStreamEvent)
        if route == RESPONSES
        else (ChatCompletion, ChatCompletionChunk)
    )


def validated(kind, data):
    return pydantic.TypeAdapter(kind).validate_json(json.dumps(data), strict=True)


def parts_of(route, reply):
    """The reasoning, the text and each call's arguments, of a validated reply."""
    if route == CHAT:
        message = reply.choices[0].message
        calls = [json.loads(it.function.arguments) for it in message.tool_calls or []]
        return getattr(message, "reasoning_content", ""), message.content or "", calls
    if route == RESPONSES:
        thought = [it.content[0].text for it in reply.output if it.type == "reasoning"]
        calls = [json.loads(it.arguments) for it in reply.output if it.type == "function_call"]
        return "".join(thought), reply.output_text, calls
    joined = (
        "".join(getattr(it, name, "") for it in reply.content) for name in ("thinking", "text")
    )
    return *joined, [it.input for it in reply.content if it.type == "tool_use"]


def pieces_of(route, events):
    """The pieces of reasoning, of text and of arguments in validated events."""
    if route == CHAT:
        deltas = [it.choices[0].delta for it in events]
        calls = [call.function.arguments for it in deltas for call in it.tool_calls or []]
        found = (
            [getattr(it, "reasoning_content", "") for it in deltas],
            [it.content for it in deltas],
            calls,
        )
    elif route == RESPONSES:
        assert [it.sequence_number for it in events] == list(range(len(events)))
        kinds = "reasoning_text", "output_text", "function_call_arguments"
        found = (
            [it.delta for it in events if it.type == f"response.{kind}.delta"] for kind in kinds
        )
    else:
        deltas = [it.delta for it in events if it.type == "content_block_delta"]
        found = (
            [getattr(it, name, "") for it in deltas]
            for name in ("thinking", "text", "partial_json")
        )
    return [list(filter(None, pieces)) for pieces in found]


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("tools", [False, True])
def test_every_reply_and_event_has_its_clients_type(forecaster, route, tools):
    whole_type, event_type = types_of(route)
    body = request(
        route, "Do think.", tools=tools, thinking={"type": "enabled", "budget_tokens": 99}
    )
    expected = (THOUGHT, "", [PLACE]) if tools else (THOUGHT, ANSWER, [])
    reply = forecaster.ask(route, body).body
    assert parts_of(route, validated(whole_type, reply)) == expected
    assert reply["timings"]["predicted_n"] > len(THOUGHT) and reply["timings"]["predicted_ms"] > 0
    events = [validated(event_type, it) for it in forecaster.events(route, body)]
    thought, text, arguments = pieces_of(route, events)
    assert ("".join(thought), "".join(text)) == expected[:2]
    assert "".join(arguments) == (json.dumps(PLACE) if tools else "")
    assert len(arguments if tools else text) > 4


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("most", [0, 5, 55])
@pytest.mark.lengthy
def test_a_reply_that_is_cut_short_says_so_and_makes_no_call(forecaster, route, most):
    whole_type, event_type = types_of(route)
    body = request(route, "Hi", most, tools=True)
    reply, events = forecaster.ask(route, body).body, forecaster.events(route, body)
    assert parts_of(route, validated(whole_type, reply))[2] == []
    for event in events:
        validated(event_type, event)
    ending = {CHAT: '"length"', RESPONSES: '"incomplete"', MESSAGES: '"max_tokens"'}[route]
    assert ending in json.dumps(reply) and ending in json.dumps(events[-2:])


@pytest.mark.parametrize("tools", [False, True])
def test_the_three_protocols_give_the_librarys_tokens(server, model, tools):
    settings = {"temperature": 0.8, "top_p": 0.95, "seed": 3}
    functions = [WEATHER | {"parameters": SCHEMA}] if tools else None
    list(
        expected := model.chat(
            chat("Hi", system="Be brief."), tools=functions, max_tokens=20, **settings
        )
    )
    for route in (CHAT, RESPONSES, MESSAGES):
        reply = server.ask(route, request(route, "Hi", 20, tools, **settings)).body
        assert parts_of(route, validated(types_of(route)[0], reply))[1] == expected.text
        assert reply["timings"]["prompt_n"] + reply["timings"]["cache_n"] == len(
            expected.prompt_tokens
        )
    counted = server.ask(f"{MESSAGES}/count_tokens", request(MESSAGES, "Hi", tools=tools)).body
    assert counted == {"input_tokens": len(expected.prompt_tokens)}


def test_a_previous_response_stands_for_its_conversation_but_not_its_instructions(client, model):
    settings = {"model": "", "max_output_tokens": 8, "temperature": 0}
    first = client.responses.create(input="Hi", instructions="Be brief.", **settings)
    assert client.responses.retrieve(first.id) == first
    expected = model.chat(chat("Hi", first.output_text, "More"), max_tokens=8, temperature=0)
    more, text = {"role": "user", "content": "More"}, "".join(expected)
    for given in (
        {"previous_response_id": first.id, "input": "More"},
        {"input": [*chat("Hi"), *first.output, more]},
        {"input": [*chat("Hi"), {"type": "item_reference", "id": first.output[0].id}, more]},
    ):
        second = client.responses.create(**given, **settings)
        assert (second.output_text, second.usage.input_tokens) == (
            text,
            len(expected.prompt_tokens),
        )


@pytest.mark.parametrize(
    ("route", "role"), [(RESPONSES, "assistant"), (MESSAGES, "assistant"), (MESSAGES, "user")]
)
def test_adjacent_messages_of_one_role_are_lines_of_one_turn(server, model, route, role):
    """This model's template refuses roles that do not alternate."""
    before, after = (chat("Hi"), chat("More")) if role == "assistant" else ([], [])
    split = [*before, *({"role": role, "content": it} for it in ("Tom ran", "far")), *after]
    whole = [*before, {"role": role, "content": "Tom ran\nfar"}, *after]
    expected = model.chat(whole, max_tokens=8, temperature=0)
    body = {"input" if route == RESPONSES else "messages": split, "max_tokens": 8, "temperature": 0}
    reply = server.ask(route, body).body
    assert parts_of(route, validated(types_of(route)[0], reply))[1] == "".join(expected)
    assert reply["timings"]["prompt_n"] + reply["timings"]["cache_n"] == len(expected.prompt_tokens)


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES])
def test_a_field_of_chat_completions_is_not_silently_dropped(server, route):
    form = {"type": "json_schema", "json_schema": {"schema": {"const": "abcdef"}}}
    body = request(route, "Hi", response_format=form, stop=["e"])
    reply = validated(types_of(route)[0], server.ask(route, body).body)
    assert parts_of(route, reply)[1] == '"abcd'


def test_a_response_that_is_unstored_deleted_or_displaced_gets_a_clear_error():
    setup = "from harness.server import store; store.MAX_BYTES = 6000"
    with serving(setup=setup) as server, server.client() as client:

        def create(**fields):
            return client.responses.create(model="", input="Hi", max_output_tokens=1, **fields).id

        oldest, *_, deleted, newest = [create() for _ in range(12)]
        client.responses.delete(deleted)
        for gone in (create(store=False), deleted, oldest):
            with pytest.raises(openai.NotFoundError, match="Send the whole conversation"):
                create(previous_response_id=gone)
        assert create(previous_response_id=newest)


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "file_search"),
        (RESPONSES, {"input": chat([{"type": "input_image", "image_url": IMAGE}])}, "input_image"),
        (RESPONSES, {"input": [{"type": "computer_call_output", "output": {}}]}, "computer_call"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"input": []}, "no input"),
        (RESPONSES, {"input": "a " * 9000}, "context"),
        (
            MESSAGES,
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "web_search",
        ),
        (MESSAGES, {"messages": chat([{"type": "image", "source": {}}])}, "image"),
        (
            MESSAGES,
            {"messages": chat([{"type": "tool_result", "content": [{"type": "document"}]}])},
            "document",
        ),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"messages": 3}, "messages"),
        ("/detokenize", {"tokens": [10**9]}, "vocabulary"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, route, fields, named):
    refused = server.ask(
        route, request(route if route in (RESPONSES, MESSAGES) else CHAT, "Hi") | fields
    )
    assert refused.status == 400 and named in refused.body["error"]["message"]
    if route == MESSAGES:
        validated(pytest.importorskip("anthropic.types").ErrorResponse, refused.body)


def test_anthropics_client_gets_its_own_errors_models_and_stop_sequence(forecaster):
    anthropic = pytest.importorskip("anthropic")
    root, body = forecaster.url.removesuffix("/v1"), request(MESSAGES, "Do think.")
    with anthropic.Anthropic(base_url=root, api_key="wrong") as client:
        with pytest.raises(anthropic.AuthenticationError) as refused:
            client.messages.create(**body)
        assert (
            validated(anthropic.types.ErrorResponse, refused.value.body).error.type
            == "authentication_error"
        )
    with anthropic.Anthropic(base_url=root, api_key=KEY) as client:
        [listed] = client.models.with_raw_response.list().json()["data"]
        assert validated(anthropic.types.ModelInfo, listed).id == "model.bin"
        reply = client.messages.create(**body, stop_sequences=["rain", " sun"])
        assert [it.text for it in reply.content] == ["It is"]  # Thinking was not asked for.
        assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", " sun")


def test_tokenize_and_detokenize_are_inverses(server, model):
    text = "The naïve list 東"
    ids = server.ask("/tokenize", {"content": text}).body["tokens"]
    assert ids == model.tokenizer.encode(text, bos=False)
    assert server.ask("/detokenize", {"tokens": ids}).body["content"] == text
    for body in ({"content": text, "add_special": True}, {"prompt": text}):
        assert server.ask("/tokenize", body).body["tokens"] == model.tokenizer.encode(text)
    pieces = server.ask("/tokenize", {"content": text, "with_pieces": True}).body["tokens"]
    assert [it["piece"] for it in pieces[-3:]] == [[byte] for byte in "東".encode()]
