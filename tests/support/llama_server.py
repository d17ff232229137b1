"""llama.cpp's server in a process of its own, on a free port of the loopback address."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress

from support.servers import Server


@contextmanager
def llama_server(model, template):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "-m", model, "--jinja", "--chat-template-file", template, "-t", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--offline"]
    with subprocess.Popen(command) as process:
        try:
            server = Server(process, f"http://127.0.0.1:{port}")
            while process.poll() is None:  # the test's timeout bounds this
                with suppress(OSError):
                    if server.ask("/health").status == 200:
                        break
                time.sleep(0.02)
            yield server
        finally:
            process.kill()
