"""SentencePiece's ``.model`` files, through its own library, which knows their normalisers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from harness.errors import TokenizerError
from harness.text.llama2c import FIXED_KINDS
from harness.text.merging import MergingTokenizer
from harness.text.settings import TokenizerSettings
from harness.text.tokenizer import MARKER, SPACE_MARK, Tokenizer
from harness.text.vocabulary import BYTE_PIECES, Kind, Vocabulary, piece_bytes

# The protobuf `normalizer_spec { add_dummy_prefix: false }`. Appended fields override earlier ones.
_NO_PREFIX_SPACE = b"\x1a\x02\x18\x00"
# Text that every normaliser changes.
_PROBE = " Two  spaces,\ta ﬁne naïve\nline: 東京 12345 "


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model, and the tokens that its folder adds to it."""

    def __init__(self, path: Path, settings: TokenizerSettings) -> None:
        contents = path.read_bytes()
        try:
            model = SentencePieceProcessor(model_proto=contents)
            self._unspaced = SentencePieceProcessor(model_proto=contents + _NO_PREFIX_SPACE)
            self._own_size = model.get_piece_size()
            self._pieces = dict(enumerate(model.id_to_piece(list(range(self._own_size)))))
            spaced = model.normalize("a").startswith(SPACE_MARK)
        except (RuntimeError, UnicodeDecodeError):
            raise TokenizerError(
                f"{path} is not a whole SentencePiece model. Download or export it again."
            ) from None
        self._model, self._contents, self._settings = model, contents, settings
        self._prefix_space = settings.prefix_space
        self._adds_space = self._prefix_space != "never" and spaced

        added = {piece: token for piece, token in settings.added.items() if token >= self._own_size}
        self._pieces |= {token: piece for piece, token in added.items()}
        ids = {piece: token for token, piece in self._pieces.items()}
        bos, eos = (token if token >= 0 else None for token in (model.bos_id(), model.eos_id()))

        self.vocab_size = max(self._pieces) + 1
        self.markers = added | {piece: ids[piece] for piece in ids if MARKER.fullmatch(piece)}
        self.bos_id = settings.token("bos", ids.get, self.vocab_size, bos)
        self.adds_bos = self.bos_id is not None and settings.adds_bos(default=True)
        self.eos_id = settings.token("eos", ids.get, self.vocab_size, eos)
        self.chat_template = settings.chat_template
        self.stop_ids = settings.stop_ids(ids.get, eos)
        if bos is not None and not settings.in_model_folder:
            self.stop_ids |= {bos}  # outside a Hugging Face folder, llama2.c's rules hold

    @cached_property
    def special_tokens(self) -> Mapping[str, int]:
        controls = filter(self._model.is_control, range(self._own_size))
        return {**{self._pieces[token]: token for token in controls}, **super().special_tokens}

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        own = range(self._own_size)
        pieces = [self._pieces.get(token, "") for token in range(self.vocab_size)]
        if tuple(pieces[3 : len(FIXED_KINDS)]) != BYTE_PIECES or self.bos_id != 1 or "" in pieces:
            return None
        scores = [self._model.get_score(t) if t in own else 0.0 for t in range(self.vocab_size)]
        if any(map(math.isnan, scores)):  # merging needs them in order
            return None
        rest = pieces[len(FIXED_KINDS) :]
        kinds = [Kind.USER_DEFINED if piece in self.markers else Kind.NORMAL for piece in rest]
        vocabulary = Vocabulary(pieces, scores, [*FIXED_KINDS, *kinds])
        # The library does not tell a model's type or normaliser, but its ids do.
        probe = _PROBE + "".join(rest[:: max(1, len(rest) // 300)])
        merged = MergingTokenizer(vocabulary).encode_parts([probe])
        return vocabulary if merged == self.encode_parts([probe]) else None

    @cached_property
    def files(self) -> Mapping[str, bytes]:
        # transformers would convert the model its own way, and drop a leading space.
        settings = self._settings
        if not settings.any_stated and self.vocabulary:
            return MergingTokenizer(self.vocabulary).files
        return settings.files("LlamaTokenizer") | {"tokenizer.model": self._contents}

    def has_prefix_space(self, token: int) -> bool:
        return self._adds_space and self.piece(token).startswith(SPACE_MARK)

    def _encode_plain(self, text: str, after: int | None) -> list[int]:
        if after is None:
            spaced = self._prefix_space != "never"
        else:
            spaced = self._prefix_space == "always" and not text.startswith(" ")
        return list((self._model if spaced else self._unspaced).encode(text))

    def _piece(self, token: int) -> str:
        return self._pieces.get(token, "")

    def _bytes(self, token: int) -> bytes:
        piece = self._piece(token)
        if token >= self._own_size or piece in self.markers:
            return piece_bytes(piece, Kind.USER_DEFINED)
        if self._model.is_control(token):
            return piece_bytes(piece, Kind.CONTROL)
        return piece_bytes(piece, Kind.BYTE if self._model.is_byte(token) else Kind.NORMAL)
