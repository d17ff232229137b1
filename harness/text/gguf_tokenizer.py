"""The tokenizer in a GGUF file's settings: SentencePiece's scored pieces, or byte-level BPE."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import TokenizerError
from harness.text import pipelines
from harness.text.llama2c import FIXED_KINDS
from harness.text.merging import MergingTokenizer
from harness.text.saving import PIPELINE, PLAIN_CONFIG, as_json
from harness.text.settings import CONFIG, TokenizerSettings
from harness.text.tokenizer import END_OF_TURN, MARKER, PASS_ONE, Tokenizer
from harness.text.vocabulary import BYTE_PIECES, LONGEST_PIECE, Kind, Vocabulary

PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
UNUSED = 5  # the token type of an embedding's spare rows
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# llama.cpp stops at these whatever the file says.
_END_PIECES = (
    END_OF_TURN,
    "<|endoftext|>",
    "<|end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
)
_SPELT_KINDS = dict(zip(("<unk>", "<s>", "</s>", *BYTE_PIECES), FIXED_KINDS, strict=True))


def from_settings(path: Path, settings: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer that a file's settings describe. ``path`` is for messages."""
    fields = {key.removeprefix(PREFIX): value for key, value in settings.items()}
    try:
        match fields.get("model"):
            case "llama":
                return _ScoredTokenizer(_Tokens.read(fields), fields)
            case "gpt2":
                return _byte_level(path, _Tokens.read(fields), fields)
            case None | "no_vocab" | "none":
                fault = "holds no tokenizer"
            case other:
                fault = f"has a tokenizer of the kind {other!s:.40}, which cannot be read"
    except _Unknown as error:
        fault = str(error)
    except (LookupError, TypeError, ValueError) as error:
        fault = f"has a tokenizer with a missing or malformed field ({error!s:.100})"
    raise TokenizerError(f"{path} {fault}. {PASS_ONE}")


class _Unknown(Exception):
    """A sound tokenizer that works in a way that we do not know."""


@dataclass(frozen=True)
class _Tokens:
    """What both kinds of tokenizer state."""

    pieces: list[str]
    kinds: list[Kind]
    bos_id: int | None
    end_ids: list[int]  # EOS first
    chat_template: str | None

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> _Tokens:
        pieces = _listed(fields, "tokens", str)
        if max(map(len, pieces)) > LONGEST_PIECE:
            raise ValueError(f"a token is over {LONGEST_PIECE:,} characters long")
        if "token_type" in fields:
            types = _listed(fields, "token_type", int)
        else:  # the format makes the types optional
            types = [_SPELT_KINDS.get(piece, Kind.NORMAL).value for piece in pieces]
        if len(types) != len(pieces) or not isinstance(fields.get(TEMPLATE, ""), str):
            raise ValueError("the token types or the chat template")
        known = {kind.value: kind for kind in Kind} | {0: Kind.NORMAL, UNUSED: Kind.UNKNOWN}
        kinds = [known[number] for number in types]
        # Spare rows at the end are no part of the tokenizer.
        size = len(types) - next((n for n, t in enumerate(reversed(types)) if t != UNUSED), 0)
        stated = {
            key: token
            for key in ("bos_token_id", *END_KEYS)
            if type(token := fields.get(key)) is int and 0 <= token < size
        }
        ends = [stated[key] for key in END_KEYS if key in stated]
        ends += [pieces.index(piece) for piece in _END_PIECES if piece in pieces[:size]]
        bos, template = stated.get("bos_token_id"), fields.get(TEMPLATE) or None
        return cls(pieces[:size], kinds[:size], bos, list(dict.fromkeys(ends)), template)

    def config(self, adds_bos: bool) -> dict[str, Any]:
        """The contents of tokenizer_config.json."""
        ends = {"bos_token": self.bos_id, "eos_token": next(iter(self.end_ids), None)}
        return {
            **PLAIN_CONFIG,
            "add_bos_token": adds_bos,
            "chat_template": self.chat_template,
            **{role: self.pieces[token] for role, token in ends.items() if token is not None},
        }


def _listed(fields: Mapping[str, Any], key: str, *kinds: type) -> list[Any]:
    values = fields[key]
    if not isinstance(values, list) or not values or not set(map(type, values)) <= set(kinds):
        raise TypeError(f"{key} should be an array of {kinds[0].__name__}")
    return values


class _ScoredTokenizer(MergingTokenizer):
    def __init__(self, tokens: _Tokens, fields: Mapping[str, Any]) -> None:
        # The format makes them optional, but without them the ids would not be the model's.
        scores = list(map(float, _listed(fields, "scores", float, int)[: len(tokens.pieces)]))
        if len(scores) != len(tokens.pieces) or any(map(math.isnan, scores)):
            raise ValueError("the scores")
        if not set(BYTE_PIECES) == {
            piece
            for piece, kind in zip(tokens.pieces, tokens.kinds, strict=True)
            if kind is Kind.BYTE
        }:
            raise _Unknown("has a SentencePiece vocabulary without the 256 bytes")
        bos = 1 if tokens.bos_id is None else tokens.bos_id
        eos = tokens.end_ids[0] if "eos_token_id" in fields and tokens.end_ids else 2
        kinds = list(map(_kind_in_a_prompt, tokens.pieces, tokens.kinds))
        super().__init__(Vocabulary(tokens.pieces, scores, kinds, bos, eos))
        self._tokens = _Tokens(tokens.pieces, kinds, bos, [eos], tokens.chat_template)
        self.adds_bos = bool(fields.get("add_bos_token", True))
        self.adds_space = bool(fields.get("add_space_prefix", True))
        self.stop_ids |= set(tokens.end_ids)
        self.chat_template = tokens.chat_template

    @cached_property
    def files(self) -> Mapping[str, bytes]:
        plain = MergingTokenizer(self.vocabulary)
        rules = (self.adds_bos, self.adds_space, self.stop_ids, self.chat_template)
        if rules == (True, True, plain.stop_ids, None):
            with suppress(TokenizerError):  # unless llama2.c's layout cannot hold the pieces
                return plain.files
        pipeline = pipelines.scored(self.vocabulary, self.adds_bos, self.adds_space)
        config = self._tokens.config(self.adds_bos)
        return {PIPELINE: json.dumps(pipeline).encode(), CONFIG: as_json(config)}

    def has_prefix_space(self, token: int) -> bool:
        return self.adds_space and super().has_prefix_space(token)

    def _encode_plain(self, text: str, after: int | None) -> list[int]:
        # Text that follows a token gets no space.
        return super()._encode_plain(text, after if self.adds_space else self.bos_id)


def _kind_in_a_prompt(piece: str, kind: Kind) -> Kind:
    """Pieces shaped <|name|> are matched whole, whatever the converter took them for."""
    if piece.startswith("<|") and MARKER.fullmatch(piece):
        return Kind.USER_DEFINED
    return kind if piece else Kind.UNKNOWN


def _byte_level(path: Path, tokens: _Tokens, fields: Mapping[str, Any]) -> Tokenizer:
    from harness.text.tokenizer_json import JsonTokenizer

    name = fields.get("pre", "not named")
    if not isinstance(name, str) or name not in pipelines.SPLITTERS:
        raise _Unknown(
            f"has the pre-tokenizer {name!s:.40}, and only {', '.join(pipelines.SPLITTERS)} "
            "are known"
        )
    splitter = pipelines.SPLITTERS[name]
    adds_bos = bool(fields.get("add_bos_token", splitter.adds_bos)) and tokens.bos_id is not None
    merges = [merge.split(" ") for merge in _listed(fields, "merges", str)]
    bos = tokens.bos_id if adds_bos else None
    pipeline = pipelines.byte_level(tokens.pieces, tokens.kinds, merges, splitter, bos)
    settings = TokenizerSettings(
        names={"bos": [] if tokens.bos_id is None else [tokens.bos_id], "eos": [*tokens.end_ids]},
        add_bos=adds_bos,
        chat_template=tokens.chat_template,
        companions={CONFIG: as_json(tokens.config(adds_bos))},
    )
    return JsonTokenizer(path, settings, pipeline)
