"""Other programs around the server, and load. All of it stays on the loopback address."""

import json
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from support.chats import chat
from support.servers import JSON, Server, serving

GUIDE = Path(__file__).parents[2] / "docs" / "serving.md"


def test_the_nginx_example_keeps_a_conversation_together_and_survives_a_kill(tmp_path):
    if not (nginx := shutil.which("nginx", path="/usr/sbin:/usr/bin:/usr/local/bin")):
        pytest.skip("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with serving() as first, serving() as second:
        example = re.search(r"```nginx\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)[1]
        for written, real in {8000: port, 8001: first.port, 8002: second.port}.items():
            example = example.replace(f":{written}", f":{real}")
        folders = "".join(
            f"{it}_temp_path {it};" for it in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        whole = f"daemon off; pid pid; events {{}} http {{ access_log off; {folders} {example} }}"
        (tmp_path / "nginx.conf").write_text(whole)
        with subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "log"]) as process:
            try:
                front = Server(process, f"http://127.0.0.1:{port}/v1")
                while not (tmp_path / "pid").exists():
                    assert process.poll() is None
                    time.sleep(0.01)

                def ask(conversation):
                    body = {"messages": chat("Hi"), "max_tokens": 2}
                    return front.ask(
                        "/v1/chat/completions", body, {"X-Conversation": conversation}
                    ).status

                assert [ask("one") for _ in range(6)] == [200] * 6
                assert {it.metric("requests_total") for it in (first, second)} == {0, 6}
                assert {ask(str(n)) for n in range(30)} == {200}
                assert all(it.metric("requests_total") not in (0, 6) for it in (first, second))
                first.process.kill()
                first.process.wait()
                assert {ask(str(n)) for n in range(30)} == {200}
            finally:
                process.terminate()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ten_thousand_mixed_requests_leave_memory_flat():
    def one(number):
        draw = random.Random(number)
        body = {"messages": chat(f"Item {number % 97} " * draw.randint(1, 9)), "seed": number}
        body |= {
            "max_tokens": draw.randint(1, 24),
            "stream": draw.random() < 0.5,
            "n": draw.choice([1, 1, 3]),
        }
        body |= draw.choice([{}, {}, {"logprobs": True}, {"json_schema": {"enum": [number, "a"]}}])
        kind = draw.choice(["plain"] * 6 + ["leaves", "slow", "bad"])
        data = json.dumps(body)[: draw.randint(0, 30) if kind == "bad" else None]
        with server.connect() as connection:
            connection.request("POST", "/v1/chat/completions", data, JSON)
            if kind == "leaves":
                return kind
            response = connection.getresponse()
            while response.read(300 if kind == "slow" else None):
                time.sleep(0.002 * (kind == "slow"))
            return response.status

    flags = "--parallel", 8, "--queue", 24, "--prefix-memory", 8
    with serving(*flags) as server, ThreadPoolExecutor(24) as pool:
        process, outcomes, sizes = psutil.Process(server.process.pid), Counter(), []
        for start in range(0, 10_000, 2000):
            outcomes.update(pool.map(one, range(start, start + 2000)))
            server.wait_for("active_choices", 0)
            sizes.append(process.memory_info().rss)
        print(outcomes, sizes)
        assert outcomes.keys() == {200, 400, 429, "leaves"} and outcomes[200] > 4000
        assert sizes[-1] < sizes[1] + 5e6
        assert server.ask("/v1/completions", {"prompt": "a"}).status == 200


TASK = """
task: capitals
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: [Paris, Rome, Buenos Aires, Nairobi]
doc_to_target: answer
metric_list: [{metric: acc}]
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_lm_eval_scores_as_with_transformers(smollm2, tmp_path):
    for module in ("lm_eval", "tenacity", "accelerate"):
        pytest.importorskip(module, reason="pip install 'lm-eval[api,hf]'")
    (tmp_path / "capitals.yaml").write_text(TASK)
    rows = (
        {"country": it, "answer": n}
        for n, it in enumerate(["France", "Italy", "Argentina", "Kenya"])
    )
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def scores(kind, arguments):
        flags = f"--tasks capitals --include_path . --log_samples --output_path {kind} --device cpu"
        command = [sys.executable, "-m", "lm_eval", "--model", kind, "--model_args", arguments]
        subprocess.run([*command, *flags.split(), "--batch_size", "4"], cwd=tmp_path, check=True)
        [samples] = (tmp_path / kind).rglob("samples_*.jsonl")
        lines = map(json.loads, samples.read_text().splitlines())
        return [(float(s), greedy) for line in lines for s, greedy in line["filtered_resps"]]

    with serving(smollm2) as server:
        ours = scores("local-completions", f"model={smollm2},base_url={server.url}/completions")
    theirs = scores("hf", f"pretrained={smollm2},dtype=float32")
    print(max(abs(a[0] - b[0]) for a, b in zip(ours, theirs, strict=True)))
    assert len(ours) == 16 and ours == [
        (pytest.approx(s, abs=1e-3), greedy) for s, greedy in theirs
    ]
