"""docs/tutorial.md, as it is written, but on a free port and without installing anything."""

import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from support.commands import HARNESS

ROOT = Path(__file__).parents[1]


def follow_tutorial(folder):
    """What each command printed, and the client."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8").replace("8000", str(port))
    (folder / "examples").symlink_to(ROOT / "examples")
    *commands, serve = (
        [*HARNESS, *shlex.split(line)[1:]]
        for block in re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S)
        for line in block.splitlines()
        if line != "pip install openai"
    )
    (client,) = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)
    pipes = {"cwd": folder, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    printed = {
        command[len(HARNESS)]: subprocess.run(command, check=True, **pipes).stdout
        for command in commands
    }
    with subprocess.Popen(serve, **pipes) as server:
        try:
            assert str(port) in server.stdout.readline()
            reply = subprocess.run([sys.executable, "-c", client], check=True, **pipes).stdout
        finally:
            server.kill()
    return printed, reply


@pytest.mark.lengthy
def test_the_commands_work_on_the_demo_under_the_name_of_the_model(tmp_path):
    harness.convert("demo", tmp_path / "smollm2-135m")
    printed, reply = follow_tutorial(tmp_path)
    assert list(printed) == ["run", "chat", "train", "eval", "convert"]
    assert all(text.strip() for text in [*printed.values(), reply])
    assert "of 10" in printed["eval"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_real_model_learns_the_task(smollm2, tmp_path):
    printed, reply = follow_tutorial(tmp_path)
    tuned, base = map(int, re.findall(r"(\d+) of 10", printed["eval"])[:2])
    assert tuned >= 8 and base == 0
    assert reply.strip() == "Ortega / 6 / Fri"
