"""From JSON Lines with ``messages`` to a cache of marked tokens."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.errors import UsageError
from harness.text.messages import checked_messages as check_messages
from harness.text.tokenizer import Tokenizer
from harness.training.data import documents
from harness.training.data.cache import Stream, TokenCache
from harness.training.data.corpus import Corpus, Record
from harness.training.data.encoding import OPENING, Ids
from harness.training.data.turns import TurnMarker, replies

# In the cache each row is OPENER and then its ids, with LEARNT added to the assistant's.
OPENER, LEARNT = 1 << 29, 1 << 30
_READ = ("role", "content", "weight")
_CALLS = ("tool_calls", "function_call")


class Conversations:
    """A corpus that has been read through once, and so is known to be well formed."""

    def __init__(self, corpus: Corpus, context: int, advance: Callable[[int], None]) -> None:
        self._corpus, self._context, self._advance = corpus, context, advance
        digest, self.n_characters = hashlib.sha256(f"chats {context}".encode()), 0
        self._oddities: Counter[str] = Counter()
        for record in corpus.records(advance):
            messages = self._messages(record)
            self._note_oddities(record)
            digest.update(json.dumps(messages).encode())
            self.n_characters += sum(len(message["content"]) for message in messages)
        if not self.n_characters:
            raise UsageError(f"{corpus.name} has no text in any message. Give it conversations.")
        self._digest = digest.hexdigest()

    def notes(self) -> Iterator[str]:
        for what, count in (+self._oddities).items():
            yield f"In {self._corpus.name}, {what}: {count:,}."

    def _note_oddities(self, record: Record) -> None:
        messages = record.fields["messages"]
        self._corpus.note_unread(record.fields, ["messages"])
        for message in messages:
            self._corpus.note_unread(message, _READ)
        self._oddities["empty replies, which teach the model to say nothing"] += sum(
            not messages[place]["content"].strip() for place in replies(messages)
        )
        self._oddities["greetings that answer no prompt, and so are not learnt"] += (
            messages[0]["role"] == "assistant" and messages[0].get("weight") != 0
        )

    def _messages(self, record: Record) -> list[dict[str, Any]]:
        if not self._corpus.first_rules:
            _refuse_calls(record)
        return _messages(record)

    def blocks(self) -> Iterator[str]:
        """The messages as text, to learn a vocabulary from."""
        messages = (each for record in self._corpus.records() for each in self._messages(record))
        return documents.blocks(([message["content"]] for message in messages), "file")

    def tokenise(self, stem: Path, tokenizer: Tokenizer) -> Stream:
        cache = TokenCache(stem, self._digest, tokenizer, wide=True)
        if stream := cache.read():
            self._advance(self._corpus.n_bytes)
        else:
            tally: Counter[str] = Counter()
            stream = cache.write(self.rows(tokenizer, tally), tally)
        if not len(stream.starts):
            raise UsageError(
                f"In {self._corpus.name}, no reply starts within the context of "
                f"{self._context:,} tokens. Raise --ctx, or shorten the conversations."
            )
        return stream

    def rows(self, tokenizer: Tokenizer, tally: Counter[str]) -> Iterator[Ids]:
        """Each is OPENING, OPENER and the marked ids."""
        marker, longest = TurnMarker(tokenizer), self._context + 1  # the last is only a target
        for record in self._corpus.records(self._advance):
            try:
                rows = list(marker.rows(self._messages(record), longest))
            except UsageError as error:
                raise UsageError(f"{record.place}: {error}") from None
            kept = [(ids[:longest], learnt[:longest]) for ids, learnt in rows]
            kept = [(ids, learnt) for ids, learnt in kept if any(learnt)]
            tally["conversations"] += 1
            if len(rows[-1][0]) > longest:
                tally["cut" if kept else "dropped"] += 1
            for ids, learnt in kept:
                end = np.flatnonzero(learnt)[-1] + 1
                tally["longest"] = max(tally["longest"], int(end) - 1)
                marked = np.array(ids[:end]) + LEARNT * np.array(learnt[:end])
                yield np.array([OPENING, OPENER, *marked], np.int32)


def _refuse_calls(record: Record) -> None:
    given = record.fields.get("messages")
    for number, message in enumerate(given if isinstance(given, list) else [], 1):
        if isinstance(message, dict) and (key := next(filter(message.get, _CALLS), None)):
            raise UsageError(
                f'{record.place}: Message {number} has "{key}", which cannot be learnt. Write '
                'the call in its "content", as the model should say it, or leave the line out.'
            )


def _messages(record: Record) -> list[dict[str, Any]]:
    if "messages" not in record.fields:
        raise record.refusal('has no "messages" field')
    given = record.fields["messages"]
    try:
        check_messages(given)
    except UsageError as error:
        raise UsageError(f"{record.place}: {error}") from None
    for number, message in enumerate(given, 1):
        if message.get("weight") not in (None, 0, 1):
            raise UsageError(f'{record.place}: The "weight" of message {number} must be 0 or 1.')
    if not replies(given):
        raise record.refusal("has no assistant's reply to learn from")
    return [
        {"role": m["role"], "content": record.text(m["content"]), "weight": m.get("weight")}
        for m in given
    ]
