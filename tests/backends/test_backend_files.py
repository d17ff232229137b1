"""Backends that are given as a Python file or as an instance, and are not installed."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import harness as library
from harness.errors import BackendError
from harness.plugins import backend_in_file
from harness_backends.pure_python import PurePython
from support.commands import harness
from support.servers import serving

# It has an installed backend's name, so only its log shows that it was the one to run.
MINE = """
from pathlib import Path
from harness_backends.pure_python import PurePython

def log(event):
    with Path(__file__).with_name("log").open("a") as file:
        print(event, file=file)

class Mine(PurePython):
    def load(self, checkpoint, options):
        log("load")
        return super().load(checkpoint, options)

    def trainer(self, checkpoint, options):
        log("trainer")
        return super().trainer(checkpoint, options)

log("import")
print("a banner")
"""
EXAMPLE = Path(__file__).parents[2] / "examples" / "numpy_backend" / "harness_numpy.py"
SMALL = {"dim": 8, "layers": 1, "heads": 2, "ctx": 8, "steps": 3, "pause_at": 1, "out": "run"}
HEADER = "from harness_backends.pure_python import PurePython, Backend\n"
TWO = HEADER + "class A(PurePython): pass\nclass B(PurePython): name = 'b'\n"


class Counting(PurePython):
    name, uses = "counting", 0

    def load(self, checkpoint, options):
        self.uses += 1
        return super().load(checkpoint, options)

    def trainer(self, checkpoint, options):
        self.uses += 1
        return super().trainer(checkpoint, options)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("harness.training.metrics.find_spec", lambda name: None)  # plots are slow
    Path("mine.py").write_text(MINE)
    Path("text.txt").write_text("one two three four " * 20)
    Path("log").touch()


def events():
    found = Path("log").read_text().split()
    Path("log").write_text("")
    return found


@pytest.mark.parametrize("command", [["run", "-i", "a"], ["chat"]])
def test_a_file_gives_the_text_of_the_backend_that_it_extends(tiny_model, command):
    arguments = *command, tiny_model, "-t", 0, "--max-tokens", 3, "--backend"
    text = harness(*arguments, "./mine.py", stdin="a\n").stdout
    assert events() == ["import", "load"]
    assert text == harness(*arguments, "pure_python", stdin="a\n").stdout


def test_eval_takes_a_file_on_either_side(tiny_model):
    flags = "--backend", EXAMPLE, "--against", "mine.py", "--max-tokens", 8, "--json"
    result = json.loads(harness("eval", tiny_model, "text.txt", *flags).stdout)
    assert events() == ["import", "load"]
    assert result["backend"] == "numpy" and result["against"]["mean_kl"] < 1e-6


def test_serve_takes_a_file(tiny_model):
    with serving(tiny_model, "--backend", "mine.py") as server:
        assert server.ask("/v1/completions", {"prompt": "a", "max_tokens": 1}).status == 200
    assert events() == ["import", "load"]


def test_check_runs_a_file_in_its_child_process():
    Path("wrong.py").write_text(EXAMPLE.read_text().replace("gate, up =", "up, gate ="))
    lines = harness("check", "--backend", EXAMPLE, "--backend", "wrong.py", status=1).stdout
    right, title, root, *_ = lines.splitlines()
    assert "cases passed" in right and title == "numpy (float32): FAILED"
    assert root.startswith("  FAILED gate_and_up: ")


@pytest.mark.lengthy
def test_bench_runs_a_file_in_its_children_and_a_results_file_does_not():
    Path("mine.py").write_text(EXAMPLE.read_text() + '\nopen("log", "a").write("import ")')
    workloads = "--workload", "decode", "--workload", "start", "--length", 4, "--repeats", 2
    harness("bench", "demo", "--backend", "mine.py", *workloads, "--threads", 1, "--json", "r.json")
    cells = json.loads(Path("r.json").read_text())["cells"]
    assert [(it["backend"], bool(it["samples"])) for it in cells] == [("numpy", True)] * 2
    assert len(events()) > 2
    Path("mine.py").write_text(MINE)
    Path("r.json").write_text(Path("r.json").read_text().replace('"numpy"', '"mine.py"'))
    assert "mine.py" in harness("bench", "--show", "r.json").stdout
    harness("bench", "--compare", "r.json", "r.json")
    assert events() == []


def test_another_process_can_unpickle_it():
    program = "import pickle, sys; assert type(pickle.load(sys.stdin.buffer)).__name__ == 'Mine'"
    pickled = pickle.dumps(backend_in_file("mine.py"))
    subprocess.run([sys.executable, "-P", "-c", program], input=pickled, cwd="..", check=True)


def test_a_run_never_executes_the_file_that_it_stores(tiny_model):
    library.train("text.txt", backend=Path("mine.py"), **SMALL)
    assert "trainer" in events()
    Path("mine.py").write_text(MINE + "\n")  # It would run again, and log that.
    message = harness("train", "--resume", "run", status=1).stderr
    assert "mine.py" in message and "--backend" in message
    harness("run", "run", "-i", "one", "--max-tokens", 1)
    harness("eval", "run", "text.txt", "--max-tokens", 8)
    assert events() == []
    paused = harness("train", "--resume", "run", "--backend", "mine.py", "--pause-at", 2)
    assert events()[:2] == ["import", "trainer"]
    hint = paused.output.partition("harness train --resume")[2]
    assert "--backend" in hint and str(Path("mine.py").absolute()) in hint


def test_the_library_takes_an_instance(tiny_model):
    backend, other = Counting(), Counting()
    with library.load(tiny_model, backend=backend) as model:
        assert (model.backend, backend.uses) == ("counting", 1)
    library.evaluate(tiny_model, "text.txt", backend=backend, against=other, max_tokens=8)
    assert (backend.uses, other.uses) == (2, 1)
    library.train("text.txt", backend=backend, **SMALL)
    with pytest.raises(library.UsageError, match="'counting', which is not installed"):
        library.train(resume="run")
    assert library.train(resume="run", backend=other).step == 3
    assert (backend.uses, other.uses) == (3, 2)
    with pytest.raises(BackendError, match="not a Backend instance"):
        library.load(tiny_model, backend=Counting)


def test_a_hook_chooses_among_classes_and_a_neighbour_can_be_imported():
    Path("neighbour_of_mine.py").write_text("")
    Path("mine.py").write_text(f"{TWO}import neighbour_of_mine\nharness_backends = lambda: [B()]")
    assert backend_in_file("mine.py").name == "b"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "Cannot read the backend file bad.py: "),
        ("\nimport nowhere", "failed to load at line 2. ModuleNotFoundError: No module named"),
        ("def f(:", "failed to load. SyntaxError: "),
        ("raise SystemExit(0)", "at line 1. SystemExit"),
        (HEADER, "defines no backend"),
        (HEADER + "def harness_backends(): [PurePython()]", "defines no backend"),
        (HEADER + "def harness_backends(): return [PurePython]", "not a Backend instance"),
        (HEADER + "class A(Backend): pass", "abstract method"),
        (HEADER + "class A(Backend): load = None", "A needs a name"),
        (HEADER + "class A(PurePython): unavailable = lambda _: 'no GPU'", "run here: no GPU"),
        (TWO, "defines several backends: A, B."),
    ],
)
def test_a_bad_file_gets_a_clear_error(tiny_model, source, message):
    if source is not None:
        Path("bad.py").write_text(source)
    assert message in harness("run", tiny_model, "--backend", "bad.py", status=1).stderr
