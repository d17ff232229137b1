"""Writes the Lark grammar of a chat reply: free reasoning, and then an answer or tool calls."""

from __future__ import annotations

from collections.abc import Mapping

from harness.chat.parser import MAX_GAP, ReplySpec
from harness.constraints.json_schema import Schema
from harness.constraints.tool_arguments import (
    ANY,
    SPACE,
    ArgumentsGrammar,
    LarkWriter,
    as_lexeme,
    quoted,
)
from harness.tokenizer.control_tokens import atoms

ANSWER = "answer"  # the name of the subgrammar that holds the user's own pattern
_LEADING_SPACE = r"/[ \n]?/"  # SentencePiece models begin a reply with one.


class ReplyGrammar:
    """An instance writes one grammar. Its private methods return Lark expressions."""

    def __init__(self, spec: ReplySpec, lark: LarkWriter) -> None:
        self._spec, self._lark = spec, lark

    def reasoning_then_answer(self) -> str:
        """A grammar for reasoning that is followed by a match of the subgrammar named ANSWER."""
        spec = self._spec
        wrapper = f"({self._lark.literal(spec.wrapper[0], exact=True)})?" if spec.wrapper else ""
        return self._lark.grammar(f"{self._reasoning()} /\\n{{0,{MAX_GAP}}}/ {wrapper} @{ANSWER}")

    def tool_calls(self, schemas: Mapping[str, Schema], allow_text: bool) -> str:
        """A grammar for optional reasoning, and then calls. ``schemas`` are closed, by tool name.

        With ``allow_text`` the reply may be any text until a call opens.
        """
        spec, calls = self._spec, self._spec.calls
        assert calls
        # With no trigger, a call opens at the character that follows a tool's complete name.
        delimiter, middle = "", calls.middle
        if not calls.trigger:
            delimiter, middle = middle[:1], middle[1:]
        rests = {}  # the rule for the rest of a call, by the tool's name
        for name, schema in schemas.items():
            arguments = ArgumentsGrammar(self._lark, calls.arguments, schema).expression()
            rests[name + delimiter] = self._lark.rule(f"{self._lark.literal(middle)} {arguments}")
        call = self._lark.rule(" | ".join(f"{quoted(name)} {rest}" for name, rest in rests.items()))
        ending = self._lark.literal(calls.tail)
        parallel = spec.parallel and calls.parallel
        if parallel and calls.between:
            ending = f"({self._lark.literal(calls.between)} {call})* {ending}"
        repeats = parallel and not calls.between
        tag = calls.optional_trigger
        trigger = f"({self._lark.literal(tag, exact=True)})?" if tag else ""
        heads = [calls.head]
        if calls.trigger and calls.trigger_alias:
            heads.append(calls.trigger_alias + calls.head.removeprefix(calls.trigger))
        full_call = f"({' | '.join(map(self._lark.literal, heads))}) {call} {ending}"
        if not allow_text:
            answer = f"{trigger} {SPACE} {full_call}"
            if repeats:
                answer += f" ({SPACE} {full_call})* {SPACE}"
            return self._with_reasoning(answer, allow_text=False)
        if calls.trigger:
            rest = self._lark.literal(calls.head.removeprefix(calls.trigger))
            openings = " | ".join(self._text_until(it, calls.trigger) for it in calls.triggers)
            opened = f"({openings}) {SPACE} {rest} {call} {ending}"
            text = self._free_text(calls.trigger)
            answer = f"({opened})* {text}" if repeats else f"{opened} | {text}"
        else:
            head = as_lexeme(calls.head)
            opened = " | ".join(
                f"{self._lark.rule(f'{SPACE} {head} {quoted(name)}', lazy=True)} {rest}"
                for name, rest in rests.items()
            )
            further = f"({SPACE} {full_call})*" if repeats else ""
            answer = f"({opened}) {ending} {further} | {self._free_text(tag or '')}"
            if tag:
                answer += f" | {self._text_until(tag)} {SPACE} {full_call} {further}"
        return self._with_reasoning(answer, allow_text=True)

    def _with_reasoning(self, answer: str, allow_text: bool) -> str:
        spec, answer = self._spec, self._lark.rule(answer)
        if not spec.can_reason(constrained=not allow_text):
            return self._lark.grammar(answer)
        start = f"{self._reasoning(allow_text)} {answer}"
        return self._lark.grammar(start if spec.starts_in_reasoning else f"{start} | {answer}")

    def _reasoning(self, allow_text: bool = False) -> str:
        """Matches reasoning up to and including its closing tag. The reply cannot end sooner."""
        spec = self._spec
        assert spec.reasoning
        start, end, _ = spec.reasoning
        if spec.starts_in_reasoning:
            opening = ""
        elif allow_text and atoms(start)[0] not in self._lark.control_ids:
            opening = self._lark.rule(f"{SPACE} {quoted(start)}", lazy=True)
        else:
            opening = (
                f"{SPACE if allow_text else _LEADING_SPACE} {self._lark.literal(start, exact=True)}"
            )
        return f"{opening} {self._text_until(end)}"

    def _control_tokens(self, *excluded: str) -> str:
        """Matches any one control token but these, and the one that opens reasoning."""
        if self._spec.reasoning:
            excluded += (self._spec.reasoning.start,)
        ids = sorted(
            token for text, token in self._lark.control_ids.items() if text not in excluded
        )
        return f"<[{','.join(map(str, ids))}]>" if ids else quoted("")

    def _free_text(self, *excluded: str) -> str:
        return self._lark.rule(f"({ANY} {self._control_tokens(*excluded)})* {ANY}")

    def _text_until(self, tag: str, *excluded: str) -> str:
        """Matches text through ``tag``, with none of the ``excluded`` control tokens before it."""
        if tag in self._lark.control_ids:
            return f"{self._free_text(tag, *excluded)} <[{self._lark.control_ids[tag]}]>"
        through_tag = self._lark.rule(f"{ANY} {quoted(tag)}", lazy=True)
        return f"({ANY} {self._control_tokens(*excluded)})* {through_tag}"
