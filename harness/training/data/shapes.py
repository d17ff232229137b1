"""The shapes that a record comes in. Every one but text is a conversation."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.errors import UsageError
from harness.text.messages import checked_messages, checked_tools

# The fields that each needs, in order of preference.
CONVERSATIONS = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
)
PREFERENCE = ("chosen", "rejected")
FIELDS = {"text", "input", "tools", *(key for shape in CONVERSATIONS for key in shape)}
SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's
MESSAGE_KEYS = ("role", "content", "weight", "tool_calls", "function_call", "tool_call_id")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


@dataclass(frozen=True)
class Record:
    place: str  # its file and line, for messages
    fields: dict[str, Any]

    def text(self, value: str) -> str:
        if found := _NOT_TEXT.search(value):
            raise self.refusal(f"holds \\u{ord(found[0]):04x}, which is not text")
        return value.replace("\r\n", "\n")

    def refusal(self, fault: str) -> UsageError:
        return UsageError(
            f'{self.place}, {fault}. Every record should be like {{"text": "Once upon"}}, or every '
            'one a conversation: "messages", "prompt" and "completion", "instruction" and '
            '"output", or "conversations".'
        )

    @property
    def conversation_shapes(self) -> list[tuple[str, ...]]:
        return [it for it in CONVERSATIONS if all(self.fields.get(key) is not None for key in it)]

    def lacking(self, wanted: str) -> UsageError:
        if self.fields.keys() >= set(PREFERENCE):
            return _preference(self, '"chosen" and "rejected"')
        names = ", ".join(json.dumps(name[:30]) for name in list(self.fields)[:9]) or "none"
        return self.refusal(f"has no {wanted} (its fields: {names})")


class Example(NamedTuple):
    messages: list[dict[str, Any]]  # as templates take them, with any `weight`
    tools: list[dict[str, Any]]
    unread: dict[str, Any]  # the other fields, of the record and of its messages


def names_a_shape(columns: Collection[str]) -> bool:
    return any(set(shape) <= set(columns) for shape in (("text",), PREFERENCE, *CONVERSATIONS))


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: without_nulls(it) for key, it in value.items() if it is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def example_in(record: Record, first_rules: bool = False) -> Example:
    """By ``first_rules`` there are no tools."""
    if not (shapes := record.conversation_shapes):
        raise record.lacking('"messages" field, nor any other conversation')
    fields, shape = dict(record.fields), shapes[0]
    if "completion" in shape and str(fields.get("label")).lower() in ("true", "false"):
        raise _preference(record, 'a true or false "label"')
    try:
        given = _turns(shape, fields)
        if first_rules and isinstance(given, list):
            given = [{key: it.get(key) for key in MESSAGE_KEYS[:3]} for it in given]
        messages = checked_messages(given)
        tools = [] if first_rules else checked_tools(_unpacked(fields.pop("tools", None)) or None)
    except UsageError as error:
        raise UsageError(f"{record.place}: {error}") from None
    if messages[-1]["role"] == "user" and shape != ("messages",) and fields.get("rejected"):
        raise _preference(record, '"chosen" and "rejected"')
    for number, (message, original) in enumerate(zip(messages, given, strict=True), 1):
        if original.get("weight") not in (None, 0, 1):
            raise UsageError(f'{record.place}: The "weight" of message {number} must be 0 or 1.')
        message |= {"content": record.text(message["content"]), "weight": original.get("weight")}
        fields |= {k: v for k, v in original.items() if k not in (*MESSAGE_KEYS, *message)}
    return Example(messages, tools, fields)


def _turns(shape: tuple[str, ...], fields: dict[str, Any]) -> Any:
    """Takes the fields that it reads out of ``fields``."""
    values = [fields.pop(key) for key in shape]
    if len(values) == 1:
        turns = _unpacked(values[0])
        is_share_gpt = shape == ("conversations",) and isinstance(turns, list)
        return list(map(_share_gpt_turn, turns)) if is_share_gpt else turns
    asked, answer = map(_number_as_text, values)
    if "instruction" in shape and (detail := _number_as_text(fields.pop("input", None))):
        if not (isinstance(asked, str) and isinstance(detail, str)):
            raise UsageError('"instruction" and "input" must be strings.')
        asked += f"\n\n{detail}" if detail.strip() else ""
    if isinstance(asked, list):  # only the completion is learnt
        context = [{**it, "weight": 0} if isinstance(it, Mapping) else it for it in asked]
    else:
        context = [{"role": "user", "content": asked}]
    return context + (
        answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
    )


def _share_gpt_turn(turn: Any) -> Any:
    if not isinstance(turn, Mapping) or "from" not in turn:
        return turn
    rest = dict(turn)
    speaker, value = rest.pop("from"), rest.pop("value", None)
    if speaker == "function_call":
        calls = _unpacked(value)
        return rest | {
            "role": "assistant",
            "tool_calls": calls if isinstance(calls, list) else [calls],
        }
    return rest | {"role": SPEAKERS.get(str(speaker), speaker), "content": value}


def _unpacked(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _preference(record: Record, sign: str) -> UsageError:
    return UsageError(
        f"{record.place} is preference data, with {sign}, and training here learns only from "
        'examples. Keep the good answers, as "completion".'
    )
