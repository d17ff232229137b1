"""From generated tokens to the text that a user sees: control tokens, stop strings and parsing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from harness.constraints import is_constrained
from harness.engine.params import GenerationSettings
from harness.tokenizer.base import StreamDecoder, Tokenizer
from harness.tokenizer.control_tokens import mark_token, mark_tokens, unmark, without_control_tokens

if TYPE_CHECKING:
    from harness.chat.parser import ReplyParser, ReplySpec, ToolCall


class Detokenizer:
    """Stop strings and the parser of a chat reply see control tokens. The text leaves them out."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: GenerationSettings,
        prompt: Sequence[int],
        spec: ReplySpec | None,
        seed: object,
    ) -> None:
        """``prompt`` is empty if the output starts a text. ``seed`` decides the ids of calls."""
        # A pattern governs every byte of the text, so there no leading space is dropped.
        is_exact = is_constrained(settings) or bool(spec and spec.prefill is not None)
        self._decoder = StreamDecoder(tokenizer, at_start=not is_exact)
        for token in () if is_exact else prompt:
            self._decoder.push(token)
        self._tokenizer, self._shows_control_tokens = tokenizer, settings["special_tokens"]
        self._control_ids = set(tokenizer.control_tokens.values())
        given = settings["stop"] or ()
        stops = {given} if isinstance(given, str) else set(given)
        stops |= {mark_tokens(stop, tokenizer.control_tokens) for stop in stops}
        # A control token goes on to the parser and the stop strings only if it occurs in these.
        self._tags_and_stops = "".join([spec.tags if spec else "", *stops])
        # A stop string ends the answer. One that names the end of reasoning ends the reply there.
        early = {it for it in stops if spec and spec.reasoning and spec.reasoning.end in it}
        early |= {spec.calls.stop} if spec and spec.calls and spec.calls.stop else set()
        self._early_stops = StopStrings(early) if early else None
        self._stops = StopStrings(stops) if stops else None
        self._parser: ReplyParser | None = None
        if spec and (spec.reasoning or spec.wrapper or spec.calls):
            from harness.chat import parser

            self._parser = parser.ReplyParser(spec, is_constrained(settings), seed)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._parser.tool_calls if self._parser else []

    @property
    def streamed_calls(self) -> tuple[ToolCall, ...]:
        return self._parser.streamed_calls if self._parser else ()

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer, if any did."""
        return unmark(self._stops.met) if self._stops and self._stops.met else None

    def push(self, token: int | None, last: bool) -> tuple[str, str, bool]:
        """The reasoning and the text that this token completes, and whether it met a stop string.

        A stop token adds nothing, and is given as None.
        """
        if token is None:
            text = ""
        elif token in self._control_ids:
            text = self._control_token(token)
        else:
            text = self._decoder.push(token)
        if last:
            text += self._decoder.finish()
        if not self._tags_and_stops:  # Then there is nothing to parse or to stop at.
            return "", text, False
        thought, is_early, is_stopped = "", False, False
        if self._early_stops:
            text, is_early = self._early_stops.push(text, last)
        if self._parser:
            thought, text = self._parser.push(text, last or is_early)
        if self._stops:
            text, is_stopped = self._stops.push(text, last or is_early)
        shown = unmark if self._shows_control_tokens else without_control_tokens
        return shown(thought), shown(text), is_early or is_stopped

    def _control_token(self, token: int) -> str:
        spelling = self._tokenizer.piece(token)
        if not self._tokenizer.token_bytes(token):
            self._decoder.push(token)  # BOS starts a new text
        if mark_token(spelling) in self._tags_and_stops:
            return mark_token(spelling)
        return spelling if self._shows_control_tokens else ""


class StopStrings:
    """Holds text back for as long as it could be the beginning of a stop string."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops, self._held = stops, ""
        self.met: str | None = None

    def push(self, piece: str, last: bool) -> tuple[str, bool]:
        """The text that is now safe to show, and whether a stop string follows it."""
        text = self._held + piece
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            start, self.met = min(found)
            return text[:start], True
        safe = len(text) if last else 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self._held = text[safe:]
        return text[:safe], False
