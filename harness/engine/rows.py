"""Turning records into the rows of a batch: each a prompt or messages, with its own settings."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from harness.constraints import CONSTRAINTS
from harness.data.readers import DataFile, ignore
from harness.data.records import (
    SCALARS,
    Columns,
    Example,
    Record,
    from_arrow,
    from_cell,
    is_filled,
    named_fields,
    quoted,
)
from harness.engine.params import SETTINGS
from harness.errors import UsageError
from harness.tokenizer.base import Tokenizer, is_chat_model

# Fields by which other programs' requests change a reply, and what to use here.
FOREIGN_SETTINGS = {
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "n_predict"), '"max_tokens"'),
    **dict.fromkeys(("response_format", "json_schema"), '"schema"'),
    **dict.fromkeys(("chat_template_kwargs", "variables", "enable_thinking"), "--variable"),
    "repeat_penalty": '"repetition_penalty"',
    "stop_sequences": '"stop"',
    "top_logprobs": '"logprobs"',
}
CALL_OPTIONS = ("tool_choice", "parallel_tool_calls")
SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "const", "$ref"}
SCHEMA_KEYWORDS |= {"anyOf", "oneOf", "allOf"}
MAX_NOTES = 30  # on fields that are not read
NOT_YET = object()  # A source yields this if no record has arrived, so that other rows can go on.

_EMPTY_CONTINUATION = (
    "The model ended the text at once. It is a chat model: to make the prompt the user's turn, "
    "add -m chat (chat=True in Python)."
)


class Row(NamedTuple):
    """A row has a prompt to continue, messages to reply to, or an error."""

    prompt: Any = None
    messages: Any = None
    id: Any = None
    reference: Any = None
    options: Mapping[str, Any] = {}  # its tools, and any CALL_OPTIONS
    settings: Mapping[str, Any] = {}  # These are not yet checked.
    error: str | None = None
    error_if_empty: str | None = None  # the error to report if the model generates nothing

    @classmethod
    def of_messages(cls, messages: Any, **fields: Any) -> Row:
        """A final answer is held back: a model that saw it would only have to copy it."""
        reference = None
        if isinstance(messages, Iterator | list | tuple):
            messages = list(messages)
            last = messages[-1] if messages else None
            if isinstance(last, Mapping) and last.get("role") == "assistant":
                reference = messages.pop().get("content")
                if not messages:
                    fields["error"] = "The row holds only an answer. Put the user's message first."
        return cls(messages=[] if messages is None else messages, reference=reference, **fields)


@dataclass
class RowReader:
    """Reads records as training does. Only an input with nothing beside it may be raw text."""

    tokenizer: Tokenizer
    columns: Columns
    chat: bool | None  # whether an input is the user's turn; None decides for each record
    expects_template: bool  # The model was tuned on chats, or the user named a template.
    on_note: Callable[[str], object] = ignore
    is_choosing: bool = False  # Each row is answered with one of some choices.
    _notes: set[str] = field(default_factory=set)

    def rows(self, source: Path | Iterable[Any], encoding: str) -> Iterator[Row | None]:
        """NOT_YET gives None, as ``run_batch`` expects."""
        if isinstance(source, Path):
            source = DataFile(source, encoding, self.columns, self._note).records()
        elif hasattr(source, "features"):  # a Hugging Face dataset
            source = map(from_arrow, source)
        for value in source:
            if value is NOT_YET:
                yield None
            else:
                yield self._read(value if isinstance(value, Record) else Record.of(value))

    def _read(self, record: Record) -> Row:
        row_id = named_fields(record).get("id")
        try:
            return self._interpret(Example(record, self.columns))._replace(id=row_id)
        except UsageError as error:
            return Row(id=row_id, error=str(error))

    def _interpret(self, example: Example) -> Row:
        settings = _take(example.unread, SETTINGS)
        # Unless the task is known, a label beside the text may have been meant as its reply.
        is_task_known = self.is_choosing or self.expects_template or self.columns.system is not None
        if not (example.is_input_named or is_task_known):
            example.refuse_unnamed_output()
        if self._is_chat(example):
            messages, tools = example.conversation()
            options = {"tools": tools, **_take(example.unread, CALL_OPTIONS)}
            row = Row.of_messages(messages, options=options)
            if not example.is_chat and not row.messages[-1]["content"].strip():
                raise UsageError(f'Its "{example.input_field}" is empty.')
        else:
            row = self._raw(example)
        # A dataset's columns may have everyday names, such as "schema", that settings have too.
        is_dataset = row.reference is not None or example.is_input_named or self.is_choosing
        advice = f"If it is data, rename it or give --input-column {example.input_field}."
        unusable = {name: it for name, it in settings.items() if not _is_usable(name, it)}
        for name, value in (unusable | example.unread).items():
            if name == "id" or not is_filled(value):
                continue
            fault = _setting_fault(name)
            if fault and "_" in name:
                raise UsageError(fault)
            if fault and not is_dataset:
                raise UsageError(f"{fault} {advice}")
            self._note(f"The field {quoted([name])} is not read.")
        settings = {name: it for name, it in settings.items() if name not in unusable}
        for name in settings if is_dataset else ():
            self._note(
                f"The field {quoted([name])} is taken as a setting. If it is data, rename it."
            )
        return row._replace(settings=settings)

    def _is_chat(self, example: Example) -> bool:
        if example.is_chat:
            return True
        if self.chat is False and example.has_context:
            raise UsageError(
                "It has a system prompt, tools or other context, which -m generate cannot use."
            )
        if self.chat is not None:
            return self.chat
        if example.is_pair or example.has_context or example.input_field == "instruction":
            return True
        if not isinstance(example.input, str | SCALARS) or self._is_templated(str(example.input)):
            return False
        is_question = example.is_input_named or self.is_choosing
        return self.expects_template or (is_question and is_chat_model(self.tokenizer))

    def _raw(self, example: Example) -> Row:
        if example.input is None or (self.is_choosing and not str(example.input).strip()):
            raise UsageError(f'Its "{example.input_field}" is empty.')
        row = Row(example.input, reference=example.output)
        expects_chat = self.chat is None and self.tokenizer.chat_template is not None
        if expects_chat and isinstance(row.prompt, str) and not self._is_templated(row.prompt):
            self._note(
                "A prompt with no reply or system field is continued as text. "
                "This is a chat model: -m chat makes it the user's turn."
            )
            return row._replace(error_if_empty=_EMPTY_CONTINUATION)
        return row

    def _is_templated(self, prompt: str) -> bool:
        """True if a chat template has been applied to the prompt already."""
        return any(marker in prompt for marker in ("[INST]", *self.tokenizer.control_tokens))

    def _note(self, note: str) -> None:
        if note not in self._notes and len(self._notes) < MAX_NOTES:
            self._notes.add(note)
            self.on_note(note)


def _take(fields: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Remove these settings from the fields, and parse those that a table holds as text."""
    taken = {name: fields.pop(name) for name in names if name in fields}
    return {name: _parsed(name, value) for name, value in taken.items() if is_filled(value)}


def _parsed(name: str, value: Any) -> Any:
    if name == "stop":
        listed = from_cell(value)
        return listed if isinstance(listed, list) else value
    if isinstance(value, str) and name not in CONSTRAINTS:
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    if name == "logit_bias" and isinstance(value, Mapping):  # JSON's keys are strings
        return {int(k) if str(k).isdecimal() else k: bias for k, bias in value.items()}
    # pandas stores a column of whole numbers as floats if one is missing.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_usable(name: str, value: Any) -> bool:
    """True if this setting can take this value."""
    if name == "schema":
        schema = from_cell(value)
        has_keyword = isinstance(schema, Mapping) and not SCHEMA_KEYWORDS.isdisjoint(schema)
        return has_keyword or hasattr(schema, "model_json_schema")
    if name == "grammar":
        return isinstance(value, str) and "::=" in value
    return value is None or SETTINGS[name].rule.holds(value)


@lru_cache
def _setting_fault(name: str) -> str | None:
    """Return the error for an unused field that looks meant as a setting, or None."""
    if name in SETTINGS:
        constraints = {"schema": "a JSON schema", "grammar": "a GBNF grammar"}
        wanted = constraints.get(name, SETTINGS[name].rule.expected)
        return f'The field "{name}" is taken as a setting, so it must be {wanted}.'
    longer_names = [it for it in SETTINGS if "_" in it or len(it) > 8]
    close = get_close_matches(name, longer_names, 1, cutoff=0.85)
    meant = FOREIGN_SETTINGS.get(name) or (quoted(close) if close else None)
    return meant and f"There is no setting {quoted([name])}. Use {meant}."
