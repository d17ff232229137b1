"""Tool call formats, and parsing the calls that a model writes in one.

analysis.py derives a model's format from its chat template. All text here is marked (see
``control_tokens``), so a control token matches only itself.
"""

from __future__ import annotations

import ast
import json
import re
import string
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from harness.tokenizer.base import any_of
from harness.tokenizer.control_tokens import CONTROL_TOKEN, TAG, atoms

Json = dict[str, Any]

# Placeholders in a format's fixed text: a call's id, and the start and end of an optional part.
ID, OPT_START, OPT_END = "\x01", "\x02", "\x03"
ID_PATTERN = "[A-Za-z0-9_-]{1,40}"
AFTER_STRING = r",)\]}"  # the inside of a regex's character class

# An unfinished string's last word is held back, since it may be half an escape.
_UNSETTLED = string.ascii_letters + string.digits + "\\"
_KEYWORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object, or as much of its start as no later text can change
    id: str | None = None  # if the model wrote one


class ParsedCalls(NamedTuple):
    calls: list[Call]
    rest: str  # the text after them
    unfinished: Call | None  # the call that ``rest`` starts, if its name and any id are known


@dataclass(frozen=True)
class ArgumentFormat:
    """How arguments are written when they are not JSON. The examples are Qwen3.5's and Gemma's."""

    first_key: str  # before the first key: "\n<parameter=", or ""
    next_key: str  # before each later key: "\n<parameter=", or ","
    before_string: str  # between a key and a string: ">\n", or ":<escape>"
    after_string: str  # "\n</parameter>", or "<escape>"
    before_other: str  # the same for any other value: ">\n", or ":"
    after_other: str  # "\n</parameter>", or ""
    # How lists and objects are written. In Gemma's, keys are bare and strings are as above.
    notation: Literal["json", "python", "gemma"]
    has_cdata: bool  # a string may be wrapped in XML's CDATA
    # Python's strings are written without escapes, as LFM2.5's template does. They may then hold
    # line breaks, and a quote ends one only if one of AFTER_STRING follows.
    has_bare_quotes: bool = False


@dataclass(frozen=True)
class CallFormat:
    """Calls are ``head CALL (between CALL)* tail``, where CALL is ``NAME middle ARGUMENTS``."""

    head: str
    middle: str
    tail: str
    between: str | None  # None if each call has its own head and tail
    arguments: ArgumentFormat | None  # None for one JSON object
    parallel: bool  # a reply may hold several calls
    optional_trigger: str | None = None  # may come before a call that has no trigger
    trigger_alias: str | None = None  # plain text that the model may write in the trigger's place
    stop: str = ""  # what the template writes after the last call, in place of the end of the turn

    @cached_property
    def trigger(self) -> str | None:
        """The tag or control token that opens a call anywhere in a reply.

        It is None if calls look like ordinary text, as Llama 3's JSON does. A call must then
        start the reply.
        """
        found = re.match(rf"{CONTROL_TOKEN}|{TAG}|<[^\s{ID}{OPT_START}]+", self.head)
        return found[0] if found else None

    @property
    def triggers(self) -> list[str]:
        """Everything that opens a call after other text."""
        return list(filter(None, [self.trigger, self.trigger_alias, self.optional_trigger]))

    def parse(self, text: str, tools: Mapping[str, Json]) -> ParsedCalls:
        """Read the calls at the start of ``text``.

        ``tools`` maps each name to the JSON schema of its parameters.
        """
        reader = _Reader(text, bool(self.arguments and self.arguments.has_bare_quotes))
        calls, rest, current = [], text, None
        with suppress(ValueError, RecursionError):  # A call is malformed or cut short.
            if self.optional_trigger and reader.sees(self.optional_trigger):
                reader.expect(self.optional_trigger)
            opening: str | None = self.head
            if self.trigger and self.trigger_alias and reader.sees(self.trigger_alias):
                opening = self.trigger_alias + self.head.removeprefix(self.trigger)
            while opening is not None:
                ids = reader.expect(opening)
                name = reader.choose(tools)
                ids += reader.expect(self.middle)
                # At the end of the text, the name could still be the start of a longer one.
                is_known = reader.rest and ID not in self.tail
                current = Call(name, "", ids[-1] if ids else None) if is_known else None
                reader.written.clear()
                self._read_arguments(reader, tools[name])
                opening = self.between if self._sees_next_call(reader) else None
                if opening is None:
                    ids += reader.expect(self.tail)
                elif ID in self.tail:  # Ids follow their calls, so the one in `between` is ours.
                    ids += _Reader(reader.rest).expect(opening)
                calls.append(Call(name, "".join(reader.written) + "}", ids[-1] if ids else None))
                rest, current = reader.rest, None
        return ParsedCalls(calls, rest, current and current._replace(arguments=reader.settled))

    def _sees_next_call(self, reader: _Reader) -> bool:
        return bool(self.between and reader.sees(self.between))

    def _read_arguments(self, reader: _Reader, schema: Json) -> None:
        """Write them as a JSON object, but for its closing brace."""
        form = self.arguments
        if form is None:
            if not reader.sees("{"):
                raise ValueError(reader.rest)
            reader.value()
            reader.written.pop()
            return
        before, properties = form.first_key, _properties(schema, schema)
        reader.written.append("{")
        while not self._sees_next_call(reader):
            key = reader.key(before, properties, form.before_other, form.before_string)
            if not key:
                break
            reader.written.append(", " * (len(reader.written) > 1) + _as_json(key) + ": ")
            _read_argument(reader, form, properties.get(key, {}), schema)
            before = form.next_key


@lru_cache(256)
def literal_pattern(literal: str, exact: bool = False) -> re.Pattern[str]:
    """Compile a format's fixed text, allowing any white space at its spaces and after its tags.

    Next to a raw string, extra space belongs to the value. So an ``exact`` pattern matches only
    the format's own space, or none.
    """
    placeholders = {ID: f"({ID_PATTERN})", OPT_START: "(?:", OPT_END: ")?"}
    pattern = ""
    for atom in atoms(literal):
        if atom.isspace():
            pattern += f"(?:{re.escape(atom)})?" if exact else r"\s*"
        else:
            pattern += placeholders.get(atom, re.escape(atom))
            if len(atom) > 1 and not exact:
                pattern += r"\s*"
    return re.compile(pattern if exact else r"\s*" + pattern.removesuffix(r"\s*"))


def allowed_types(schema: Any, root: Json, depth: int = 0) -> set[str]:
    """Return the JSON types that a schema allows, or all of them if that is unclear."""
    every = set(_TYPES.values())
    if not isinstance(schema, dict) or depth > 8:
        return every
    stated = schema.get("type")
    if isinstance(stated, str | list):
        types = set(map(str, [stated] if isinstance(stated, str) else stated))
        return types | {"integer", "number"} if types & {"integer", "number"} else types
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return {_TYPES[type(value)] for value in values}
    if "$ref" in schema:
        return allowed_types(_resolve_ref(schema, root), root, depth + 1)
    for keyword in ("anyOf", "oneOf", "allOf"):
        parts = schema.get(keyword)
        if isinstance(parts, list) and parts:
            each = [allowed_types(part, root, depth + 1) for part in parts]
            return every.intersection(*each) if keyword == "allOf" else set().union(*each)
    return every


def _read_argument(reader: _Reader, form: ArgumentFormat, schema: Any, root: Json) -> None:
    """Read the value that follows an argument's name."""
    is_string = reader.sees(form.before_string, exact=True)
    if form.before_string == form.before_other:  # Only the schema tells 12 from "12".
        types = allowed_types(schema, root)
    else:
        types = {"string"} if is_string else set()
    reader.expect(form.before_string if is_string else form.before_other, exact=True)
    if "string" not in types or not form.after_string:  # The value's own syntax ends it.
        reader.value(form.after_string if form.notation == "gemma" else None)
        reader.expect(form.after_other)
    elif types == {"string"} and not form.has_cdata:
        reader.raw_string(form.after_string)
    else:
        text = reader.until(form.after_string)
        cdata = re.fullmatch(r"(?s)<!\[CDATA\[(.*)]]>", text)
        reader.written.append(_typed_json(cdata[1] if cdata and form.has_cdata else text, types))


class _Reader:
    """A cursor over the text of a call. It raises ValueError where the text does not fit.

    It writes each value as JSON while it reads, so a call can be streamed before it has ended.
    """

    _STRING = re.compile(r"""  "(?:[^"\\]|\\.)*"  |  '(?:[^'\\]|\\.)*'  """, re.VERBOSE | re.DOTALL)
    _OPEN_STRING = re.compile(r"""(["'])(?:[^\\]|\\.)*""", re.DOTALL)
    _NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")

    # The groups are the quote, the text, and the closing quote unless the string is unfinished.
    _BARE_STRING = re.compile(rf"""(["'])((?:(?!\1[{AFTER_STRING}])[^\\]|\\.)*)(\1)?""", re.DOTALL)

    def __init__(self, text: str, bare_quotes: bool = False) -> None:
        self._text, self._at, self._bare_quotes = text, 0, bare_quotes
        self.written: list[str] = []

    @property
    def settled(self) -> str:
        """What is written, without a last number, which could yet go on."""
        return re.sub(r"(?<=[ \[])-?\d[-+.\de]*\Z", "", "".join(self.written))

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def sees(self, literal: str, exact: bool = False) -> bool:
        return bool(literal_pattern(literal, exact).match(self._text, self._at))

    def expect(self, literal: str, exact: bool = False) -> list[str]:
        """Consume a format's fixed text, and return any call ids in it."""
        return list(filter(None, self._take(literal_pattern(literal, exact)).groups()))

    def choose(self, words: Mapping[str, Any]) -> str:
        return self._take(re.compile(rf"\s*({any_of(words)})"))[1]

    def key(self, before: str, known: Iterable[str], *endings: str) -> str | None:
        """Read an argument's name, if one is next: a ``known`` one, or any without brackets."""
        ending = "|".join(literal_pattern(each, exact=True).pattern for each in endings)
        name = rf"\s*({any_of(known)}|[^\n<>(){{}}\ud800-\udfff]+?)(?={ending})"
        pattern = re.compile(literal_pattern(before).pattern + name)
        return self._take(pattern)[1] if pattern.match(self._text, self._at) else None

    def until(self, literal: str) -> str:
        """Read a raw string, and consume the fixed text that ends it."""
        end = literal_pattern(literal, exact=True).search(self._text, self._at)
        if not end:
            raise ValueError(literal)
        text, self._at = self._text[self._at : end.start()], end.end()
        return text

    def raw_string(self, end: str) -> None:
        """As ``until``, and write the string. If it has not ended, write its start."""
        try:
            self.written.append(_as_json(self.until(end)))
        except ValueError:
            self.written.append(_as_json(self.rest[: -len(end)])[:-1])
            raise

    def value(self, quote: str | None = None) -> None:
        """Read a value in JSON's, Python's or Gemma's notation. ``quote`` is Gemma's delimiter."""
        self._take(re.compile(r"\s*"))
        if quote and self.sees(quote, exact=True):
            self.expect(quote, exact=True)
            self.raw_string(quote)
        elif self.sees("["):
            self._items("[", "]", lambda: self.value(quote))
        elif self.sees("{"):
            self._items("{", "}", lambda: self._member(quote))
        elif self._bare_quotes and self._BARE_STRING.match(self._text, self._at):
            self._bare_string()
        elif self._STRING.match(self._text, self._at):
            self.written.append(_as_json(_unquoted(self._take(self._STRING)[0])))
        elif opened := self._OPEN_STRING.match(self._text, self._at):
            start = opened[0].rstrip(_UNSETTLED)  # The string has not ended.
            self.written.append(_as_json(_unquoted(start + opened[1]))[:-1])
            raise ValueError(start)
        elif self._NUMBER.match(self._text, self._at):
            self.written.append(_as_json(json.loads(self._take(self._NUMBER)[0])))
        else:
            self.written.append(_as_json(_KEYWORDS[self.choose(_KEYWORDS)]))

    def _bare_string(self) -> None:
        quote, text, closing = self._take(self._BARE_STRING).groups()
        if not closing:
            self.written.append(_as_json(_unescaped(text.rstrip(_UNSETTLED + quote)))[:-1])
            raise ValueError(text)
        self.written.append(_as_json(_unescaped(text)))

    def _items(self, opening: str, closing: str, item: Callable[[], None]) -> None:
        self.expect(opening)
        self.written.append(opening)
        n_written = len(self.written)
        while not self.sees(closing):
            if len(self.written) > n_written:
                self.expect(",")
                self.written.append(", ")
            item()
        self.expect(closing)
        self.written.append(closing)

    def _member(self, quote: str | None) -> None:
        if self.sees('"') or self.sees("'"):
            self._take(re.compile(r"\s*"))
            self.written.append(_as_json(_unquoted(self._take(self._STRING)[0])))
        elif quote and self.sees(quote):
            self.value(quote)
        else:
            self.written.append(_as_json(self._take(re.compile(r"\s*([^:]+)(?=:)"))[1]))
        self.expect(":")
        self.written.append(": ")
        self.value(quote)

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        found = pattern.match(self._text, self._at)
        if not found:
            raise ValueError(pattern.pattern)
        self._at = found.end()
        return found


def _properties(schema: Any, root: Json, depth: int = 0) -> Json:
    """Collect an object schema's properties, following $ref, anyOf, oneOf and allOf."""
    if not isinstance(schema, dict) or depth > 8:
        return {}
    parts = [_resolve_ref(schema, root)]
    for keyword in ("anyOf", "oneOf", "allOf"):
        parts += schema[keyword] if isinstance(schema.get(keyword), list) else []
    found: Json = {}
    for part in parts:
        for key, each in _properties(part, root, depth + 1).items():
            found[key] = {"anyOf": [found[key], each]} if key in found else each
    own = schema.get("properties")
    return found | own if isinstance(own, dict) else found


def _resolve_ref(schema: Json, root: Json) -> Any:
    """Return what the schema's ``$ref`` points to, or None."""
    reference = schema.get("$ref")
    if not isinstance(reference, str):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        found = found.get(step) if isinstance(found, dict) else None
    return found


def _typed_json(text: str, types: set[str]) -> str:
    """Write unquoted text as a value of one of the ``types``, or else as a string."""
    with suppress(ValueError):
        reader = _Reader(text)
        reader.value()
        written = "".join(reader.written)
        if not reader.rest.strip() and _TYPES[type(json.loads(written))] in types - {"string"}:
            return written
    return _as_json(text)


def _as_json(value: object) -> str:
    """A number such as 1e999 raises ValueError."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _unquoted(literal: str) -> str:
    if literal[0] == '"':
        return str(json.loads(literal, strict=False))
    try:
        return str(ast.literal_eval(literal))
    except SyntaxError:
        raise ValueError(literal) from None


def _unescaped(text: str) -> str:
    """Replace the escapes of JSON and Python. Any other backslash stands for itself."""

    def replacement(found: re.Match[str]) -> str:
        escapes = found[0].replace("\\x", "\\u00").replace("\\'", "'")
        return str(json.loads(f'"{escapes}"'))

    return re.sub(r"""(\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\["'\\/bfnrt]""", replacement, text)
