import json
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest

from harness.training.mpi import Rank
from support.commands import HARNESS, harness

pytestmark = pytest.mark.usefixtures("workspace")

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)  # the mpich wheel's
needs_mpi = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs the mpi extra")
SMALL = ["--dim", 32, "--layers", 2, "--heads", 4, "--ctx", 32, "--lr", 0.003, "--eval-every", 10]


def launch(*ranks):
    """Each rank is its working folder and the flags of its ``harness train``."""
    command = []
    for folder, flags in ranks:
        command += [":", "-n", 1, "-wdir", Path(folder).absolute(), *HARNESS, "train", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen([MPIEXEC, *map(str, command[1:])], text=True, **pipes)


def together(count, *flags, status=0):
    """Only rank 0 is where the files are."""
    Path("empty").mkdir(exist_ok=True)
    job = launch((".", flags), *[("empty", flags)] * (count - 1))
    out, err = job.communicate()
    assert job.returncode == status, err
    assert not any(Path("empty").iterdir())
    return out, err


def assert_same_course(run, other, steps):
    rows = [Path(r, "metrics.jsonl").read_text().splitlines() for r in (run, other)]
    assert len(rows[0]) == len(rows[1]) == steps
    for field in ("step", "loss", "val_loss", "gradient_norm"):
        values = ([json.loads(line).get(field, 0) for line in lines] for lines in rows)
        np.testing.assert_allclose(*values, rtol=0, atol=1e-4, err_msg=field)


@needs_mpi
def test_two_ranks_follow_one_ranks_losses():
    flags = ["--dataset", "text.txt", *SMALL, "--batch", 5, "--steps", 20]
    harness("train", *flags, "--out", "one")
    out, err = together(2, *flags, "--out", "two")
    assert (out, err.count("Finished")) == ("two\n", 1)
    assert_same_course("one", "two", 20)


@needs_mpi
@pytest.mark.parametrize("lora", [[], ["--lora", 2]])
@pytest.mark.lengthy
def test_ranks_with_unequal_targets_or_none_go_on_with_one_ranks_run(lora, tiny_model):
    flags = ["--init-from", tiny_model, "--dataset", "chats.jsonl", "--batch", 2, "--steps", 12]
    flags += lora
    harness("train", *flags, "--lr", 0.003, "--out", "one")
    harness("train", *flags, "--lr", 0.003, "--out", "three", "--pause-at", 2)
    assert "some have nothing to do" in together(3, "--resume", "three")[1]
    assert_same_course("one", "three", 12)


@needs_mpi
def test_a_mistake_is_reported_once_and_ends_every_rank():
    _, err = together(2, "--dataset", "missing.txt", status=1)
    assert err.count("missing.txt") == 1 and "Traceback" not in err


@needs_mpi
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_signal_to_another_rank_ends_the_job_and_one_rank_resumes_it(how):
    flags = ["--dataset", "text.txt", *SMALL, "--batch", 2, "--steps", 10**6, "--log-every", 11]
    with launch(*[(".", [*flags, "--out", "run"])] * 2) as job:
        next(line for line in job.stderr if line.startswith("step"))
        family = psutil.Process(job.pid).children(recursive=True)
        next(each for each in family if each.environ().get("PMI_RANK") == "1").send_signal(how)
        _, err = job.communicate()
    psutil.wait_procs(family, timeout=10)  # mpiexec can exit before the ranks that it has killed
    assert job.returncode and ("Interrupted" in err) == (how == signal.SIGINT)
    saved = json.loads(Path("run/run.json").read_bytes())["progress"]["saved_step"]
    assert "Paused" in harness("train", "--resume", "run", "--pause-at", saved + 1).stderr


def test_mpi4py_is_needed_under_a_launcher_and_only_there(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)  # importing it fails
    flags = ["train", "--dataset", "text.txt", *SMALL, "--steps", 1]
    harness(*flags, "--out", "alone")
    monkeypatch.setenv("PMI_SIZE", "2")
    assert '".[mpi]"' in harness(*flags, "--out", "run", status=1).stderr
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("ranks", "host_threads", "expected"),
    [
        ([("a", range(8)), ("a", range(8)), ("b", range(8))], 8, [4, 4, 8]),
        ([("a", range(4)), ("a", range(4, 8))], 8, [4, 4]),  # bound by the launcher
        ([("a", range(8)), ("a", range(8))], 4, [2, 2]),
        ([("a", range(2))] * 3, 2, [1, 1, 1]),
    ],
)
def test_threads_are_divided_among_the_ranks_on_a_host(ranks, host_threads, expected):
    ranks = [Rank(host, frozenset(cores), host_threads, 0) for host, cores in ranks]
    assert [rank.threads(ranks) for rank in ranks] == expected


@needs_mpi
@pytest.mark.lengthy
def test_every_rank_runs_a_backend_file():
    Path("mine.py").write_text(
        "from harness_backends.pure_python import PurePython\n"
        "class Mine(PurePython):\n    name = 'mine'\n"
    )
    shape = ["--dim", 8, "--layers", 1, "--heads", 2, "--ctx", 8, "--batch", 2, "--steps", 2]
    _, err = together(2, "--dataset", "text.txt", *shape, "--backend", "./mine.py")
    assert " on mine" in err and "Finished" in err
