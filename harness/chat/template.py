"""Chat templates: turning a conversation into the token ids of a prompt.

Templates run in a child process with limits on time and memory. Jinja's sandbox alone cannot
interrupt a call such as ``'x'.center(10**10)``.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from harness.chat.analysis import TemplateAnalysis
from harness.chat.messages import (
    Message,
    Tool,
    add_result_names,
    callable_tools,
    checked_messages,
    checked_tools,
    json_copy,
    open_call_turn,
    pad_empty_replies,
    shorten_ids,
    with_calls_in_content,
    with_default_fields,
    with_one_system_message,
    with_single_calls,
    with_tool_prompt,
)
from harness.chat.parser import ReplySpec
from harness.chat.tool_calls import Json
from harness.errors import UsageError
from harness.system.limited import LimitedFunction, OverLimit
from harness.tokenizer.base import Tokenizer, any_of, is_chat_model, split_at
from harness.tokenizer.config import TOOL_TEMPLATE, Spacing
from harness.tokenizer.control_tokens import unmark
from harness.tokenizer.long_texts import reject_huge_prompt

CPU_SECONDS = 2.0  # for one rendering; published templates take milliseconds
MEMORY_BYTES = 1 << 30
MAX_ADDED_LENGTH = 1 << 20  # characters that a template may add to twice its input

_sandbox = LimitedFunction(Path(__file__).with_name("sandbox.py"), MEMORY_BYTES)

MAX_TEMPLATE_LENGTH = 1 << 18  # characters; long published templates have under 20,000
MAX_SPECIAL_LENGTH = 256  # characters; the pattern that escapes tokens grows with its square

CHATML = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""

LLAMA2 = """\
{% set system = messages[0].content if messages[0].role == 'system' else none %}
{% for message in (messages if system is none else messages[1:]) %}
  {% if message.role != ('assistant' if loop.index0 % 2 else 'user') %}
    {{- raise_exception('After any system message, user and assistant must take turns') }}
  {% elif message.role == 'assistant' %}
    {{- ' ' + message.content.strip() + ' ' + eos_token -}}
  {% else %}
    {% set head = '<<SYS>>\\n' + system + '\\n<</SYS>>\\n\\n' if loop.first and system else '' %}
    {{- bos_token + '[INST] ' + (head + message.content).strip() + ' [/INST]' -}}
  {% endif %}
{% endfor %}"""

BUILT_IN = {"chatml": CHATML, "llama2": LLAMA2}

_PRIVATE_USE = range(0xF0000, 0x110000)  # Unicode's private-use planes
# This is put after a prefill, so that the template cannot trim the prefill's trailing spaces.
_PREFILL_END = "\x00prefill ends\x00"
_SAMPLE_ANSWER = "Sample answer"  # It is rendered to see what the template writes around an answer.


class ChatPrompt(NamedTuple):
    ids: list[int]
    spec: ReplySpec


class ChatTemplate:
    """A chat template for one tokenizer.

    ``choice`` is "chatml", "llama2" or a file's path, and defaults to the model's own template.
    ``variables`` are passed to the template, like vLLM's chat_template_kwargs.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        choice: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        variables = {} if variables is None else variables
        if not isinstance(variables, Mapping) or "messages" in variables or "tools" in variables:
            raise UsageError("Template variables must be a dict, without messages or tools.")
        self._variables = json_copy(variables)
        self._is_default = choice is None
        if choice is None and tokenizer.chat_template is not None:
            self._name, self._source = "The model's chat template", tokenizer.chat_template
        else:
            if choice is None:
                choice = "chatml" if is_chat_model(tokenizer) else "llama2"
            self._name = f"The chat template {choice}"
            self._source = BUILT_IN.get(choice) or _read(Path(choice))
        self.tokenizer = tokenizer
        self._specials = {text: token for text, token in tokenizer.special_tokens.items() if text}
        longest = max(self._specials, key=len, default="")
        if len(longest) > MAX_SPECIAL_LENGTH:
            raise UsageError(
                f"The special token {longest[:40]!r}... is over {MAX_SPECIAL_LENGTH} characters "
                "long, too long for a chat. Check that the tokenizer is the model's own."
            )
        # In transformers a template writes its own BOS, but llama.cpp adds one if it is missing.
        self._bos = tokenizer.bos_id if tokenizer.config.chat_adds_bos else None
        if choice == "chatml" and tokenizer.adds_bos:
            self._source = "{{ bos_token }}" + self._source
        self._analysis(has_tools=False)  # This refuses an oversized template early.

    def tokenizer_with_template(self) -> Tokenizer:
        """Return the tokenizer with this as its own template, so that saving it keeps that."""
        if self._source == self.tokenizer.chat_template:
            return self.tokenizer
        config = self.tokenizer.config
        if config.stops_at_bos and config.spacing in ("first", "llama2.c"):
            # Use llama.cpp's spacing. Without control tokens, llama2.c's gives the same ids.
            spacing: Spacing = "llama.cpp" if self.tokenizer.control_tokens else "llama2.c"
            config = replace(config, spacing=spacing)
        return self.tokenizer.with_config(config.with_template(self._source))

    def ids(
        self,
        messages: Sequence[Message],
        context: int | None = None,
        tools: Sequence[Tool] | None = None,
    ) -> list[int]:
        """Encode these messages, followed by the generation prompt for a new reply."""
        return self._encode(checked_messages(messages), checked_tools(tools), context, _render)[0]

    def prompt(
        self,
        messages: Sequence[Message],
        context: int | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: object = None,
        parallel_tool_calls: bool | None = None,
    ) -> ChatPrompt:
        """Return the prompt for the next reply, and what that reply may contain.

        If the last message is the assistant's, it is a prefill, which the reply continues. Setting
        the variable ``add_generation_prompt`` turns that off.
        """
        turns, functions = checked_messages(messages), checked_tools(tools)
        allowed, must_call = callable_tools(functions, tool_choice)
        analysis = self._analysis(bool(functions))
        calls = analysis.tool_use.calls if allowed else None
        if allowed and not calls:
            raise UsageError(
                f"{self._name} writes tool calls in a format that cannot be parsed. Leave out the "
                "tools, or choose another template with --template."
            )
        prefill = self._take_prefill(turns, analysis)
        render_chat = _render if prefill is None else _render_prefilled
        ids, text = self._encode(turns, functions, context, render_chat)
        in_reasoning, after_reasoning = prefill == "", False
        if prefill is None and analysis.reasoning:
            ending = analysis.mark(text[-MAX_SPECIAL_LENGTH:]).rstrip()
            in_reasoning = ending.endswith(analysis.reasoning.start)
            after_reasoning = ending.endswith(analysis.reasoning.end)
        spec = ReplySpec(
            reasoning=analysis.reasoning,
            starts_in_reasoning=in_reasoning,
            allows_reasoning=not after_reasoning and analysis.asks_for_reasoning,
            wrapper=analysis.wrapper,
            prefill=prefill,
            calls=calls,
            tools={function["name"]: dict(function) for function in allowed},
            must_call=must_call,
            parallel=not must_call if parallel_tool_calls is None else parallel_tool_calls,
        )
        return ChatPrompt(ids, spec)

    def ids_before_answer(
        self, messages: Sequence[Message], context: int, tools: Sequence[Tool] | None = None
    ) -> list[int]:
        """Encode all that comes before an answer given at once, such as empty reasoning tags.

        If the last message is the assistant's, the answer continues it.
        """
        turns = checked_messages(messages)
        if turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]:
            turns.append({"role": "assistant", "content": ""})
        turns[-1]["content"] += _SAMPLE_ANSWER + _PREFILL_END
        return self._encode(turns, checked_tools(tools), context, _render_before_answer)[0]

    @cached_property
    def end_of_turn(self) -> tuple[str | int, ...]:
        """The text and special tokens after an answer, through the stop token. Empty if none."""
        parts = self._split(self._analysis(has_tools=False).after_answer)
        stops = (at for at, part in enumerate(parts) if part in self.tokenizer.stop_ids)
        return tuple(parts[: next(stops, -1) + 1])

    def _split(self, text: str) -> list[str | int]:
        return split_at(text, re.compile(f"({any_of(self._specials)})"), self._specials)

    def _take_prefill(self, turns: list[dict[str, Any]], analysis: TemplateAnalysis) -> str | None:
        """If the last turn is a prefill, mark its end in place and return its answer so far.

        The answer is "" if the prefill ends inside the reasoning, and None if there is no prefill.
        """
        last = turns[-1]
        if last["role"] != "assistant" or "tool_calls" in last:
            return None
        if "add_generation_prompt" in self._variables:
            return None
        reasoning = analysis.reasoning
        if content := str(last["content"]):
            last["content"] += _PREFILL_END
        elif last.get("reasoning_content") and reasoning and reasoning.field:
            last["reasoning_content"] += _PREFILL_END
        else:
            if len(turns) > 1:
                turns.pop()  # An empty reply asks for a new one.
            return None
        return content

    def _encode(
        self,
        turns: list[dict[str, Any]],
        tools: list[dict[str, Any]],
        context: int | None,
        render_chat: Callable[[TemplateAnalysis, list[Json], list[Tool], Json], str],
    ) -> tuple[list[int], str]:
        """Return the ids and the text. Only the template can write special tokens, not a message.

        A chat that is far too long for the ``context`` is refused before it is all encoded.
        """
        tokenizer, analysis = self.tokenizer, self._analysis(bool(tools))
        if context:
            contents = (it["content"] for it in turns if it["role"] != "assistant")
            reject_huge_prompt(tokenizer, " ".join(contents), context)
        given = [turns, tools, self._variables]
        try:
            all_text = analysis.source + json.dumps(given, ensure_ascii=False)
            escaper = _SpecialTokenEscaper(list(self._specials), all_text)
            text = render_chat(analysis, *escaper.escape_special_tokens(given))
        except RecursionError:
            raise UsageError("The tools or their calls nest too deeply. Flatten them.") from None
        if context:
            reject_huge_prompt(tokenizer, text, context)
        ids = tokenizer.encode_parts(
            it if isinstance(it, int) else escaper.unescape(it) for it in self._split(text)
        )
        if not ids:
            raise UsageError(f"{self._name} gave no text for these messages. Choose another.")
        if self._bos is not None and ids[0] != self._bos:
            ids.insert(0, self._bos)
        return ids, text

    def _analysis(self, has_tools: bool) -> TemplateAnalysis:
        """As in transformers, a chat with tools uses the model's ``tool_use`` template, if any."""
        tokenizer, source = self.tokenizer, self._source
        if has_tools and self._is_default:
            source = tokenizer.config.named_templates.get(TOOL_TEMPLATE, source)
        variables = {
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **tokenizer.config.special_tokens_map,
            "bos_token": "" if tokenizer.bos_id is None else tokenizer.piece(tokenizer.bos_id),
            "eos_token": "" if tokenizer.eos_id is None else tokenizer.piece(tokenizer.eos_id),
            **self._variables,
        }
        stops = tuple(filter(None, map(tokenizer.piece, sorted(tokenizer.stop_ids))))
        return _cached_analysis(
            self._name, source, json.dumps(variables), tuple(tokenizer.control_tokens), stops
        )


def chat_ids(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    template: str | None = None,
    context: int | None = None,
) -> list[int]:
    """Encode the prompt for the assistant's next message. ``template`` is as for ChatTemplate."""
    return ChatTemplate(tokenizer, template).ids(messages, context)


def render(name: str, source: str, variables: Mapping[str, object]) -> str:
    """Render a Jinja template in the sandbox process. ``name`` is for error messages."""
    request = {"source": source, "variables": variables, "added_length": MAX_ADDED_LENGTH}
    cause = None
    try:
        answer: dict[str, str] = _sandbox(request, CPU_SECONDS)
    except OverLimit as error:
        answer, cause = {"failure": str(error)}, error
    if "refusal" in answer:
        raise UsageError(f"{name} refuses these messages: {answer['refusal']}")
    if "failure" in answer:
        raise UsageError(
            f"{name} cannot be used: {answer['failure']}. "
            "Choose another with --template: chatml, llama2 or a file."
        ) from cause
    return answer["text"]


@lru_cache(16)  # Each request makes its own ChatTemplate, so the cache is shared.
def _cached_analysis(
    name: str, source: str, variables: str, control_tokens: tuple[str, ...], stops: tuple[str, ...]
) -> TemplateAnalysis:
    if len(source) > MAX_TEMPLATE_LENGTH:
        raise UsageError(f"{name} is over {MAX_TEMPLATE_LENGTH:,} characters long. Choose another.")
    defaults = json.loads(variables)
    return TemplateAnalysis(
        source, lambda more: render(name, source, defaults | more), control_tokens, stops
    )


def _render(
    analysis: TemplateAnalysis, turns: list[Json], tools: list[Tool], variables: Json
) -> str:
    """Rewrite reasoning, tool calls and results into the form that the template takes, and render.

    Some templates refuse what OpenAI's API allows, so they get a second, more cautious attempt.
    """

    def attempt(messages: Sequence[Message], extra_variables: Json) -> str:
        messages = [analysis.with_reasoning_in_place(dict(it)) for it in messages]
        return analysis.render({**variables, **extra_variables, "messages": messages})

    has_tools = tools or any(it["role"] == "tool" or "tool_calls" in it for it in turns)
    use = analysis.tool_use if has_tools else None
    if use and use.write:
        turns = [with_calls_in_content(it, use.write) for it in turns]
    if use and use.variable:
        add_result_names(turns)
        if use.needs_short_ids:
            shorten_ids(turns)
        if use.one_call_per_turn:
            turns = with_single_calls(turns)
        calling = open_call_turn(turns)
        if calling and calling["content"] and analysis.text_beside_calls_ends_turn:
            turns = [it | {"content": ""} if it is calling else it for it in turns]
    try:
        if use is None:
            return attempt(turns, {})
        if use.variable:
            return attempt(turns, {use.variable: tools or None})
        return attempt(with_tool_prompt(turns, tools, system_role=True), {})
    except UsageError as error:
        if isinstance(error.__cause__, OverLimit):
            raise
    cautious = with_one_system_message(turns)
    if use is None:
        return attempt(pad_empty_replies(cautious), {})
    if use.variable:
        return attempt(pad_empty_replies(cautious), {use.variable: with_default_fields(tools)})
    return attempt(with_tool_prompt(cautious, tools, system_role=False), {})


def _render_prefilled(
    analysis: TemplateAnalysis, turns: list[Json], tools: list[Tool], variables: Json
) -> str:
    """Render a chat whose last turn is a prefill, up to the end of that prefill."""
    text, has_prefill, _ = _render(analysis, turns, tools, variables).rpartition(_PREFILL_END)
    prefill: str = turns[-1]["content"].removesuffix(_PREFILL_END)
    if (has_prefill and not prefill) or len(turns) == 1:
        return text
    prompt, reasoning = _render(analysis, turns[:-1], tools, variables), analysis.reasoning
    if reasoning and not prefill:  # Gemma 4's template writes reasoning only before a tool call.
        thought = turns[-1]["reasoning_content"].removesuffix(_PREFILL_END)
        prefill = f"{unmark(reasoning.start)}\n{thought}"
    if reasoning and prefill.lstrip().startswith(unmark(reasoning.start)):
        # The prefill has its own reasoning, so drop any tags that end the generation prompt.
        tags = any_of(map(unmark, (reasoning.start, reasoning.end)))
        return re.sub(rf"(({tags})\s*)+\Z", "", prompt) + prefill
    if has_prefill and (reasoning or text.startswith(prompt)):
        return text
    # Mistral's templates write the system prompt and tools only if the user's turn is the last.
    return prompt + prefill


def _render_before_answer(
    analysis: TemplateAnalysis, turns: list[Json], tools: list[Tool], variables: Json
) -> str:
    return _render_prefilled(analysis, turns, tools, variables).removesuffix(_SAMPLE_ANSWER)


class _SpecialTokenEscaper:
    """Keeps a special token that a message spells out from becoming that token.

    The token's first character is swapped for a private-use character that is not in ``text``,
    and swapped back after the rendered prompt has been split at its real special tokens. The rest
    is left alone, so the template can still trim, search and join the messages.
    """

    def __init__(self, specials: list[str], text: str) -> None:
        taken = set(text)
        free = (chr(code) for code in _PRIVATE_USE if chr(code) not in taken)
        firsts = {special[0] for special in specials}
        self._placeholders = dict(zip(firsts, free, strict=False))
        if len(self._placeholders) < len(firsts):
            raise UsageError("The messages hold every private-use character. Leave some out.")
        self._originals = {ord(new): old for old, new in self._placeholders.items()}
        # A message may also end with the start of a token, which the next text could complete.
        starts = {special[:size] for special in specials for size in range(1, len(special))}
        self._pattern = re.compile(rf"(?={any_of(specials)}|(?:{any_of(starts)})\s*\Z)(?s:.)")

    def escape_special_tokens(self, value: Any) -> Any:
        """Escape every string in a JSON value."""
        escape = self.escape_special_tokens
        if isinstance(value, dict):
            return {escape(key): escape(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(escape, value))
        if isinstance(value, str):
            return self._pattern.sub(lambda first: self._placeholders[first[0]], value)
        return value

    def unescape(self, text: str) -> str:
        return text.translate(self._originals)


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_TEMPLATE_LENGTH + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the chat template {str(path)[:200]}: {error.strerror}. "
            f"Give {', '.join(BUILT_IN)} or the path of a Jinja file."
        ) from None
    except UnicodeDecodeError:
        raise UsageError(f"The chat template {path} is not UTF-8 text. Save it as UTF-8.") from None
