"""The server under load, and clients that misbehave. All of it stays on the loopback address."""

import json
import random
import signal
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from harness.chat.template import ChatTemplate
from harness.checkpoint import Config
from harness.constraints.matcher import Constraint
from harness.formats.seeded import seeded_checkpoint
from harness.server.app import PROTOCOLS
from harness.server.fields import MAX_MESSAGES, ChatRequest, CompletionRequest
from support.chats import chat
from support.checkpoints import write_hf, write_random_adapter
from support.encoders import write_bert
from support.scripted import TINY
from support.servers import JSON, begin, serving
from support.vocabularies import write_tokenizer

ROUTE, SHORT = "/v1/completions", {"prompt": "a", "max_tokens": 1}
CHAT = "/v1/chat/completions"
FLOOD = {"stream": True, "n": 16, "logprobs": 20}  # Left unread, it soon fills a connection.


def limits(**values):
    lines = (f"connection.{name} = {value}" for name, value in values.items())
    return "\n".join(
        ["from harness.server import connection", "connection.CHECK_SECONDS = 0.02", *lines]
    )


def is_dropped(connection):
    with suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_its_clients_leave(endless, stream):
    with serving(endless, "--parallel", 1, "--queue", 1) as server:
        with server.connect() as running, server.connect() as waiting:
            begin(running, stream=stream)
            begin(waiting, stream=stream)
            server.wait_for("active_choices", 2)
            refused = server.ask(ROUTE, SHORT)
            assert (refused.status, refused.getheader("retry-after")) == (429, "1")
        server.wait_for('requests_total{status="disconnected"}', 2)
        assert server.ask(ROUTE, SHORT).status == 200  # so both were cancelled


def test_sigterm_lets_a_running_reply_finish(endless):
    with serving(endless) as server, server.connect() as connection:
        begin(connection, 4000, stream=True)
        response = connection.getresponse()
        server.process.send_signal(signal.SIGTERM)
        events = response.read().split(b"\n\n")
        assert b'"finish_reason":"length"' in events[-3] and events[-2] == b"data: [DONE]"
        assert server.process.wait() == 0


def test_sigterm_ends_a_server_whose_client_reads_nothing(endless):
    with serving(endless, setup=limits(SHUTDOWN_SECONDS=0.2)) as server, server.connect() as unread:
        begin(unread, **FLOOD)
        server.wait_for("active_choices", 16)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0


@pytest.mark.lengthy
def test_connections_that_go_silent_are_dropped(endless):
    setup = limits(HEADER_SECONDS=0.3, KEEP_ALIVE_SECONDS=0.3, UNREAD_SECONDS=0.3)
    with serving(endless, setup=setup) as server, ExitStack() as stack:
        silent, half, kept, unread, patient = (
            stack.enter_context(server.connect()) for _ in range(5)
        )
        silent.connect()
        half.connect()
        half.sock.sendall(b"GET /health HTTP/1.1\r\nHo")
        kept.request("GET", "/health")
        kept.getresponse().read()
        kept.sock.sendall(b"G")  # This cancels uvicorn's own timer.
        begin(patient)
        begin(unread, **FLOOD)
        assert all(is_dropped(it.sock) for it in (silent, half, kept))
        server.wait_for('requests_total{status="disconnected"}', 1)
        assert server.metric("active_choices") == 1  # A client that waits for its reply stays.


def test_a_disconnect_is_noticed_after_stray_bytes(endless):
    with serving(endless, setup=limits()) as server:
        with server.connect() as connection:
            begin(connection)
            server.wait_for("active_choices", 1)
            connection.sock.sendall(b"\r\n")
            server.ask("/health")
        server.wait_for("active_choices", 0)


def test_silent_connections_cannot_lock_a_client_out(endless):
    setup = limits(MAX_CONNECTIONS=20, HEADER_SECONDS=600)
    with serving(endless, setup=setup) as server, ExitStack() as stack:
        begin(stack.enter_context(server.connect()))
        server.wait_for("active_choices", 1)
        for _ in range(30):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert server.ask("/health").status == 200
        assert server.metric("active_choices") == 1


def test_a_small_request_is_answered_beside_endless_ones(endless):
    with serving(endless, "--parallel", 4) as server, ExitStack() as stack:
        for fields in (FLOOD, {"n": 64}, *[{}] * 6):
            begin(stack.enter_context(server.connect()), **fields)
        server.wait_for("active_choices", 86)
        assert server.ask(ROUTE, SHORT | {"max_tokens": 20}).status == 200
        assert server.metric("active_choices") == 86


def test_the_memory_budget_bounds_the_caches_and_the_context(endless):
    with serving(endless, "--memory", 1) as server:
        [about] = server.ask("/v1/models").body["data"]
        context = about["max_model_len"]
        refused = server.ask(ROUTE, {"prompt": [5] * (context + 1)})
        assert refused.status == 400 and "--memory" in refused.body["error"]["message"]
        many = {"prompt": [5] * (context // 2), "n": 8, "max_tokens": 3, "ignore_eos": True}
        assert server.ask(ROUTE, many).body["usage"]["completion_tokens"] == 24
        assert 0 < server.metric("kv_cache_bytes") <= server.metric("kv_cache_budget") < 1e6
        assert server.metric("memory_reserved_bytes") == 1e6


def test_choices_share_one_rendering_and_one_compiled_constraint(model, monkeypatch):
    calls = Counter()
    for owner, name in ((ChatTemplate, "prompt"), (Constraint, "__init__")):

        def counting(*arguments, name=name, original=getattr(owner, name), **keywords):  # noqa: B008
            calls[name] += 1
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counting)
    fields = {"n": 3, "seed": 5, "regex": "[a-z]{9}", "top_p": 1}
    replies = [*ChatRequest(messages=chat("Hi"), **fields).streams(model)]
    texts = [*CompletionRequest(prompt=["A", "B"], **fields).streams(model)]
    assert calls == {"prompt": 1, "__init__": 2}
    settings = {"regex": "[a-z]{9}", "top_p": 1}
    expected = [model.chat(chat("Hi"), seed=seed, **settings) for seed in (5, 6, 7)]
    expected += [model.generate(it, seed=seed, **settings) for it in "AB" for seed in (5, 6, 7)]
    assert list(map("".join, replies + texts)) == list(map("".join, expected))


SLOW_TO_PREPARE = """
import pathlib, time
from harness.constraints import matcher
compile = matcher.Constraint.__init__
def held_up(self, settings, *rest):
    with open({log!r}, "a") as log:
        print(settings["regex"], file=log)
    while not pathlib.Path({gate!r}).exists():
        time.sleep(0.01)
    compile(self, settings, *rest)
matcher.Constraint.__init__ = held_up
"""


def test_slow_preparation_delays_no_plain_request_and_is_cancelled_with_its_client(tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    with serving(setup=SLOW_TO_PREPARE.format(log=str(log), gate=str(gate))) as server:
        with ExitStack() as stack:
            for count, regex in enumerate("abcdefgh", 1):
                begin(stack.enter_context(server.connect()), 5, regex=regex)
                server.wait_for("active_choices", count)
            assert server.ask(ROUTE, SHORT).status == 200
        server.wait_for("active_choices", 0)
        gate.touch()
        assert server.ask(ROUTE, SHORT | {"regex": "z"}).status == 200
    assert log.read_text().split() == ["a", "z"]


def test_too_many_messages_are_refused(server):
    messages = [{"role": "user", "content": ""}] * (MAX_MESSAGES + 1)
    refused = server.ask(CHAT, {"messages": messages})
    assert (refused.status, refused.body["error"]["param"]) == (400, "messages")


def test_large_bodies_in_progress_are_bounded(endless):
    setup = "from harness.server import exchange; exchange.MAX_HELD_BYTES = 150_000"
    large = {"padding": " " * 100_000}
    with serving(endless, setup=setup) as server:
        with server.connect() as first:
            begin(first, **large)
            server.wait_for("active_choices", 1)
            assert [server.ask(ROUTE, it).status for it in (SHORT | large, SHORT)] == [429, 200]
        server.wait_for("active_choices", 0)
        assert server.ask(ROUTE, SHORT | large).status == 200


OVERSIZED = [
    {"grammar": 'root ::= (("a"{1999}){1999}){1999}'},
    {"json_schema": {"type": "array", "minItems": 1_000_000}},
]
ADDRESS_SPACE = "import resource; resource.setrlimit(resource.RLIMIT_AS, (4_096_000_000,) * 2)"


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize("name", ["demo", "smollm2"])
def test_ten_thousand_mixed_requests_stay_within_the_budget(name, request):
    def one(number):
        draw = random.Random(number)
        body = {"messages": chat(f"Item {number % 997} " * draw.randint(1, 9)), "seed": number}
        body |= {"max_tokens": draw.choice([1, 1, 2, 4, 12]), "stream": draw.random() < 0.5}
        body |= draw.choice([{}, {}, {"logprobs": True}, {"json_schema": {"enum": [number, "a"]}}])
        kinds = {"plain": 60, "leaves": 15, "unread": 2, "many": 1, "oversized": 10, "bad": 12}
        [kind] = draw.choices(list(kinds), kinds.values())
        if kind == "unread":
            body |= {"stream": True, "n": 16, "max_tokens": -1}
        elif kind == "many":
            body |= {"n": 64, "max_tokens": 2}
        elif kind == "oversized":
            body = {"messages": body["messages"], "n": 4} | draw.choice(OVERSIZED)
        data = json.dumps(body)[: draw.randint(0, 30) if kind == "bad" else None]
        with server.connect() as connection:
            connection.request("POST", CHAT, data, JSON)
            if kind in ("leaves", "unread"):
                time.sleep(draw.random() * (2 if kind == "unread" else 0.05))
                return kind, None
            response = connection.getresponse()
            assert b'"error"' not in response.read() or response.status != 200
        if number % 20 == 0:
            held.append(server.metric("kv_cache_bytes"))
            resident.append(process.memory_info().rss)
        return kind, response.status

    model = "demo" if name == "demo" else request.getfixturevalue(name)
    flags = ["--prefix-memory", 8] if name == "demo" else ["-j", 2, "--backend", "quant_int8"]
    with serving(model, *flags, setup=ADDRESS_SPACE) as server, ThreadPoolExecutor(12) as pool:
        process, budget = psutil.Process(server.process.pid), server.metric("kv_cache_budget")
        at_start = process.memory_info().rss
        outcomes, held, resident, when_idle = Counter(), [], [], []
        for start in range(0, 10_000, 2000):
            outcomes.update(pool.map(one, range(start, start + 2000)))
            server.wait_for("active_choices", 0)
            when_idle.append(process.memory_info().rss)
        print(outcomes, f"{budget=} {max(held)=} {at_start=} {max(resident)=} {when_idle=}")
        expected = {"plain": 200, "many": 200, "oversized": 400, "bad": 400}
        assert all(status in (expected.get(kind), 429) for kind, status in outcomes)
        assert outcomes["plain", 200] > 5000 and outcomes["many", 200] > 50
        assert max(held) <= budget and max(resident) <= at_start + budget
        assert when_idle[-1] < when_idle[1] * 1.05
        assert server.ask(ROUTE, SHORT).status == 200


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.needs_c
def test_every_route_stays_within_the_budget_while_models_come_and_go(tmp_path):
    """Random weights of 90 MB each. The budget holds one base, so a second would show."""
    shape = Config(512, 1536, 7, 8, 2, TINY.vocab_size, 256)
    for name in "abc":
        write_hf(tmp_path / name, seeded_checkpoint(shape, seed=ord(name)))
        write_tokenizer(tmp_path / name / "tokenizer.bin", shape.vocab_size)
    for seed in (1, 2):
        write_random_adapter(tmp_path / f"lora{seed}", tmp_path / "a", seed)
    write_bert(tmp_path / "embedder")
    write_bert(tmp_path / "reranker", reranker=True)
    generators = ["a", "lora1", "lora2", "b", "c"]
    questions = [{"type": "predicate", "instructions": "Is it?"}]
    routes = {
        CHAT: lambda text: {"messages": chat(text), "max_tokens": 3},
        ROUTE: lambda text: {"prompt": text, "max_tokens": 3},
        "/v1/responses": lambda text: {"input": text, "max_output_tokens": 3},
        "/v1/messages": lambda text: {"messages": chat(text), "max_tokens": 3},
        "/v1/messages/count_tokens": lambda text: {"messages": chat(text)},
        "/v1/decisions": lambda text: {"input": text, "questions": questions},
        "/v1/embeddings": lambda text: {"input": [text] * 3, "model": "embedder"},
        "/v1/rerank": lambda text: {"query": text, "documents": [text], "model": "reranker"},
        "/tokenize": lambda text: {"content": text},
        "/detokenize": lambda text: {"tokens": [*text.encode()]},
    }
    assert routes.keys() == PROTOCOLS.keys()

    def one(number):
        draw = random.Random(number)
        route, [kind] = draw.choice([*routes]), draw.choices(["plain", "leaves", "bad"], [8, 1, 1])
        model = draw.choice(generators) if draw.random() < 0.1 else generators[number // 40 % 5]
        body = {"model": model, "stream": draw.random() < 0.5, "temperature": 0}
        body |= routes[route](text := f"Item {number % 3}")
        with server.connect() as connection:
            connection.request(
                "POST", route, json.dumps(body)[: -1 if kind == "bad" else None], JSON
            )
            if kind == "leaves":
                return time.sleep(draw.random() * 0.05)
            response = connection.getresponse()
            reply = response.read()
        assert response.status == (400 if kind == "bad" else 200), reply
        assert kind == "bad" or b'"error":{' not in reply
        if (route, kind, body["stream"]) == (ROUTE, "plain", False):
            said = json.loads(reply)["choices"][0]["text"]
            assert texts.setdefault((model, text), said) == said
        resident.append(process.memory_info().rss)

    paths = [tmp_path / name for name in (*generators, "embedder", "reranker")]
    with serving(*paths, "--memory", 180, "-j", 2) as server, ThreadPoolExecutor(8) as pool:
        process, texts, resident, when_idle = psutil.Process(server.process.pid), {}, [], []
        at_start = process.memory_info().rss
        for start in range(0, 3000, 750):
            list(pool.map(one, range(start, start + 750)))
            server.wait_for("active_choices", 0)
            when_idle.append(process.memory_info().rss)
        loads = server.metric("model_loads")
        print(f"{loads=} {at_start=} {max(resident)=} {when_idle=}")
        assert loads > 100 and max(resident) <= at_start + 180e6
