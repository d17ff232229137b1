"""What a row of a batch asks for, and what it only carries along."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Row(NamedTuple):
    """Not yet checked. None stands for a missing key, as it does in a table's rows."""

    prompt: Any = None
    messages: Any = None
    id: Any = None
    reference: Any = None
    tools: Any = None

    @classmethod
    def read(cls, row: object) -> Row:
        """A final answer is held back: a model that saw it would only have to copy it."""
        if not isinstance(row, Mapping):
            return cls()
        messages, reference = row.get("messages"), None
        if isinstance(messages, Iterator | list | tuple):
            messages = list(messages)
            last = messages[-1] if messages else None
            if isinstance(last, Mapping) and last.get("role") == "assistant":
                reference = messages.pop().get("content")
        return cls(row.get("prompt"), messages, row.get("id"), reference, row.get("tools"))
