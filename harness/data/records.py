"""Interpreting a record: as plain text, or as a conversation in any usual dataset format."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date, time, timedelta
from numbers import Number
from typing import Any, NamedTuple
from uuid import UUID

from harness.chat.messages import checked_messages, checked_tools
from harness.errors import UsageError

# The fields that are read without a flag, each in order of preference.
CHAT_FIELDS = ("messages", "conversations")
INPUT_FIELDS = (*CHAT_FIELDS, "prompt", "instruction", "text")
OUTPUT_FIELDS = ("completion", "output")
CONTEXT_FIELDS = ("system", "system_prompt", "history", "tools", "functions")
DETAIL_FIELDS = ("input", "context")  # Alpaca's and Dolly's, which join the user's turn
# These may hold the reply, or only something to check it by, so the user must say.
LIKELY_OUTPUTS = ("answer", "response", "reply", "target", "label")
# Any other field beside `text` may be its label, even one such as `class_id`.
METADATA = re.compile(
    r"|unnamed: \d+|uuid|title|source|meta(data)?|(.*[_ ])?(url|date|timestamp)"
    r"|((doc|document|row|record|sample|example|text|story|article|post|page|file)[_ ])?"
    r"_*(id|idx|index)_*"
)

SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's
LOSS_KEYS = ("weight", "loss", "train", "training")  # 0 or false keeps a reply out of the loss.
VERDICT_FIELDS = ("label", "kto_tag", "correct", "is_correct", *LOSS_KEYS)  # on a whole record
_READ_KEYS = (*LOSS_KEYS, "reasoning", "thinking", "tool_calls", "function_call", "tool_call_id")
_SYSTEM_ROLES = ("system", "developer")
SCALARS = Number | date | time | timedelta | UUID  # These are read as text.

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_PYTHON_MESSAGES = re.compile(
    r"\[\{'(content'.*')?(role|from)': '(system|user|assistant|human|gpt)'", re.DOTALL
)
_NAME_BOTH = (
    "Name the user's turn with --input-column and the reply with --output-column, or give "
    "--input-column alone for plain text."
)


@dataclass(frozen=True)
class Columns:
    """What --input-column, --output-column and --system say about every record."""

    input: str | None = None
    output: str | None = None
    system: str | None = None  # for conversations that have no system message
    defaults: Columns | None = None  # those that the model was tuned with

    def __post_init__(self) -> None:
        if not all(
            isinstance(value, str | None) for value in (self.input, self.output, self.system)
        ):
            raise UsageError("input_column, output_column and system must be strings.")
        if len(set(self.names)) < len(self.names):
            raise UsageError("--input-column and --output-column must name different columns.")

    @property
    def names(self) -> list[str]:
        return [field_name(name) for name in (self.input, self.output) if name is not None]

    @property
    def system_prompt(self) -> str | None:
        return self.defaults.system if self.defaults and self.system is None else self.system

    def for_fields(self, names: Collection[str]) -> Columns:
        """Fill in each default column that a record with these fields has."""
        if self.defaults is None:
            return self

        def chosen(given: str | None, default: str | None) -> str | None:
            is_free = field_name(default) in names and field_name(default) not in self.names
            return default if given is None and is_free else given

        return Columns(
            chosen(self.input, self.defaults.input),
            chosen(self.output, self.defaults.output),
            self.system_prompt,
        )

    def has_input(self, names: Collection[str]) -> bool:
        named = self.for_fields(names).input
        wanted = INPUT_FIELDS if named is None else [field_name(named)]
        return any(name in names for name in wanted)

    def require_in(self, names: Collection[str]) -> None:
        for flag, name in (("--input-column", self.input), ("--output-column", self.output)):
            if name is not None and field_name(name) not in names:
                raise UsageError(f"{flag} {name} is not among its fields: {quoted(names)}.")
        if not self.has_input(names):
            _refuse_preferences(names)
            raise UsageError(
                f"Its fields ({quoted(names)}) include none of {quoted(INPUT_FIELDS)}. {_NAME_BOTH}"
            )


@dataclass(frozen=True)
class Record:
    """One row of a file, before it is interpreted."""

    fields: Mapping[str, Any]
    file: str = ""
    number: int = 0
    unit: str = "line"  # what the number counts
    fault: str | None = None  # why the row could not be parsed. Later rows still can be.
    # A table's column names and cells as the file has them. Its names may repeat, or be empty.
    as_stored: tuple[Sequence[str], Sequence[Any]] | None = None

    @classmethod
    def of(cls, value: object, file: str = "", number: int = 0, unit: str = "row") -> Record:
        if isinstance(value, Mapping):
            return cls(value, file, number, unit)
        fault = (
            f"The {unit} is not a JSON object. "
            'Write one object on each line, such as {"prompt": "..."}.'
        )
        return cls({}, file, number, unit, fault)

    @property
    def place(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self.place}: {error}") from None


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]  # A message with a `weight` of 0 is not learnt.
    tools: list[dict[str, Any]]


class Example:
    """A record whose input and output fields have been found.

    Reading a field removes it from ``unread``. Errors do not name the record's place.
    """

    def __init__(self, record: Record, columns: Columns) -> None:
        if record.fault:
            raise UsageError(record.fault)
        self.unread = named_fields(record)
        self._names = list(self.unread)
        self._columns = columns = columns.for_fields(self._names)
        columns.require_in(self._names)

        reserved = columns.names[-1:] if columns.output is not None else []
        self.input_field = self._find(columns.input, [n for n in INPUT_FIELDS if n not in reserved])
        if self.input_field is None:
            raise UsageError(f"It has the output, but no input. {_NAME_BOTH}")
        self.input = self.unread.pop(self.input_field)
        parsed = list(self.input) if isinstance(self.input, Iterator) else from_cell(self.input)
        self.is_chat = self.input_field in CHAT_FIELDS or _is_messages(parsed)
        if self.is_chat:
            self.input = parsed

        is_whole = self.input_field == "text" or (self.is_chat and _ends_in_reply(parsed))
        needs_output = self.input_field == "prompt" or not is_whole
        self.output_field = self._find(columns.output, OUTPUT_FIELDS if needs_output else ())
        self.output = None if self.output_field is None else self.unread.pop(self.output_field)
        self._refuse_preferences()
        for name, value in ((self.input_field, self.input), (self.output_field, self.output)):
            if isinstance(value, str) and _PYTHON_MESSAGES.match(value):
                raise UsageError(
                    f'"{name}" holds messages as Python prints them, not as JSON. Apply json.dumps '
                    "to that column, or save the table as JSON Lines or Parquet."
                )

    @property
    def is_input_named(self) -> bool:
        return self._columns.input is not None

    @property
    def is_text(self) -> bool:
        """True if training takes it as plain text."""
        is_named = self.input_field == "text" or self.is_input_named
        return is_named and not self.is_chat and self.output_field is None

    @property
    def is_pair(self) -> bool:
        """True if it is one input and its output, though either may be empty."""
        return not self.is_chat and self.output_field is not None

    @property
    def has_context(self) -> bool:
        """True if more than its input comes before the reply."""
        if self._columns.system is not None or self._other_parts():
            return True
        return any(is_filled(self.unread.get(name)) for name in CONTEXT_FIELDS)

    def refuse_unnamed_output(self) -> None:
        """Refuse a record with no reply if an unread field may be its label or reply."""
        if self.output_field is not None or _ends_in_reply(self.input):
            return
        if self.input_field != "text":
            likely = (*LIKELY_OUTPUTS, "text") if self.input_field == "prompt" else LIKELY_OUTPUTS
            others = [name for name in self._filled_unread() if name in likely]
        elif self._columns.input is None:
            others = [name for name in self._filled_unread() if not METADATA.fullmatch(name)]
        else:
            return
        if others:
            alone = ", or --input-column text alone to read only the text"
            raise UsageError(
                f'Beside "{self.input_field}" it has {quoted(others)}, which would not be read. '
                f"Give --input-column {self.input_field} --output-column "
                f"{others[0] if len(others) == 1 else 'NAME'} to make that the reply"
                f"{alone if self.input_field == 'text' else ''}."
            )

    def text(self) -> str:
        if not self.is_text:
            raise UsageError(
                "It is a conversation, but the first record is plain text. Separate the two."
            )
        if self._columns.system is not None:
            raise UsageError("--system is for conversations, and this is plain text. Leave it out.")
        self.refuse_unnamed_output()
        return checked_text(as_text(self.input, self.input_field))

    def conversation(self) -> Conversation:
        """Return the messages and tools. With no output, the last message is the user's."""
        turns = self._with_system([*self._history(), *self._input_turns(), *self._output_turns()])
        given = [_as_message(turn) for turn in turns]
        tools = self._take(("tools", "functions"))
        return Conversation(self._checked(given), checked_tools(from_cell(tools) or None))

    def lacks_reply(self) -> UsageError:
        advice = "" if self.is_chat else f" Its fields are {quoted(self._names)}. {_NAME_BOTH}"
        return UsageError(f"It has no assistant's reply to learn from.{advice}")

    def _find(self, named: str | None, usual: Iterable[str]) -> str | None:
        """Return the field to read. A table's rows have every column, so prefer a filled one."""
        if named is not None:
            return field_name(named)
        present = [name for name in usual if name in self.unread]
        return next((n for n in present if is_filled(self.unread[n])), next(iter(present), None))

    def _filled_unread(self) -> list[str]:
        return [name for name, value in self.unread.items() if is_filled(value)]

    def _take(self, names: Iterable[str]) -> Any:
        name = self._find(None, names)
        return None if name is None else self.unread.pop(name)

    def _refuse_preferences(self) -> None:
        # A classifier's data may give each class both a name and a numeric label.
        has_classes = self.input_field == "text" or "label" in (self.output_field or "")
        has_reply = self.output_field is not None or _ends_in_reply(self.input)
        for name in VERDICT_FIELDS if has_reply else ():
            verdict = str(self.unread.get(name)).strip().lower()
            if verdict in ("false", "0", "0.0", "-1") and not (name == "label" and has_classes):
                raise UsageError(
                    f'Its "{name}" is {verdict}, which marks a bad reply, as in preference data. '
                    "Remove such rows, or rename the field if it means something else."
                )
        if not (self._columns.names or self.output_field or _ends_in_reply(self.input)):
            _refuse_preferences(self._filled_unread())

    def _input_turns(self) -> list[Any]:
        if self.is_chat:
            if not isinstance(self.input, list | tuple):
                raise UsageError(
                    f'"{self.input_field}" needs a list of messages, such as '
                    '[{"role": "user", "content": "Hi"}].'
                )
            self._refuse_parts_beside_messages()
            if self.output_field is not None and _is_messages(self.input):
                return [{**turn, "weight": 0} for turn in self.input]  # Only the output is learnt.
            return list(self.input)
        others = {name: self.unread.pop(name) for name in self._other_parts()}
        first = [("instruction", others.pop("instruction", "")), (self.input_field, self.input)]
        texts = (as_text(value, name) for name, value in [*first, *others.items()])
        return [{"role": "user", "content": "\n\n".join(filter(None, texts))}]

    def _other_parts(self) -> list[str]:
        """Return the fields that make up the user's turn, besides the input field.

        Some datasets add a `prompt` or a `text` that is the other fields put through a template.
        Such a copy must not be joined to the fields that it repeats.
        """
        filled = {name: str(self.unread[name]) for name in self._filled_unread()}
        own, names = str(self.input), ["instruction", *DETAIL_FIELDS]
        if "instruction" in filled and filled["instruction"] in own:
            names = [name for name in names if filled.get(name, "") not in own]
        takes_text = self.input_field == "instruction" or (
            self.input_field == "prompt" and self.is_pair
        )
        repeats = (it.strip() in filled.get("text", "") for it in (own, str(self.output or "")))
        if takes_text and not all(repeats):
            names.append("text")
        return [name for name in names if filled.get(name, "").strip()]

    def _refuse_parts_beside_messages(self) -> None:
        for name in ("instruction", *DETAIL_FIELDS) if self._columns.input is None else ():
            part = str(self.unread.get(name) or "").strip()
            if part and not any(part in str(_content(turn)) for turn in self.input):
                raise UsageError(
                    f'Beside "{self.input_field}" it has "{name}", which would not be read. Put '
                    f"that in a message, or give --input-column {self.input_field} to leave it out."
                )

    def _output_turns(self) -> list[Any]:
        if self.output_field is None:
            return []
        turns: Any = from_cell(self.output) if self.is_chat else self.output
        if _is_messages(turns):
            return list(turns)
        reply = {"role": "assistant", "content": as_text(self.output, self.output_field)}
        reasoning = as_text(self._take(["reasoning_content"]), "reasoning_content")
        return [reply | {"reasoning_content": reasoning} if reasoning else reply]

    def _history(self) -> list[Any]:
        """Return Alpaca's earlier turns, whose replies are learnt too."""
        history = from_cell(self._take(["history"])) or []
        if _is_messages(history):
            return list(history)
        if not isinstance(history, list) or not all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in history
        ):
            raise UsageError(
                '"history" must be a list of [prompt, reply] pairs. If it is something else, '
                "rename it."
            )
        return [
            {"role": role, "content": as_text(text, "history")}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def _with_system(self, turns: list[Any]) -> list[Any]:
        system = as_text(self._take(("system", "system_prompt")), "system")
        first = _as_message(turns[0]) if turns else None
        if isinstance(first, Mapping) and first.get("role") in _SYSTEM_ROLES:
            own = checked_messages([first])[0]["content"]
            if system.strip() and system != own:
                return [{"role": "system", "content": f"{system}\n\n{own}"}, *turns[1:]]
            return turns
        system = system if system.strip() else self._columns.system or ""
        return [{"role": "system", "content": system}, *turns] if system and turns else turns

    def _checked(self, given: list[Any]) -> list[dict[str, Any]]:
        messages = checked_messages(given)
        # Checking may join system messages, so only the others are paired with their originals.
        originals = (it for it in enumerate(given, 1) if it[1]["role"] not in _SYSTEM_ROLES)
        for message in messages:
            number, original = (0, {}) if message["role"] == "system" else next(originals)
            flags = {key: original[key] for key in LOSS_KEYS if original.get(key) is not None}
            for key, value in flags.items():
                if value not in (0, 1):
                    raise UsageError(f'The "{key}" of message {number} must be 0 or 1.')
            message["content"] = checked_text(message["content"])
            message["weight"] = min(flags.values(), default=None)
            read = (*_READ_KEYS, *message)
            self.unread |= {key: it for key, it in original.items() if key not in read}
        return messages


def field_name(name: object) -> str:
    """Letter case and outer spaces do not count in a field's name."""
    return str(name).strip().lower()


def named_fields(record: Record) -> dict[str, Any]:
    """Return the fields by their normalised names, with None for the NaN that pandas writes."""
    return {
        field_name(name): None if isinstance(value, float) and value != value else value
        for name, value in record.fields.items()
    }


def is_filled(value: object) -> bool:
    return bool(value) if isinstance(value, str | list | tuple | Mapping) else value is not None


def from_cell(value: Any) -> Any:
    """Parse a table's cell that holds a list or an object as JSON. An empty one gives None."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return None if isinstance(value, str) and value.strip() in ("", "null") else value


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, Mapping):
        return {key: without_nulls(it) for key, it in value.items() if it is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def from_arrow(row: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a row of Parquet or of a Hugging Face dataset. Only nested nulls are dropped."""
    return {field_name(name): without_nulls(value) for name, value in row.items()}


def quoted(names: Iterable[str], most: int = 12) -> str:
    shown = [json.dumps(name[:40], ensure_ascii=False) for name in names]
    more = " and more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more if shown else "none"


def _is_messages(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and bool(value)
        and all(isinstance(it, Mapping) and ("role" in it or "from" in it) for it in value)
    )


def _ends_in_reply(turns: Any) -> bool:
    return _is_messages(turns) and _as_message(turns[-1])["role"] == "assistant"


def _content(turn: Any) -> Any:
    return _as_message(turn).get("content") if isinstance(turn, Mapping) else turn


def _as_message(turn: Any) -> Any:
    """Convert a turn from ShareGPT's format to OpenAI's. The caller checks the result."""
    if not isinstance(turn, Mapping):
        return turn
    message = dict(turn)
    if "from" in message and "role" not in message:
        speaker, value = str(message.pop("from")), message.pop("value", None)
        message |= {"role": SPEAKERS.get(speaker, speaker), "content": value}
        if speaker == "function_call":
            calls = from_cell(message.pop("content"))
            calls = calls if isinstance(calls, list) else [calls]
            message |= {"role": "assistant", "tool_calls": calls}
    if message.get("role") == "assistant" and message.get("content") is None:
        message["content"] = ""
    return message


def as_text(value: object, field: str | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, SCALARS):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    raise UsageError(f'"{field}" is of type {type(value).__name__}. Give a string.')


def checked_text(text: str) -> str:
    if found := _NOT_TEXT.search(text):
        raise UsageError(f"It holds \\u{ord(found[0]):04x}, which is not text. Remove it.")
    return text.replace("\r\n", "\n")


def _refuse_preferences(names: Collection[str]) -> None:
    if "rejected" in names:
        raise UsageError(
            'It is preference data, with a "rejected" reply, but only examples can be learnt or '
            "scored. Name the prompt and the good reply with --input-column and --output-column."
        )
