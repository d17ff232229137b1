"""Deciding whether a data set's replies are the labels of a classifier."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from harness.chat.messages import Message
from harness.formats.labels import LabelRecord
from harness.training.data.corpus import reply_indices
from harness.training.settings import DataSettings

MAX_LABELS, MAX_LABEL_LENGTH = 1000, 100
MIN_MEAN_REPLIES = 4  # for each label
# The share of replies that answer only one prompt estimates how often new data would need a reply
# outside the set (Good-Turing). Copies of a row are one prompt, so repeating free text is no help.
MAX_SINGLETON_SHARE = 0.05


class LabelCounter:
    """Counts replies in bounded memory, and gives up at the first that cannot be a label."""

    def __init__(self) -> None:
        self._is_free_text = False
        self._spellings = defaultdict[str, Counter[str]](Counter)  # by the reply, stripped
        self._prompts = defaultdict[str, set[int]](set)  # the hashes of up to two for each reply
        self._systems: set[str | None] = set()  # up to two

    def add(self, messages: Sequence[Message]) -> None:
        if self._is_free_text:
            return
        if len(self._systems) < 2:
            self._systems.add(messages[0]["content"] if messages[0]["role"] == "system" else None)
        for index in reply_indices(messages):
            reply = messages[index]
            label = reply["content"].strip()
            self._spellings[label][reply["content"]] += 1
            if len(self._prompts[label]) < 2:
                self._prompts[label].add(hash(tuple(it["content"] for it in messages[:index])))
            self._is_free_text |= not _may_be_label(reply) or len(self._spellings) > MAX_LABELS

    def record(self, settings: DataSettings) -> LabelRecord | None:
        """Return the labels, each in its commonest spelling, or None if replies are free text."""
        counts = {label: spellings.total() for label, spellings in self._spellings.items()}
        total = sum(counts.values())
        singletons = sum(n for label, n in counts.items() if len(self._prompts[label]) == 1)
        is_fixed_set = 2 <= len(counts) <= total / MIN_MEAN_REPLIES
        if self._is_free_text or not is_fixed_set or singletons > MAX_SINGLETON_SHARE * total:
            return None
        labels = tuple(self._spellings[label].most_common(1)[0][0] for label in sorted(counts))
        system = next(iter(self._systems)) if len(self._systems) == 1 else settings.system
        return LabelRecord(labels, settings.input_column, settings.output_column, system)


def _may_be_label(reply: Message) -> bool:
    text = reply["content"].strip()
    is_short_line = 0 < len(text) <= MAX_LABEL_LENGTH and "\n" not in text
    has_reasoning = reply.get("reasoning_content") or "</think>" in text
    return is_short_line and not has_reasoning and not reply.get("tool_calls")
