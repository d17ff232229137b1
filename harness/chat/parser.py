"""Splitting a streamed chat reply into its reasoning, its answer and its tool calls."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from harness.chat.analysis import Reasoning
from harness.chat.messages import short_id
from harness.chat.tool_calls import Call, CallFormat, Json, literal_pattern
from harness.tokenizer.control_tokens import unmark, without_control_tokens

MAX_GAP = 2  # Up to this many newlines between reasoning and a constrained answer are dropped.
# Calls are parsed afresh whenever their text has grown by this factor, so the total work is linear.
REPARSE_GROWTH = 1.02


class Function(TypedDict):
    name: str
    arguments: str  # JSON


class ToolCall(TypedDict):
    """A tool call, as a dict in the form of OpenAI's API, so that it can go back into a message.

    Attributes:
        id: The id that the tool's result must give as its ``tool_call_id``.
        type: Always "function".
        function: A dict of the function's ``name``, and its ``arguments`` as JSON text.
    """

    id: str
    type: str
    function: Function


@dataclass(frozen=True, kw_only=True)
class ReplySpec:
    """What one reply may contain, given its chat template and its request.

    The parser and the grammar both follow it. Control tokens in its tags are marked.
    """

    reasoning: Reasoning | None = None
    starts_in_reasoning: bool = False  # the prompt ends inside the reasoning tags
    allows_reasoning: bool = False  # the prompt has not turned reasoning off
    wrapper: tuple[str, str] | None = None  # tags around the answer
    prefill: str | None = None  # the start of the answer, which is already in the prompt
    calls: CallFormat | None = None
    tools: Mapping[str, Json] = field(default_factory=dict)  # the callable functions, by name
    must_call: bool = False
    parallel: bool = False  # the reply may make several calls

    def can_reason(self, constrained: bool) -> bool:
        """True if the reply may reason. A constrained one may only if the prompt allows it."""
        if self.starts_in_reasoning:
            return True
        return self.reasoning is not None and (self.allows_reasoning or not constrained)

    @property
    def tags(self) -> str:
        """All the fixed text, joined. The parser ignores any control token that is not in it."""
        formats = [self.calls, self.calls.arguments] if self.calls else []
        texts = [text for each in formats if each for text in vars(each).values()]
        return "".join(map(str, [*(self.reasoning or ()), *(self.wrapper or ()), *texts]))


class ReplyParser:
    """A state machine over the marked text of a reply.

        _start -> [_reasoning] -> _wrapper -> _call_or_answer -> _answer <-> _calls

    Each state consumes what it can of the buffer, and returns True to run again, usually in
    another state, or False to wait for more text. Text that may be the start of a tag, and the
    white space before it, stays in the buffer. A ``constrained`` answer is passed on unchanged,
    and tool calls can only replace all of it.
    """

    def __init__(self, spec: ReplySpec, constrained: bool, seed: object) -> None:
        """``seed`` determines the ids of the tool calls."""
        self._spec, self._constrained, self._seed = spec, constrained, seed
        self._state = self._reasoning if spec.starts_in_reasoning else self._start
        self._buffer = ""
        self._strips_space = spec.starts_in_reasoning and spec.prefill is None  # of the next text
        self._has_reasoned = self._is_wrapped = False
        self._new_reasoning = self._new_answer = ""
        self.tool_calls: list[ToolCall] = []
        # Those, and any call that has begun. Each one's arguments only ever grow at their end.
        self.streamed_calls: tuple[ToolCall, ...] = ()
        self._parsed_length = 0
        if spec.prefill:  # It sets the state, but is not part of the output.
            self.push(spec.prefill, last=False)
            if self._state != self._calls:
                self._buffer, self._strips_space = "", False

    def push(self, piece: str, last: bool) -> tuple[str, str]:
        """Take the next piece of the reply, and return the new reasoning and the new answer."""
        self._buffer += piece
        self._new_reasoning = self._new_answer = ""
        while self._state(last):
            pass
        return self._new_reasoning, self._new_answer

    def _start(self, last: bool) -> bool:
        if self._spec.reasoning and self._spec.can_reason(self._constrained):
            is_reasoning = self._skip(self._spec.reasoning.start, last)
            if is_reasoning is None:
                return False
            if is_reasoning:
                self._state, self._strips_space = self._reasoning, True
                return True
        self._state = self._wrapper
        return True

    def _reasoning(self, last: bool) -> bool:
        assert self._spec.reasoning
        text, tag = self._take_until([self._spec.reasoning.end], last)
        self._new_reasoning += text
        if not tag:
            return False
        self._buffer = self._buffer.removeprefix(tag)
        self._state, self._has_reasoned = self._wrapper, True
        self._strips_space = not self._constrained
        return True

    def _wrapper(self, last: bool) -> bool:
        if self._spec.wrapper and self._has_reasoned:
            is_wrapped = self._skip(self._spec.wrapper[0], last)
            if is_wrapped is None:
                return False
            self._is_wrapped = is_wrapped
            if is_wrapped and not self._constrained:
                self._strips_space = True
        self._state = self._call_or_answer
        return True

    def _call_or_answer(self, last: bool) -> bool:
        calls = self._spec.calls
        if (calls or self._has_reasoned) and not self._buffer.strip() and not last:
            return False
        # In a free answer, a call that has a trigger is found later, by _answer.
        if calls and (self._constrained or not calls.trigger):
            is_call = self._starts_call(calls)
            if is_call is None and not last:
                return False
            if is_call:
                self._state = self._calls
                return True
        if self._has_reasoned and self._constrained:
            self._buffer = re.sub(rf"\A\n{{0,{MAX_GAP}}}", "", self._buffer)
        self._state = self._answer
        return True

    def _answer(self, last: bool) -> bool:
        spec, buffer = self._spec, self._buffer
        triggers = spec.calls.triggers if spec.calls and not self._constrained else []
        closing = spec.wrapper[1] if spec.wrapper and self._is_wrapped else None
        text, tag = self._take_until([it for it in (*triggers, closing) if it], last)
        self._new_answer += text
        if tag is None:
            return False
        before_tag = buffer.partition(tag)[0]
        space = before_tag.removeprefix(before_tag.rstrip())
        if tag == closing and self._buffer.removeprefix(tag).strip():
            # The wrapper closes only at the very end, so this tag is ordinary text.
            self._new_answer += space + tag
            self._buffer = self._buffer.removeprefix(tag)
            return True
        self._buffer = space + self._buffer  # The space is kept in case the tag proves to be text.
        if tag not in triggers:
            return False
        self._state = self._calls
        return True

    def _calls(self, last: bool) -> bool:
        """The calls count once the reply has ended. What is not a whole call is answer text."""
        if not last and len(self._buffer) < self._parsed_length * REPARSE_GROWTH:
            return False
        assert self._spec.calls
        schemas = {name: tool.get("parameters") or {} for name, tool in self._spec.tools.items()}
        calls, rest, unfinished = self._spec.calls.parse(self._buffer, schemas)
        begun = list(self.tool_calls)
        for call in filter(None, [*calls, unfinished]):
            begun.append(self._tool_call(call, begun))
        if _extends(begun, self.streamed_calls):
            self.streamed_calls = tuple(begun)
        self._parsed_length = len(self._buffer)
        if not last:
            return False
        if not calls:
            self._new_answer += unmark(self._buffer)
            return False
        self.tool_calls = begun[: len(self.tool_calls) + len(calls)]
        self._buffer, self._state, self._strips_space = rest.rstrip(), self._answer, False
        return True

    def _tool_call(self, call: Call, earlier: list[ToolCall]) -> ToolCall:
        call_id = call.id
        if not call_id or any(call_id == other["id"] for other in earlier):
            call_id = short_id(self._seed, len(earlier), call.name)
        function = Function(name=call.name, arguments=without_control_tokens(call.arguments))
        return ToolCall(id=call_id, type="function", function=function)

    def _starts_call(self, calls: CallFormat) -> bool | None:
        """True if the buffer starts with a tool call, or None if it is too early to tell."""
        text = self._buffer.lstrip()
        if calls.optional_trigger:
            has_trigger = _starts_with(text, calls.optional_trigger)
            if has_trigger is not False:
                return has_trigger
        if calls.trigger:
            return _starts_with(text, *calls.triggers)
        # Without a trigger, a call is known by its head and the whole name of a tool.
        if head := literal_pattern(calls.head).match(text):
            names = [name + calls.middle[:1] for name in self._spec.tools]
            return _starts_with(text[head.end() :], *names)
        could_be_head = text[:1] == calls.head[0] and len(text) < 2 * len(calls.head)
        return None if could_be_head else False

    def _skip(self, tag: str, last: bool) -> bool | None:
        """Consume the tag and return True if it is next. Return None if it is too early to tell."""
        text = self._buffer.lstrip()
        found = _starts_with(text, tag)
        if found:
            self._buffer = text.removeprefix(tag)
        return bool(found) if last else found

    def _take_until(self, tags: list[str], last: bool) -> tuple[str, str | None]:
        """Consume the text that is safe to emit. Return it, and the tag that follows it, if any."""
        text = self._buffer.lstrip() if self._strips_space else self._buffer
        found = [(text.index(tag), tag) for tag in tags if tag in text]
        if found:
            at, tag = min(found)
            self._buffer, self._strips_space = text[at:], False
            return text[:at].rstrip(), tag
        safe = text
        if tags and not last:
            end = max(0, len(text) - max(map(len, tags)))
            while not any(tag.startswith(text[end:]) for tag in tags):
                end += 1
            safe = text[:end].rstrip()
        self._buffer = text.removeprefix(safe)
        if safe:
            self._strips_space = False
        return safe, None


def _extends(calls: Sequence[ToolCall], earlier: Sequence[ToolCall]) -> bool:
    """True if ``calls`` take back nothing of ``earlier``."""
    return len(calls) >= len(earlier) and all(
        new["id"] == old["id"]
        and new["function"]["arguments"].startswith(old["function"]["arguments"])
        for new, old in zip(calls, earlier, strict=False)
    )


def _starts_with(text: str, *prefixes: str) -> bool | None:
    """Like str.startswith, but None if more text could still make it true."""
    if text.startswith(prefixes):
        return True
    return None if any(prefix.startswith(text) for prefix in prefixes) else False
