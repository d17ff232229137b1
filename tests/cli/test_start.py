"""What the command and the package do to a process as they start."""

import os
import subprocess
import sys

import pytest


def python(program, **variables):
    inherited = {k: v for k, v in os.environ.items() if k != "OPENBLAS_THREAD_TIMEOUT"}
    command = [sys.executable, "-P", "-c", program]
    done = subprocess.run(command, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize("variables", [{}, {"OPENBLAS_THREAD_TIMEOUT": "30"}])
def test_the_command_leaves_the_collector_on_and_the_environment_as_it_was(variables):
    program = """
import gc, os
from harness.cli import main
before = dict(os.environ)
main(["backends", "--help"], standalone_mode=False)
print(gc.isenabled(), gc.get_freeze_count() > 0, os.environ == before)
"""
    assert python(program, **variables) == "True True True"


def test_names_and_submodules_are_imported_on_first_use():
    program = """
import sys, harness
early = "numpy" in sys.modules
print(early, harness.rope.__name__, harness.load.__name__, "Model" in dir(harness))
assert not hasattr(harness, "absent") and not hasattr(harness, "__main__")
"""
    assert python(program) == "False harness.rope load True"


def test_the_version_is_read_from_the_installed_metadata_on_first_use(tmp_path):
    installed = tmp_path / "llama_harness-9.8.7.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: llama-harness\nVersion: 9.8.7\n")
    program = """
import os, sys
before = set(sys.modules)
import harness
early = "importlib.metadata" in set(sys.modules) - before
sys.path.insert(0, os.environ["INSTALLED"])
print(early, harness.__version__)
"""
    assert python(program, INSTALLED=str(tmp_path)) == "False 9.8.7"
