"""Other programs around the server. All of it stays on the loopback address."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.servers import Server, begin, serving

GUIDE = Path(__file__).parents[2] / "docs" / "serving.md"


@contextmanager
def behind_nginx(folder, *flags):
    """The guide's block in front of two servers. Gives nginx and those two."""
    if not (nginx := shutil.which("nginx", path="/usr/sbin:/usr/bin:/usr/local/bin")):
        pytest.skip("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with serving(*flags) as first, serving(*flags) as second:
        example = re.search(r"```nginx\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)[1]
        for written, real in {8000: port, 8001: first.port, 8002: second.port}.items():
            example = example.replace(f":{written}", f":{real}")
        folders = "".join(
            f"{it}_temp_path {it};" for it in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        whole = f"daemon off; pid pid; events {{}} http {{ access_log off; {folders} {example} }}"
        (folder / "nginx.conf").write_text(whole)
        with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "log"]) as process:
            try:
                while not (folder / "pid").exists():
                    assert process.poll() is None
                    time.sleep(0.01)
                yield Server(process, f"http://127.0.0.1:{port}/v1"), first, second
            finally:
                process.terminate()


@pytest.mark.lengthy
def test_the_nginx_example_spreads_conversations_and_survives_a_burst_and_a_kill(tmp_path, endless):
    with behind_nginx(tmp_path, endless, "--parallel", 1, "--queue", 0) as (front, *servers):

        def ask(conversation):
            body = {"prompt": "Hi", "max_tokens": 2}
            return front.ask("/v1/completions", body, {"X-Conversation": conversation}).status

        assert [ask("one") for _ in range(6)] == [200] * 6
        assert {it.metric("requests_total") for it in servers} == {0, 6}
        assert {ask(str(n)) for n in range(30)} == {200}
        assert all(it.metric("requests_total") not in (0, 6) for it in servers)

        with ExitStack() as connections:
            for server in servers:
                begin(connections.enter_context(server.connect()))
                server.wait_for("active_choices", 1)
            assert [ask("one") for _ in range(3)] == [429] * 3
        for server in servers:
            server.wait_for("active_choices", 0)
        assert ask("one") == 200

        servers[0].process.kill()
        servers[0].process.wait()
        assert {ask(str(n)) for n in range(30)} == {200}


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
