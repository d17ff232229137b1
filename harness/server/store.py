"""The replies that ``previous_response_id`` can name. They are kept in memory alone."""

from __future__ import annotations

from collections import OrderedDict
from typing import NamedTuple

from harness.server.guards import Refusal

MAX_BYTES = 64 * 10**6
MAX_RESPONSES = 10_000


class Stored(NamedTuple):
    """Both are JSON, so their memory is known."""

    response: bytes
    messages: bytes  # the whole conversation up to the reply's end, without its instructions


class ResponseStore:
    """When it is full, the least recently used replies are dropped."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._nbytes = 0

    def put(self, response_id: str, stored: Stored) -> None:
        self._stored[response_id] = stored
        self._nbytes += sum(map(len, stored))
        while self._nbytes > MAX_BYTES or len(self._stored) > MAX_RESPONSES:
            self.delete(next(iter(self._stored)))

    def get(self, response_id: str, param: str | None = None) -> Stored:
        if response_id not in self._stored:
            raise Refusal(
                404,
                f"The response {response_id!r:.80} is not stored. It had store: false, newer ones "
                "took its place, or the server restarted. Send the whole conversation as input.",
                param,
                "previous_response_not_found",
            )
        self._stored.move_to_end(response_id)
        return self._stored[response_id]

    def delete(self, response_id: str) -> None:
        self._nbytes -= sum(map(len, self._stored.pop(response_id)))
