import json
import sys

import pytest

from harness.bench.contracts import Subject, Workload
from harness.bench.peers import parse_peer
from harness.bench.programs import START_PROMPT, time_start
from harness.bench.results import Cell, Results
from harness.errors import BackendError
from harness.formats import read_checkpoint
from harness.sources.resolve import demo_folder
from support.commands import harness


def python(code):
    return [sys.executable, "-S", "-u", "-c", f"import sys; echo = {START_PROMPT!r}; {code}"]


def test_the_clock_stops_at_the_first_text_after_the_echo(monkeypatch):
    """The clock gives 100 at the launch, and one more for each read of the program's output."""
    chunks = [b"a banner\n", START_PROMPT.encode(), b", there", b" was", b""]
    reads = []

    def read(pipe, size):
        reads.append(chunks.pop(0))
        return reads[-1]

    monkeypatch.setattr("harness.bench.programs.os", type("os", (), {"read": read}))
    clock = type("time", (), {"perf_counter": lambda: 100 + len(reads)})
    monkeypatch.setattr("harness.bench.programs.time", clock)
    assert time_start(python("")) == (1, 3, False)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print(echo, end='')", "nothing after its prompt"),
        ("print(echo); sys.exit('out of memory')", "status 1: out of memory"),
    ],
)
def test_a_program_that_makes_no_token_gets_no_time(code, message):
    with pytest.raises(BackendError, match=message):
        time_start(python(code))


@pytest.mark.parametrize(("name", "is_ik"), [("llama-completion", False), ("llama-cli", True)])
def test_each_llama_cpp_gets_its_own_flags(tmp_path, name, is_ik):
    (program := tmp_path / name).write_text(
        '#!/bin/sh\necho "$@" > "$0.flags"\n'
        f"echo {START_PROMPT} there {'--run-time-repack' * is_ik}"
    )
    program.chmod(0o755)
    peer, _ = parse_peer(f"x={program}")
    subject = Subject(read_checkpoint(demo_folder()), tmp_path, demo_folder())
    workload = Workload("start", 1)
    assert peer.start(subject, 3, peer.settings()[-1], [workload]).run(workload).tokens == 1
    flags = (tmp_path / f"{name}.flags").read_text()
    assert "float32-text.gguf -t 3 -ngl 0 --no-warmup" in flags
    assert ("-no-cnv" in flags, "--no-repack" in flags) == (not is_ik, not is_ik)


@pytest.mark.needs_c
@pytest.mark.lengthy
def test_our_run_is_checked_and_timed_and_random_weights_are_skipped():
    flags = "--workload", "start", "--backend", "c_ref", "--repeats", 1, "--length", 9
    cells = json.loads(harness("bench", "demo", "baby", *flags, "--format", "json").stdout)["cells"]
    demo, baby = cells
    assert (demo["status"], demo["checked"], demo["shortened_from"]) == ("ok", "logits", None)
    assert demo["first_token_s"] == pytest.approx(1 / demo["samples"][0])
    assert "no file to start from" in baby["reason"]


@pytest.mark.parametrize("style", ["terminal", "html"])
def test_a_start_is_shown_in_seconds(tmp_path, style):
    cell = Cell(model="m", backend="b", workload="start", threads=1, length=1, samples=[4.0])
    Results({}, cells=[cell], complete=True).save(file := tmp_path / "a.json")
    assert "0.250 s" in harness("bench", "--show", file, "--format", style).stdout
