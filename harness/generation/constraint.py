"""Output that follows a JSON schema, a regular expression or a grammar, through llguidance."""

from __future__ import annotations

import copy
import json
import re
import weakref
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from harness.errors import UsageError
from harness.generation.patterns.closed_objects import with_objects_closed
from harness.generation.patterns.gbnf import read_gbnf
from harness.generation.patterns.lark import as_lark
from harness.generation.patterns.limits import MAX_FORCED_BYTES, PatternError, require_simple_regex
from harness.generation.patterns.schemas import Document, schema_text
from harness.generation.patterns.whole_tokens import (
    NO_FORCING,
    STAND_INS,
    Readings,
    TokenKinds,
    token_items,
)
from harness.generation.settings import CONSTRAINTS, GenerationSettings
from harness.samplers import Sampler
from harness.sampling.probabilities import Logits
from harness.text.tokenizer import Tokenizer

SPECIAL = b"\xff"  # llguidance's prefix for a token that is not text
# Parsing by the character takes many more items than llguidance expects.
LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=10_000, step_max_items=2_000_000)


class Constraint(Sampler):
    """Rules out the tokens that would break the pattern, and stop tokens until it is matched."""

    def __init__(self, settings: GenerationSettings, tokenizer: Tokenizer, vocab_size: int) -> None:
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = _Vocabulary(tokenizer, vocab_size).for_llguidance()
        self._tokenizer = tokenizer
        self._stop_ids = [token for token in tokenizer.stop_ids if token < vocab_size]
        self._start = partial(_matcher, settings, tokenizer, vocab_size)
        self._matcher = self._start(by_character=False)
        # Kept while a grammar can still start again, to be parsed by the character.
        self._consumed: list[int] | None = [] if settings["grammar"] else None
        self._require_sound(f"The {_name(settings)} cannot be used")

    @property
    def complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def copy(self) -> Constraint:
        other = copy.copy(self)
        other._matcher, other._consumed = self._matcher.deep_copy(), copy.copy(self._consumed)
        return other

    def forced(self) -> list[int]:
        """Tokens for the text that must come next."""
        return self._matcher.compute_ff_tokens()

    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        if len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise UsageError(
                f"The constraint leaves no choice for over {MAX_FORCED_BYTES:,} bytes. "
                "Shorten its fixed text and its repetitions."
            )
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.get_error():
            self._require_sound("The constraint cannot be followed with this model's tokens")
            return self(logits, tokens)
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little")
        allowed[self._stop_ids] = self._matcher.is_accepting()
        return np.where(allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        if token not in self._stop_ids:
            if self._consumed is not None:
                self._consumed.append(token)
            self._matcher.consume_token(token)
            self._require_sound("The constraint cannot be followed")
        elif not self._matcher.is_accepting():
            raise UsageError("A sampler chose a stop token that the constraint had ruled out.")

    def _require_sound(self, problem: str) -> None:
        if self._consumed is not None and "lexer" in self._matcher.get_error():
            consumed, self._consumed = self._consumed, None
            self._matcher = self._start(by_character=True)
            for token in consumed:
                self._matcher.consume_token(token)
        if error := self._matcher.get_error():
            raise UsageError(f"{problem}: {_cause(error)}")


def _name(settings: GenerationSettings) -> str:
    return next(name for name in CONSTRAINTS if settings.get(name) is not None)


def _cause(error: str) -> str:
    cause = error.replace("<non-verbose/>", "").strip()
    if re.search("fuel|too (many|complex|big|large)|max is|limit exceeded", cause, re.IGNORECASE):
        return f"it is too complex for llguidance ({cause:.200}). Simplify it."
    return cause[:500]


def _matcher(
    settings: GenerationSettings, tokenizer: Tokenizer, vocab_size: int, by_character: bool
) -> LLMatcher | Readings:
    kinds = None
    try:
        if gbnf := settings["grammar"]:
            rules = read_gbnf(gbnf)
            kinds = TokenKinds(rules, tokenizer, vocab_size) if token_items(rules) else None
            lark = as_lark(rules, by_character)
            grammar = LLMatcher.grammar_from_lark(NO_FORCING + lark if kinds else lark)
        elif regex := settings["regex"]:
            require_simple_regex(regex)
            grammar = LLMatcher.grammar_from_regex(regex)
        else:
            grammar = _from_schema(schema_text(settings["schema"]))
    except (PatternError, ValueError) as error:
        raise UsageError(f"The {_name(settings)} cannot be used: {_cause(str(error))}") from None
    matcher = LLMatcher(_vocabularies[tokenizer], grammar, log_level=0, limits=LIMITS)
    return Readings(matcher, kinds) if kinds else matcher


@lru_cache(8)  # the rows of a batch share one
def _from_schema(text: str) -> str:
    document = Document(text)
    # With free whitespace, even a bounded schema could go on for ever.
    spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    closed = json.dumps(with_objects_closed(document))
    grammar = LLMatcher.grammar_from_json_schema(closed, overrides=spacing)
    # Branches that differ only once they are closed would give JSON that matches two of them.
    if '"oneOf":' in closed:
        as_given = LLMatcher.grammar_from_json_schema(document.root, overrides=spacing)
        if "oneOf" in LLMatcher.validate_grammar(as_given, limits=LIMITS):
            return as_given  # to be refused
    return grammar


class _Vocabulary:
    """A Tokenizer as TokenizerWrapper wants it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = weakref.proxy(tokenizer)  # or _vocabularies would keep it for ever
        special = tokenizer.stop_ids | set(tokenizer.markers.values())
        texts = [b"" if at in special else tokenizer.token_bytes(at) for at in range(vocab_size)]
        self._byte_ids = {text[0]: token for token, text in enumerate(texts) if len(text) == 1}
        # A model has any number of stop tokens, so llguidance is given an extra one of its own.
        texts += [b""] * (STAND_INS + 1)
        self.tokens = [text or SPECIAL + b"<[%d]>" % at for at, text in enumerate(texts)]
        self.eos_token_id, self.bos_token_id = len(texts) - 1, None

    def for_llguidance(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(self))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly these forced bytes, with no space put before them."""
        try:
            ids: list[int] = self._tokenizer.encode_parts([data.decode()], continues=True)
        except (UsageError, UnicodeDecodeError):
            ids = []
        if b"".join(self.tokens[token] for token in ids) == data:
            return ids
        return [self._byte_ids[byte] for byte in takewhile(self._byte_ids.__contains__, data)]


_vocabularies: weakref.WeakKeyDictionary[Tokenizer, LLTokenizer] = weakref.WeakKeyDictionary()
