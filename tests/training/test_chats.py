import json
from collections import Counter

import numpy as np
import pytest

from harness.chat.template import chat_ids
from harness.contracts import Options
from harness.errors import HarnessError
from harness.formats.seeded import seeded_checkpoint
from harness.plugins import installed
from harness.tokenizer.loading import load_tokenizer
from harness.trainer import IGNORED
from harness.training.data import prepare
from harness.training.mpi import Shard
from harness.training.settings import DataSettings
from support.chats import chat
from support.scripted import CHATML, IM_END, TINY
from support.vocabularies import write_tokenizer

CHATS = [
    chat("Hi", "Hello."),
    chat("What is 2 + 2?", "4", "And twice that?", "It is 8.", system="Be brief."),
    chat("naïve 東京 🦙", "\n padded \n", "Little?", ".", "a\tb", "c\n\nd"),
]
# SmolLM2's format, with the tags from which transformers makes its masks.
TAGGED = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n{% endif %}"
    "{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)


@pytest.fixture
def tokenizer(tmp_path):
    return load_tokenizer(write_tokenizer(tmp_path / "tokenizer.bin", TINY.vocab_size, CHATML))


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(lines, context=200, tokenizer=tokenizer, seed=0):
        texts = (
            line if isinstance(line, str) else json.dumps({"messages": line}) for line in lines
        )
        (tmp_path / "a.jsonl").write_text("\n".join(texts))
        settings = DataSettings(str(tmp_path / "a.jsonl"))
        return prepare(settings, tmp_path / "cache", context, seed, tokenizer=tokenizer)

    return load


def learnt(data, batch):
    """Each row's targets as text, with a bar for the end of a turn."""

    def spell(token):
        return "|" if token == IM_END else data.tokenizer.decode([token])

    return ["".join(map(spell, row[row != IGNORED].tolist())) for row in batch[1]]


def test_tokens_and_masks_are_those_of_transformers(load, smollm2):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(smollm2)
    tokens, targets = load(CHATS, tokenizer=load_tokenizer(smollm2)).validation()
    for messages, inputs, wanted in zip(CHATS, tokens, targets, strict=True):
        marked = theirs.apply_chat_template(
            messages, chat_template=TAGGED, return_dict=True, return_assistant_tokens_mask=True
        )
        assert marked["input_ids"] == theirs.apply_chat_template(messages)["input_ids"]
        ids, mask = marked["input_ids"][:-1], marked["assistant_masks"][:-1]  # less the last "\n"
        expected = np.where(mask, ids, IGNORED)[1:].tolist()
        assert inputs[: len(expected)].tolist() == ids[:-1]
        assert wanted.tolist() == expected + [IGNORED] * (len(wanted) - len(expected))


def test_only_replies_and_their_ends_are_learnt(load):
    unwanted = chat("q", "bad", "q", "good", "unanswered")
    unwanted[1]["weight"] = 0
    greeting = [{"role": "assistant", "content": "hello"}, *chat("q", "r")]
    data = load(
        [chat("a", "b", "c", "d", system="e"), chat("q", "<|im_end|>x"), unwanted, greeting]
    )
    assert learnt(data, data.validation()) == ["b|d|", "<|im_end|>x|", "good|", "r|"]


def with_template(tokenizer, template):
    tokenizer.chat_template = template
    return tokenizer


def test_a_template_that_rewrites_earlier_replies_gives_a_row_for_each(load, tokenizer):
    template = (
        "{% for m in messages %}<|im_start|>"
        "{{ m.content if loop.last else m.content.split(':')[-1] }}<|im_end|>{% endfor %}"
        "<|im_start|>"
    )
    data = load([chat("q", "hm:a", "r", "so:b")], tokenizer=with_template(tokenizer, template))
    assert learnt(data, data.validation()) == ["hm:a|", "so:b|"]


# As in Mistral's templates, the system message is written only beside the last message.
MOVING_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}<|im_start|>"
    "{{ messages[0].content + ' ' if loop.last }}{{ m.content }}:"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("system", ["Hi", "Be brief, and answer in numbers."])
def test_a_template_that_moves_the_system_message_is_prompted_as_in_a_chat(load, tokenizer, system):
    messages = chat("2", "4", "3", "9", system=system)
    data = load([messages], tokenizer=with_template(tokenizer, MOVING_SYSTEM))
    assert learnt(data, data.validation()) == ["4|", "9|"]
    for row, end in zip(data.validation()[0].tolist(), (2, 4), strict=True):
        prompt = chat_ids(data.tokenizer, messages[:end])
        assert row[: len(prompt)] == prompt


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "a", "reasoning_content": "so"},
        {"content": "a", "reasoning": "so"},
        {"content": "so</think>a"},
    ],
)
@pytest.mark.parametrize("is_written", [False, True])
def test_reasoning_is_learnt_or_the_run_says_that_it_cannot_be(load, tokenizer, reply, is_written):
    turn = "m.reasoning_content }}{{ m.content" if is_written else "m.content.split('>')[-1]"
    template = "{% for m in messages %}<|im_start|>{{ " + turn + " }}<|im_end|>{% endfor %}"
    tokenizer = with_template(tokenizer, template + "<|im_start|>")
    data = load([[*chat("q"), {"role": "assistant", **reply}]], tokenizer=tokenizer)
    assert learnt(data, data.validation())[0].startswith("so") == is_written
    assert any("does not write reasoning" in note for note in data.notes) != is_written


def test_an_empty_reply_among_others_is_only_context(load):
    data = load([chat("q", "", "r", "a")])
    assert learnt(data, data.validation()) == ["a|"]


def test_a_template_that_never_stops_is_refused(load, tokenizer):
    template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    with pytest.raises(HarnessError, match="no stop token"):
        load([chat("q", "a")], tokenizer=with_template(tokenizer, template))


def test_long_conversations_are_cut_or_left_out_and_counted(load):
    chats = [
        chat("q", "a"),
        chat("q", "b" * 99),
        chat("q" * 99, "c"),
        chat("q", "d", "q" * 99, "e"),
    ]
    for _ in range(2):  # the second time from the cache
        data = load(chats, context=30)
        first, second, third = learnt(data, data.validation())
        assert (first, set(second), third) == ("a|", {"b"}, "d|")
        assert data.validation()[0].shape == (3, 30)
        assert "3 of 4" in data.notes[-1] and "2 cut short there, and 1 left" in data.notes[-1]
    with pytest.raises(HarnessError, match="Raise --ctx"):
        load(chats, context=5)


def test_each_pass_takes_every_conversation_that_is_not_held_out_once(load):
    data = load([chat("q", str(n)) for n in range(70)])
    held_out = learnt(data, data.validation())
    rows = [row for step in range(14) for row in learnt(data, data.batch(step, 9))]
    assert len(held_out) == 7
    for one_pass in (rows[:63], rows[63:]):
        assert Counter(one_pass + held_out) == Counter(f"{n}|" for n in range(70))
    assert rows[:63] != rows[63:]


@pytest.mark.parametrize("copies", [1, 2])
def test_a_conversation_is_held_out_with_all_its_rows_and_copies(load, tokenizer, copies):
    chats = [chat("a", str(n), "b", str(n), "c", str(n), system="s") for n in range(50)]
    data = load(chats * copies, tokenizer=with_template(tokenizer, MOVING_SYSTEM))
    held_out = Counter(learnt(data, data.validation()))
    assert list(held_out.values()) == [3] * 5
    trained = Counter(learnt(data, data.batch(0, 45 * 3 * copies)))
    assert trained == {f"{n}|": 3 * copies for n in range(50) if f"{n}|" not in held_out}
    assert f"in {45 * copies} conversations, with {5 * copies} more held out" in "".join(data.notes)


def test_copies_do_not_make_a_small_set_large_enough_to_hold_out(load):
    assert not load([chat("q", str(n)) for n in range(10)] * 10).validates


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ('{"messages": [', "not JSON"),
        ("[]", "not a JSON object"),
        ("1", "not a JSON object"),
        ('{"text": "a"}', "no assistant's reply"),
        ('{"messages": "a"}', "needs a list"),
        ([{"speaker": "human", "value": "a"}], "needs a role"),
        ([*chat("q"), {"role": "bot", "content": "a"}], "role 'bot'"),
        (chat("q", 2), "message 2 is of type int"),
        (chat("q"), "no assistant's reply"),
        (chat("q", "\ud800"), "not text"),
        ([*chat("q"), {"role": "assistant", "content": "a", "weight": 0.5}], "0 or 1"),
    ],
)
def test_a_malformed_line_is_reported_with_its_number(load, line, fault):
    with pytest.raises(HarnessError, match=rf"a\.jsonl, line 3\b.*{fault}"):
        load([chat("q", "a"), "", line])


def test_a_line_that_the_template_refuses_is_reported_with_its_number(load):
    with pytest.raises(HarnessError, match=r"line 2: .*take turns"):
        load([chat("q", "a"), chat("q") + chat("q", "a")], tokenizer=None)


@pytest.mark.parametrize("ranks", [1, 3, 9])
def test_trimmed_and_divided_rows_give_the_padded_batchs_gradient_for_less_work(ranks, monkeypatch):
    lengths = [5, 40, 4, 6, 5, 38, 3]
    tokens, targets = np.random.default_rng(0).integers(300, size=(2, len(lengths), 40))
    for row, length in zip(targets, lengths, strict=True):
        row[: length // 2] = row[length:] = IGNORED
    backend = installed().training_backend()
    whole, parts = (backend.trainer(seeded_checkpoint(TINY), Options()) for _ in range(2))
    sizes, compute = [], parts.compute
    monkeypatch.setattr(parts, "compute", lambda *a: sizes.append(a[0].size) or compute(*a))

    shares = Shard.of((tokens, targets), max_rows=7, backward=True).split(ranks)
    loss = sum(share.run(parts) for share in shares)
    assert loss == pytest.approx(whole.backward(tokens, targets), abs=1e-5)
    np.testing.assert_allclose(parts.gradients, whole.gradients, atol=1e-6)
    assert sum(sizes) < 0.6 * tokens.size
