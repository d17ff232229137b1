"""Each command as a real process, in a folder with an awkward name. They are for a new platform."""

import json
import os
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from harness.sources.resolve import demo_folder
from harness.system.processes import act_on_tree
from harness.system.terminal import join_words
from support.commands import HARNESS
from support.encoders import DIM, write_bert
from support.hub import Hub

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SMALL = ["--dataset", "text é.txt", "--dim", "32", "--layers", "1", "--heads", "2", "--ctx", "16"]
# It has a console or a session of its own, and presses Ctrl-C there once training has begun.
PRESSER = """
import os, signal, subprocess, sys
signal.signal(signal.SIGINT, lambda *_: None)
with subprocess.Popen(sys.argv[1:], stderr=subprocess.PIPE) as child:
    next(line for line in child.stderr if line.startswith(b"step"))
    os.kill(0, getattr(signal, "CTRL_C_EVENT", signal.SIGINT))
    sys.stdout.buffer.write(child.stderr.read())
"""
GREEDY_PORT = """
import sys, harness
token = 1
with harness.load(sys.argv[1]).sequence() as sequence:
    for _ in range(int(sys.argv[sys.argv.index("-n") + 1])):
        print(f"[t{(token := sequence.feed([token]).argmax())}]", end="", flush=True)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my 模型 é").mkdir()
    monkeypatch.chdir(tmp_path / "my 模型 é")
    Path("text é.txt").write_bytes("".join(f"née {n * n}\r\n" for n in range(300)).encode())


def harness(*arguments, stdin="", status=0, **environment):
    words = [*HARNESS, *map(str, arguments)]
    done = subprocess.run(
        words, input=stdin.encode(), capture_output=True, env=os.environ | environment
    )
    assert done.returncode == status, (done.stdout + done.stderr).decode()
    return (done.stderr if status else done.stdout).decode()


def progress(run):
    return json.loads(Path(run, "run.json").read_bytes())["progress"]


def test_run_prints_utf8_and_leaves_the_prompt_alone():
    said = harness("run", "-i", "東京 %PATH% ~ *\\n", "--max-tokens", 4)
    assert said.startswith("東京 %PATH% ~ *\n") and "\r" not in said
    rows = harness("run", "--prompts", "-", "--max-tokens", 4, stdin='{"prompt": "é"}\r\n' * 3)
    assert [json.loads(line)["line"] for line in rows.splitlines()] == [1, 2, 3]


@pytest.mark.parametrize("backend", [pytest.param("c_ref", marks=pytest.mark.needs_c), "numba"])
def test_stories260k_prints_the_recorded_text_of_llama2c(backend, data):
    folder = data / "stories260K"
    for case in json.loads((folder / "expected.json").read_bytes())[:2]:
        flags = [*case["args"], "-z", folder / "tok512.bin", "--backend", backend]
        assert harness("run", folder / "stories260K.bin", *flags) == case["stdout"]


def test_a_closed_pipe_ends_a_text_quietly():
    words = [*HARNESS, "run", "demo", "--slide", "-n", "0", "--logit-bias", "1=-inf"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(9)
        process.stdout.close()
        assert process.stderr.read() == b""


def test_chat_takes_a_turn_for_each_line():
    said = harness("chat", "demo", "--json", "--max-tokens", 4, stdin="Hé\r\nAnd?\r\n")
    assert len([json.loads(line) for line in said.splitlines()]) == 2


def test_serve_answers():
    with subprocess.Popen([*HARNESS, "serve", "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            url = server.stdout.readline().decode().strip()
            body = json.dumps({"prompt": "Once", "max_tokens": 8, "temperature": 0}).encode()
            headers = {"Content-Type": "application/json"}
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            reply = direct.open(urllib.request.Request(f"{url}/completions", body, headers))
            text = json.load(reply)["choices"][0]["text"]
        finally:
            act_on_tree(server.pid, "kill")
    assert f"Once{text}\n" == harness("run", "-i", "Once", "--max-tokens", 8, "-t", 0)


def test_a_run_has_one_trainer_and_survives_a_kill():
    flags = [*SMALL, "--steps", "600", "--save-every", "50", "--log-every", "110"]
    harness("train", *flags, "--out", "whole")
    with subprocess.Popen(
        [*HARNESS, "train", *flags, "--out", "run"], stderr=subprocess.PIPE
    ) as it:
        next(line for line in it.stderr if line.startswith(b"step"))
        act_on_tree(it.pid, "suspend")
        try:
            assert "Another process is training" in harness("train", "--resume", "run", status=1)
        finally:
            act_on_tree(it.pid, "kill")
    assert 100 <= progress("run")["saved_step"] < 600
    harness("train", "--resume", "run")
    whole, resumed = (
        Path(it, "checkpoints/step-000600/model.safetensors") for it in ("whole", "run")
    )
    assert whole.read_bytes() == resumed.read_bytes()


def test_ctrl_c_saves():
    apart = {"start_new_session": True, "creationflags": getattr(subprocess, "CREATE_NO_WINDOW", 0)}
    flags = [*SMALL, "--steps", "99999", "--out", "run"]
    said = subprocess.check_output(
        [sys.executable, "-c", PRESSER, *HARNESS, "train", *flags], **apart
    )
    assert f"Interrupted at step {progress('run')['saved_step']:,}" in said.decode()


def test_fine_tune_convert_and_evaluate():
    Path("pairs.csv").write_bytes("Prompt;Completion\r\nHé;Yes\r\n".encode("utf-8-sig"))
    flags = ["--init-from", "demo", "--dataset", Path("pairs.csv").absolute(), "--lora", 2]
    assert "⟦" in harness("train", *flags, "--dry-run")
    harness("train", *flags, "--lr", 0.01, "--out", "run")
    for name in ("tuned", "tuned.gguf", "tuned.bin"):
        harness("convert", Path("run", "latest").absolute(), name)
    harness("convert", "run", "tuned", "--force")
    assert "1 of 1" in harness("eval", "tuned.gguf", "pairs.csv", "--generate")


@pytest.mark.needs_c
def test_embed_writes_a_unit_vector_for_each_line():
    harness("embed", write_bert(Path("random bert")), "text é.txt", "--out", "vectors.npy")
    vectors = np.load("vectors.npy")
    assert vectors.shape == (300, DIM)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)


@pytest.mark.needs_c
def test_a_port_is_checked_and_timed():
    Path("a port").mkdir()
    Path("a port/run.py").write_text("from harness.cli import main; main()")
    Path("a port/greedy.py").write_text(GREEDY_PORT)
    run, port = ([sys.executable, str(Path("a port", it))] for it in ("run.py", "greedy.py"))
    complete = "run {model} -t {temperature} -n {steps} -s {seed} -p {top_p} -z tokenizer.bin"
    said = harness("check", "--only", "sampler", "--command", f"{join_words(run)} {complete}")
    assert "passed (3 cases)" in said
    flags = ["--workload", "decode", "--backend", "c_ref", "--repeats", 2, "--length", 64]
    harness("bench", "stories15M", *flags, "--peer", f"port={join_words(port)}", "--json", "a.json")
    saved = Path("a.json").read_text()
    assert [cell["status"] for cell in json.loads(saved)["cells"]] == ["ok", "ok"]
    assert json.dumps(sys.prefix)[1:-1] not in saved


def test_a_download_needs_no_symbolic_links():
    hub = Hub()
    hub.add_folder("owner/name", demo_folder())
    threading.Thread(target=hub.serve_forever).start()
    try:
        place = {"HF_HOME": str(Path("home").absolute()), "HF_ENDPOINT": hub.url}
        said = harness("run", "owner/name", "-t", 0, "--max-tokens", 8, **place)
    finally:
        hub.stop()
    assert said == harness("run", "owner/name", "-t", 0, "--max-tokens", 8, **place)
    assert said == harness("run", "-t", 0, "--max-tokens", 8)
