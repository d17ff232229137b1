"""What happens around a run, to its log, its pipes or its process, costs it nothing."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import termios
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from harness.sources import model_files
from harness.training.metrics import Curve, MetricsLog
from support.commands import HARNESS, harness

pytestmark = pytest.mark.usefixtures("workspace")

SHAPE = ["--dim", "16", "--layers", "1", "--heads", "2", "--ctx", "8"]
TRAIN = ["train", "--dataset", "text.txt", *SHAPE, "-j", "1", "--out", "run"]
KILLED = """
import os, sys
from harness.cli import main
from harness.training.data.cache import TokenCache
def blocks():
    os.kill(os.getpid(), int(sys.argv[1]))
    yield from ()
write = TokenCache.write
TokenCache.write = lambda self, _: write(self, blocks())
main(sys.argv[2:])
"""


def logged_steps():
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step"] for line in lines if line != "# mine"]


def saved_step():
    return json.loads(Path("run/run.json").read_bytes())["progress"]["saved_step"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda log: log.replace(b"\n", b"\r\n"),
        lambda log: b"\xef\xbb\xbf" + log.replace(b"\n", b"\n\n", 1),
        lambda log: log.replace(b" ", b"").rstrip(),
        lambda log: b"# mine\n" + log + b'{"step": 4, "loss": 9}\n{"step": 5, "lo',
    ],
    ids=["crlf", "blank", "shorter", "lost-steps"],
)
def test_a_run_resumes_after_its_log_was_edited(edit):
    harness(*TRAIN, "--steps", 5, "--pause-at", 3)
    log = Path("run/metrics.jsonl")
    log.write_bytes(edited := edit(log.read_bytes()))
    harness("train", "--resume", "run")
    assert logged_steps() == [1, 2, 3, 4, 5]
    assert (b"# mine" in log.read_bytes()) == (b"# mine" in edited)


def test_a_log_and_a_plot_that_cannot_be_written_are_only_reported(monkeypatch):
    harness(*TRAIN, "--steps", 5, "--pause-at", 3)
    Path("run/metrics.jsonl").unlink()
    Path("run/metrics.jsonl").mkdir()
    monkeypatch.setattr("harness.training.metrics.find_spec", bool)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    said = harness("train", "--resume", "run").stderr
    assert "Warning: metrics.jsonl" in said and "Warning: loss.png" in said
    assert saved_step() == 5


def test_memory_does_not_grow_with_the_log():
    def peak(count):
        lines = (f'{{"step": {n}, "loss": 1.5, "val_loss": 2.5}}\n' for n in range(count))
        Path("log").write_text("".join(lines))
        tracemalloc.start()
        try:
            with closing(MetricsLog(Path("log"), count)) as log:
                log.plot()
                assert not log.faults
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10_000) < peak(1_000) + 50_000


def test_a_long_curve_is_drawn_as_the_means_of_equal_stretches():
    curve, values = Curve(), np.random.default_rng(0).random(1600)
    for step, value in enumerate(values):
        curve.add(step, value)
    expected = np.stack([np.arange(1600), values], 1).reshape(200, 8, 2).mean(1)
    np.testing.assert_allclose(curve.points(), expected)


def test_a_run_whose_reader_has_gone_saves_and_ends():
    command = [*HARNESS, *TRAIN, "--steps", "999999", "--save-every", "999999", "--log-every", "1"]
    command += ["--eval-every", "999999"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for _ in range(8):
            process.stdout.readline()
        process.stdout.close()
    assert saved_step() == logged_steps()[-1] < 999999
    assert process.returncode == 128 + signal.SIGINT


def test_a_terminal_shows_progress_bars_and_closing_it_saves_the_run():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command = [*HARNESS, *TRAIN, "--steps", "999999", "--save-every", "999999", "--log-every", "9"]
    with subprocess.Popen([*command, "--eval-every", "999999"], stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        try:
            while not re.search(rb"\r +\d+/999999 loss", shown):  # The bar is still empty.
                shown += os.read(ours, 4096)
        finally:
            os.close(ours)
    assert b"Reading the text" in shown
    assert saved_step() == logged_steps()[-1] < 999999
    assert process.returncode == 128 + signal.SIGINT


def kill_while_tokenising(number):
    command = [sys.executable, "-P", "-c", KILLED, str(int(number)), *TRAIN, "--steps", "1"]
    assert subprocess.run(command).returncode in (-number, 128 + number)


def test_sigterm_while_tokenising_leaves_nothing():
    kill_while_tokenising(signal.SIGTERM)
    assert not Path("run").exists()


def test_the_next_run_clears_what_sigkill_left_while_tokenising():
    kill_while_tokenising(signal.SIGKILL)
    assert list(Path("run").rglob(".*.partial"))
    shutil.copytree("run", "copy")
    harness("train", "--resume", "copy")
    harness(*TRAIN, "--steps", 1)
    assert saved_step() == 1 and not list(Path().rglob(".*.partial"))


@pytest.mark.parametrize("model", ["run", "run/latest"])
@pytest.mark.parametrize(
    ("owner", "moment"),
    [
        (model_files, "read_checkpoint"),
        (model_files, "read_tokenizer"),
        (model_files.ModelFiles, "__init__"),
    ],
    ids=["weights", "tokenizer", "opened"],
)
def test_a_run_is_read_though_it_saves_meanwhile(model, owner, moment, monkeypatch):
    harness(*TRAIN, "--steps", 9, "--pause-at", 1)
    original = getattr(owner, moment)

    def with_a_save(*arguments, **keywords):
        monkeypatch.setattr(owner, moment, original)
        result = original(*arguments, **keywords) if moment == "__init__" else None
        harness("train", "--resume", "run", "--pause-at", 2)
        assert not Path("run/checkpoints/step-000001").exists()
        return result if moment == "__init__" else original(*arguments, **keywords)

    monkeypatch.setattr(owner, moment, with_a_save)
    harness("convert", model, "copy")
    assert saved_step() == 2
    assert harness("run", "copy", "-i", "line", "--max-tokens", 1).stdout.startswith("line")
