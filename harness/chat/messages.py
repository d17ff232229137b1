"""Validating messages and tools in OpenAI's form, and rewriting them for stricter templates."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from harness.errors import UsageError

Message = Mapping[str, Any]  # a role and its content; perhaps tool_calls, or a tool_call_id
Tool = Mapping[str, Any]  # {"type": "function", "function": {name, description, parameters}}

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_CHAT_LENGTH = 1 << 24  # characters; several times what the longest context holds
MAX_TOOLS = 128
_OPTIONAL_KEYS = ("tool_call_id", "name")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # clients use each of them
_EXAMPLE = '{"role": "user", "content": "Hi"}'

# This describes the tools to a model whose template has no support for them.
TOOL_PROMPT = """\
You can call these tools:
<tools>
{tools}
</tools>
To call one, reply with:
<tool_call>
{{"name": NAME, "arguments": {{...}}}}
</tool_call>"""


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """Validate and copy messages. In the result, contents are strings and arguments are dicts."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError(f"A chat needs a list of one or more messages, such as [{_EXAMPLE}].")
    checked: list[dict[str, Any]] = []
    for number, message in enumerate(messages, 1):
        entry = _checked_message(message, number)
        if entry["role"] == "developer":  # It is a system message, and joins one just before it.
            entry["role"] = "system"
            if checked and checked[-1]["role"] == "system":
                entry["content"] = checked.pop()["content"] + "\n\n" + entry["content"]
        checked.append(entry)
    if sum(len(message["content"]) for message in checked) > MAX_CHAT_LENGTH:
        raise UsageError(f"The messages hold over {MAX_CHAT_LENGTH:,} characters. Shorten them.")
    return checked


def checked_tools(tools: object) -> list[dict[str, Any]]:
    """Validate and copy tools. A bare function, with no ``type`` around it, is accepted too."""
    if tools is None:
        return []
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise UsageError(f"tools must be a list of at most {MAX_TOOLS} functions.")
    functions = [json_copy(_function(tool, f"Tool {n}")) for n, tool in enumerate(tools, 1)]
    for function in functions:
        if not isinstance(function.get("parameters") or {}, dict):
            raise UsageError(f"The parameters of {function['name']:.40} must be a JSON schema.")
    return [{"type": "function", "function": function} for function in functions]


def callable_tools(tools: Sequence[Tool], choice: object) -> tuple[list[Tool], bool]:
    """Return the functions that ``tool_choice`` lets the model call, and whether it must."""
    functions, names, mode = [tool["function"] for tool in tools], None, choice or "auto"
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        if isinstance(allowed, Mapping) and isinstance(allowed.get("tools"), list):
            names = [_function(it, "Each of allowed_tools")["name"] for it in allowed["tools"]]
            mode = allowed.get("mode", "auto")
    elif isinstance(choice, Mapping):
        names, mode = [_function(choice, "tool_choice")["name"]], "required"
    if mode not in ("auto", "none", "required"):
        raise UsageError(
            'tool_choice must be "auto", "none", "required", a list of allowed_tools, or '
            '{"type": "function", "function": {"name": NAME}}.'
        )
    chosen = [it for it in functions if mode != "none" and (names is None or it["name"] in names)]
    unknown = set(names or ()) - {it["name"] for it in functions}
    if unknown or (mode == "required" and not chosen):
        raise UsageError("tool_choice demands a tool that is not among the tools. Add it.")
    return chosen, mode == "required"


def json_copy(value: object) -> Any:
    """Return a deep copy that holds only JSON's types."""
    try:
        return json.loads(json.dumps(value, default=dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"Tools and template variables must be JSON ({error!s:.100}).") from None


def _checked_message(given: object, number: int) -> dict[str, Any]:
    message = given if isinstance(given, Mapping) else {}
    calls, role, content = _calls(message, number), message.get("role"), message.get("content")
    if "role" not in message or ("content" not in message and role != "assistant"):
        raise UsageError(f"Message {number} needs a role and a content, as in {_EXAMPLE}.")
    if role not in ROLES:
        raise UsageError(
            f"Message {number} has the role {role!r:.40}. Use one of {', '.join(ROLES)}."
        )
    if role not in ("assistant", "tool"):
        return {"role": role, "content": _text(content, number)}
    entry: dict[str, Any] = {"role": role, "content": ""}
    if content is not None:
        entry["content"] = _text(content, number)
    entry |= {key: message[key] for key in _OPTIONAL_KEYS if isinstance(message.get(key), str)}
    reasoning = [message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str)]
    if reasoning and role == "assistant":
        entry["reasoning_content"] = reasoning[0]
    if calls:
        entry["tool_calls"] = calls
    return entry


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
            arguments = (
                json.loads(arguments) if isinstance(arguments, str) else json_copy(arguments)
            )
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise UsageError(f"The arguments of a call in message {number} must be a JSON object.")
        function = {"name": function["name"], "arguments": arguments}
        call_id = str(call.get("id") or f"call{index}")
        calls.append({"id": call_id, "type": "function", "function": function})
    return calls


def _function(entry: object, what: str) -> Mapping[str, Any]:
    """Return the function in a tool, a call or a tool_choice, with or without its wrapper."""
    if isinstance(entry, Mapping) and entry.get("type") in (None, "function"):
        function = entry.get("function") or entry
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            return function
    raise UsageError(
        f'{what} must be like {{"type": "function", "function": {{"name": "add", ...}}}}.'
    )


def with_default_fields(tools: Sequence[Tool]) -> list[Tool] | None:
    """Add the optional fields of a tool that some templates require."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    functions = ({k: v for k, v in tool["function"].items() if v is not None} for tool in tools)
    return [{"type": "function", "function": it | (defaults | it)} for it in functions] or None


def pad_empty_replies(messages: Sequence[Message]) -> list[Message]:
    """Make each empty reply one space, because Mistral's templates refuse an empty one."""

    def is_empty(turn: Message) -> bool:
        return turn["role"] == "assistant" and not turn["content"] and "tool_calls" not in turn

    return [{**it, "content": " "} if is_empty(it) else it for it in messages]


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Join the system messages that start a chat, and make later ones the user's.

    Qwen3.5's template refuses any but the first. Moving them there would defeat prefix caching.
    """
    turns: list[Message] = []
    for message in messages:
        if message["role"] != "system" or not turns:
            turns.append(message)
        elif turns[-1]["role"] == "system":
            turns[-1] = {**message, "content": f"{turns[-1]['content']}\n\n{message['content']}"}
        else:
            turns.append({**message, "role": "user"})
    return turns


def open_call_turn(messages: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the message with tool calls whose results end the chat, if there is one."""
    last = next((it for it in reversed(messages) if it["role"] != "tool"), None)
    return last if last and "tool_calls" in last and last is not messages[-1] else None


def short_id(*parts: object) -> str:
    """Hash ``parts`` to nine letters and digits, the only call ids that Mistral accepts."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:9]


def shorten_ids(messages: list[dict[str, Any]]) -> None:
    for message in messages:
        calls = [(call, "id") for call in message.get("tool_calls", ())]
        for entry, key in [(message, "tool_call_id"), *calls]:
            if key in entry and not (len(entry[key]) == 9 and entry[key].isalnum()):
                entry[key] = short_id(entry[key])


def add_result_names(messages: list[dict[str, Any]]) -> None:
    """Give each tool result its tool's name, in place. Clients omit it, but Gemma needs it."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])


def with_single_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split parallel calls into one turn each, placed just before that call's result."""
    turns: list[dict[str, Any]] = []
    waiting: list[dict[str, Any]] = []  # turns for the calls whose results are still to come
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [it["tool_calls"][0]["id"] for it in waiting]
            answered = message.get("tool_call_id")
            turns.append(waiting.pop(ids.index(answered) if answered in ids else 0))
        elif message["role"] != "tool":
            turns += waiting
            waiting = []
            for call in message.get("tool_calls", ()):
                turn = {"role": "assistant", "content": ""} if waiting else message
                waiting.append(turn | {"tool_calls": [call]})
        if "tool_calls" not in message:
            turns.append(message)
    return turns + waiting


def with_calls_in_content(
    message: Message, write: Callable[[Sequence[Any]], str]
) -> dict[str, Any]:
    """Move a message's tool calls into its text, for a template that would leave them out."""
    turn = dict(message)
    if calls := turn.pop("tool_calls", None):
        written = write([call["function"] for call in calls])
        turn["content"] = "\n".join(filter(None, [turn["content"], written]))
    return turn


def with_tool_prompt(
    messages: Sequence[Message], tools: Sequence[Tool], system_role: bool
) -> list[dict[str, Any]]:
    """Rewrite a chat for a template with no tool support, turning results into user messages.

    The tools are described in the system message. If there is none, ``system_role`` says whether
    to add one or to use the first message.
    """
    turns: list[dict[str, Any]] = []
    for before, message in zip([None, *messages], messages, strict=False):
        turn = dict(message)
        if message["role"] == "tool":
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            turn = {"role": "user", "content": result}
        if before and before["role"] == "tool" and turn["role"] == "user":  # turns must alternate
            turns[-1]["content"] += "\n" + turn["content"]
        else:
            turns.append(turn)
    if tools:
        lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = TOOL_PROMPT.format(tools=lines)
        if turns[0]["role"] == "system":
            turns[0]["content"] += "\n\n" + text
        elif system_role:
            turns.insert(0, {"role": "system", "content": text})
        else:
            turns[0]["content"] = f"{text}\n\n{turns[0]['content']}"
    return turns
