import json
import sys

import numpy as np
import pytest

from harness.bench.contracts import Subject, Workload
from harness.bench.model_session import IdTokenizer
from harness.bench.peers import files, parse_peer
from harness.bench.plan import find_model
from harness.formats import read_checkpoint
from harness.formats.gguf_writer import write_gguf
from harness.formats.seeded import seeded_checkpoint
from harness.sources.resolve import demo_folder
from support.commands import harness
from support.servers import serving

SERVER = f"""#!{sys.executable} -S
import http.server, json, sys
if "--help" in sys.argv:
    sys.exit("--spec-type --run-time-repack")
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, reply={{}}):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        json.dump([sys.argv, body], open(__file__ + ".json", "w"))
        timings = dict(predicted_n=9, predicted_ms=500, draft_n=7, draft_n_accepted=5)
        choice = dict(logprobs=dict(content=[dict(id=4), dict(id=6)]))
        self.do_GET(dict(timings=timings, choices=[choice]))
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_each_prompt_gives_a_sample_and_random_weights_give_none():
    arguments = ["--workload", "generate", "--backend", "c_ref", "--task", "questions", "-t", "0.8"]
    output = harness(
        "bench", "demo", "baby", *arguments, "--length", "8", "--format", "json"
    ).stdout
    cells = {(it["model"], it["backend"]): it for it in json.loads(output)["cells"]}
    for name in ("c_ref", "c_ref --no-speculate"):
        cell = cells["demo", name]
        assert (len(cell["samples"]), cell["temperature"], cell["checked"]) == (10, 0.8, "logits")
        assert "random weights" in cells["baby", name]["reason"]


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_a_file_that_is_tagged_as_random_is_labelled_and_gives_no_reply(tmp_path):
    path, checkpoint = tmp_path / "model.gguf", seeded_checkpoint(find_model("demo").config)
    write_gguf(path, checkpoint, extra_metadata={"general.tags": ["random-weights"]})
    arguments = ["--workload", "generate", "--backend", "c_ref", "--format", "json"]
    cells = json.loads(harness("bench", path, *arguments).stdout)["cells"]
    assert {it["weights"] for it in cells} == {"random"}
    assert all("random weights" in it["reason"] for it in cells)


def test_llama_server_is_given_a_draft_and_the_prompts_ids(tmp_path):
    program = tmp_path / "llama-server"
    program.write_text(SERVER)
    program.chmod(0o755)
    peer, _ = parse_peer(f"ik={program}")
    subject = Subject(read_checkpoint(demo_folder()), tmp_path, demo_folder())
    workload = Workload("generate", 20, task="questions", prompt=0, temperature=0.8)
    peer.prepare(subject)
    session = peer.start(subject, 2, peer.settings()[-1], [workload])
    assert session.greedy(5) == [4, 6]
    assert (session.run(workload), session.guesses()) == ((8, 0.5, True), (7, 5))
    flags, body = json.loads((tmp_path / "llama-server.json").read_text())
    assert "-rtr" in flags
    assert flags[flags.index("-md") + 1].endswith("int8-text.gguf")
    assert body["prompt"] == subject.tokenizer().encode("Why is the sky blue?")
    assert (body["n_predict"], body["temperature"]) == (20, 0.8)


def test_the_corpus_is_counted_in_llama_cpps_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_corpus", lambda: ["5 6 7 5 6 8 5 6 7", "9"])
    monkeypatch.setattr(Subject, "tokenizer", lambda _: IdTokenizer(10))
    cache = files.corpus_as_ngram_cache(Subject(None, tmp_path))
    expected = [5, 6, -1, -1, 2, 7, 2, 8, 1]
    for first, second, third in (6, 7, 5), (7, 5, 6), (6, 8, 5), (8, 5, 6):
        expected += [first, second, -1, -1, 1, third, 1]
    assert np.fromfile(cache, np.int32).tolist() == expected


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_our_server_and_a_running_one_are_timed_by_the_same_client():
    flags = ["--workload", "serve", "--backend", "c_ref", "--backend", "quant_int8", "-j", 1]
    flags += ["--only", "float32", "--length", 8, "--batch", 3, "--repeats", 2, "--format", "json"]
    with serving() as other:
        results = json.loads(harness("bench", "demo", *flags, "--peer", f"b={other.url}").stdout)
        asked = other.metric("requests_total")
    assert [(it["backend"], it["checked"]) for it in results["cells"]] == [
        ("c_ref", "logits"),
        ("b", None),
    ]
    assert all(it["tokens_per_s"] > 0 and len(it["waits_s"]) == 6 for it in results["cells"])
    assert asked >= 9 and asked % 3 == 0
