"""``check --url`` on our server, behind a proxy that takes features away or plants faults."""

import json
import socket
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from harness.checkpoint import Tensor
from harness.cli.check_url import check_url
from harness.endpoint.probes import TEXTS
from harness.errors import UsageError
from harness.sources.model_files import ModelFiles
from support.checkpoints import write_llama2c
from support.proxy import proxying
from support.scripted import BOS, EOS, byte_tokens, write_scripted
from support.servers import serving

lengthy = pytest.mark.lengthy
KEY = "sk-not-to-be-shown"
NOT_FOUND = 404, {"error": {"message": "No such route"}}


@pytest.fixture
def check(capsys, monkeypatch):
    """Returns whether the server passed, and the report."""
    monkeypatch.delenv("HARNESS_API_KEY", raising=False)

    def run(url, model="demo", **options):
        return check_url(url, str(model), **options), capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A model that follows the first probe with two tokens and a stop token, and its server."""
    folder = tmp_path_factory.mktemp("scripted")
    last = ModelFiles(write_scripted(folder, [])).tokenizer.encode(TEXTS["story"])[-1]
    path = write_scripted(folder, [last, *byte_tokens(b"!?"), EOS])
    with serving(path) as running:
        yield path, running


@pytest.fixture
def altered():
    """Start a proxy. ``answer(path, body, forward)`` returns a status and a JSON body."""

    def start(upstream, answer):
        def forward(path, body):
            response = upstream.ask(path, body)
            return response.status, response.body if response.status == 200 else {}

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, body = answer(self.path, json.loads(data or "null"), forward)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            do_GET = do_POST

            def log_message(self, *arguments):
                pass

        proxy = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        proxy.socket.listen(16)
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(proxy.shutdown)
        return f"http://127.0.0.1:{proxy.server_port}"

    with ExitStack() as stack:
        yield start


def editing(request=lambda body: body, response=lambda body: body):
    def answer(path, body, forward):
        if not path.endswith("completions"):
            return forward(path, body)
        status, reply = forward(path, request(body))
        return status, response(reply)

    return answer


def without(*names):
    return lambda body: {name: value for name, value in body.items() if name not in names}


@lengthy
def test_our_server_passes_as_float32(server, check):
    passed, report = check(server.url, template="llama2")
    assert passed, report
    assert "prompts: passed (10 cases)" in report and "logprobs: passed (10 cases)" in report
    assert "look like float32" in report and "all 10 replies stay exactly the same" in report


@lengthy
@pytest.mark.needs_c
def test_int8_passes_and_is_named(check):
    with serving("--backend", "quant_int8") as running:
        assert "logprobs: FAILED" in check(running.url, precision="16-bit")[1]
        passed, report = check(running.url)
    assert passed and "look like 8-bit integers" in report, report
    assert "not offered, as the model has no chat template: greeting" in report


@lengthy
def test_another_template_fails_the_prompts_alone(server, check):
    passed, report = check(server.url, template="chatml")
    assert not passed and "prompts: FAILED (5 of 10 cases)" in report
    assert "another chat template" in report and "logprobs: passed (5 cases)" in report


def disturbed_demo(folder, size):
    """The demo, with a random change of this relative size to each weight of its layers."""
    checkpoint, random = ModelFiles("demo").checkpoint, np.random.default_rng(0)
    tensors = dict(checkpoint.tensors)
    for name in (name for name in tensors if name.startswith("layers.")):
        factors = 1 + size * random.standard_normal(tensors[name].shape, np.float32)
        tensors[name] = Tensor.from_array(name, tensors[name].float32() * factors)
    return write_llama2c(folder / "other.bin", replace(checkpoint, tensors=tensors))


@lengthy
@pytest.mark.parametrize(
    ("size", "verdict", "passes_as_4_bit"), [(0.07, "UNDECIDED", True), (0.6, "FAILED", False)]
)
def test_other_weights_do_not_pass(server, check, tmp_path, size, verdict, passes_as_4_bit):
    other, tokenizer = disturbed_demo(tmp_path, size), ModelFiles("demo").own_tokenizer.located
    passed, report = check(server.url, other, tokenizer=tokenizer)
    assert not passed and f"logprobs: {verdict}" in report, report
    assert check(server.url, other, tokenizer=tokenizer, precision="4-bit")[0] == passes_as_4_bit


@lengthy
def test_text_alone_tells_the_model_from_another(server, altered, check, tmp_path):
    bare = editing(without("logprobs", "top_logprobs"), without("usage"))
    url = altered(server, lambda path, *rest: NOT_FOUND if "token" in path else bare(path, *rest))
    passed, report = check(url)
    assert passed and "prompts: not offered" in report and "logprobs: not offered" in report
    tokenizer = ModelFiles("demo").own_tokenizer.located
    passed, report = check(url, disturbed_demo(tmp_path, 0.6), tokenizer=tokenizer)
    assert not passed and "greedy: FAILED" in report


@lengthy
def test_a_strict_server_with_chat_alone_passes(server, altered, check):
    def answer(path, body, forward):
        if path != "/api/chat/completions" and path != "/api/models":
            return NOT_FOUND
        if "repeat_penalty" in (body or {}):
            return 422, {"detail": "unknown field"}
        return forward(path.replace("/api", "/v1"), body)

    passed, report = check(altered(server, answer) + "/api", template="llama2")
    assert passed and "logprobs: passed (5 cases)" in report, report
    assert "not offered, as the server answers 404: No such route: story" in report


@lengthy
def test_sampling_defaults_are_overridden_and_forced_ones_fail(server, altered, check):
    settings = {"temperature": 1.5, "repeat_penalty": 1.3, "presence_penalty": 1}
    assert check(altered(server, editing(lambda body: settings | body)))[0]
    passed, report = check(altered(server, editing(lambda body: body | {"presence_penalty": 0.5})))
    assert not passed and "not the server's own likeliest" in report


@lengthy
@pytest.mark.parametrize("is_rounding", [True, False])
def test_concurrent_replies_may_differ_by_rounding_alone(server, altered, check, is_rounding):
    seen = Counter()

    def answer(path, body, forward):
        if path != "/v1/completions":
            return forward(path, body)
        seen[body["prompt"]] += 1
        is_repeat = seen[body["prompt"]] > 1
        crossed = {"prompt": "The sun"} if is_repeat and not is_rounding else {}
        status, reply = forward(path, body | crossed)
        for row in reply["choices"][0]["logprobs"]["top_logprobs"] if is_repeat else ():
            row.update({name: value - 0.001 for name, value in row.items()})
        return status, reply

    passed, report = check(altered(server, answer))
    assert "logprobs: passed" in report and passed == is_rounding
    assert ("within rounding" if is_rounding else "concurrency: FAILED") in report


def test_log_probabilities_must_be_normalised(scripted, altered, check):
    def lowered(reply):
        for row in reply["choices"][0]["logprobs"]["top_logprobs"]:
            row.update({name: value - 0.1 for name, value in row.items()})
        return reply

    path, running = scripted
    passed, report = check(altered(running, editing(response=lowered)), path)
    assert not passed and "off by -0.1 on" in report and "greedy: passed" in report, report


def test_a_stop_token_must_end_the_reply(scripted, altered, check):
    path, running = scripted
    passed, report = check(running.url, path)
    assert passed and "stopping: passed" in report, report
    ignoring = editing(lambda body: body | {"logit_bias": {str(EOS): False, str(BOS): False}})
    passed, report = check(altered(running, ignoring), path)
    assert not passed and "which trails '</s>'" in report, report


def test_a_reply_must_not_end_early(scripted, altered, check):
    def as_stopped(reply):
        reply["choices"][0]["finish_reason"] = "stop"
        return reply

    path, running = scripted
    url = altered(running, editing(lambda body: body | {"max_tokens": 1}, as_stopped))
    passed, report = check(url, path)
    assert not passed and "ends after 1 tokens, where the model goes on" in report, report


def test_a_reply_must_not_run_past_a_stop_token(scripted, altered, check):
    def run_on(reply):
        columns = reply["choices"][0]["logprobs"]
        if columns["tokens"][-1] == "</s>":
            columns["tokens"].append("d")
            columns["token_logprobs"].append(0)
            columns["top_logprobs"].append(None)
        return reply

    path, running = scripted
    passed, report = check(altered(running, editing(response=run_on)), path)
    assert not passed and "the reply goes on after '</s>'" in report, report


@pytest.mark.parametrize(
    ("status", "expected"), [(404, "No token could be checked"), (500, "requests: FAILED")]
)
def test_checking_nothing_is_no_pass(altered, check, status, expected):
    url = altered(None, lambda *_: (status, {"error": {"message": f"Bad {KEY}"}}))
    passed, report = check(url, api_key=KEY)
    assert not passed and expected in report and "Bad [key]" in report and KEY not in report


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_one_of_several_models_must_be_named(altered, check, ending):
    asked = set()

    def answer(path, body, forward):
        asked.add((path, body and body["model"]))
        return (200, {"data": [{"id": "a"}, {"id": "b"}]}) if body is None else NOT_FOUND

    url = altered(None, answer) + ending
    for name in (None, "c"):
        with pytest.raises(UsageError, match=r"--served-model: a, b\."):
            check(url, served_model=name)
    check(url, served_model="b")
    assert asked == {("/v1/models", None), ("/v1/completions", "b")}


@lengthy
def test_the_key_comes_from_the_option_or_the_environment(check, monkeypatch):
    with serving("--api-key", KEY) as running:
        with pytest.raises(UsageError, match=r"401.*--api-key or HARNESS_API_KEY"):
            check(running.url)
        monkeypatch.setenv("HARNESS_API_KEY", KEY)
        passed, report = check(running.url)
        assert passed and KEY not in report
        with pytest.raises(UsageError, match="Check the key"):
            check(running.url, api_key="wrong")


def test_a_redirect_is_not_followed(server, altered, check):
    asked = []
    target = altered(None, lambda path, *_: asked.append(path) or NOT_FOUND)
    with proxying(server) as proxy:
        proxy.answer_next(302, Location=f"{target}/v1/models").write("moved").close()
        with pytest.raises(UsageError, match=f"redirects to {target}"):
            check(proxy.url, api_key=KEY)
    assert not asked


def test_servers_that_are_slow_or_speak_no_json_are_named(server, altered, check):
    with proxying(server) as proxy:
        proxy.answer_next(200, "text/html").write("<html>Welcome</html>").close()
        with pytest.raises(UsageError, match=r"other than JSON \(<html>Welcome"):
            check(proxy.url)
        proxy.answer_next()
        with pytest.raises(UsageError, match=r"within 0\.05 seconds.*--timeout"):
            check(proxy.url, timeout=0.05)
    with pytest.raises(UsageError, match="JSON that is no completion"):
        check(altered(None, lambda *_: (200, {"choices": []})))


def test_a_dead_server_is_named(check):
    with socket.socket() as reserved:  # It is bound, but does not listen.
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match=r"no HTTP answer|did not answer"):
            check(f"http://127.0.0.1:{reserved.getsockname()[1]}", timeout=5)


@pytest.mark.parametrize(
    ("form", "key"),
    [
        ("{}", None),
        ("ftp://{}", None),
        (f"http://me:{KEY}@{{}}", None),
        (f"http://{{}}/v1?key={KEY}", None),
        ("http://{}", f"{KEY}\nX: y"),
        ("http://{}", ""),
    ],
)
def test_a_bad_url_or_key_is_refused_and_not_shown(server, check, form, key):
    with pytest.raises(UsageError, match=r"The URL must|The API key is") as raised:
        check(form.format(f"127.0.0.1:{server.port}"), api_key=key)
    assert KEY not in str(raised.value)


@pytest.mark.lengthy
def test_the_command_checks_a_server_and_refuses_stray_options():
    from support.commands import harness as command
    from support.servers import serving

    assert "needs the MODEL" in command("check", "--url", "http://127.0.0.1:1", status=2).stderr
    assert "need --url" in command("check", "demo", status=2).stderr
    with serving("demo") as server:
        assert "greedy: passed" in command("check", "--url", server.url, "demo").stdout
