"""The progress of one generated text. It is handed logits, and knows no Engine."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Literal

from harness.checkpoint import Config
from harness.errors import UsageError
from harness.generation.feeding import require_fit
from harness.generation.sampling import Logits, sample
from harness.generation.settings import Settings
from harness.generation.xorshift import Xorshift
from harness.text.stream import StreamDecoder
from harness.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "context"]


def prompt_ids(prompt: str | Sequence[int], tokenizer: Tokenizer, config: Config) -> list[int]:
    """A checked prompt. Empty text starts from BOS, even for models that otherwise add none."""
    if isinstance(prompt, str):
        prompt = tokenizer.encode(prompt) or tokenizer.encode("", bos=True)
    elif isinstance(prompt, bytes | bytearray):
        raise UsageError("The prompt is bytes. Decode it to text, or pass a list of token ids.")
    ids = config.token_ids(prompt)
    require_fit(ids, config)
    return ids


class Continuation:
    def __init__(
        self, prompt: str | Sequence[int], settings: Settings, tokenizer: Tokenizer, config: Config
    ) -> None:
        self.prompt = prompt_ids(prompt, tokenizer, config)
        self.seed = int.from_bytes(os.urandom(4)) >> 1 if settings.seed is None else settings.seed
        self.tokens: list[int] = []  # new ones, without the stop token
        self.pieces: list[str] = []
        self.finish_reason: FinishReason | None = "length" if settings.max_tokens == 0 else None

        # The last token is never fed, so a full context still yields one.
        room = config.seq_len - len(self.prompt) + 1
        self._limit = room if settings.max_tokens is None else min(room, settings.max_tokens)
        self._at_limit: FinishReason = "length" if self._limit == settings.max_tokens else "context"
        self._settings = settings
        self._stop_ids = tokenizer.stop_ids
        self._random = Xorshift(int(self.seed))
        self._decoder = StreamDecoder(tokenizer)
        for token in self.prompt:
            self._decoder.push(token)

    @property
    def positions(self) -> int:
        """The most that its cache will have to hold."""
        return len(self.prompt) + max(0, self._limit - 1)

    def advance(self, logits: Logits) -> str:
        """Choose the next token, and return the text that it completes."""
        token = sample(logits, self._settings.temperature, self._settings.top_p, self._random)
        piece = ""
        if token in self._stop_ids:
            self.finish_reason = "stop"
        else:
            self.tokens.append(token)
            piece = self._decoder.push(token)
            if len(self.tokens) == self._limit:
                self.finish_reason = self._at_limit
        if self.finish_reason:
            piece += self._decoder.finish()
        self.pieces.append(piece)
        return piece
