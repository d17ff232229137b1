"""Finding out how a chat template writes reasoning and tool calls, by rendering sample chats.

The samples hold words that occur nowhere else, so the text around those words is the format.
Control tokens in the rendered text are marked (see ``control_tokens``).
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from harness.chat.tool_calls import ID, OPT_END, OPT_START, ArgumentFormat, Call, CallFormat, Json
from harness.errors import UsageError
from harness.tokenizer.base import any_of
from harness.tokenizer.control_tokens import CONTROL_TOKEN, TAG, common_start, mark_tokens

_QUESTION, _ANSWER, _THOUGHT = "Sample question", "Sample answer", "Sample thought"
_USER_TURN = {"role": "user", "content": _QUESTION}
_ANY_TAG = f"(?:{CONTROL_TOKEN}|{TAG})"

# These are for templates that describe a format to the model and never write it themselves.
_KNOWN_REASONING = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
)
_KNOWN_WRAPPER = ("<response>", "</response>")  # Granite 3's, around an answer after reasoning
_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call

Writer = Callable[[list[Json]], str | None]  # writes tool calls, or returns None if it cannot
_TYPE_FIELD = f'{OPT_START} "type": "function",{OPT_END} '  # Llama 3 may add it unprompted.

SAMPLE_NAME, _SAMPLE_IDS = "sample_tool", ("sampleid0", "sampleid1")
_SAMPLE_ARGUMENTS = {
    "key_a": "two words",
    "key_b": 7701,
    "key_c": [{"inner": "item", "other": 7702}, True],
}
SAMPLE_TOOL: Json = {
    "type": "function",
    "function": {
        "name": SAMPLE_NAME,
        "description": "A sample.",
        "parameters": {
            "type": "object",
            "properties": {
                key: {"type": kind, "description": "A sample."}
                for key, kind in zip(_SAMPLE_ARGUMENTS, ("string", "integer", "array"), strict=True)
            },
            "required": [],
        },
    },
}


class Reasoning(NamedTuple):
    """The tags around a model's reasoning, such as <think> and </think>."""

    start: str
    end: str
    field: str | None  # the message key from which the template reads reasoning, if it does


class ToolUse(NamedTuple):
    """How a template takes tools and writes calls."""

    variable: str | None  # the template variable for tools. If None, our own prompt lists them.
    calls: CallFormat | None  # None if the calls cannot be parsed
    write: Callable[[Sequence[Json]], str] | None  # writes the calls, if the template does not
    needs_short_ids: bool = False
    one_call_per_turn: bool = False


@dataclass
class TemplateAnalysis:
    """What is known about one template. Each property renders its samples once, when first read."""

    source: str
    render: Callable[[dict[str, Any]], str]  # renders the template with these variables
    control_tokens: Sequence[str]
    stop_tokens: Sequence[str]

    @cached_property
    def reasoning(self) -> Reasoning | None:
        if not re.search("think|thought|reasoning", self.source, re.IGNORECASE):
            return None
        # Gemma 4 keeps reasoning only if a tool call follows it.
        for extra in ({}, {"tool_calls": [sample_call({})]}):
            for field in ("reasoning_content", "reasoning", "thinking", "content"):
                message = {"content": _ANSWER, **extra}
                text = self._after_question(_with_reasoning(message, _THOUGHT, field)) or ""
                tags = rf".*({_ANY_TAG}\w*)\s*{_THOUGHT}\s*({_ANY_TAG})"
                if found := re.match(tags, text, re.DOTALL):
                    return Reasoning(found[1], found[2], field)
        for start, end in _KNOWN_REASONING:
            if start in self.source or end in self.source:
                return Reasoning(self.mark(start), self.mark(end), None)
        return None

    @property
    def wrapper(self) -> tuple[str, str] | None:
        start, end = _KNOWN_WRAPPER
        return (self.mark(start), self.mark(end)) if start in self.source else None

    @cached_property
    def asks_for_reasoning(self) -> bool:
        """Granite 3 reasons only if its system prompt asks, which then names the wrapper."""
        return not self.wrapper or self.wrapper[0] in (self._try_render([_USER_TURN], True) or "")

    @cached_property
    def after_answer(self) -> str:
        """The text that the template writes after a final answer. Its tokens are not marked."""
        messages = [_USER_TURN, {"role": "assistant", "content": _ANSWER}]
        text = self.render({"messages": messages, "add_generation_prompt": False})
        return text.partition(_ANSWER)[2]

    def with_reasoning_in_place(self, message: Json) -> Json:
        """Copy a message's ``reasoning_content`` to the field that this template reads."""
        thought = message.get("reasoning_content")
        if thought and self.reasoning and self.reasoning.field:
            return _with_reasoning(message, thought, self.reasoning.field)
        return message

    @cached_property
    def tool_use(self) -> ToolUse:
        for variable in ("tools", "xml_tools"):  # SmolLM3's first template had only the second
            prompt = self._try_render([_USER_TURN], True, **{variable: [SAMPLE_TOOL]})
            if SAMPLE_NAME in (prompt or ""):
                break
        else:
            # A template that has tools in some other way must not get our prompt in its place.
            has_tools = re.search(r"""(if|in|\.|\[['"])\s*tools\b""", self.source)
            return ToolUse(None, None if has_tools else self._format_of(hermes_calls), hermes_calls)
        if SAMPLE_NAME in (self._calls_text([sample_call({})]) or ""):
            refuses_long_id = self._calls_text([sample_call({}) | {"id": "call_" * 4}]) is None
            two_calls = self._calls_text([sample_call({}, 0), sample_call({}, 1)]) or ""
            calls = derive_format(self._calls_text)
            has_python_tag = _PYTHON_TAG in self.source + "".join(self.control_tokens)
            if calls and not calls.trigger and has_python_tag:
                calls = replace(calls, optional_trigger=self.mark(_PYTHON_TAG))
            return ToolUse(variable, calls, None, refuses_long_id, two_calls.count(SAMPLE_NAME) < 2)
        # The template lists the tools but never writes a call, so look for a known format.
        for haystack in (self.source, self.control_tokens):
            for tag, write in _KNOWN_CALLS.items():
                if tag in haystack:
                    calls = self._format_of(write)
                    calls = calls and replace(calls, trigger_alias=_TRIGGER_ALIASES.get(tag))
                    return ToolUse(variable, calls, write)
        return ToolUse(variable, None, None)

    @cached_property
    def text_beside_calls_ends_turn(self) -> bool:
        """Gemma 4 writes such text after the results, and then opens no turn for the next reply."""
        call = sample_call({})
        result = {"role": "tool", "tool_call_id": call["id"], "name": SAMPLE_NAME, "content": "0"}
        turns: list[Json] = [
            _USER_TURN,
            {"role": "assistant", "content": _ANSWER, "tool_calls": [call]},
            result,
        ]
        prompt = self._try_render(turns, True, tools=[SAMPLE_TOOL]) or ""
        return prompt.rstrip().endswith(tuple(_ANSWER + self.mark(it) for it in self.stop_tokens))

    def mark(self, text: str) -> str:
        return mark_tokens(text, self.control_tokens)

    def _format_of(self, write: Callable[[Sequence[Json]], str]) -> CallFormat | None:
        return derive_format(lambda calls: self.mark(write([it["function"] for it in calls])))

    def _calls_text(self, calls: list[Json]) -> str | None:
        """Return what the model itself writes for these calls, without prompt or end of turn."""
        text = self._after_question({"content": "", "tool_calls": calls})
        if text is None:
            return None
        prompt, end_of_turn = self._reply_delimiters
        text = text.removeprefix(common_start(prompt, text)).strip()
        if self.reasoning:  # The template may write an empty pair of tags.
            text = text.removeprefix(self.reasoning.start).lstrip()
            text = text.removeprefix(self.reasoning.end).lstrip()
        return re.split(any_of(map(self.mark, self.stop_tokens)), text.removesuffix(end_of_turn))[0]

    @cached_property
    def _reply_delimiters(self) -> tuple[str, str]:
        """The text between a question and its reply, and the text after a reply."""
        prompt = self._try_render([_USER_TURN], True, tools=[SAMPLE_TOOL]) or ""
        answered = self._after_question({"content": _ANSWER}) or ""
        return prompt.rpartition(_QUESTION)[2], answered.partition(_ANSWER)[2].strip()

    def _after_question(self, reply: Json) -> str | None:
        text = self._try_render(
            [_USER_TURN, {"role": "assistant", **reply}], False, tools=[SAMPLE_TOOL]
        )
        return text and text.rpartition(_QUESTION)[2]

    def _try_render(
        self, messages: list[Json], add_generation_prompt: bool, **variables: Any
    ) -> str | None:
        with suppress(UsageError):
            variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
            return self.mark(self.render(variables))
        return None


def derive_format(write: Writer) -> CallFormat | None:
    """Return the format in which ``write`` writes calls, or None if they do not parse back."""

    def written(*arguments: Json) -> str:
        """Write one call for each set of arguments, with placeholders for the ids."""
        text = write([sample_call(each, index) for index, each in enumerate(arguments)]) or ""
        text = re.sub("|".join(_SAMPLE_IDS), ID, text.strip())
        return re.sub(rf', "\w*id": "{ID}"|"\w*id": "{ID}", ', rf"{OPT_START}\g<0>{OPT_END}", text)

    try:
        form = _split_samples(written)
    except ValueError:  # a sample's name or value is missing from the text, or is there twice
        return None
    writes_two = written({}, {}).count(SAMPLE_NAME) > 1
    expected = [_SAMPLE_ARGUMENTS, {}] if writes_two else [_SAMPLE_ARGUMENTS]
    rest = write([sample_call(each, index) for index, each in enumerate(expected)]) or ""
    found: list[Call] = []
    for _ in expected:
        calls, rest, _ = form.parse(rest, {SAMPLE_NAME: SAMPLE_TOOL["function"]["parameters"]})
        found += calls
    is_whole = [json.loads(call.arguments) for call in found] == expected
    is_whole = is_whole and rest.strip() == form.stop
    # Calls that start with plain words belong to a multi-channel format, which is not supported.
    return form if is_whole and (form.trigger or form.head.startswith(("{", "["))) else None


def _split_samples(written: Callable[..., str]) -> CallFormat:
    """Split the samples' text at their names and values, which occur nowhere else.

    For ``<call>sample_tool{"key_b": 7701}</call>`` the head is ``<call>``, the middle is empty and
    the tail is ``</call>``. A split into the wrong number of parts raises ValueError.
    """
    number = {"key_b": 7701}
    head, after_name = written(number).split(SAMPLE_NAME)
    arguments = None
    value_end = r"7701\s*}"
    json_arguments = rf'{{\s*"key_b":\s*{value_end}'
    if re.search(json_arguments, after_name):
        middle, tail = re.split(json_arguments, after_name)
    else:
        middle, arguments, tail = _argument_format(written)
        value_end = "7701" + re.escape(arguments.after_other)
    _, *calls = written(number, number).split(SAMPLE_NAME)
    parallel, stop, between = len(calls) == 2, "", None
    if parallel:
        _, between = re.split(value_end, calls[0])
        own_tail = between.removesuffix(head).rstrip()
        if between.endswith(head) and tail.startswith(own_tail):  # Each call stands alone.
            between, tail, stop = None, own_tail, tail.removeprefix(own_tail).strip()
    if re.fullmatch(r'{\s*"name":\s*"', head):
        head = "{" + _TYPE_FIELD + head[1:].lstrip()
        # Llama 3 may write several calls, although its template accepts only one in a turn.
        between, parallel = f"{tail}{OPT_START};{OPT_END} {head}", True
    return CallFormat(head, middle, tail, between, arguments, parallel, stop=stop)


def _argument_format(written: Callable[..., str]) -> tuple[str, ArgumentFormat, str]:
    """Derive a format that is not JSON. Return CallFormat's middle, arguments and tail."""

    def around(arguments: Json, *values: str) -> list[str]:
        return re.split("|".join(values), written(arguments))[1:]

    opening, before_other, rest = around({"key_b": 7701}, SAMPLE_NAME, "key_b", "7701")
    before_string, string_rest = around({"key_a": "two words"}, "key_a", "two words")
    _, gap, _, _ = around({"key_b": 7701, "key_d": 7702}, "key_b", "7701", "key_d", "7702")
    [empty] = around({}, SAMPLE_NAME)
    if not string_rest.endswith(rest):
        raise ValueError(string_rest)
    after_other = common_start(gap, rest).rstrip()
    tail = rest.removeprefix(after_other)
    middle = empty.removesuffix(tail.lstrip()).rstrip()
    if not opening.startswith(middle):
        raise ValueError(opening)
    nested = written({"key_c": _SAMPLE_ARGUMENTS["key_c"]})
    form = ArgumentFormat(
        first_key=opening.removeprefix(middle),
        next_key=gap.removeprefix(after_other),
        before_string=before_string,
        after_string=string_rest.removesuffix(rest) + after_other,
        before_other=before_other,
        after_other=after_other,
        notation="json" if '"inner"' in nested else "python" if "'inner'" in nested else "gemma",
        has_cdata="<![CDATA[" in written({"key_a": "a < b\n"}),
    )
    if form.after_string in ("'", '"'):  # Python's keyword arguments, whose strings have escapes
        form = replace(form, before_string=before_other, after_string="", notation="python")
        quotes = 'it\'s a "word" or two'
        form = replace(form, has_bare_quotes=quotes in written({"key_a": quotes}))
    elif not form.after_string.strip():
        raise ValueError("nothing ends a string")
    return middle, form, tail


def sample_call(arguments: Json, index: int = 0) -> Json:
    function = {"name": SAMPLE_NAME, "arguments": arguments}
    return {"id": _SAMPLE_IDS[index], "type": "function", "function": function}


def _with_reasoning(message: Json, reasoning: str, field: str) -> Json:
    """Put the reasoning in that field. In "content" it becomes a part, as Mistral expects."""
    if field != "content":
        return message | {field: reasoning}
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message[field]}]
    return message | {field: parts}


def hermes_calls(functions: Sequence[Json]) -> str:
    """Write calls as Qwen and SmolLM3 do, and as our own tool prompt asks."""
    return "\n".join(f"<tool_call>\n{_as_json(each)}\n</tool_call>" for each in functions)


def _granite_calls(functions: Sequence[Json]) -> str:
    return "<|tool_call|>" + _as_json(list(functions))


def _lfm_calls(functions: Sequence[Json]) -> str:
    def written(name: str, arguments: Json) -> str:
        values = {k: _as_json(v) if isinstance(v, str) else repr(v) for k, v in arguments.items()}
        return f"{name}({', '.join(f'{key}={value}' for key, value in values.items())})"

    return f"<|tool_call_start|>[{', '.join(written(**it) for it in functions)}]<|tool_call_end|>"


_KNOWN_CALLS = {  # by the token or tag whose presence shows that a model uses the format
    "<tool_call>": hermes_calls,
    "<|tool_call|>": _granite_calls,
    "<|tool_call_start|>": _lfm_calls,
}
# Granite 3.1 is asked for the control token, but writes this text.
_TRIGGER_ALIASES = {"<|tool_call|>": "<tool_call>"}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
