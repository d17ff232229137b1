import json

import pytest

from support.chats import chat
from support.servers import JSON, begin, serving

openai = pytest.importorskip("openai")

TEXT = "Tom lost his ball."
PREDICATE = {"type": "predicate", "name": "sad", "instructions": "Tom is sad."}
LEVELS = [{"label": "no"}, {"label": "a bit"}, {"label": "very", "description": "He cries."}]


def close_to(expected):
    return pytest.approx(expected, rel=1e-4, abs=0)


def choice(*values):
    return {"type": "choice", "instructions": "What?", "choices": [{"value": it} for it in values]}


def decide(client, questions, input=TEXT, **fields):
    """The client does not validate a reply, so this does."""
    raw = client.decisions.with_raw_response.create(
        model="any", input=input, questions=questions, **fields
    )
    return openai.types.Decision.model_validate_json(raw.text, strict=True)


def test_each_kind_of_question_gets_the_librarys_probabilities(client, model):
    def expected(question, options):
        return model.choose(chat(f"{TEXT}\n\n{question}"), options).probabilities

    rating = {"type": "score", "instructions": "How sad?", "levels": LEVELS}
    sad, what, how = decide(client, [PREDICATE, choice("ball", "cat"), rating]).answers
    assert [(it.type, it.name) for it in (sad, what, how)] == [
        ("predicate", "sad"),
        ("choice", None),
        ("score", None),
    ]
    question = "Tom is sad.\nIs that so? Answer Yes or No."
    assert sad.probability == close_to(expected(question, ["Yes", "No"])["Yes"])

    shares = {it.value: it.probability for it in what.probabilities}
    question = "What?\nAnswer with exactly one of these:\n- ball\n- cat"
    assert shares == close_to(expected(question, ["ball", "cat"]))
    assert shares[what.choice] == what.confidence == max(shares.values())

    shares = {it.label: it.probability for it in how.probabilities}
    question = "How sad?\nAnswer with exactly one of these:\n- no\n- a bit\n- very: He cries."
    assert shares == close_to(expected(question, ["no", "a bit", "very"]))
    assert [(it.value, it.label) for it in how.probabilities] == [
        (0, "no"),
        (1, "a bit"),
        (2, "very"),
    ]
    assert how.score == pytest.approx(shares["a bit"] + 2 * shares["very"])


def test_a_boolean_differs_from_its_text(client):
    [answer] = decide(client, [choice(True, "true", False)]).answers
    assert [it.value for it in answer.probabilities] == [True, "true", False]


def test_items_are_read_as_a_transcript(client):
    items = [
        {"role": "user", "content": [{"type": "input_json", "data": {"a": 1}}]},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "gone"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Oh."}]},
    ]
    transcript = 'user: {"a": 1}\nc calls look: {}\noutput of c: gone\nassistant: Oh.'
    got, expected = (decide(client, [PREDICATE], it).answers[0] for it in (items, transcript))
    assert got.probability == close_to(expected.probability)


def test_questions_share_their_input_and_are_counted(server, client):
    before = server.metric("prompt_tokens_total")
    usage = decide(client, [PREDICATE, choice("a", "b")], "Sue found a shell. " * 4).usage
    assert 20 < usage.input_tokens_details.cached_tokens < usage.input_tokens == usage.total_tokens
    assert server.metric("prompt_tokens_total") - before == usage.input_tokens


@pytest.mark.parametrize(
    ("questions", "input", "message"),
    [
        ([], TEXT, "questions"),
        ([PREDICATE] * 401, TEXT, "400"),
        ([choice("a")], TEXT, "choices"),
        ([choice("a", "a")], TEXT, "2 times"),
        ([PREDICATE], "word " * 9999, "tokens"),
        ([PREDICATE], [{"role": "user"}], "lacks"),
        ([PREDICATE], [{"role": "user", "content": [{"type": "input_image"}]}], "only text"),
    ],
    ids=["none", "too many", "one choice", "repeated", "too long", "no content", "image"],
)
def test_bad_requests_are_refused(client, questions, input, message):
    with pytest.raises(openai.BadRequestError, match=message):
        decide(client, questions, input)


@pytest.mark.lengthy
def test_a_decision_shares_the_queue_and_ends_with_its_connection(endless):
    body = {"input": "a " * 150_000, "questions": [PREDICATE]}
    with serving(endless, "--parallel", 1, "--queue", 0) as server:
        with server.connect() as connection:
            begin(connection)
            server.wait_for("active_choices", 1)
            assert server.ask("/v1/decisions", body).status == 429
        server.wait_for("active_choices", 0)
        with server.connect() as connection:
            connection.request("POST", "/v1/decisions", json.dumps(body), JSON)
            server.wait_for("active_choices", 1)
        server.wait_for("active_choices", 0)
        assert server.metric('requests_total{status="disconnected"}') == 2
