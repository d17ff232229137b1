"""``harness serve`` in a process of its own, on a free port of the loopback address."""

import http.client
import json
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from support.commands import HARNESS

JSON = {"Content-Type": "application/json"}


class Server:
    def __init__(self, process, url):
        self.process, self.url, self.port = process, url, urlsplit(url).port
        self.headers = {}  # of every request

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def ask(self, path, body=None, headers=None, method=None):
        """The response, with its contents as ``body``."""
        data = json.dumps(body) if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        with self.connect() as connection:
            connection.request(method, path, data, JSON | self.headers | (headers or {}))
            response = connection.getresponse()
            response.body = response.read()
        if response.getheader("content-type", "").startswith("application/json"):
            response.body = json.loads(response.body)
        return response

    def events(self, path, body):
        """The data of each event of a streamed reply. Any that has a name has that as its type."""
        events = []
        for event in filter(None, self.ask(path, body | {"stream": True}).body.split(b"\n\n")):
            fields = dict(line.split(": ", 1) for line in event.decode().split("\n"))
            if fields["data"] != "[DONE]":
                events.append(json.loads(fields["data"]))
                assert fields.get("event") == events[-1].get("type")
        return events

    def metric(self, name):
        lines = self.ask("/metrics").body.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"harness_{name}"))

    def wait_for(self, name, value):
        while self.metric(name) != value:  # the test's timeout bounds this
            time.sleep(0.01)

    def client(self, key="unused"):
        import openai

        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0)


@contextmanager
def serving(*arguments, setup=None):
    """``setup`` is Python that runs first in the server's process, say to shorten a limit."""
    start = f"{setup}\nimport runpy\nrunpy.run_module('harness', run_name='__main__')"
    program = [sys.executable, "-c", start] if setup else HARNESS
    command = [*program, "serve", "--port", "0", "-j", "1", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url
            yield Server(process, url)
        finally:
            process.kill()


def begin(connection, tokens=199_000, **fields):
    """Ask for a long completion, and leave the response unread."""
    body = {"prompt": "a", "max_tokens": tokens, "ignore_eos": True, **fields}
    connection.request("POST", "/v1/completions", json.dumps(body), JSON)
