"""``harness check`` on plugins found through their entry points."""

import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from harness.conformance.cases import CASES
from harness.conformance.suite import isolated_outcomes
from harness.plugins import Registry
from support.commands import harness

EXAMPLE = Path(__file__).parents[2] / "examples" / "numpy_backend"
PLUGIN = """
import os, signal, time
from harness import hookimpl
from harness_numpy import NumpyBackend

class Dies(NumpyBackend):
    name = "dies"
    def load(self, checkpoint, options):
        if checkpoint.config.n_kv_heads == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().load(checkpoint, options)

class Hangs(NumpyBackend):
    name = "hangs"
    def load(self, checkpoint, options):
        time.sleep(100)

class Absent(NumpyBackend):
    name = "absent"
    def unavailable(self):
        return "no such device"

@hookimpl
def harness_backends():
    return [Dies(), Hangs(), Absent(), NumpyBackend()]
"""


@pytest.fixture
def registry(tmp_path, monkeypatch):
    """The plugin above, alone in this process and installed for any that it spawns."""
    (tmp_path / "fragile.py").write_text(PLUGIN)
    (info := tmp_path / "fragile-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: fragile\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[harness]\nfragile = fragile\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    registry = Registry([EntryPoint("fragile", "fragile", "harness")])
    monkeypatch.setattr("harness.plugins.installed", lambda: registry)
    return registry


@pytest.mark.lengthy
def test_a_dying_backend_fails_one_case_and_the_other_backends_are_checked(registry):
    del registry.backends["hangs"]
    result = harness("check", status=1)
    title, failure, cause, count, other = result.stdout.splitlines()
    assert title == "dies (float32): FAILED"
    assert failure.startswith("  FAILED one_kv_head: the process died (Killed")
    # It declares no features, and gives no hidden states.
    n_cases = sum(not case.needs for case in CASES.values()) - 1
    ending = f"of {n_cases} cases passed. Training is not offered."
    assert count == f"  {n_cases - 1} {ending}"
    assert cause.startswith("    Likely cause: grouped heads")
    assert other == f"numpy (float32): {n_cases} {ending}"
    assert "absent is unavailable, so it is not checked: no such device" in result.stderr


def test_a_hang_fails_its_case(registry, monkeypatch):
    monkeypatch.setattr("harness.conformance.suite.CASE_SECONDS", 0.5)
    [outcome] = isolated_outcomes("hangs", ["plain"])
    assert outcome.failure == "no answer in 0.5 seconds"


def test_checking_nothing_is_not_a_success(registry):
    registry.backends = {"absent": registry.backends["absent"]}
    assert "No backend can run here" in harness("check", status=1).stderr


@pytest.mark.needs_c
def test_a_pass_shows_the_kernel_set_and_needs_no_pytest(monkeypatch):
    monkeypatch.setenv("HARNESS_KERNELS", "portable")
    program = "import sys; sys.modules['pytest'] = None; from harness.cli import main; main()"
    command = [sys.executable, "-P", "-c", program, "check", "--backend", "c_ref"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("c_ref (float32, portable kernels): ")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--backend", "nowhere"], 1, "There is no backend 'nowhere'"),
        (["--backend", "c_ref", "--command", "run"], 2, "not both"),
        (["--timeout", "3"], 2, "need --command"),
    ],
)
def test_a_mistake_in_the_options_is_named(arguments, status, message):
    assert message in harness("check", *arguments, status=status).stderr
