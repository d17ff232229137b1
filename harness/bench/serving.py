"""The serve workload: one client for every server that speaks the OpenAI API."""

from __future__ import annotations

import http.client
import itertools
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from harness.bench.contracts import Session, Timing, Workload
from harness.bench.replies import TOP_P, questions
from harness.system.worker import Failure

TEMPERATURE = 0.8


class Clients(Session):
    """All ask at once, each a question that the server has not seen, for a reply of full length."""

    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        self._url, self._numbers = urlsplit(base_url.rstrip("/")), itertools.count(1)
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._waits: list[float] = []
        with self._response("GET", "/models") as response:
            self._model = json.load(response)["data"][0]["id"]

    def run(self, workload: Workload) -> Timing:
        numbers, began = list(itertools.islice(self._numbers, workload.batch)), time.perf_counter()
        with ThreadPoolExecutor(workload.batch) as pool:
            replies = list(pool.map(self._ask, numbers, itertools.repeat(workload.length)))
        self._waits = [wait for _, wait in replies]
        return Timing(sum(tokens for tokens, _ in replies), time.perf_counter() - began, False)

    def waits(self) -> list[float]:
        return self._waits

    def _ask(self, number: int, length: int) -> tuple[int, float]:
        """The reply's tokens, and the seconds until its first text."""
        text = f"{number}. {questions()[number % len(questions())]}"
        body: dict[str, Any] = {
            "model": self._model,
            "messages": [{"role": "user", "content": text}],
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
        body |= {"max_tokens": length, "temperature": TEMPERATURE, "top_p": TOP_P, "seed": number}
        began, wait, tokens = time.perf_counter(), None, None
        with self._response("POST", "/chat/completions", json.dumps(body)) as response:
            for line in response:
                if line.startswith(b"data: {") and (wait is None or b"_tokens" in line):
                    chunk = json.loads(line[5:])
                    tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                    deltas = (choice["delta"] for choice in chunk.get("choices", ()))
                    if not wait and any(
                        d.get("content") or d.get("reasoning_content") for d in deltas
                    ):
                        wait = time.perf_counter() - began
        if tokens is None:
            raise Failure("its stream ended without a count of tokens")
        return tokens, wait or time.perf_counter() - began

    @contextmanager
    def _response(
        self, method: str, route: str, body: str | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        secure = self._url.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        with closing(kind(self._url.netloc)) as connection:
            connection.request(method, (self._url.path or "/v1") + route, body, self._headers)
            response = connection.getresponse()
            if response.status != 200:
                said = response.read(300).decode(errors="replace")
                raise Failure(f"it answered with status {response.status}: {said}")
            yield response
