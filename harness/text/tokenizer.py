"""What the rest of the product knows about a tokenizer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable


class Tokenizer(ABC):
    """Turns text into token ids and back."""

    vocab_size: int
    bos_id: int | None  # what an empty prompt starts from
    adds_bos: bool  # whether the model expects BOS before every prompt
    stop_ids: frozenset[int]  # generating any of these ends the text

    @abstractmethod
    def encode(self, text: str, bos: bool | None = None) -> list[int]:
        """The ids of a raw prompt. ``bos`` defaults to the model's own rule."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of ``ids``. Bytes that are not UTF-8 become U+FFFD."""
