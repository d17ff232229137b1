"""Decoding one token at a time, when a character may span several tokens."""

from __future__ import annotations

import codecs
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.text.tokenizer import Tokenizer


class StreamDecoder:
    """Gives out each character as soon as its last byte arrives."""

    def __init__(self, tokenizer: Tokenizer, at_start: bool = True) -> None:
        """At the start of a text, the space that encoding put there is dropped."""
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._at_start = at_start  # no text yet, or none since BOS

    def push(self, token: int) -> str:
        """The text that ``token`` completes, which may be empty."""
        tokenizer = self._tokenizer
        data = tokenizer.token_bytes(token)
        if not data:
            self._at_start |= token == tokenizer.bos_id
        elif self._at_start:
            self._at_start = False
            if tokenizer.has_prefix_space(token):
                data = data[1:]
        return self._utf8.decode(data)

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)
