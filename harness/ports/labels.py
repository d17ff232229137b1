"""Vocabularies whose pieces spell their own ids, so that tokens can be read off any stdout."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from harness.text.vocabulary import BYTE_PIECES, Kind, Vocabulary

BOS = 1
FIRST_PIECE = 259  # after unknown, BOS, EOS and the bytes
_LABEL = re.compile(r"\[t([0-9]{1,7})\]")


def spell(tokens: Iterable[int]) -> str:
    return "".join(f"[t{token}]" for token in tokens)


def find_tokens(stdout: str) -> list[int]:
    """The labelled tokens that a program printed, whatever banners and timings surround them."""
    return [int(token) for token in _LABEL.findall(stdout)]


def labelled_vocabulary(size: int, scored_pieces: Mapping[str, float]) -> Vocabulary:
    """The fixed tokens, then ``scored_pieces`` for prompts, then labels up to ``size``."""
    pieces = ["<unk>", "<s>", "</s>", *BYTE_PIECES, *scored_pieces]
    pieces += [spell([token]) for token in range(len(pieces), size)]
    kinds = [Kind.UNKNOWN, Kind.CONTROL, Kind.CONTROL, *[Kind.BYTE] * len(BYTE_PIECES)]
    kinds += [Kind.NORMAL] * (size - FIRST_PIECE)
    return Vocabulary(pieces, [scored_pieces.get(piece, 0.0) for piece in pieces], kinds)
