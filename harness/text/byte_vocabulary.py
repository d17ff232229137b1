"""llama2-notorch's vocabulary: the distinct bytes of the training text, in ascending order."""

from __future__ import annotations

import codecs
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from harness.errors import TokenizerError, UsageError
from harness.text.description import LLAMA2C_RULES, Description, TokenizerSettings, Usual
from harness.text.saving import byte_files
from harness.text.tokenizer import Tokenizer


class ByteTokenizer(Tokenizer):
    """One token for each byte in ``alphabet``, and no special tokens."""

    def __init__(self, alphabet: bytes, settings: TokenizerSettings = LLAMA2C_RULES) -> None:
        self.alphabet, size = alphabet, len(alphabet)
        usual = Usual({}, bos_id=None, eos_id=None, adds_bos=False)
        self._describe(Description.resolve(settings, usual, lambda piece: None, size), size)
        self._to_ids = bytes.maketrans(alphabet, bytes(range(len(alphabet))))

    @cached_property
    def files(self) -> Mapping[str, bytes]:
        return byte_files(self.alphabet, self.description.settings)

    def has_prefix_space(self, token: int) -> bool:
        return False

    def _encode_plain(self, text: str, after: int | None) -> list[int]:
        data = text.encode()
        if unknown := data.translate(None, self.alphabet):
            character = next(each for each in text if unknown[0] in each.encode())
            raise UsageError(
                f"The text holds {character!r}, but the model has no token for its byte "
                f"0x{unknown[0]:02X}, which its first training text lacked. Leave it out."
            )
        return list(data.translate(self._to_ids))

    def _piece(self, token: int) -> str:
        byte = self.alphabet[token]
        return chr(byte) if 0x20 <= byte < 0x7F else f"<0x{byte:02X}>"

    def _bytes(self, token: int) -> bytes:
        return self.alphabet[token : token + 1]


def read_alphabet(path: Path, size: int | None) -> bytes:
    """The bytes of a text. A byte-order mark and carriage returns count only if ``size`` asks."""
    found = b""
    with path.open("rb") as file:
        mark = codecs.BOM_UTF8 if file.read(3) == codecs.BOM_UTF8 else b""
        file.seek(len(mark))
        while block := file.read(1 << 20):
            found += bytes(set(block.translate(None, found)))
    clean, raw = set(found) - {ord("\r")}, set(found + mark)
    if size not in (None, len(clean), len(raw)):
        raise TokenizerError(
            f"{path} has {len(raw)} distinct bytes, but the model has {size:,} tokens. A text "
            "stands for a tokenizer only if it is the one that llama2-notorch trained the model on."
        )
    return bytes(sorted(raw if size == len(raw) else clean))
