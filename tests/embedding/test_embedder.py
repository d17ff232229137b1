"""What ``embed`` and ``rerank`` promise besides their values. The weights are random."""

import asyncio
import inspect

import numpy as np
import pytest

import harness
from harness import UsageError
from harness.engine import embedder as module
from harness.errors import TextTooLong
from support.encoders import CONTEXT, DIM, TEXTS

# Arguments that would suit a text generator, by their names.
ARGUMENTS = {"tokens": [1], "prompt": "a", "continuation": "b", "prompts": ["a"], "feeds": []}
ARGUMENTS |= {"messages": [{"role": "user", "content": "a"}], "options": ["a", "b"]}
ARGUMENTS |= {"conversations": [ARGUMENTS["messages"]], "rows": [{"prompt": "a"}]}
ARGUMENTS |= {"texts": ["a"], "query": "a", "adapter": "a"}
ARGUMENTS |= dict.fromkeys(("files", "updates", "tokenizer"))


@pytest.mark.needs_c
@pytest.mark.parametrize("name", ["c_ref", "quant_int8"])
def test_bits_do_not_depend_on_the_batch(embedder, reranker, name, monkeypatch):
    monkeypatch.setattr(module, "PASS_TOKENS", 70)
    monkeypatch.setattr(module, "TOKENIZER_BATCH", 5)
    embed, rerank = harness.load(embedder, name).embed, harness.load(reranker, name).rerank
    for run in (lambda texts: embed(texts, True), lambda texts: rerank("cat?", texts, True)):
        alone = np.concatenate([run([text]) for text in TEXTS * 3])
        assert np.array_equal(run(iter(TEXTS * 3)), alone)


def test_no_texts_give_an_empty_array(embedder, reranker):
    assert harness.load(embedder).embed([]).shape == (0, DIM)
    assert harness.load(reranker).rerank("a", []).shape == (0,)


def test_a_text_past_the_limit_is_refused_or_cut(embedder, reranker):
    model, full = harness.load(embedder), "cat " * (CONTEXT - 2)
    with pytest.raises(TextTooLong, match=f"index 1 is longer .* {CONTEXT} tokens.* truncate"):
        model.embed([full, full + "the"])
    assert np.array_equal(model.embed([full + "the"], truncate=True), model.embed([full]))
    with pytest.raises(TextTooLong, match="with the query"):
        harness.load(reranker).rerank("cat " * 30, ["the " * 30])


def test_only_the_start_of_a_huge_text_is_tokenised(embedder, monkeypatch):
    model, sizes = harness.load(embedder), []
    encode = model.tokenizer.encode_batch
    monkeypatch.setattr(
        model.tokenizer, "encode_batch", lambda it: sizes.extend(map(len, it)) or encode(it)
    )
    late = model.embed([" " * 10_000 + "cat " * 5_000_000], truncate=True)
    assert np.array_equal(late, model.embed(["cat " * 50], truncate=True))
    with pytest.raises(UsageError, match="almost no tokens"):
        model.embed([" " * 20_000_000], truncate=True)
    assert sum(sizes) < 500_000


def test_dimensions_are_cut_before_normalising(embedder):
    model = harness.load(embedder)
    start = model.embed(["cat"])[:, :5]
    assert np.allclose(model.embed(["cat"], dimensions=5), start / np.linalg.norm(start))


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("cat", {}, "list of texts"),
        ([[1, 2]], {}, "must be a string"),
        ([None], {}, "must be a string"),
        (["\udc80"], {}, "not valid Unicode"),
        (["a"], {"prompt_name": "passage"}, "no prompt named 'passage'. It has query, document"),
        (["a"], {"prompt_name": "query", "prompt": "a"}, "not both"),
        (["a"], {"dimensions": DIM + 1}, f"only {DIM}"),
        (["a"], {"dimensions": 0}, "dimensions"),
    ],
)
def test_bad_arguments_are_named(embedder, texts, options, message):
    with pytest.raises(UsageError, match=message):
        harness.load(embedder).embed(texts, **options)


def test_a_closed_model_says_so(embedder):
    with harness.load(embedder) as model:
        pass
    with pytest.raises(UsageError, match="closed"):
        model.embed(["a"])


@pytest.mark.parametrize("kind", ["embedder", "reranker"])
def test_every_method_of_another_task_refuses(request, kind):
    model = harness.load(request.getfixturevalue(kind))
    names = {name for name, it in vars(harness.Model).items() if inspect.isfunction(it)}
    own = {"embed", "require_embeddable"} if model.task == "embed" else {"rerank"}
    others = {it for it in names if it[0] != "_"} - {*own, "close", "memory_use", "record_columns"}
    assert {"chat", "logits", "choose"} < others
    for method in (getattr(model, name) for name in others):
        needed = inspect.signature(method).parameters.values()
        arguments = [ARGUMENTS[it.name] for it in needed if it.default is it.empty and it.kind < 2]
        with pytest.raises(UsageError, match=r"This model is (an embedding model|a reranker), so"):
            if inspect.iscoroutine(result := method(*arguments)):
                asyncio.run(result)


def test_a_text_generator_neither_embeds_nor_reranks(model):
    with pytest.raises(UsageError, match=r"cannot embed texts.*all-minilm-l6-v2"):
        model.embed(["a"])
    with pytest.raises(UsageError, match="cannot rerank texts"):
        model.rerank("a", ["b"])
