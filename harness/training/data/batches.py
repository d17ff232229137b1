"""What the training loop sees of the data."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod

import numpy as np

from harness.text.tokenizer import Tokenizer
from harness.trainer import Tokens
from harness.training.data.cache import Stream
from harness.training.data.framing import Framing
from harness.training.data.windows import EvenWindows, Windows, inputs_and_targets, scatter

FEWEST_WINDOWS = 8  # the context is shortened until the training text holds this many


class Data(ABC):
    """Batches for training and validation. Both depend only on the tokens, context and seed."""

    context: int  # that a new model should have
    longest_row: int
    row_tokens: int  # on average, without padding
    train_tokens: int
    documents: str | None = None  # what a plain text was divided into

    def __init__(self, tokenizer: Tokenizer, streams: list[Stream], notes: list[str]) -> None:
        self.tokenizer, self.notes = tokenizer, list(notes)
        self.fingerprint = hashlib.sha256(" ".join(s.digest for s in streams).encode()).hexdigest()

    @property
    def epoch_rows(self) -> float:
        return self.train_tokens / self.row_tokens

    @abstractmethod
    def batch(self, step: int, size: int) -> tuple[Tokens, Tokens]:
        """Tokens and targets, (size, time). Every row has a target."""

    @abstractmethod
    def validation(self) -> tuple[Tokens, Tokens]: ...

    @abstractmethod
    def sample_prompt(self) -> list[int]:
        """What the model continues, to show how it is doing."""


class TextData(Data):
    def __init__(
        self,
        framing: Framing,
        streams: list[Stream],
        context: int,
        seed: int,
        notes: list[str],
        even: bool,
    ) -> None:
        super().__init__(framing.tokenizer, streams, notes)
        training, validation = streams[0], streams[-1]  # the same, without a validation set
        size = len(validation.tokens)
        self.context = min(context, len(training.tokens) // FEWEST_WINDOWS)
        holds_out = validation is training
        spans, width = scatter(
            validation, size // 10 if holds_out else size - 1, self.context, seed
        )
        self._held_out = np.stack([validation.tokens[at : at + width + 1] for at, _ in spans])
        self._windows = (EvenWindows if even else Windows)(
            training, spans if holds_out else [], seed, framing.prompts_lack_opener
        )

        self.longest_row = self.row_tokens = self.context
        self.train_tokens = self._windows.n_tokens
        if self.context < context:
            self.notes.append(
                f"The text has only {len(training.tokens):,} tokens, so the context is shortened "
                f"from {context:,} to {self.context:,}."
            )

    def batch(self, step: int, size: int) -> tuple[Tokens, Tokens]:
        """Tokens and targets, (size, context)."""
        return inputs_and_targets(self._windows.rows(step, size, self.context + 1))

    def validation(self) -> tuple[Tokens, Tokens]:
        """Tokens and targets that no batch holds. Rows may be shorter than the context."""
        return inputs_and_targets(self._held_out)

    def sample_prompt(self) -> list[int]:
        bos_id = self.tokenizer.bos_id
        return [int(self.batch(0, 1)[0][0, 0]) if bos_id is None else bos_id]
