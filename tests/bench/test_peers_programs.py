import json
import os
import pickle
import shlex
import sys

import pytest

from harness.bench.contracts import Subject, Unsupported, Workload
from harness.bench.peers import parse_peer
from harness.bench.programs import Arrival, _sleep_seconds, end_of_warm_up
from harness.checkpoint import Config
from harness.errors import BackendError, UsageError
from harness.formats import read_checkpoint
from harness.formats.seeded import seeded_checkpoint

CONFIG = Config(32, 64, 1, 2, 2, 300, 64)
DECODE = Workload("decode", 16)

PREAMBLE = f"""#!{sys.executable} -S
import json, os, struct, sys, time
with open(__file__ + ".json", "w") as file:
    json.dump([os.environ.get("OMP_NUM_THREADS"), *sys.argv[1:]], file)
def flag(name):
    return sys.argv[sys.argv.index(name) + 1]
"""
# Prints pieces 5, 6, 7... of the tokenizer that it is given.
PORT = """
pieces = []
with open(flag("-z"), "rb") as file:
    file.read(4)
    while record := file.read(8):
        pieces.append(file.read(struct.unpack("<fi", record)[1]).decode())
def generate(count=int(flag("-n")), flush=True):
    for piece in pieces[5 : 5 + count]:
        time.sleep(0.01 * flush)
        os.write(1, piece.encode()) if flush else text.append(piece)
    print("".join(text))
text = []
print("a banner", flush=True)
"""
BENCH = """
if "--help" in sys.argv:
    sys.exit(USAGE)
print('[\\n==== Repacked 7 tensors\\n{"n_gen": 16,\\n "samples_ns": [ 900, 2500000000 ]}]')
"""
MAINLINE, IK = "-d, --n-depth <n> -fa, --flash-attn", "-gp <pp,tg> -rtr, --run-time-repack -fa"


@pytest.fixture
def subject(tmp_path):
    return Subject(seeded_checkpoint(CONFIG), tmp_path)


def fake(subject, body, name="run", arguments=""):
    path = subject.scratch / "my programs" / name
    path.parent.mkdir()
    path.write_text(PREAMBLE + body)
    path.chmod(0o755)
    return pickle.loads(pickle.dumps(parse_peer(f"x={shlex.quote(str(path))} {arguments}")))


def start(peer, subject):
    peer.prepare(subject)
    return peer.start(subject, 3, peer.settings()[0], [DECODE])


def last_call(subject):
    (record,) = subject.scratch.glob("my programs/*.json")
    return " ".join(map(str, json.loads(record.read_text()))).replace(f"{subject.scratch}/", "")


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("run", "", "3 float32.bin -z labels.bin -n 4 -t 0"),
        ("runq", "", "3 int8.bin -z labels.bin -n 4 -t 0"),
        ("llama2-mojo", "", "3 float32.bin -z labels.bin -n 4 -j 3 -t 0"),
        (
            "port",
            "--w={threads} {model_int8} -n {steps}",
            "3 --w=3 int8.bin -n 4 -z labels.bin -t 0",
        ),
        ("port", "'$HOME' ;", "3 $HOME ; float32.bin -z labels.bin -n 4 -t 0"),
    ],
)
def test_a_program_gets_its_arguments_and_its_tokens_are_read(subject, name, arguments, expected):
    (peer,) = fake(subject, PORT + "generate()", name, arguments)
    assert start(peer, subject).greedy(4) == [5, 6, 7, 8]
    assert last_call(subject) == expected
    model = read_checkpoint(subject.scratch / f"{peer.precision}.bin")
    assert model.classifier.dtype == peer.precision


POSITIONAL = """
import shutil
shutil.copy("tokenizer.bin", "copy.bin")
sys.argv[1:] = "-z", "copy.bin", "-n", sys.argv[3] if sys.argv[3:] else "250"
"""


@pytest.mark.parametrize("steps", ["{steps} {prompt}", ""])
@pytest.mark.lengthy
def test_a_complete_template_runs_as_it_stands_in_a_scratch_folder(subject, monkeypatch, steps):
    body = POSITIONAL + PORT + "generate()"
    monkeypatch.chdir(subject.scratch)
    (peer,) = fake(subject, body, arguments=f"{{model}} {{temperature}} {steps}")
    peer.layout = "current"  # which saves finding it
    assert start(peer, subject).greedy(4) == [5, 6, 7, 8]
    assert last_call(subject) == "3 float32.bin 0" + " 4 " * bool(steps)
    assert not (subject.scratch / "copy.bin").exists()


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="no affinity")
def test_a_port_that_ignores_the_thread_count_is_held_to_its_cores(subject):
    body = "print('[t%d]' % len(os.sched_getaffinity(0)))"
    before = os.sched_getaffinity(0)
    (peer,) = fake(subject, body, arguments="{model} {temperature} {tokenizer}")
    peer.layout = "current"
    assert peer.start(subject, 1, "", [DECODE]).greedy(1) == [1]
    assert os.sched_getaffinity(0) == before


@pytest.mark.parametrize(
    ("milliseconds", "first_timed"),
    [
        ([2] * 64, 1),
        ([2 + token / 16 for token in range(64)], 1),  # attention grows
        ([30] * 16 + [2] * 48, 17),
        ([30] * 56 + [2] * 8, 49),  # the last quarter is always timed
        ([0.3] * 8 + [0.1] * 56, 1),  # too brief to be a compiler
    ],
)
def test_only_a_slow_start_is_taken_for_warm_up(milliseconds, first_timed):
    arrivals = [Arrival(1 + n, sum(milliseconds[:n]) / 1e3) for n in range(65)]
    assert end_of_warm_up(arrivals).tokens == first_timed


def test_a_streaming_programs_own_report_is_ignored(subject):
    (peer,) = fake(subject, PORT + "generate(); print('achieved tok/s: 1000000')")
    timing = start(peer, subject).run(DECODE)
    assert 2 <= timing.tokens <= 15  # a busy machine can look like warm-up
    assert timing.tokens / timing.seconds < 10000


def test_tokens_before_the_depth_are_not_counted(subject):
    (peer,) = fake(subject, PORT + "generate()")
    assert start(peer, subject).run(Workload("decode", 16, depth=10)).tokens <= 16
    assert "-n 26" in last_call(subject)


def test_a_ports_start_is_the_time_to_its_only_token(subject):
    (peer,) = fake(subject, PORT + "generate()")
    timing = start(peer, subject).run(Workload("start", 1))
    assert timing.tokens == 1 and timing.seconds >= 0.01  # It sleeps so long before each token.
    assert "-n 1 " in last_call(subject)


def test_a_program_that_buffers_is_timed_by_its_own_clock(subject):
    (peer,) = fake(subject, PORT + "generate(flush=False); print('achieved tok/s: 30.0')")
    session = start(peer, subject)
    assert session.run(DECODE)[:2] == (15, 0.5)
    with pytest.raises(Unsupported, match="all at once"):
        session.run(Workload("decode", 16, depth=4))


def test_a_text_that_ends_early_counts_only_its_tokens(subject):
    (peer,) = fake(subject, PORT + "generate(12)")
    session = start(peer, subject)
    assert session.run(DECODE).tokens <= 11
    with pytest.raises(Unsupported, match="ends after 12 of 60"):
        session.run(Workload("decode", 60))


def test_the_reader_sleeps_only_short_of_a_mark():
    arrivals = [Arrival(1, 0.0), Arrival(101, 1.0)]
    assert 0.1 < _sleep_seconds(arrivals, [1, 200]) < 0.5
    assert _sleep_seconds(arrivals, [102, 200]) == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sys.exit('no room for ' + sys.argv[1])", "status 1: no room for float32.bin$"),
        ("os.kill(os.getpid(), 9)", "killed by signal 9"),
        ("print('Once upon a time')", "no tokens"),
        ("print('[t7]' * 17)", "17 tokens when asked for 16"),
        ("while True: print('y' * 9999)", "far more"),
    ],
)
def test_a_broken_program_fails_with_the_cause_and_no_path(subject, body, message):
    (peer,) = fake(subject, body)
    with pytest.raises(BackendError, match=message):
        start(peer, subject).run(DECODE)


def test_a_model_that_llama2c_cannot_hold_is_skipped(subject):
    (peer,) = fake(subject, "")
    other = seeded_checkpoint(Config(32, 64, 1, 2, 2, 300, 64, rope_base=500.0))
    with pytest.raises(Unsupported, match="RoPE base"):
        peer.prepare(Subject(other, subject.scratch))
    assert peer.kinds == ("decode", "start")


@pytest.mark.parametrize(
    ("usage", "flags"),
    [(MAINLINE, "-fa 1 -p 0 -n 16 -d 8"), (IK, "-fa 1 -rtr 1 -p 0 -n 0 -gp 8,16")],
    ids=["mainline", "ik"],
)
def test_llama_bench_gets_its_own_dialect_and_a_warm_sample(subject, usage, flags):
    floats, int8 = fake(subject, f"USAGE = {usage!r}" + BENCH, "llama-bench")
    assert (floats.name, floats.precision, int8.name) == ("x", "float32", "x-int8")
    session = start(int8, subject)
    assert session.run(Workload("decode", 16, depth=8))[:2] == (16, 2.5)
    assert last_call(subject).endswith(f"-m int8.gguf -t 3 -ngl 0 {flags} -r 2 -o json")
    assert session.greedy(4) is None and session.logits([1]) is None
    assert int8.refuses(CONFIG, Workload("batch", 4, batch=2))
    assert bool(int8.refuses(CONFIG, Workload("prefill", 4, depth=2))) == (usage == IK)


SERVER = """
import http.server
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, reply={}):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())
    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        self.do_GET(dict(choices=[dict(logprobs=dict(content=[dict(id=sum(prompt) + 1)]))]))
http.server.HTTPServer(("127.0.0.1", int(flag("--port"))), Handler).serve_forever()
"""


@pytest.mark.parametrize(
    ("options", "body", "tokens"),
    [("-ctk q8_0", SERVER, [2, 4, 8]), ("-fmoe 1", SERVER, None), ("", "sys.exit(1)", None)],
    ids=["shared options", "other options", "a broken server"],
)
def test_llama_bench_is_checked_through_the_server_beside_it(subject, options, body, tokens):
    _, int8 = fake(subject, f"USAGE = {IK!r}" + BENCH, "llama-bench", options)
    (server := subject.scratch / "my programs/llama-server").write_text(PREAMBLE + body)
    server.chmod(0o755)
    assert start(int8, subject).greedy(3) == tokens
    if tokens:
        call = " ".join(json.loads(server.with_suffix(".json").read_text())[1:])
        assert call.startswith(
            f"-ctk q8_0 -m {subject.scratch}/int8.gguf -t 3 -ngl 0 -fa on -rtr -c"
        )


def test_a_build_that_lacks_the_architecture_is_skipped(subject):
    _, int8 = fake(subject, f"USAGE = {IK!r}" + BENCH, "llama-bench")
    body = """sys.exit("error loading model: unknown model architecture: 'lfm3'")"""
    (server := subject.scratch / "my programs/llama-server").write_text(PREAMBLE + body)
    server.chmod(0o755)
    with pytest.raises(Unsupported, match="does not know the architecture lfm3"):
        start(int8, subject).greedy(3)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nobody", "Choose from llama.cpp"),
        ("=./run", "needs a printable name"),
        ("x=", "empty"),
        ("x='./run", "quotes"),
        ("x=./no-such-program", "Cannot run"),
        ("x=env {modle}", "unknown placeholder {modle}"),
    ],
)
def test_a_bad_peer_is_refused_with_the_remedy(spec, message):
    with pytest.raises(UsageError, match=message):
        parse_peer(spec)
