"""Choosing the rows of each step's batch, and those that are held out for validation.

Every choice is a hash of the seed and the step, so a resume needs no state from the data.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from harness.data.documents import DocumentEncoder
from harness.formats.labels import LabelRecord
from harness.tokenizer.base import Tokenizer
from harness.trainer import IGNORED, Tokens
from harness.training.data.cache import TokenStream
from harness.training.data.conversations import LEARNT, ROW_HEADER, reasoning_notes
from harness.training.settings import DataSettings

Batch = tuple[Tokens, Tokens]  # tokens and targets, each (rows, time). Every row has a target.
Span = tuple[int, int]  # a start and an end in a TokenStream

MIN_WINDOWS = 8  # The context is shortened until the training text holds this many.
VALIDATION_TOKENS = 8192
MIN_SPANS, MIN_SPAN_TOKENS = 16, 8  # A small text gets short validation spans, to have this many.
MIN_CHATS_TO_HOLD_OUT = 50  # In a smaller set, each conversation may be the only one of its kind.
DOCUMENT_START_SHARE = 0.25  # This share of windows start where a document does.
GOLDEN_RATIO = 0x9E3779B97F4A7C15  # its fractional part, in 64 bits


class Data(ABC):
    """The data as the training loop sees it."""

    context: int  # the context that a new model should have
    longest_row: int
    row_tokens: int  # the mean, without padding
    train_tokens: int
    documents: str | None = None  # what a plain text was divided into
    held_out: str | None = None  # how much of the data is kept for validation, in words
    label_record: LabelRecord | None = None  # set if the replies are a classifier's labels
    _validation: Batch

    def __init__(self, tokenizer: Tokenizer, streams: list[TokenStream], notes: list[str]) -> None:
        """``streams`` holds the training set, and then the validation set if there is one."""
        self.tokenizer, self.notes = tokenizer, list(notes)
        self.fingerprint = hashlib.sha256(" ".join(s.digest for s in streams).encode()).hexdigest()
        self._has_validation_set = streams[0].digest != streams[-1].digest

    @property
    def validates(self) -> bool:
        """True if ``validation`` gives data that is not trained on."""
        return self._has_validation_set or self.held_out is not None

    def validation(self) -> Batch:
        return self._validation

    @abstractmethod
    def batch(self, step: int, size: int) -> Batch:
        """Return ``size`` rows, or more if a window is split."""

    @abstractmethod
    def sample_prompt(self) -> list[int]:
        """Return the prompt of the samples that are shown during training."""


class TextData(Data):
    """Each row is a window of the text."""

    def __init__(
        self,
        encoder: DocumentEncoder,
        streams: list[TokenStream],
        context: int,
        seed: int,
        notes: list[str],
        settings: DataSettings,
    ) -> None:
        super().__init__(encoder.tokenizer, streams, notes)
        training, validation = streams[0], streams[-1]
        size = len(validation.tokens)
        self.context = min(context, len(training.tokens) // MIN_WINDOWS)
        holds_out = validation is training and not settings.no_holdout
        budget = size // 10 if holds_out else size - 1
        spans, width = _validation_spans(validation, budget, self.context, seed)
        self._validation = padded(validation.tokens[at : at + width + 1] for at, _ in spans)
        self._tokens = training.tokens
        windows = EvenWindows if settings.order == "even" else RandomWindows
        self._windows = windows(training, spans if holds_out else [], seed, encoder.bos_is_optional)

        self.longest_row = self.row_tokens = self.context
        self.train_tokens = self._windows.n_tokens
        if holds_out:
            self.held_out = f"{size - self.train_tokens:,} tokens"
        if self.context < context:
            self.notes.append(
                f"The text has only {len(training.tokens):,} tokens, so the context is shortened "
                f"from {context:,} to {self.context:,}."
            )

    def batch(self, step: int, size: int) -> Batch:
        """A window that crosses a held-out span, or the text's end, is split there."""
        windows = self._windows.positions(step, size, self.context + 1)
        parts = (
            part for it in windows for part in np.split(it, np.flatnonzero(np.diff(it) != 1) + 1)
        )
        rows = [self._tokens[part] for part in parts if len(part) > 1]
        return padded(rows) if rows else self.batch(step + 1, size)

    def sample_prompt(self) -> list[int]:
        bos_id = self.tokenizer.bos_id
        return [int(self.batch(0, 1)[0][0, 0]) if bos_id is None else bos_id]


class ChatData(Data):
    """Each epoch takes every row once, in an order of its own.

    A conversation is held out with all of its rows, and with every copy of it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        streams: list[TokenStream],
        context: int,
        seed: int,
        notes: list[str],
        settings: DataSettings,
    ) -> None:
        super().__init__(tokenizer, streams, notes)
        training, validation = streams[0], streams[-1]
        self._training, self._seed = training, seed
        keys, conversation_of_row = _conversations(validation)
        distinct = np.sort(np.unique(keys, return_index=True)[1])
        size = len(distinct)
        may_hold_out = validation is training and not settings.no_holdout
        holds_out = may_hold_out and size >= MIN_CHATS_TO_HOLD_OUT

        # Validation takes one conversation from each of ``count`` equal parts of the data.
        affordable = max(1, VALIDATION_TOKENS * size // len(validation.tokens))
        count = min(size // 10 if holds_out else size, affordable)
        edges = [size * part // count for part in range(count + 1)]
        chosen = [
            distinct[edges[part] + _hash(edges[part + 1] - edges[part], "validation", seed, part)]
            for part in range(count)
        ]
        self._validation = _chat_batch(
            validation, np.flatnonzero(np.isin(conversation_of_row, chosen))
        )
        is_held = np.isin(keys, keys[chosen]) & holds_out
        held_rows, n_held = np.flatnonzero(is_held[conversation_of_row]), int(is_held.sum())
        self._gaps = held_rows - np.arange(len(held_rows))  # the training rows before each of those
        self._n_rows = len(training.starts) - len(held_rows)

        self.context = context
        self.longest_row = max(stream.counts["longest"] for stream in streams)
        # A row's header and its last token are not inputs.
        self.row_tokens = round(len(training.tokens) / len(training.starts)) - 2
        self.train_tokens = self._n_rows * self.row_tokens
        if holds_out:
            self.held_out = f"{n_held:,} conversations" if n_held > 1 else "1 conversation"
        n_trained = len(_conversations(training)[0]) - n_held
        self.notes.append(
            f"Training on the assistant's turns in {n_trained:,} conversations"
            + (f", with {n_held:,} more held out for validation." if holds_out else ".")
        )
        if may_hold_out and not holds_out:
            copies = f"Without copies there are {size:,}. " if size < n_trained else ""
            self.notes.append(
                f"{copies}That is too few to hold any out, so there is no validation loss. "
                "--val-dataset gives conversations to measure it on."
            )
        self.notes += reasoning_notes(training.counts)
        for name, stream in zip(("training", "validation"), streams, strict=False):
            cut, dropped = (stream.counts.get(key, 0) for key in ("cut", "dropped"))
            if cut or dropped:
                self.notes.append(
                    f"{cut + dropped:,} of {stream.counts['conversations']:,} {name} conversations "
                    f"are longer than --ctx {context}: {cut:,} cut short there, and {dropped:,} "
                    "left out as no reply starts in time."
                )

    def batch(self, step: int, size: int) -> Batch:
        places = (divmod(step * size + row, self._n_rows) for row in range(size))
        rows = np.array([_shuffled(at, self._n_rows, self._seed, epoch) for epoch, at in places])
        return _chat_batch(self._training, rows + np.searchsorted(self._gaps, rows, side="right"))

    def sample_prompt(self) -> list[int]:
        tokens, targets = (rows[0] for rows in self._validation)
        return [int(token) for token in tokens[: np.argmax(targets != IGNORED) + 1]]


class RandomWindows:
    """Windows at random places in a stream. Its ends are joined, so all of it is seen alike.

    An offset counts only the training tokens. A position counts the held-out ones too.
    """

    def __init__(
        self, stream: TokenStream, held_out: list[Span], seed: int, bos_is_optional: bool
    ) -> None:
        self._starts, self._seed, self._bos_is_optional = stream.starts, seed, bos_is_optional
        self._held_starts, self._held_ends = np.array(held_out, np.int64).reshape(-1, 2).T
        # This is the number of held-out tokens before each span, and before the stream's end.
        self._removed = np.concatenate([[0], np.cumsum(self._held_ends - self._held_starts)])
        self._gaps = self._held_starts - self._removed[:-1]  # the offset of each span
        self.n_tokens = len(stream.tokens) - int(self._removed[-1])

    def positions(self, step: int, count: int, length: int) -> NDArray[np.int64]:
        """Return the positions of each window's tokens: (count, length)."""
        firsts = np.array(
            [self._offset(step, row, count, length) for row in range(count)], np.int64
        )
        offsets = (firsts[:, None] + np.arange(length)) % self.n_tokens
        return np.asarray(offsets + self._removed[np.searchsorted(self._gaps, offsets, "right")])

    def _offset(self, step: int, row: int, count: int, length: int) -> int:
        starts, key = self._starts, (self._seed, step, row)
        # With few documents the share is lower, or their beginnings would be memorised.
        threshold = DOCUMENT_START_SHARE * min(self.n_tokens, 8 * len(starts) * length)
        if _hash(self.n_tokens, "opening", *key) < threshold:
            start = starts[_hash(len(starts), "document", *key)]
            n_before = np.searchsorted(self._held_starts, start, side="right")
            if not n_before or start >= self._held_ends[n_before - 1]:
                return int(start - self._removed[n_before]) + self._skip_bos(*key)
        return _hash(self.n_tokens, "offset", *key)

    def _skip_bos(self, *key: int) -> int:
        """If BOS is optional, half of the windows that start a document start one token later."""
        return _hash(2, "bare", *key) if self._bos_is_optional else 0


class EvenWindows(RandomWindows):
    """Windows in a low-discrepancy order, so that little is seen twice while some is unseen."""

    def _offset(self, step: int, row: int, count: int, length: int) -> int:
        index = step * count + row
        fraction = (_hash(2**64, "first", self._seed) + index * GOLDEN_RATIO) % 2**64
        offset = fraction * self.n_tokens >> 64
        if index % round(1 / DOCUMENT_START_SHARE):
            return offset
        # This window moves back to the start of its document, if that is near.
        position = offset + int(self._removed[np.searchsorted(self._gaps, offset, side="right")])
        document = np.searchsorted(self._starts, position, side="right") - 1
        distance = position - int(self._starts[document]) if document >= 0 else length
        if distance >= length // 2:
            return offset
        return offset - distance + self._skip_bos(self._seed, index)


def padded(rows: Iterable[NDArray[np.integer]]) -> Batch:
    """Return the batch, (rows, longest - 1), in which each row's targets are its next tokens."""
    rows = list(rows)
    ids = np.full((len(rows), max(map(len, rows))), IGNORED, np.int32)
    for line, row in zip(ids, rows, strict=True):
        line[: len(row)] = row
    return np.maximum(ids[:, :-1], 0), ids[:, 1:].copy()


def _validation_spans(
    stream: TokenStream, budget: int, context: int, seed: int
) -> tuple[list[Span], int]:
    """Return a span in each equal part of the stream, and the number of targets in one.

    A span starts and ends between documents where that is near, so a list loses whole entries.
    """
    budget = min(budget, VALIDATION_TOKENS)
    width = min(context, budget, max(MIN_SPAN_TOKENS, budget // MIN_SPANS))
    count = min(budget // width, len(stream.tokens) // (width + 1))

    def snap(position: int, limit: int) -> int:
        later = stream.starts[np.searchsorted(stream.starts, position) :]
        is_near = len(later) and later[0] <= min(limit, position + width)
        return int(later[0]) if is_near else position

    spans = []
    for part in range(count):
        first, end = (len(stream.tokens) * edge // count for edge in (part, part + 1))
        latest = end - width - 1
        start = snap(first + _hash(latest - first + 1, "validation", seed, part), latest)
        spans.append((start, snap(start + width + 1, end)))
    return spans, width


def _conversations(stream: TokenStream) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the key of each conversation, and the index of each row's conversation."""
    keys = stream.tokens[stream.starts].astype(np.int64) - ROW_HEADER
    if not keys.any():  # Older versions have no keys, and each row is its own conversation.
        keys = np.arange(1, len(keys) + 1)
    return keys[keys > 0], np.cumsum(keys > 0) - 1


def _chat_batch(stream: TokenStream, rows: Iterable[int]) -> Batch:
    starts = stream.starts
    spans = ((starts[it] + 1, starts[it + 1] if it + 1 < len(starts) else None) for it in rows)
    tokens, targets = padded(stream.tokens[start:end] for start, end in spans)
    return tokens % LEARNT, np.where(targets >= LEARNT, targets - LEARNT, IGNORED)


def _shuffled(index: int, count: int, *key: object) -> int:
    """Return where a random permutation of range(count) sends ``index``, with no table of it.

    A Feistel network permutes a square that covers the range, until the result falls inside.
    """
    side = int(count**0.5) + 1
    while True:
        high, low = divmod(index, side)
        for turn in range(4):
            high, low = low, (high + _hash(side, "order", *key, turn, low)) % side
        index = high * side + low
        if index < count:
            return index


def _hash(limit: int, *key: object) -> int:
    """Return a number in range(limit). Saved runs rely on every ``key`` staying as it is."""
    digest = hashlib.blake2b(" ".join(map(str, key)).encode(), digest_size=16).digest()
    return int.from_bytes(digest, "little") % limit
