"""llama2.c's tokenizer files.

An int32 (the longest piece), then for each token a float32 score, an int32 length and the bytes.
Ids 0 to 2 are unknown, BOS and EOS, and the next 256 are the bytes.
"""

from __future__ import annotations

import math
import struct
from pathlib import Path

from harness.errors import TokenizerError
from harness.text.tokenizer import MARKER, SPACE_MARK
from harness.text.vocabulary import BYTE_PIECES, Kind, Vocabulary

_RECORD = struct.Struct("<fI")
_LONGEST_PIECE = 4096  # far above any real piece; it bounds what a wrong file makes us read
_FIRST_BYTE = 3
_FIXED_KINDS = (Kind.UNKNOWN, Kind.CONTROL, Kind.CONTROL, *[Kind.BYTE] * 256)


def read_vocabulary(path: Path) -> Vocabulary:
    """Read either dialect. A file of another kind is refused within its first few records."""
    texts, scores = _read_records(path)
    pieces = [text.strip() for text in texts[:_FIRST_BYTE]] + list(BYTE_PIECES)
    pieces += [text.replace(" ", SPACE_MARK) for text in texts[len(pieces) :]]
    kinds = [*_FIXED_KINDS] + [Kind.NORMAL] * (len(texts) - len(_FIXED_KINDS))
    for token, text in enumerate(texts):
        # An exporter may put newlines around special tokens, as it does around BOS and EOS.
        if "<|" in text and MARKER.fullmatch(text.strip()):
            pieces[token], kinds[token] = text.strip(), Kind.USER_DEFINED
    return Vocabulary(pieces, scores, kinds)


def _read_records(path: Path) -> tuple[list[str], list[float]]:
    texts: list[str] = []
    scores: list[float] = []

    def refusal(fault: str) -> TokenizerError:
        return TokenizerError(
            f"{path} is not a whole llama2.c tokenizer file: token {len(texts):,} {fault}. "
            "Check that it is the tokenizer, and download or export it again."
        )

    with path.open("rb") as file:
        file.seek(4)  # the longest piece's length, which only a C reader needs
        while record := file.read(_RECORD.size):
            if len(record) < _RECORD.size:
                raise refusal("is cut short")
            score, length = _RECORD.unpack(record)
            if length > _LONGEST_PIECE or math.isnan(score):
                raise refusal("has an impossible length or score")
            data = file.read(length)
            if len(data) < length:
                raise refusal("is cut short")
            try:
                text = data.decode()
            except UnicodeDecodeError:
                raise refusal("is not UTF-8") from None
            byte = len(texts) - _FIRST_BYTE
            # The older dialect spells byte b as code point b.
            if 0 <= byte < 256 and text not in (BYTE_PIECES[byte], chr(byte)):
                raise refusal(f"should be the byte {BYTE_PIECES[byte]}")
            if not text:
                raise refusal("is empty")
            texts.append(text)
            scores.append(score)
    if len(texts) < len(_FIXED_KINDS):
        raise refusal("is missing, so the file is cut short")
    return texts, scores
