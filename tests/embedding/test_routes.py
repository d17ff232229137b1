"""/v1/embeddings and /v1/rerank, against the library. The weights are random."""

import json

import numpy as np
import pytest

import harness
from support.encoders import TEXTS
from support.servers import JSON, serving

pytestmark = pytest.mark.lengthy

SHORT = TEXTS[:-1]
DECISION = {"input": "a", "questions": [{"type": "predicate", "instructions": "b"}]}
# Each pass takes a tenth of a second.
SLOW = """
import time
from harness.encoder import Encoder
encode = Encoder.encode
Encoder.encode = lambda *arguments, **options: time.sleep(0.1) or encode(*arguments, **options)
"""


@pytest.fixture(scope="module")
def embedding(embedder):
    with serving(embedder, setup=SLOW) as server:
        yield server


@pytest.fixture(scope="module")
def reranking(reranker):
    with serving(reranker) as server:
        yield server


def test_the_openai_client(embedding, embedder):
    pytest.importorskip("openai")
    create, model = embedding.client().embeddings.create, harness.load(embedder)
    for options in ({}, {"encoding_format": "float"}, {"dimensions": 7}):  # The default is base64.
        reply = create(model="any", input=SHORT, **options)
        expected = model.embed(SHORT, dimensions=options.get("dimensions"))
        assert np.array_equal([it.embedding for it in reply.data], expected)
    assert create(model="any", input="the cat").usage.total_tokens == 4
    reply = create(model="any", input=TEXTS[-1], extra_body={"truncate": True})
    assert np.array_equal([reply.data[0].embedding], model.embed(TEXTS[-1:], truncate=True))


def test_langchain_works_with_the_setting_that_the_refusal_names(embedding, embedder):
    langchain = pytest.importorskip("langchain_openai")
    for ids in ([[7, 8], [9]], [7, 8]):  # LangChain sends tiktoken's by default.
        refusal = embedding.ask("/v1/embeddings", {"input": ids})
        assert refusal.status == 400
        assert "check_embedding_ctx_length=False" in refusal.body["error"]["message"]
    client = langchain.OpenAIEmbeddings(
        base_url=embedding.url, api_key="unused", check_embedding_ctx_length=False
    )
    expected = harness.load(embedder).embed(SHORT)
    assert np.array_equal(client.embed_documents(SHORT), expected)
    assert np.array_equal(client.embed_query(SHORT[0]), expected[0])


def test_rerank_sorts_the_documents(reranking, reranker):
    scores = harness.load(reranker).rerank("cat?", SHORT).tolist()
    best = sorted(range(len(SHORT)), key=lambda index: -scores[index])
    reply = reranking.ask("/v1/rerank", {"query": "cat?", "documents": SHORT, "top_n": 2}).body
    assert reply["results"] == [{"index": it, "relevance_score": scores[it]} for it in best[:2]]
    reply = reranking.ask("/v1/rerank", {"query": "cat?", "texts": SHORT, "return_text": True}).body
    assert reply == [{"index": it, "score": scores[it], "text": SHORT[it]} for it in best]


@pytest.mark.parametrize(
    ("server", "route", "body", "message"),
    [
        ("embedding", "embeddings", {"input": TEXTS}, "index 5 is longer"),
        ("embedding", "embeddings", {"input": []}, "length >= 1"),
        ("embedding", "embeddings", {"input": ["a"] * 2049}, "over 2,048"),
        ("embedding", "embeddings", {"input": [None]}, "must be a string"),
        ("embedding", "embeddings", {"input": "a", "dimensions": 99}, "only 32"),
        ("embedding", "rerank", {"query": "a", "documents": ["b"]}, "cannot rerank"),
        ("embedding", "completions", {"prompt": "a"}, "cannot generate"),
        ("embedding", "chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "gen"),
        ("embedding", "decisions", DECISION, "cannot generate"),
        ("reranking", "embeddings", {"input": "a"}, "cannot embed"),
        ("reranking", "rerank", {"query": "a"}, "no documents"),
    ],
)
def test_refusals(request, server, route, body, message):
    response = request.getfixturevalue(server).ask(f"/v1/{route}", body)
    assert response.status == 400
    assert message in response.body["error"]["message"]


def test_a_large_request_lets_others_by_and_stops_when_its_client_leaves(embedding):
    with embedding.connect() as connection:  # This request has 200 passes.
        large = json.dumps({"input": ["cat " * 46] * 2000})
        connection.request("POST", "/v1/embeddings", large, JSON)
        embedding.wait_for("active_choices", 1)
        assert embedding.ask("/v1/embeddings", {"input": "a"}).status == 200
    embedding.wait_for("active_choices", 0)
    assert embedding.metric('requests_total{status="disconnected"}') == 1
