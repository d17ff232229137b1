"""Writes the Lark grammar of a tool's arguments, in the notation of the model's tool calls.

llguidance has a greedy lexer that never backtracks. So fixed text is written one character at a
time, and a tag that ends free text is part of a ``lazy`` lexeme, which ends at its first match.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from harness.chat.tool_calls import (
    AFTER_STRING,
    ID,
    ID_PATTERN,
    OPT_END,
    OPT_START,
    ArgumentFormat,
    allowed_types,
)
from harness.constraints.json_schema import Schema, dict_at, enum_values, list_at
from harness.constraints.limits import PatternError, require_within
from harness.tokenizer.control_tokens import atoms

ANY = r"/(?s:.*)/"
SPACE = r"/[ \n\t]{0,8}/"
_PLACEHOLDERS = {ID: f"/{ID_PATTERN}/", OPT_START: "(", OPT_END: ")?"}
_ANY_KEY = r"""/[^\s"'\\<>(){}\[\]:=,][^\x00-\x1f"'\\<>(){}\[\]:=,]{0,63}/"""
_COMMA = '"," " "?'
_PYTHON_STRING = r"""/'([^'\\\n]|\\['"\\nrt])*'/"""

MAX_GRAMMAR_LENGTH = 5_000_000  # characters of Lark. Each takes about 15 bytes to compile.
MAX_UNORDERED_KEYS = 64  # llguidance tracks 64 bits. A larger object takes its keys in order.
MAX_BRANCHES = 1000  # of one value. Further choices are left to llguidance's JSON grammar.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
_DOCUMENTATION = {"title", "description", "default", "examples", "deprecated"}
_ANNOTATIONS = {*_DOCUMENTATION, "$defs", "$schema", "discriminator"}
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYS = {"type", "items", "minItems", "maxItems"}
_COMBINING_KEYS = {"allOf", "anyOf", "oneOf", "not", "if", "$ref"}


class ArgumentsGrammar:
    """Translates one tool's schema. Each method returns a Lark expression.

    Keys may come in any order. Our reply parser accepts JSON values in every notation, so any part
    of a schema that is not translated here is left to llguidance's own JSON grammar.
    """

    def __init__(self, lark: LarkWriter, format_: ArgumentFormat | None, root: Schema) -> None:
        """``root`` is a closed schema, whose references all point into its ``$defs``.

        ``format_`` is None if the model writes its arguments as one JSON object.
        """
        self._lark, self._format, self._root = lark, format_, root
        self._notation = format_.notation if format_ else "json"
        self._rule_names: dict[str, str] = {}

    def expression(self) -> str:
        branches, format_ = self._branches(self._root), self._format
        if format_ is None:
            return self._lark.rule(" | ".join(map(self._branch_value, branches)))
        if any(branch.keys() - _ANNOTATIONS - _OBJECT_KEYS for branch in branches):
            raise PatternError("this model's calls can only follow a plain object with properties")
        first = self._lark.literal(format_.first_key)
        separator = self._lark.literal(format_.next_key)
        choices = [self._members(branch, first, separator, self._argument) for branch in branches]
        return self._lark.rule(" | ".join(map(self._lark.rule, choices)))

    def _argument(self, key: str | None, schema: Any) -> str:
        """Matches one key and its value, in a format that writes arguments one by one."""
        format_ = self._format
        assert format_
        before = self._lark.literal(format_.before_other, exact=True)
        after = self._lark.literal(format_.after_other, exact=True)
        if not format_.after_other:
            return f"{_key(key)} {before} {self._value(schema)}"
        branches = []
        for branch in self._branches(schema):
            types = allowed_types(branch, self._root)
            if "string" in types:
                opening = self._lark.literal(format_.before_string, exact=True)
                branches.append(f"{opening} {self._raw_string(branch)}")
            if others := sorted(types - {"string"}):
                narrowed = {**branch, "type": others} if "string" in types else branch
                branches.append(f"{before} {self._value(narrowed)} {after}")
        return f"{_key(key)} {self._lark.rule(' | '.join(branches))}"

    def _members(
        self, schema: Schema, first: str, separator: str, member: Callable[[str | None, Any], str]
    ) -> str:
        """Matches each property at most once, and each required one exactly once.

        ``first`` comes before the first member, and ``separator`` before each of the others.
        """
        properties = {
            key: it for key, it in dict_at(schema, "properties").items() if it is not False
        }
        if not properties:
            other = schema.get("additionalProperties", True)
            if other is False:
                return ""
            one = self._lark.rule(member(None, other))
            return f"({first} {one} ({separator} {one})*)?"
        members = [self._lark.rule(member(key, it)) for key, it in properties.items()]
        needed = [key in list_at(schema, "required") for key in properties]
        if len(members) > MAX_UNORDERED_KEYS:
            return self._in_order(members, needed, first, separator)
        # The parameter of this rule has a bit for each key that has been written.
        name, required = f"r{len(self._lark.rules)}", any(needed)
        conditions = [f"bit_set({at})" for at, is_required in enumerate(needed) if is_required]
        ending = '""' + (f" %if {_conjunction(conditions)}" if required else "")
        choices = [
            f"{separator} {it} {name}::set_bit({at}) %if bit_clear({at})"
            for at, it in enumerate(members)
        ]
        self._lark.add(f"{name}::_ : " + "\n | ".join([ending, *choices]))
        starts = " | ".join(f"{it} {name}::{1 << at:#x}" for at, it in enumerate(members))
        return _group(f"{first} {self._lark.rule(starts)}", required)

    def _in_order(self, members: list[str], needed: list[bool], first: str, separator: str) -> str:
        """Like ``_members``, but the members must come in the schema's order."""
        rest = ""  # what may follow the current member
        starts: list[str] = []  # the ways to begin at the current member or a later one
        for member, is_required in reversed(list(zip(members, needed, strict=True))):
            starts = [f"{member} {rest}", *([] if is_required else starts)]
            rest = self._lark.rule(f"{_group(f'{separator} {member}', is_required)} {rest}")
        return _group(f"{first} {self._lark.rule(' | '.join(starts))}", any(needed))

    def _object(self, schema: Schema) -> str:
        def member(key: str | None, value: Any) -> str:
            name = _key(key)
            if self._notation != "gemma":
                name = quoted(quoted(key)) if key is not None else f'"\\"" {name} "\\""'
            if self._notation == "python":
                name = f"""({name} | "'" {_key(key)} "'")"""
            return f'{name} ":" " "? {self._value(value)}'

        return f'"{{" {self._members(schema, "", _COMMA, member)} "}}"'

    def _value(self, schema: Any) -> str:
        if not (isinstance(schema, dict) and schema.keys() & _COMBINING_KEYS):
            return self._lark.rule(" | ".join(map(self._branch_value, self._branches(schema))))
        # The schema may lead back to itself, so its rule is named before it is written.
        key = json.dumps(schema)
        if key not in self._rule_names:
            name = self._rule_names[key] = self._lark.rule("")
            written = " | ".join(map(self._branch_value, self._branches(schema)))
            self._lark.rules[int(name[1:])] = f"{name}: {written}"
        return self._rule_names[key]

    def _branch_value(self, schema: Schema) -> str:
        types, keys = allowed_types(schema, self._root), schema.keys() - _ANNOTATIONS
        format_, is_json = self._format, self._notation == "json"
        if types == {"object"} and (_is_closed_object(schema) if is_json else keys <= _OBJECT_KEYS):
            return self._object(schema)
        if types == {"array"} and keys <= _ARRAY_KEYS:
            return self._array(schema)
        choices = [self._json(schema)]
        values = enum_values(schema)
        is_plain = values is not None or keys <= {"type"}
        for value, kind in ((True, "boolean"), (False, "boolean"), (None, "null")):
            # Even templates that write JSON print a lone True, False or None as Python does.
            if format_ and is_plain and kind in types and (values is None or value in values):
                choices.append(quoted(repr(value)))
        if "string" in types and format_ and self._notation == "gemma":
            choices.append(
                f"{self._lark.literal(format_.after_string, exact=True)} {self._raw_string(schema)}"
            )
        if "string" in types and is_plain and self._notation == "python":
            literals = [quoted(repr(it)) for it in values or () if isinstance(it, str)]
            if literals or not (format_ and format_.has_bare_quotes):
                choices += literals or [_PYTHON_STRING]
            elif types == {"string"}:
                choices = [_bare_string("'"), _bare_string('"')]
            else:  # The JSON grammar has the strings in double quotes.
                choices.append(_bare_string("'"))
        if not keys and not is_json:
            anything = {"$ref": "#/$defs/anything"}  # An undefined $ref allows any value.
            choices.append(self._object({"additionalProperties": anything}))
            choices.append(self._array({"items": anything}))
        return " | ".join(choices)

    def _array(self, schema: Schema) -> str:
        min_items, max_items = schema.get("minItems", 0), schema.get("maxItems")
        if not (isinstance(min_items, int) and isinstance(max_items, int | None)):
            raise PatternError("minItems and maxItems must be integers")
        item = self._value(schema.get("items", True))
        if max_items == 0:
            return '"[" "]"'
        count = f"{{{max(0, min_items - 1)},{'' if max_items is None else max_items - 1}}}"
        others = "" if max_items == 1 else f"({_COMMA} {item}){count}"
        return f'"[" {_group(f"{item} {others}", bool(min_items))} "]"'

    def _raw_string(self, schema: Schema) -> str:
        """Matches a string that has no quotes or escapes, and then the text that ends it."""
        assert self._format
        if unknown := schema.keys() & _COMBINING_KEYS:
            raise PatternError(f"in this model's calls, a string cannot have {min(unknown)}")
        ending = self._format.after_string
        values = enum_values(schema)
        if values is not None:
            choices = " | ".join(quoted(it) for it in values if isinstance(it, str))
            return f"({choices}) {self._lark.literal(ending, exact=True)}"
        text = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        if isinstance(schema.get("pattern"), str):
            text += f" & {_search_regex(schema['pattern'])}"
        if any(atom in self._lark.control_ids for atom in atoms(ending)):
            return f"{self._lark.terminal(text)} {self._lark.literal(ending, exact=True)}"
        tag = ending.lstrip()
        text = self._lark.terminal(f"{text} & ~({ANY} {quoted(tag)} {ANY})")
        space = quoted(ending.removesuffix(tag))
        # If this space were left out, the reply parser might strip one that the schema needs.
        if not schema.keys() & {"minLength", "pattern"}:
            space += "?"
        return self._lark.rule(f"{text} {space} {quoted(tag)}", lazy=True)

    def _json(self, schema: Schema) -> str:
        """Leave the schema to llguidance, with only the definitions that it can reach."""
        definitions, used = dict_at(self._root, "$defs"), {}
        unvisited = [{**schema, "$defs": {}}]
        while unvisited:
            for name in re.findall(r'"#/\$defs/([0-9]+)', json.dumps(unvisited.pop())):
                if name in definitions and name not in used:
                    used[name] = definitions[name]
                    unvisited.append(used[name])
        whole = {**schema, "$defs": used, "x-guidance": _JSON_OPTIONS}
        return self._lark.rule(f"%json {json.dumps(whole)}")

    def _branches(self, schema: Any) -> list[Schema]:
        """Flatten the schema into alternatives, none of which is only a $ref or a choice."""
        found, unvisited = [], [schema]
        for each in unvisited:  # The loop appends to this list.
            each = each if isinstance(each, dict) else {}
            keywords, parts = each.keys() - _ANNOTATIONS - {"type"}, []
            if keywords == {"$ref"}:
                parts = [dict_at(self._root, "$defs").get(each["$ref"].rpartition("/")[2])]
            elif keywords in ({"anyOf"}, {"oneOf"}) or (
                keywords == {"allOf"} and len(list_at(each, "allOf")) == 1
            ):
                parts = list_at(each, keywords.pop())
            if parts and len(unvisited) < MAX_BRANCHES:
                kind = {"type": each["type"]} if "type" in each else {}
                unvisited += (
                    kind | (part if isinstance(part, dict) else {})
                    for part in parts
                    if part is not False
                )
            else:
                found.append(each)
        return found


class LarkWriter:
    """Collects the rules of one grammar. ``rule`` and ``terminal`` add one and return its name."""

    def __init__(self, control_ids: Mapping[str, int]) -> None:
        """``control_ids`` maps the marked text of each control token to its id."""
        self.control_ids = control_ids
        self.rules: list[str] = []
        self.length = 0  # characters in the rules so far

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self.rules])

    def terminal(self, expression: str) -> str:
        name = f"T{len(self.rules)}"
        self.add(f"{name}: {expression}")
        return name

    def rule(self, expression: str, lazy: bool = False) -> str:
        name = f"r{len(self.rules)}"
        attribute = "[lazy]" if lazy else ""
        self.add(f"{name}{attribute}: {expression.strip() or quoted('')}")
        return name

    def add(self, definition: str) -> None:
        self.rules.append(definition)
        self.length += len(definition)
        require_within(MAX_GRAMMAR_LENGTH, self.length, "or more characters as a grammar")

    def literal(self, literal: str, exact: bool = False) -> str:
        """Matches a format's fixed text. Unless it is ``exact``, its white space may vary."""
        parts, found = [], atoms(literal)
        for index, atom in enumerate(found):
            if atom.isspace():
                parts.append(quoted(atom) if exact else SPACE)
            elif atom in self.control_ids:
                parts.append(f"<[{self.control_ids[atom]}]>")
                if not exact and index + 1 < len(found) and not found[index + 1].isspace():
                    parts.append('" "?')
            else:
                parts.append(_PLACEHOLDERS.get(atom) or " ".join(map(quoted, atom)))
        return " ".join(parts)


def as_lexeme(literal: str) -> str:
    """Matches fixed text that has no control token, as part of a single lexeme."""
    return " ".join(
        SPACE if atom.isspace() else _PLACEHOLDERS.get(atom) or quoted(atom)
        for atom in atoms(literal)
    )


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _group(expression: str, required: bool) -> str:
    return f"({expression})" if required else f"({expression})?"


def _bare_string(quote: str) -> str:
    """Matches a string that may hold its own quote, except before a character that ends a value."""
    inner_quotes = rf"{quote}+([^{quote}\\{AFTER_STRING}]|\\.)"
    return rf"/(?s:{quote}([^{quote}\\]|\\.|{inner_quotes})*{quote}+)/"


def _is_closed_object(schema: Schema) -> bool:
    is_closed = schema.get("additionalProperties") is False
    return is_closed and schema.keys() - _ANNOTATIONS <= _OBJECT_KEYS


def _key(key: str | None) -> str:
    """Matches the key. None stands for any key, in an object that lists no properties."""
    return _ANY_KEY if key is None else quoted(key)


def _search_regex(pattern: str) -> str:
    """A Lark regex for a schema's pattern, which may match anywhere unless it is anchored."""
    inner = re.sub(r"\\.|/", lambda found: "\\/" if found[0] == "/" else found[0], pattern)
    parts = re.fullmatch(r"(?s)(\(\?\w+\))?(\^)?((?:\\.|[^\\])*?)(\$)?", inner)
    if not parts:
        raise PatternError(f"the pattern {pattern!r:.80} is not a regular expression")
    flags, start, body, end = parts.groups()
    return f"/{'' if start else '(?s:.*)'}(?:{flags or ''}{body}){'' if end else '(?s:.*)'}/"


def _conjunction(conditions: list[str]) -> str:
    first, *rest = conditions
    return f"and({first}, {_conjunction(rest)})" if rest else first
