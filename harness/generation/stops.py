"""Ending a text before a stop string, which may span tokens."""

from __future__ import annotations

from collections.abc import Sequence


class StopStrings:
    """Holds text back for as long as it could be the beginning of a stop string."""

    def __init__(self, stops: str | Sequence[str]) -> None:
        self._stops = [stops] if isinstance(stops, str) else list(stops)
        self._held = ""

    def push(self, piece: str, last: bool) -> tuple[str, bool]:
        """The text that is now safe to show, and whether a stop string follows it."""
        text = self._held + piece
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            return text[: min(starts)], True
        safe = len(text) if last else 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe], False
