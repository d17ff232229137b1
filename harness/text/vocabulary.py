"""A SentencePiece-style vocabulary as plain data, whatever file it came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from harness.text.description import MARKER, Added
from harness.text.tokenizer import SPACE_MARK

BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
LONGEST_PIECE = 4096  # far above any real piece; finding its merges takes the square of this


class Kind(IntEnum):
    """What a token is for. The numbers are SentencePiece's, which GGUF shares."""

    NORMAL = 1  # text, and the only kind that merging can produce
    UNKNOWN = 2
    CONTROL = 3  # special, and decoded to nothing
    USER_DEFINED = 4  # matched whole, and decoded to its spelling
    BYTE = 6  # spells a character that has no piece


@dataclass(frozen=True)
class Vocabulary:
    """One piece, score and kind per token id."""

    pieces: Sequence[str]  # a space is spelt ▁, and a byte <0x0A>
    scores: Sequence[float]  # the highest-scoring merge comes first
    kinds: Sequence[Kind]
    bos_id: int = 1
    eos_id: int = 2

    def __len__(self) -> int:
        return len(self.pieces)

    def ids_of(self, kind: Kind) -> dict[str, int]:
        """The id of each piece of one kind."""
        return {self.pieces[token]: token for token, own in enumerate(self.kinds) if own is kind}

    def id_of(self, piece: str) -> int | None:
        return self.pieces.index(piece) if piece in self.pieces else None

    def added(self) -> dict[int, Added]:
        return {
            token: Added(self.pieces[token], special=kind is not Kind.USER_DEFINED)
            for token, kind in enumerate(self.kinds)
            if kind is not Kind.NORMAL and kind is not Kind.BYTE
            if kind is not Kind.UNKNOWN or self.pieces[token] == "<unk>"
        }


def kind_of_added(added: Added) -> Kind:
    """A piece shaped <|name|> is special in any case, and as user-defined it can be decoded."""
    return (
        Kind.CONTROL if added.special and not MARKER.fullmatch(added.piece) else Kind.USER_DEFINED
    )


def piece_bytes(piece: str, kind: Kind) -> bytes:
    """What a piece adds to decoded text."""
    if kind is Kind.NORMAL:
        return piece.replace(SPACE_MARK, " ").encode()
    if kind is Kind.BYTE:
        return bytes.fromhex(piece[3:5])
    return b"" if kind is Kind.CONTROL else piece.encode()
