"""``Model.choose``, against transformers' probabilities of each option computed on its own."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

import harness
from harness.contracts import Options, TreeFeed
from harness.errors import BackendError, PromptTooLong, UsageError
from harness.formats.seeded import seeded_checkpoint
from harness.plugins import open_engine
from support.chats import chat
from support.checkpoints import write_llama2c
from support.oracle import transformers_model
from support.scripted import CHATML, IM_END, TINY
from support.vocabularies import write_tokenizer

ROOMY = replace(TINY, seq_len=128)
# They fork at several depths, and "ab" is the start of three others.
OPTIONS = ["abc", "ab", "abde", "abdf", "xy", "z"]


@pytest.fixture(scope="module")
def roomy_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roomy")
    write_tokenizer(folder / "tokenizer.bin", ROOMY.vocab_size, extra=CHATML)
    return write_llama2c(folder / "m.bin", seeded_checkpoint(ROOMY))


@pytest.fixture
def model(roomy_model):
    with harness.load(roomy_model, threads=1) as model:
        yield model


def shares(reference, texts, start):
    """The probability of each list of tokens from ``start`` on, as a share of their sum."""
    import torch

    totals = []
    for ids in texts:
        with torch.no_grad():
            logprobs = reference(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        totals.append(sum(logprobs[at - 1, ids[at]] for at in range(start, len(ids))))
    return torch.stack(totals).softmax(0).numpy()


def assert_close(result, expected):
    """Logarithms are compared, so that an unlikely option counts as much as a likely one."""
    got = list(result.probabilities.values())
    np.testing.assert_allclose(np.log(got), np.log(expected), rtol=0, atol=1e-3)


@pytest.mark.lengthy
def test_every_backend_gives_transformers_probabilities(roomy_model, backend):
    reference = transformers_model(seeded_checkpoint(ROOMY))
    with harness.load(roomy_model, backend, threads=1) as model:
        result = model.choose(chat("Hi"), OPTIONS)
        prompt = model.chat(chat("Hi")).prompt_tokens
        texts = [prompt + model.tokenizer.encode_parts([it], continues=True) for it in OPTIONS]
    texts[OPTIONS.index("ab")].append(IM_END)
    expected = shares(reference, texts, len(prompt))
    assert_close(result, expected)
    assert (result.choice, list(result.probabilities)) == (OPTIONS[expected.argmax()], OPTIONS)


@pytest.mark.lengthy
def test_real_weights_give_transformers_probabilities(smollm2):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    reference = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype="float32")
    messages = chat("Where is my money?", system="Reply with refund, refund_delayed or shipping.")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    replies = ["refund<|im_end|>", "refund_delayed", "shipping"]
    # The prompt's last space merges with an option, so the options differ from that token on.
    opening, cities = "The capital of France is ", ["Paris", "Lyon", "Saint-Étienne"]
    with harness.load(smollm2) as model:
        texts = [tokenizer.encode(prompt + reply) for reply in replies]
        result = model.choose(messages, ["refund", "refund_delayed", "shipping"])
        assert_close(result, shares(reference, texts, 1))
        texts = [tokenizer.encode(opening + city) for city in cities]
        assert_close(model.choose(opening, cities), shares(reference, texts, 1))


def test_the_prompt_and_each_common_token_are_computed_once(model, passes):
    n_prompt = len(model.choose("Q:", ["ABC", "ABDE", "ABDF", "XY"]).prompt_tokens)
    assert sum(map(sum, passes)) == n_prompt + len(["A", "B", "D", "X"])


def test_an_option_that_starts_another_can_lose_after_a_raw_prompt(model):
    """Its end is any stop token, line break or punctuation, so one of those is a lower bound."""
    result = model.choose("Q:", ["A", "AB"])
    got = np.log(result.probabilities["A"] / result.probabilities["AB"])
    unended, longer = sum(model.score("Q:", "A")), sum(model.score("Q:", "AB"))
    assert sum(model.score("Q:", "A.")) - longer < got < unended - longer - 1


@pytest.mark.needs_c
def test_a_batch_the_prefix_cache_and_small_chunks_change_no_bit(model):
    chats = [chat(text, system="Sort it.") for text in ("one", "two", "three", "two")]
    alone = [model.choose(it, OPTIONS) for it in chats]
    assert alone[0].cached_tokens == 0 < alone[1].cached_tokens
    assert alone[3] == alone[1] != alone[0]
    assert asyncio.run(model.achoose(chats[0], OPTIONS)) == alone[0]
    for size in 1, 2, 3, 64:
        model._runner.scheduler.chunk_size = size
        batch = model.chat_batch(chats, choices=OPTIONS)
        expected = [(it.choice, it.probabilities) for it in alone]
        assert [(it.text, it.probabilities) for it in batch] == expected


@pytest.mark.needs_c
def test_no_branch_is_left_in_the_prefix_cache(model, roomy_model):
    model.choose("Q:", ["ABC", "XYZ"])
    with harness.load(roomy_model, threads=1) as fresh:
        assert model.score("Q:AB", "CD") == fresh.score("Q:AB", "CD")


def test_score_takes_messages(model):
    prompt = model.chat(chat("Hi")).prompt_tokens
    reply = model.tokenizer.encode_parts(["XYZ"], continues=True)
    logits = model.logits(prompt + reply)[len(prompt) - 1 : -1]
    expected = logits[range(3), reply] - np.logaddexp.reduce(logits, axis=1)
    assert model.score(chat("Hi"), "XYZ") == pytest.approx(expected, abs=1e-4)


def test_a_lone_option_is_certain(model):
    assert model.choose("Q:", ["AB"]).probabilities == {"AB": 1.0}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ("yes", UsageError, "must be a list"),
        ([], UsageError, "no options"),
        (["a", ""], UsageError, "not empty"),
        (["a", 1], UsageError, "must be text"),
        (["a", "a"], UsageError, "2 times"),
        (["a", "B" * 126], PromptTooLong, "longest option"),
    ],
)
def test_bad_options_are_refused(model, options, error, message):
    with pytest.raises(error, match=message):
        model.choose("Q:", options)


def test_a_tree_gets_the_logits_of_its_branches(backend):
    with open_engine(backend, seeded_checkpoint(TINY), Options()) as engine:
        tree = TreeFeed(cache := engine.new_cache(4), [1, 5, 6, 7, 8, 9], 6, [0, 1, 2, 2, 1, 2])
        if not engine.computes_trees:
            with pytest.raises(BackendError, match="tree"):
                engine.forward([tree])
            return
        paths = [1], [1, 5], [1, 5, 6], [1, 5, 7], [1, 8], [1, 8, 9]
        expected = engine.forward([(engine.new_cache(4), path, "last") for path in paths])
        np.testing.assert_array_equal(engine.forward([tree]), expected)
        assert list(cache.tokens) == [1, 8, 9]
        with pytest.raises(UsageError, match="position"):
            engine.forward([TreeFeed(cache, [5], 1, [1])])
