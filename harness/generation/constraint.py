"""Output that follows a JSON schema, a regular expression or a grammar, through llguidance."""

from __future__ import annotations

import copy
import json
import weakref
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from harness.errors import UsageError
from harness.generation.settings import GenerationSettings
from harness.samplers import Sampler
from harness.sampling.probabilities import Logits
from harness.text.tokenizer import Tokenizer

SPECIAL = b"\xff"  # llguidance's prefix for a token that is not text


class Constraint(Sampler):
    """Rules out the tokens that would break the pattern, and stop tokens until it is matched."""

    def __init__(self, settings: GenerationSettings, tokenizer: Tokenizer, vocab_size: int) -> None:
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = _Vocabulary(tokenizer, vocab_size).for_llguidance()
        self._tokenizer = tokenizer
        self._stop_ids = [token for token in tokenizer.stop_ids if token < vocab_size]
        name, grammar = _grammar(settings)
        limits = LLParserLimits(verbose_errors=False)
        self._matcher = LLMatcher(_vocabularies[tokenizer], grammar, log_level=0, limits=limits)
        self._require_sound(f"The {name} cannot be used")

    @property
    def complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def copy(self) -> Constraint:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def forced(self) -> list[int]:
        """Tokens for the text that must come next."""
        return self._matcher.compute_ff_tokens()

    def __call__(self, logits: Logits, tokens: Sequence[int]) -> Logits:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._require_sound("The constraint cannot be followed with this model's tokens")
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little")
        allowed[self._stop_ids] = self._matcher.is_accepting()
        return np.where(allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        if token not in self._stop_ids:
            self._matcher.consume_token(token)
            self._require_sound("The constraint cannot be followed")
        elif not self._matcher.is_accepting():
            raise UsageError("A sampler chose a stop token that the constraint had ruled out.")

    def _require_sound(self, problem: str) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().replace("<non-verbose/>", "").strip()
            raise UsageError(f"{problem}: {cause:.500}")


def _grammar(settings: GenerationSettings) -> tuple[str, str]:
    """What the user gave, by name and in llguidance's form."""
    name = "regex" if settings["regex"] else "grammar" if settings["grammar"] else "schema"
    try:
        if settings["regex"]:
            return name, LLMatcher.grammar_from_regex(settings["regex"])
        if settings["grammar"]:
            return name, LLMatcher.grammar_from_lark(gbnf_to_lark(settings["grammar"]))
        schema = settings["schema"]
        # With free whitespace, even a bounded schema could go on for ever.
        return name, LLMatcher.grammar_from_json_schema(
            schema if isinstance(schema, str) else json.dumps(dict(schema or {})),
            overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
    except Exception as error:  # the GBNF reader raises plain Exceptions
        raise UsageError(f"The {name} cannot be read: {error!s:.500}") from None


class _Vocabulary:
    """A Tokenizer as TokenizerWrapper wants it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = weakref.proxy(tokenizer)  # or _vocabularies would keep it for ever
        special = tokenizer.stop_ids | set(tokenizer.markers.values())
        texts = [b"" if at in special else tokenizer.token_bytes(at) for at in range(vocab_size)]
        self._byte_ids = {text[0]: token for token, text in enumerate(texts) if len(text) == 1}
        # A model has any number of stop tokens, so llguidance is given an extra one of its own.
        self.tokens = [text or SPECIAL + b"<[%d]>" % at for at, text in enumerate([*texts, b""])]
        self.eos_token_id, self.bos_token_id = vocab_size, None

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
