"""The low-level API, whose primitive is logits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from harness.closing import Closable
from harness.contracts import Engine
from harness.errors import UsageError
from harness.generation.continuation import Continuation, Prompt
from harness.generation.history import History, feed_together
from harness.generation.sampling import Logits
from harness.generation.settings import Keywords, Settings
from harness.generation.stream import TextStream
from harness.text.tokenizer import Tokenizer


class Sequence(Closable):
    """Tokens that the model has read. Made by ``Model.sequence``, for one thread at a time."""

    def __init__(self, history: History, tokenizer: Callable[[], Tokenizer]) -> None:
        self._history = history
        self._tokenizer = tokenizer  # looked for only if text is asked for
        self._known: tuple[tuple[int, int], Logits] | None = None  # logits, and when they held

    @property
    def tokens(self) -> list[int]:
        return self._history.held()

    @property
    def logits(self) -> Logits:
        """The logits of the next token: (vocab_size). After a rewind they cost one token's pass."""
        if self._known is None or self._known[0] != self._moment():
            if not (tokens := self.tokens):
                raise UsageError("An empty sequence has no logits. Feed it a token first.")
            history, edits = self._history, self._history.edits
            logits = history.feed(history.seek(tokens))
            history.edits = edits  # the tokens are as they were, so a paused stream may go on
            self._known = self._moment(), logits
        return self._known[1].copy()

    def feed(self, tokens: Iterable[int]) -> Logits:
        """Append tokens, and return the logits of the next."""
        return np.asarray(step(self._history.engine, [(self, tokens)])[0])

    def rewind(self, n: int) -> None:
        """Forget the last ``n`` tokens."""
        length = self._history.cache.length
        if not (isinstance(n, Integral) and 0 <= n <= length):
            raise UsageError(f"A sequence of {length:,} tokens cannot be rewound by {n!r}.")
        self._history.truncate(length - n)

    def fork(self) -> Sequence:
        """An independent copy."""
        return Sequence(self._history.copy(), self._tokenizer)

    def generate(
        self, prompt: Prompt, *, reply: bool = False, **settings: Unpack[Keywords]
    ) -> TextStream:
        """``Model.generate`` in this sequence, computing only what it does not hold of ``prompt``.

        A ``reply`` is decoded as the start of a text, and has no default length limit.
        """
        engine, capacity = self._history.engine, self._history.cache.capacity
        checked = Settings.from_keywords(settings, reply)
        continuation = Continuation(
            prompt, checked, self._tokenizer(), engine.config, reply=reply, capacity=capacity
        )
        return TextStream(engine, continuation, self._history)

    def close(self) -> None:
        """Free the memory. This also happens when the sequence is collected."""
        self._known = None
        self._history.cache.close()

    def _moment(self) -> tuple[int, int]:
        return self._history.edits, self._history.cache.length


def step(engine: Engine, feeds: Iterable[tuple[Sequence, Iterable[int]]]) -> NDArray[np.float32]:
    """Feed several sequences at once. A mistake in any leaves all of them as they were."""
    checked: dict[Sequence, list[int]] = {}
    for sequence, tokens in feeds:
        if not isinstance(sequence, Sequence) or sequence._history.engine is not engine:
            raise UsageError("Each feed must pair a sequence of this model with its tokens.")
        if sequence in checked:
            raise UsageError("A sequence can be fed only once in one step.")
        ids = checked[sequence] = engine.config.token_ids(tokens)
        cache = sequence._history.cache
        cache.truncate(cache.length)  # raises if it is closed
        if not 0 < len(ids) <= cache.capacity - cache.length:
            raise UsageError(
                f"Cannot feed {len(ids):,} tokens to a sequence that holds "
                f"{cache.length:,} of {cache.capacity:,}."
            )
    rows = feed_together(engine, [(sequence._history, ids) for sequence, ids in checked.items()])
    for sequence, row in zip(checked, rows, strict=True):
        sequence._known = sequence._moment(), row.copy()  # a view would keep the whole batch alive
    return np.array(rows, np.float32).reshape(len(rows), engine.config.vocab_size)
