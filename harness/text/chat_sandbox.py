"""Rendering a chat template in a process of its own.

Jinja's sandbox keeps a template away from Python, but not from time or memory: one call such as
``'x'.center(10**10)`` cannot be interrupted. The operating system can limit a process.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from harness.errors import UsageError
from harness.system.processes import signal_group

CPU_SECONDS = 2.0  # for one rendering; published templates take milliseconds
MEMORY_BYTES = 1 << 30
MAX_ADDED_LENGTH = 1 << 20  # characters that a template may add to twice its input


class _Renderer:
    """The process, started on first use and kept, which answers each line of JSON with another."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: Mapping[str, object]) -> dict[str, str]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._process = subprocess.Popen(
                    [sys.executable, "-P", Path(__file__).with_name("chat_jinja.py")],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                )
            process = self._process
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):  # its exit status tells why
                    process.stdin.write(json.dumps(request).encode() + b"\n")
                    process.stdin.flush()
                line = process.stdout.readline()
            except BaseException:
                self.stop()  # or its answer would be taken for the next request's
                raise
            if line.endswith(b"\n"):
                return dict(json.loads(line))
            if (status := process.wait()) == -signal.SIGPROF:
                return {"failure": f"it ran for over {CPU_SECONDS:g} seconds"}
            return {"failure": f"the process that renders it ended with status {status}"}

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:
                if process.poll() is None:
                    signal_group(process.pid, signal.SIGKILL)


_renderer = _Renderer()
atexit.register(_renderer.stop)
os.register_at_fork(after_in_child=_renderer.forget)


def render(name: str, source: str, variables: Mapping[str, object]) -> str:
    """The text of a Jinja template, which errors call ``name``."""
    limits = {"seconds": CPU_SECONDS, "memory": MEMORY_BYTES, "added_length": MAX_ADDED_LENGTH}
    answer = _renderer.ask({"source": source, "variables": variables, **limits})
    if "refusal" in answer:
        raise UsageError(f"{name} refuses these messages: {answer['refusal']}")
    if "failure" in answer:
        raise UsageError(
            f"{name} cannot be used: {answer['failure']}. "
            "Choose another with --template: chatml, llama2 or a file."
        )
    return answer["text"]
