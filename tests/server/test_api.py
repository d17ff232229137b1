"""The real openai client, against the library's replies."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from support.chats import chat
from support.oracle import transformers_logits
from support.servers import serving

HI = chat("Hi")
PAINT = {
    "type": "object",
    "properties": {"colour": {"$ref": "#/$defs/colour"}},
    "required": ["colour"],
    "$defs": {"colour": {"enum": ["red", "blue"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "paint", "parameters": PAINT}},
    {"type": "function", "function": {"name": "rest"}},
]
# The client warns of every call to /v1/completions.
uses_completions = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="module")
def smollm2_client(smollm2):
    with serving(smollm2, "--backend", "quant_int8") as server, server.client() as client:
        yield client


def test_any_name_reaches_the_model_and_the_reply_is_the_librarys(client, model):
    settings = {"seed": 3, "max_tokens": 30, "frequency_penalty": 0.5, "presence_penalty": 0.3}
    reply = client.chat.completions.create(model="gpt-x", messages=HI, n=2, user="me", **settings)
    assert reply.model == client.models.list().data[0].id == "demo"
    streams = [model.chat(HI, **settings | {"seed": seed}, top_p=1) for seed in (3, 4)]
    assert [it.message.content for it in reply.choices] == ["".join(it) for it in streams]
    assert [it.finish_reason for it in reply.choices] == [it.finish_reason for it in streams]
    assert reply.usage.prompt_tokens == len(streams[0].prompt_tokens)
    assert reply.usage.completion_tokens == sum(len(it.tokens) for it in streams)


def test_the_stream_helper_assembles_the_same_reply(client):
    asked = {"model": "", "messages": HI, "seed": 1, "max_completion_tokens": 40, "n": 2}
    asked |= {"stop": ["is ", "zz"], "logprobs": True, "top_logprobs": 2}
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    whole = client.chat.completions.create(**asked)
    for one, other in zip(streamed.choices, whole.choices, strict=True):
        assert (one.message.role, one.message.content) == ("assistant", other.message.content)
        assert (one.finish_reason, one.logprobs.content) == (
            other.finish_reason,
            other.logprobs.content,
        )
    assert streamed.usage.total_tokens == whole.usage.total_tokens


class Order(pydantic.BaseModel):
    size: Literal["small", "large"]
    urgent: bool


def test_parse_gives_a_pydantic_object(client, model):
    reply = client.chat.completions.parse(model="", messages=HI, response_format=Order, seed=1)
    expected = "".join(model.chat(HI, schema=Order, seed=1, top_p=1))
    assert reply.choices[0].message.parsed == Order.model_validate_json(expected)


@pytest.mark.parametrize("stream", [False, True])
def test_a_constrained_reply_that_is_cut_short_ends_with_length(client, stream):
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "o", "schema": Order.model_json_schema()},
    }
    reply = client.chat.completions.create(
        model="", messages=HI, response_format=wanted, max_tokens=3, stream=stream
    )
    assert (list(reply)[-1] if stream else reply).choices[0].finish_reason == "length"


@pytest.mark.needs_c
def test_a_tool_round_trip(smollm2_client):
    messages, named = chat("Paint it blue."), {"type": "function", "function": {"name": "paint"}}
    asked = {"model": "", "tools": TOOLS, "temperature": 0}
    with smollm2_client.chat.completions.stream(
        messages=messages, tool_choice=named, **asked
    ) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "paint")
    assert json.loads(call.function.arguments) == {"colour": "blue"}
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
    reply = smollm2_client.chat.completions.create(
        messages=messages, tool_choice="none", max_tokens=8, **asked
    )
    assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls
    assert reply.usage.prompt_tokens_details.cached_tokens > 100


@uses_completions
def test_echo_scores_a_token_array_as_transformers_does(client):
    from harness.sources.model_files import ModelFiles

    prompts = [[300, 310, 320, 330], [1, 400, 401]]
    reply = client.completions.create(
        model="", prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        logits = transformers_logits(ModelFiles("demo").checkpoint, prompt).astype(float)
        logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        first, *scores = choice.logprobs.token_logprobs
        assert first is None and choice.logprobs.top_logprobs[0] is None
        expected = logs[np.arange(len(prompt)), [*prompt[1:], logs[-1].argmax()]]
        np.testing.assert_allclose(scores, expected, atol=1e-4)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        np.testing.assert_allclose(best, logs.max(1), atol=1e-4)


@pytest.mark.parametrize(("most", "bias", "entries"), [(0, {}, 0), (1, {"2": 100}, 1)])
@uses_completions
def test_echo_has_an_entry_for_each_step_even_a_stop(client, model, most, bias, entries):
    text = "The naïve list"
    [choice] = client.completions.create(
        model="", prompt=text, echo=True, logprobs=0, max_tokens=most, logit_bias=bias
    ).choices
    count = len(model.tokenizer.encode(text))
    assert (choice.text, len(choice.logprobs.tokens)) == (text, count + entries)
    assert text[choice.logprobs.text_offset[count - 1] :] == choice.logprobs.tokens[count - 1]


def test_each_reply_under_mixed_load_equals_the_librarys_alone(server, model):
    draw, shared = random.Random(0), "A list is a mutable sequence of objects. " * 3

    def case(seed):
        settings = {
            "seed": seed,
            "max_tokens": draw.randint(1, 60),
            "temperature": draw.choice([0, 1]),
        }
        settings |= draw.choice([{}, {"top_k": 5}, {"presence_penalty": 1}, {"stop": "."}])
        return shared[: draw.choice([5, 60, 999])] + draw.choice(["", "If", "The"]), settings

    def served(case):
        return server.ask(
            "/v1/completions",
            {"prompt": case[0], "logprobs": 0, "prompt_cache_key": "one", **case[1]},
        ).body

    cases = list(map(case, range(80)))
    with ThreadPoolExecutor(24) as pool:
        replies = list(pool.map(served, cases))
    for (prompt, settings), reply in zip(cases, replies, strict=True):
        stream, [choice] = model.generate(prompt, logprobs=0, top_p=1, **settings), reply["choices"]
        assert choice["text"] == "".join(stream)
        scores = [entry["logprob"] for entry in stream.logprobs]
        assert choice["logprobs"]["token_logprobs"][: len(scores)] == scores
    assert sum(it["usage"]["prompt_tokens_details"]["cached_tokens"] > 10 for it in replies) > 20


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "one or more messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": chat("a " * 2000)}, "context"),
        ({"n": 65}, "n"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"temperature": -1}, "temperature"),
        ({"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        ({"logit_bias": {"99999": 1}}, "99999"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"logit_bias": {"5": True}}, "logit_bias"),
        ({"extra_body": {"typical_p": 0.5}}, "typical_p"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"response_format": {"type": "json_schema"}}, "schema"),
        ({"response_format": {"type": "json_object", "schema": {"$ref": "file:///a"}}}, "schema"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_400_that_names_its_fault(client, fields, named, stream):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        client.chat.completions.create(**{"model": "", "messages": HI, "stream": stream} | fields)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}


def test_other_routes_get_a_clear_404(client):
    with pytest.raises(openai.NotFoundError, match="This server has /v1/models"):
        client.moderations.create(model="", input="a")


@uses_completions
def test_a_prompt_past_the_context_has_the_code_that_clients_look_for(client):
    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(model="any", prompt="word " * 9999)
    assert refused.value.code == "context_length_exceeded"


def complete(server, **fields):
    """The tokens of a completion, as they are spelt."""
    response = server.ask("/v1/completions", {"prompt": "The", "logprobs": 0} | fields)
    assert response.status == 200, response.body
    return tuple(response.body["choices"][0]["logprobs"]["tokens"])


def test_top_p_is_one_unless_it_is_given(server):
    by_default, whole, nucleus = (
        [complete(server, seed=seed, **fields) for seed in range(3)]
        for fields in ({}, {"top_p": 1}, {"top_p": 0.9})
    )
    assert by_default == whole != nucleus


def test_minus_one_is_a_random_seed_and_no_limit(server, model):
    assert len({complete(server, seed=-1, ignore_eos=True) for _ in range(3)}) == 3
    room = model.config.seq_len - len(model.tokenizer.encode("The")) + 1
    for field in ("max_tokens", "n_predict"):
        assert len(complete(server, ignore_eos=True, **{field: -1})) == room


def test_logit_bias_takes_llama_servers_forms(server, model):
    [token] = model.tokenizer.encode("a", bos=False)
    usual = complete(server, temperature=0, logit_bias=[])
    for bias in ([[token, 100]], {str(token): 100}, [["a", 100]], {"a": 100}):
        assert complete(server, temperature=0, logit_bias=bias) == (" a",) * 16
    assert " a" in usual
    assert " a" not in complete(server, temperature=0, logit_bias=[[token, False]])


@pytest.mark.parametrize(
    ("fields", "window"),
    [
        ({"repeat_penalty": 3}, 64),
        ({"repeat_penalty": 3, "repeat_last_n": 4}, 4),
        ({"repeat_penalty": 3, "repeat_last_n": -1}, 999),
        ({"repetition_penalty": 3}, 999),
    ],
)
def test_a_repetition_penalty_covers_its_window(server, model, fields, window):
    made = complete(server, temperature=0, max_tokens=90, ignore_eos=True, **fields)
    with model.sequence() as sequence:
        logits = sequence.feed(model.tokenizer.encode("The"))
        for spelling in made:
            recent = sequence.tokens[-window:]
            logits[recent] = np.where(logits[recent] > 0, logits[recent] / 3, logits[recent] * 3)
            logits[list(model.tokenizer.stop_ids)] = -np.inf
            token = int(logits.argmax())
            assert model.tokenizer.token_bytes(token).decode() == spelling
            logits = sequence.feed([token])


def test_a_regex_is_enforced(server):
    assert "".join(complete(server, regex="yes|no")) in ("yes", "no")


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "low"},
        {"response_format": {"type": "json_object"}, "stop": ["\n\n"]},
        {"response_format": {"type": "json_object"}, "tools": TOOLS[1:]},
    ],
)
def test_fields_that_agents_send_together_are_served(client, fields):
    reply = client.chat.completions.create(model="", messages=HI, max_tokens=4, **fields)
    assert reply.usage.completion_tokens > 0


def test_a_last_message_of_the_assistants_is_continued(server):
    def prompt_tokens(**fields):
        body = {"messages": chat("Hi", "It is"), "max_tokens": 1} | fields
        return server.ask("/v1/chat/completions", body).body["usage"]["prompt_tokens"]

    as_vllm_asks = prompt_tokens(continue_final_message=True, add_generation_prompt=False)
    assert prompt_tokens() == as_vllm_asks < prompt_tokens(continue_final_message=False)
