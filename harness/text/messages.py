"""Messages and tools as OpenAI's API spells them, checked and made fit for templates."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from harness.errors import UsageError

Message = Mapping[str, Any]  # a role and its content; perhaps tool_calls, or a tool_call_id
Tool = Mapping[str, Any]  # {"type": "function", "function": {name, description, parameters}}

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_CHAT_LENGTH = 1 << 24  # characters; several times what the longest context holds
MAX_TOOLS = 128
_KEPT_TEXTS = ("tool_call_id", "name", "reasoning_content")


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """Each has a string as its content, and a call's arguments are parsed."""
    example = '{"role": "user", "content": "Hi"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError(f"A chat needs a list of one or more messages, such as [{example}].")
    checked: list[dict[str, Any]] = []
    for number, message in enumerate(messages, 1):
        calls = _calls(message, number) if isinstance(message, Mapping) else []
        if not isinstance(message, Mapping) or "role" not in message:
            raise UsageError(f"Message {number} needs a role and a content, as in {example}.")
        if "content" not in message and not calls:
            raise UsageError(f"Message {number} needs a role and a content, as in {example}.")
        if (role := message["role"]) not in ROLES:
            raise UsageError(
                f"Message {number} has the role {role!r:.40}. Use one of {', '.join(ROLES)}."
            )
        content = "" if calls and message.get("content") is None else message["content"]
        entry = {
            "role": "system" if role == "developer" else role,
            "content": _text(content, number),
        }
        if role in ("assistant", "tool"):
            entry |= {key: message[key] for key in _KEPT_TEXTS if isinstance(message.get(key), str)}
        if role == "developer" and checked and checked[-1]["role"] == "system":
            entry["content"] = checked.pop()["content"] + "\n\n" + entry["content"]
        checked.append(entry | ({"tool_calls": calls} if calls else {}))
    if sum(len(message["content"]) for message in checked) > MAX_CHAT_LENGTH:
        raise UsageError(f"The messages hold over {MAX_CHAT_LENGTH:,} characters. Shorten them.")
    return checked


def _text(content: object, number: int) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        kind = type(content).__name__
        raise UsageError(f"The content of message {number} is of type {kind}. Give a string.")
    for part in content:
        kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise UsageError(
                f"Message {number} has a part of type {kind!s:.40}. "
                'Give only text: {"type": "text", "text": "Hi"}.'
            )
    return "\n".join(part["text"] for part in content)


def _calls(message: Message, number: int) -> list[dict[str, Any]]:
    given = message.get("tool_calls") or list(filter(None, [message.get("function_call")]))
    if given and (message.get("role") != "assistant" or not isinstance(given, list | tuple)):
        raise UsageError(f"In message {number}, tool_calls must be an assistant's list of calls.")
    calls = []
    for index, call in enumerate(given):
        function = _function(call, f"A call in message {number}")
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else plain(arguments)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise UsageError(f"The arguments of a call in message {number} must be a JSON object.")
        function = {"name": function["name"], "arguments": arguments}
        call_id = str(call.get("id") or f"call{index}")
        calls.append({"id": call_id, "type": "function", "function": function})
    return calls


def checked_tools(tools: object) -> list[dict[str, Any]]:
    """A bare function, with no ``type`` around it, is taken too."""
    if tools is None:
        return []
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise UsageError(f"tools must be a list of at most {MAX_TOOLS} functions.")
    functions = [plain(_function(tool, f"Tool {n}")) for n, tool in enumerate(tools, 1)]
    for function in functions:
        if not isinstance(function.get("parameters") or {}, dict):
            raise UsageError(f"The parameters of {function['name']:.40} must be a JSON schema.")
    return [{"type": "function", "function": function} for function in functions]


def _function(entry: object, what: str) -> Mapping[str, Any]:
    is_function = isinstance(entry, Mapping) and entry.get("type") in (None, "function")
    function = (
        entry.get("function") or entry if is_function and isinstance(entry, Mapping) else None
    )
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise UsageError(
            f'{what} must be like {{"type": "function", "function": {{"name": "add", ...}}}}.'
        )
    return function


def plain(value: object) -> Any:
    """A copy made of what JSON holds."""
    try:
        return json.loads(json.dumps(value, default=dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"Tools and template variables must be JSON ({error!s:.100}).") from None
