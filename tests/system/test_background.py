"""What a background process imports."""

import os
import sys
import threading
from pathlib import Path

import pytest

from harness.system.background import start_when_idle


@pytest.fixture
def run(monkeypatch):
    """Make a call in the background and wait for it. Other tests may leave no idle time."""
    for name in "sched_setscheduler", "setpriority":
        monkeypatch.setattr(os, name, lambda *_: None, raising=False)

    def start_and_wait(*call):
        before = set(threading.enumerate())
        start_when_idle(*call)
        for reaper in set(threading.enumerate()) - before:
            reaper.join()

    return start_and_wait


def test_it_finds_the_callers_modules_and_runs_no_others(run, tmp_path, monkeypatch):
    (tmp_path / "background_job.py").write_text("def work(path): path.touch()")
    for name in "sitecustomize", "pickle":
        (tmp_path / f"{name}.py").write_text("import os; os._exit(1)")
    monkeypatch.syspath_prepend(tmp_path)
    run(__import__("background_job").work, tmp_path / "done")
    assert (tmp_path / "done").exists()


def test_it_imports_nothing_from_the_working_folder(run, tmp_path, monkeypatch):
    (tmp_path / "pathlib.py").write_text("import os; os._exit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    run(Path.touch, tmp_path / "done")
    assert (tmp_path / "done").exists()


def test_a_search_path_may_hold_more_than_text(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    run(Path.touch, tmp_path / "done")
    assert (tmp_path / "done").exists()
