"""One server with several models of random weights, and with adapters that share a base."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import harness as library
from harness.formats.seeded import seeded_checkpoint
from support.checkpoints import write_hf, write_random_adapter
from support.commands import harness
from support.encoders import write_bert, write_modules
from support.scripted import TINY
from support.servers import begin, serving
from support.vocabularies import write_tokenizer

ROUTE, GREEDY = "/v1/completions", {"max_tokens": 12, "temperature": 0}
# Each model reserves 4.2 MB for KV caches, so this budget holds two.
ROOM_FOR_TWO = "--memory", 9
TAKE_TURNS = "from harness.server import pool; pool.MIN_KV_TOKENS = pool.USUAL_KV_TOKENS = 16_384"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        write_hf(folder / name, seeded_checkpoint(replace(TINY, seq_len=200_000), seed))
        write_tokenizer(folder / name / "tokenizer.bin", TINY.vocab_size)
    for seed in (1, 2):
        write_random_adapter(folder / f"lora{seed}", folder / "a", seed)
    write_bert(folder / "embedder")
    return folder


def complete(server, name):
    reply = server.ask(ROUTE, {"model": name, "prompt": "Once upon", **GREEDY}).body
    assert reply["model"] == name
    return reply["choices"][0]["text"]


def alone(path):
    with library.load(path, threads=1) as model:
        return "".join(model.generate("Once upon", **GREEDY))


def loaded(server):
    return [it["id"] for it in server.ask("/v1/models").body["data"] if it["loaded"]]


@pytest.mark.parametrize(
    ("backend", "n_loads"),
    [pytest.param("c_ref", 2, marks=pytest.mark.needs_c), ("pure_python", 4)],
)
def test_each_name_reaches_its_own_model_and_adapters_share_their_base(folder, backend, n_loads):
    names = ["lora1", "a", "lora2", "b"]
    expected = [alone(folder / name) for name in names]
    assert len(set(expected)) == len(names)
    with serving(*(folder / it for it in names), "--backend", backend) as server:
        assert loaded(server) == []
        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(complete, [server] * 8, names * 2)) == expected * 2
        assert server.metric("model_loads") == n_loads


def test_a_decoder_that_embeds_keeps_to_the_budget_and_may_have_an_adapter(folder, tmp_path):
    base, lora = shutil.copytree(folder / "a", tmp_path / "base"), tmp_path / "lora"
    write_random_adapter(lora, base, 1)
    write_modules(base, {"pooling_mode": "lasttoken"}, TINY.dim)
    texts = [f"Text {number}. " * 40 for number in range(12)]  # Their KV caches do not fit at once.
    with serving(base, lora, "--memory", 1) as server:
        for path in (base, lora):
            reply = server.ask("/v1/embeddings", {"model": path.name, "input": texts}).body
            with library.load(path, threads=1) as model:
                vectors = [it["embedding"] for it in reply["data"]]
                np.testing.assert_allclose(vectors, model.embed(texts), atol=1e-5)
        refused = server.ask("/v1/embeddings", {"input": "a b " * 5000, "truncate": True})
        assert refused.status == 400 and "--memory" in refused.body["error"]["message"]


def test_a_request_names_only_what_is_served(folder):
    with serving(folder / "embedder", folder / "a") as server:
        for name in ("b", str(folder / "b"), "../b", "demo", "owner/name", 3):
            refused = server.ask(ROUTE, {"model": name, "prompt": "a"})
            assert refused.status == 404 and "has embedder, a." in refused.body["error"]["message"]
        assert server.ask("/v1/models/b").status == 404
        refused = server.ask(ROUTE, {"model": "embedder", "prompt": "a"})
        assert refused.status == 400 and "an embedding model" in refused.body["error"]["message"]
        assert server.ask("/tokenize", {"model": "a", "content": "a"}).status == 200
        assert loaded(server) == []
        assert server.ask(ROUTE, {"prompt": "a"}).body["model"] == "a"
        assert server.ask("/v1/embeddings", {"input": "a"}).body["model"] == "embedder"


def test_the_least_recently_used_idle_model_is_unloaded(folder):
    with serving(*(folder / it for it in "abc"), *ROOM_FOR_TWO, setup=TAKE_TURNS) as server:
        for name, kept in zip("abacb", ["a", "ab", "ab", "ac", "bc"], strict=True):
            assert complete(server, name) == alone(folder / name)
            assert loaded(server) == list(kept)
        assert server.metric("memory_reserved_bytes") <= server.metric("memory_budget_bytes") == 9e6
        with server.connect() as first, server.connect() as second, ThreadPoolExecutor(1) as client:
            # Neither client reads, so both models stay busy.
            begin(first, model="b", stream=True, n=16, logprobs=20)
            begin(second, model="c", stream=True, n=16, logprobs=20)
            server.wait_for("active_choices", 32)
            waiting = client.submit(complete, server, "a")
            server.wait_for("active_choices", 33)
            assert loaded(server) == ["b", "c"]
            second.close()
            assert waiting.result() == alone(folder / "a") and loaded(server) == ["a", "b"]


def test_a_model_that_fails_to_load_spares_the_others_and_is_tried_again(folder, tmp_path):
    weights = shutil.copytree(folder / "b", tmp_path / "b") / "model.safetensors"
    with serving(folder / "a", weights.parent) as server:
        weights.write_bytes(b"")
        for _ in range(2):
            assert server.ask(ROUTE, {"model": "b", "prompt": "a"}).status == 500
        assert complete(server, "a") == alone(folder / "a") and loaded(server) == ["a"]


def test_models_with_one_name_are_served_as_they_were_typed(folder, tmp_path):
    paths = [str(folder / "a"), str(shutil.copytree(folder / "b", tmp_path / "a"))]
    with serving(*paths) as server:
        assert [complete(server, it) for it in paths] == list(map(alone, paths))


def test_options_for_one_model_are_refused_with_several(folder):
    flags = "--port", 0, "--adapter", folder / "lora1"
    assert "one MODEL" in harness("serve", folder / "a", folder / "b", *flags, status=2).stderr
