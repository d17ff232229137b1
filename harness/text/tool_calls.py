"""How each family writes a tool call, and the one form for templates that know no tools."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from harness.errors import UsageError
from harness.text.messages import Message, Tool


class CallFormat(NamedTuple):
    sign: str  # a template that holds this uses the format
    opening: str  # if empty, a call is a reply that starts with a brace
    closing: str = ""
    listed: bool = False  # one JSON list holds all the calls
    arguments: str = "arguments"

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        functions = (call["function"] for call in calls)
        bodies = [{"name": it["name"], self.arguments: it["arguments"]} for it in functions]
        texts = (json.dumps(it, ensure_ascii=False) for it in ([bodies] if self.listed else bodies))
        return "\n".join(self.opening + text + self.closing for text in texts)

    def schema(self, tools: Sequence[Tool]) -> dict[str, Any]:
        """Of one call to any of them, without the opening."""
        definitions, choices = {}, []
        for index, function in enumerate(tool["function"] for tool in tools):
            place = f"#/$defs/tool{index}"
            nothing = {"type": "object", "properties": {}, "additionalProperties": False}
            given = {"type": "object", **(function.get("parameters") or nothing)}
            definitions[f"tool{index}"] = _moved(given, place)
            fields = {"name": {"const": function["name"]}, self.arguments: {"$ref": place}}
            choices.append({**nothing, "properties": fields, "required": list(fields)})
        call: dict[str, Any] = {"anyOf": choices}
        if self.listed:
            call = {"type": "array", "items": call, "minItems": 1, "maxItems": 1}
        return call | {"$defs": definitions}


TAGGED = CallFormat("<tool_call>", "<tool_call>\n", "\n</tool_call>")  # Qwen and SmolLM3
FORMATS = (
    TAGGED,
    CallFormat("<|tool_call|>", "<|tool_call|>", listed=True),  # Granite
    CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", listed=True),  # Mistral
    CallFormat("<|python_tag|>", "", arguments="parameters"),  # Llama 3
    CallFormat('"parameters": ', "", arguments="parameters"),
)
INSTRUCTIONS = """\
You can call these tools:
<tools>
{tools}
</tools>
To call one, reply with:
<tool_call>
{{"name": NAME, "arguments": {{...}}}}
</tool_call>"""


def format_in(template: str) -> CallFormat | None:
    return next((it for it in FORMATS if it.sign in template and "tools" in template), None)


def chosen_tools(tools: Sequence[Tool], choice: object) -> Sequence[Tool] | None:
    """Those that one call must be to, if ``tool_choice`` demands a call."""
    if choice in (None, "auto", "none"):
        return None
    if isinstance(choice, Mapping) and isinstance(function := choice.get("function"), Mapping):
        tools = [tool for tool in tools if tool["function"]["name"] == function.get("name")]
    elif choice != "required":
        raise UsageError(
            'tool_choice must be "auto", "none", "required" or '
            '{"type": "function", "function": {"name": NAME}}.'
        )
    if not tools:
        raise UsageError("tool_choice demands a tool that is not among the tools. Add it.")
    return tools


def short_id(*parts: object) -> str:
    """Nine letters and digits, which is all that Mistral's templates accept."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:9]


def with_short_ids(messages: Sequence[Message]) -> Sequence[Message]:
    """Changes them in place."""
    for message in messages:
        entries: Any = [
            (message, "tool_call_id"),
            *((c, "id") for c in message.get("tool_calls", ())),
        ]
        for entry, key in entries:
            if key in entry and not (len(entry[key]) == 9 and entry[key].isalnum()):
                entry[key] = short_id(entry[key])
    return messages


def as_plain_turns(
    messages: Sequence[Message], tools: Sequence[Tool], system_role: bool
) -> list[dict[str, Any]]:
    """Definitions join the system message, or else the first. Results become the user's turns."""
    turns: list[dict[str, Any]] = []
    for before, message in zip([None, *messages], messages, strict=False):
        turn = with_calls_in_content(message, TAGGED)
        if message["role"] == "tool":
            turn = {
                "role": "user",
                "content": f"<tool_response>\n{turn['content']}\n</tool_response>",
            }
        if before and before["role"] == "tool" and turn["role"] == "user":  # turns must alternate
            turns[-1]["content"] += "\n" + turn["content"]
        else:
            turns.append(turn)
    if tools:
        lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = INSTRUCTIONS.format(tools=lines)
        if turns[0]["role"] == "system":
            turns[0]["content"] += "\n\n" + text
        elif system_role:
            turns.insert(0, {"role": "system", "content": text})
        else:
            turns[0]["content"] = f"{text}\n\n{turns[0]['content']}"
    return turns


def with_calls_in_content(message: Message, form: CallFormat) -> dict[str, Any]:
    turn = dict(message)
    if calls := turn.pop("tool_calls", None):
        turn["content"] = "\n".join(filter(None, [turn["content"], form.written(calls)]))
    return turn


def _moved(schema: Any, place: str) -> Any:
    """The schema, with its references into itself made to start at ``place``."""
    if isinstance(schema, list):
        return [_moved(each, place) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items() if key != "$schema"}
    if isinstance(target := moved.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = place + target[1:]
    return moved
