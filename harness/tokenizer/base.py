"""The Tokenizer interface, its vocabulary, and decoding one token at a time."""

from __future__ import annotations

import codecs
import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple, Self

from harness.errors import TokenizerError, UsageError
from harness.tokenizer.config import (
    CONTROL_PIECE,
    END_OF_TURN,
    GEMMA4_END_OF_TURN,
    SENTENCEPIECE_SPECIALS,
    AddedToken,
    TokenizerConfig,
    is_always_special,
)

BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))
MAX_PIECE_LENGTH = 4096  # far above any real piece; listing a piece's merges is quadratic

SPACE_MARK = "▁"  # how SentencePiece spells a space
MAX_FILE_BYTES = 256 << 20  # the largest published tokenizers are about an eighth of this
PASS_TOKENIZER = "Pass the model's own tokenizer with -z (tokenizer= in Python)."

# GPT-2's byte-level BPE writes a visible byte as itself, and each other as U+0100 or later.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
TO_LATIN_1 = dict(enumerate(sorted(set(range(256)) - _VISIBLE), start=0x100))
BYTE_TO_UNICODE = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(code) for code, byte in TO_LATIN_1.items()
}


class TokenType(IntEnum):
    """A token's type. The numbers are SentencePiece's, which GGUF shares."""

    NORMAL = 1  # text, and the only kind that merging can produce
    UNKNOWN = 2
    CONTROL = 3  # special, and decoded to nothing
    USER_DEFINED = 4  # matched before merging, and decoded to its own text
    BYTE = 6  # byte fallback, for a character that has no piece


@dataclass(frozen=True)
class Vocabulary:
    """A SentencePiece-style vocabulary, with one piece, score and type for each token id."""

    pieces: Sequence[str]  # a space is spelt ▁, and a byte <0x0A>
    scores: Sequence[float]  # the highest-scoring merge comes first
    kinds: Sequence[TokenType]
    bos_id: int = 1
    eos_id: int = 2

    def __len__(self) -> int:
        return len(self.pieces)

    def ids_of(self, kind: TokenType) -> dict[str, int]:
        """Return the id of each piece of one type."""
        return {self.pieces[token]: token for token, own in enumerate(self.kinds) if own is kind}

    def id_of(self, piece: str) -> int | None:
        return self.pieces.index(piece) if piece in self.pieces else None

    def added(self) -> dict[int, AddedToken]:
        """Return the tokens that are matched before merging, by id."""
        merged = TokenType.NORMAL, TokenType.BYTE
        return {
            token: AddedToken(self.pieces[token], special=kind is not TokenType.USER_DEFINED)
            for token, kind in enumerate(self.kinds)
            if kind not in merged
            if kind is not TokenType.UNKNOWN or self.pieces[token] == "<unk>"
        }


class SpecialFrame(NamedTuple):
    """The special tokens around a text that is embedded, or around a pair of texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int = 0  # the token type of the second text, and of what comes after it


class Tokenizer(ABC):
    """Turns text into token ids and back. A model's own is ``Model.tokenizer``.

    Attributes:
        vocab_size: The number of tokens, including the added ones.
        bos_id: The id of the beginning-of-sequence token (BOS), or None.
        eos_id: The id of the end-of-sequence token (EOS), or None.
        adds_bos: Whether ``encode`` puts BOS first by default.
        stop_ids: The ids of the tokens that end generation.
        chat_template: The Jinja source of the model's chat template, or None.
    """

    def __init__(
        self,
        config: TokenizerConfig,
        vocab_size: int,
        added: Mapping[int, AddedToken],
        piece_to_id: Callable[[str], int | None],
        default_bos: int | None = None,
        default_eos: int | None = None,
        default_adds_bos: bool = True,
    ) -> None:
        """The defaults come from the tokenizer file, and apply where ``config`` is silent."""

        def ids(*tokens: str | int | None) -> list[int]:
            found = (piece_to_id(it) if isinstance(it, str) else it for it in tokens)
            return [token for token in found if token is not None]

        def first_id(*tokens: str | int | None) -> int | None:
            return next((token for token in ids(*tokens) if token < vocab_size), None)

        self.config, self.chat_template = config, config.chat_template
        self.vocab_size = vocab_size  # including the added tokens
        self.bos_id = first_id(*config.bos_tokens, default_bos)  # An empty prompt starts from it.
        self.eos_id = first_id(*config.eos_tokens, default_eos)  # a chat template's eos_token
        add_bos = default_adds_bos if config.add_bos is None else config.add_bos
        self.adds_bos = add_bos and self.bos_id is not None

        # Generating any of these ends the text. Some may be padding rows of the embedding.
        eos_token_ids = ids(*config.eos_tokens) or ids(default_eos)
        extra_stops = ids(
            END_OF_TURN, GEMMA4_END_OF_TURN, self.bos_id if config.stops_at_bos else None
        )
        self.stop_ids = frozenset(eos_token_ids + extra_stops)

        self.added = {
            token: each._replace(special=each.special or is_always_special(each.piece))
            for token, each in added.items()
            if token < vocab_size
        }
        # The control tokens: the special tokens that are matched in a raw prompt.
        self.control_tokens = {
            piece: token
            for piece, token in self.added_ids(special=True).items()
            if piece not in SENTENCEPIECE_SPECIALS
        }

    @property
    def special_tokens(self) -> Mapping[str, int]:
        """The id of each special token by its spelling, including BOS and EOS.

        These are the tokens that are matched in a chat template's own text.
        """
        bos_and_eos = {self.piece(it): it for it in (self.bos_id, self.eos_id) if it is not None}
        return bos_and_eos | self.added_ids(special=True)

    @property
    def vocabulary(self) -> Vocabulary | None:
        """The scored pieces that llama2.c and llama.cpp need, if BPE on them gives the same ids."""
        return None

    @property
    @abstractmethod
    def files(self) -> Mapping[str, bytes]:
        """The files that hold this tokenizer in a Hugging Face folder, by name."""

    def with_config(self, config: TokenizerConfig) -> Self:
        """Return a copy with another chat template or spacing. Token ids stay as they are."""
        other = copy.copy(self)
        other.config, other.chat_template = config, config.chat_template
        vars(other).pop("files", None)  # It is a cached property.
        return other

    def added_ids(self, special: bool) -> dict[str, int]:
        """Return the id of each added token that is special, or of each that is not."""
        return {it.piece: token for token, it in self.added.items() if it.special == special}

    def encode(self, text: str, bos: bool | None = None) -> list[int]:
        """Return the token ids of a raw prompt.

        ``bos`` says whether to put BOS first, and defaults to ``adds_bos``. Control tokens such as
        ``<|im_start|>`` get their own ids, but ``<s>``, ``</s>`` and ``<unk>`` stay text.
        """
        ids = self.encode_parts(self.split(text))
        wants_bos = self.adds_bos if bos is None else bos
        if wants_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encode texts to embed. Special tokens in them are matched, and none is added."""
        return [self.encode(text, bos=False) for text in texts]

    def special_frame(self, pair: bool) -> SpecialFrame:
        if pair:
            raise TokenizerError(f"The tokenizer cannot join a pair of texts. {PASS_TOKENIZER}")
        bos = [self.bos_id] if self.adds_bos and self.bos_id is not None else []
        eos = [self.eos_id] if self.config.add_eos and self.eos_id is not None else []
        return SpecialFrame(bos, [], eos)

    def split(self, text: str) -> list[str | int]:
        """Split a raw prompt into plain text and the ids of the control tokens in it."""
        return split_at(text, self._control_pattern, self.control_tokens)

    def encode_parts(self, parts: Iterable[str | int], continues: bool = False) -> list[int]:
        """Encode a mix of token ids and plain text, in which special tokens are not matched.

        If the parts continue an earlier text, no prefix space is put before the first.
        """
        ids = [-1] if continues else []  # -1 stands for some earlier token.
        runs = [run for part in parts for run in self._split_added(part)]
        for run, following in zip_longest(runs, runs[1:]):
            if isinstance(run, int):
                ids.append(run)
                continue
            after = ids[-1] if ids else None
            if after in self.added and self.added[after].rstrip:
                run = run.lstrip()
            if following in self.added and self.added[following].lstrip:
                run = run.rstrip()
            if run:
                require_unicode(run)
                ids += self._encode_plain(run, after)
        return ids[1:] if continues else ids

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of ``ids``. Bytes that are not UTF-8 become U+FFFD."""
        stream = StreamDecoder(self)
        return "".join(map(stream.push, ids)) + stream.finish()

    def piece(self, token: int) -> str:
        """Return the vocabulary's entry for a token, such as ``▁the`` or ``<0x0A>``."""
        return self._piece(token) if 0 <= token < self.vocab_size else ""

    def token_bytes(self, token: int) -> bytes:
        """Return what a token adds to the text, which is nothing for BOS or a padding row."""
        return self._bytes(token) if 0 <= token < self.vocab_size else b""

    def adds_prefix_space(self, text: str, after: int | None) -> bool:
        """True if ``text`` gets a prefix space after this token, or at the start if it is None."""
        match self.config.spacing:
            case "never":
                return False
            case _ if after is None:
                return True
            case "always":
                return after in self.added and not text.startswith(" ")
            case "llama.cpp":
                return after in self.added
            case "llama2.c":
                return after in self.added and self.added[after].piece in SENTENCEPIECE_SPECIALS
        return False

    def has_prefix_space(self, token: int) -> bool:
        """True if decoding should drop this token's leading space at the start of a text."""
        return self.config.spacing != "never" and self.piece(token).startswith(SPACE_MARK)

    @abstractmethod
    def _encode_plain(self, text: str, after: int | None) -> list[int]:
        """Encode non-empty text that follows the token ``after``, or starts the prompt."""

    @abstractmethod
    def _piece(self, token: int) -> str: ...

    @abstractmethod
    def _bytes(self, token: int) -> bytes: ...

    def _split_added(self, part: str | int) -> list[str | int]:
        """Split at the added tokens that are not special, which match in any text."""
        return [part] if isinstance(part, int) else split_at(part, *self._ordinary_added)

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({any_of(self.control_tokens)})")

    @cached_property
    def _ordinary_added(self) -> tuple[re.Pattern[str], Mapping[str, int]]:
        ids = self.added_ids(special=False)
        return re.compile(f"({any_of(ids)})"), ids


class StreamDecoder:
    """An incremental detokenizer, which emits each character when its last byte arrives."""

    def __init__(self, tokenizer: Tokenizer, at_start: bool = True) -> None:
        """If ``at_start``, the prefix space that encoding puts before a text is dropped."""
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = at_start  # True while there has been no text since the start or BOS.

    def push(self, token: int) -> str:
        """Return the text that ``token`` completes, which may be empty."""
        tokenizer = self._tokenizer
        data = tokenizer.token_bytes(token)
        if not data:
            if token == tokenizer.bos_id:
                self._at_start = True
        elif self._at_start:
            self._at_start = False
            if tokenizer.has_prefix_space(token):
                data = data[1:]
        return self._utf8.decode(data)

    def finish(self) -> str:
        """Return U+FFFD if the tokens ended inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)


def is_chat_model(tokenizer: Tokenizer) -> bool:
    """True if the tokenizer shows that its model was tuned for chat."""
    return tokenizer.chat_template is not None or "<|im_start|>" in tokenizer.control_tokens


def added_token_kind(added: AddedToken) -> TokenType:
    """A <|name|> piece is always special. It is stored as user-defined so that it decodes."""
    is_control = added.special and not CONTROL_PIECE.fullmatch(added.piece)
    return TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def piece_bytes(piece: str, kind: TokenType) -> bytes:
    """Return what a piece adds to decoded text."""
    if kind is TokenType.NORMAL:
        return piece.replace(SPACE_MARK, " ").encode()
    if kind is TokenType.BYTE:
        return bytes.fromhex(piece[3:5])
    return b"" if kind is TokenType.CONTROL else piece.encode()


def split_at(text: str, pattern: re.Pattern[str], ids: Mapping[str, int]) -> list[str | int]:
    """Split text at the tokens that the pattern's one group matches, and put in their ids."""
    pieces = enumerate(pattern.split(text) if ids else [text])
    return [ids[piece] if place % 2 else piece for place, piece in pieces if piece]


def any_of(spellings: Iterable[str]) -> str:
    """Return a regex for the longest of these strings. With none, it matches nowhere."""
    longest_first = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"The text is not valid Unicode: it holds the lone surrogate "
            f"U+{ord(text[error.start]):04X}, which usually stands for a byte in another "
            "encoding. Convert the text to UTF-8."
        ) from None
