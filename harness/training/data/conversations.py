"""Tokenising conversations through the chat template, with a loss mask over the replies."""

from __future__ import annotations

import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.chat.messages import Message, Tool
from harness.chat.template import ChatTemplate
from harness.data.documents import START_ID, Ids, document_blocks
from harness.data.readers import Advance, ignore
from harness.engine.prefix_cache import shared_length
from harness.errors import UsageError
from harness.tokenizer.base import Tokenizer
from harness.training.data.cache import TokenCache, TokenStream
from harness.training.data.corpus import Corpus, reply_indices
from harness.training.data.labels import LabelCounter

# Of a prompt's last tokens, this many may change once the reply follows: they merge with its
# first characters, or they are an opening that the template writes only in a prompt.
LOOSE_TOKENS = 8
END_OF_REASONING = "</think>"  # in data that keeps a reply's reasoning in its content

# A cached row is ROW_HEADER and then its ids, with LEARNT added to those that the loss covers. A
# conversation's first header also holds a key above 0, which any copy of the conversation shares.
ROW_HEADER, LEARNT = 1 << 29, 1 << 30

Row = tuple[list[int], list[bool]]  # ids, and the loss mask


class Conversations:
    """A corpus of chats. Making one reads it through, to check it and take its digest."""

    def __init__(self, corpus: Corpus, context: int, advance: Advance = ignore) -> None:
        self._corpus, self._context, self._advance = corpus, context, advance
        digest, self.n_characters = hashlib.sha256(f"chats {context}".encode()), 0
        self.label_counter = LabelCounter()
        for _, (messages, tools) in corpus.conversations(advance):
            self.label_counter.add(messages)
            digest.update(json.dumps([*messages, *tools]).encode())
            self.n_characters += sum(len(_text(message)) for message in messages)
        if not self.n_characters:
            raise UsageError(" ".join([f"{corpus.name} has no reply to learn.", *corpus.notes()]))
        self._digest = digest.hexdigest()

    def blocks(self) -> Iterator[str]:
        """Yield the messages as text, to learn a vocabulary from."""
        messages = (each for _, it in self._corpus.conversations() for each in it.messages)
        return document_blocks(([_text(message)] for message in messages), "file")

    def tokenise(self, stem: Path, tokenizer: Tokenizer) -> TokenStream:
        cache = TokenCache(stem, self._digest, tokenizer, wide=True)
        if stream := cache.read():
            self._advance(self._corpus.n_bytes)
        else:
            counts: Counter[str] = Counter()
            stream = cache.write(self.rows(tokenizer, counts), counts)
        if not len(stream.starts):
            raise UsageError(
                f"In {self._corpus.name}, no reply starts within the context of "
                f"{self._context:,} tokens. Raise --ctx, or shorten the conversations."
            )
        return stream

    def rows(self, tokenizer: Tokenizer, counts: Counter[str]) -> Iterator[Ids]:
        """Yield each row as the cache takes it, after START_ID."""
        for rows, _ in self.masked_rows(tokenizer, counts):
            for index, (ids, mask) in enumerate(rows):
                counts["longest"] = max(counts["longest"], len(ids) - 1)
                header = ROW_HEADER + (0 if index else self._key(rows))
                flagged = np.array(ids) + np.where(mask, LEARNT, 0)
                yield np.array([START_ID, header, *flagged], np.int32)

    def _key(self, rows: list[Row]) -> int:
        """A collision is harmless: two conversations are then held out together or not at all."""
        return 1 + zlib.crc32(repr(rows).encode()) % (ROW_HEADER - 1)

    def masked_rows(
        self, tokenizer: Tokenizer, counts: Counter[str]
    ) -> Iterator[tuple[list[Row], int | None]]:
        """Yield each conversation's rows, cut to the context, and the bytes of its replies.

        The bytes are None if part of a reply is in no row. ``counts`` records such losses.
        """
        masker = self._masker(tokenizer)
        longest = self._context + 1  # The last token is only a target.
        for record, (messages, tools) in self._corpus.conversations(self._advance):
            indices = reply_indices(messages)
            with record.named_in_errors():
                rows = list(masker.rows(messages, tools, longest))
                unwritten = sum(masker.drops_reasoning(messages, tools, at) for at in indices)
            kept = []
            for ids, mask in rows:
                targets = np.flatnonzero(mask[:longest])
                if len(targets):  # The row ends at its last target.
                    kept.append((ids[: targets[-1] + 1], mask[: targets[-1] + 1]))
            counts["conversations"] += 1
            if unwritten:
                counts["unwritten reasoning"] += unwritten
            is_cut = len(rows[-1][0]) > longest
            if is_cut:
                counts["cut" if kept else "dropped"] += 1
            texts = (
                messages[at].get("reasoning_content", "") + _text(messages[at]) for at in indices
            )
            n_bytes = sum(len(text.encode(errors="replace")) for text in texts)
            yield kept, None if is_cut or unwritten else n_bytes

    def _masker(self, tokenizer: Tokenizer) -> ReplyMasker:
        return ReplyMasker(tokenizer)


class ReplyMasker:
    """Finds the tokens of replies, with no need for {% generation %} tags in the template.

    A reply is what follows the prompt that ``chat`` would give for it, up to the first stop token.
    A message's own text cannot spell such a token.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._template, self._stop_ids = ChatTemplate(tokenizer), tokenizer.stop_ids

    def rows(
        self, messages: Sequence[Message], tools: Sequence[Tool], longest: int
    ) -> Iterator[Row]:
        """Yield one row, or more if the template rewrites earlier turns. Stop past ``longest``."""
        ids: list[int] = []
        mask: list[bool] = []
        for index in reply_indices(messages):
            extended, start = self._through_reply(messages, tools, index)
            if extended[: len(ids)] != ids:
                yield ids, mask
                mask = []
            ids = extended
            mask += [position >= start for position in range(len(mask), len(ids))]
            if len(ids) > longest:
                break
        yield ids, mask

    def drops_reasoning(
        self, messages: Sequence[Message], tools: Sequence[Tool], index: int
    ) -> bool:
        """True if this reply has reasoning that the template does not write."""
        reply = messages[index]
        reasoning, end, answer = reply["content"].partition(END_OF_REASONING)
        if reply.get("reasoning_content", "").strip():
            other = {**reply, "reasoning_content": _changed(reply["reasoning_content"])}
        elif end and reasoning.replace("<think>", "").strip():
            other = {**reply, "content": _changed(reasoning) + end + answer}
        else:
            return False
        ids, other_ids = (
            self._template.ids([*messages[:index], it], tools=tools) for it in (reply, other)
        )
        return ids == other_ids

    def _through_reply(
        self, messages: Sequence[Message], tools: Sequence[Tool], index: int
    ) -> tuple[list[int], int]:
        """Return the ids up to the end of this reply's turn, and where the reply starts."""
        prompt, ids = (
            self._template.ids(messages[:end], tools=tools) for end in (index, index + 1)
        )
        if ids[: len(prompt)] != prompt:
            ids = self._restore_prompt(messages[: index + 1], tools, prompt, ids)
        start = shared_length(prompt, ids)
        if not start or start < len(prompt) - LOOSE_TOKENS:
            raise UsageError(
                "The chat template rewrites a prompt once its reply follows, so the reply cannot "
                "be found. Give another with --template, or train on `text` records."
            )
        end = next((at for at in range(start, len(ids)) if ids[at] in self._stop_ids), None)
        if end is None:
            raise UsageError(
                "The chat template ends the assistant's turn with no stop token, so the model "
                "could not learn to stop. Give --template one that writes eos_token there."
            )
        return ids[: end + 1], start

    def _restore_prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool], prompt: list[int], ids: list[int]
    ) -> list[int]:
        """Return ``ids``, with everything before the final reply as it is in ``prompt``.

        Some templates write the system message or the tools only beside the last message. So the
        prompt is kept to the end of that message, which is found by changing how it ends.
        """
        *earlier, last, reply = messages
        changed = [*earlier, {**last, "content": _changed(last["content"])}]
        prompt_end, ids_end = (
            len(own) - shared_length(own[::-1], self._template.ids(other, tools=tools)[::-1])
            for own, other in ((prompt, changed), (ids, [*changed, reply]))
        )
        return prompt[:prompt_end] + ids[ids_end:]


def reasoning_notes(counts: Mapping[str, int]) -> Iterator[str]:
    if count := counts.get("unwritten reasoning"):
        yield (
            f"The chat template does not write reasoning, so that of {count:,} replies cannot be "
            "learnt or scored; their answers are. Give a --template that writes reasoning_content."
        )


def _text(message: dict[str, Any]) -> str:
    """Return the content and tool calls, as a template that knows no tools is given them."""
    calls = (json.dumps(it["function"], ensure_ascii=False) for it in message.get("tool_calls", ()))
    tagged = (f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return "\n".join(filter(None, [message["content"], *tagged]))


def _changed(text: str) -> str:
    """Return the text with another last character, to see where a template writes it."""
    return text + ("b" if text.rstrip().endswith("a") else "a")
