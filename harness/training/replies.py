"""Answering the conversations of a test set, and comparing the answers with its replies."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from harness.chat.messages import Message, Tool
from harness.engine.batch import Completion
from harness.errors import UsageError
from harness.model import Model
from harness.training.classification import Prediction, classification_report
from harness.training.data.conversations import END_OF_REASONING
from harness.training.data.corpus import Corpus, reply_indices
from harness.training.settings import DataSettings

OnProgress = Callable[[int, int], None]  # It gets the answers so far, and the total.

REPLIES_AT_ONCE = 64
GREEDY: dict[str, Any] = {"temperature": 0, "repetition_penalty": 1}  # whatever the model asks for
CALL_TOKENS, REASONING_TOKENS = 32, 1024  # room for a tool call's tags and keys, and for thinking


class _Question(NamedTuple):
    place: str
    messages: Sequence[Message]  # The last is the reply, which stream_batch holds back.
    tools: Sequence[Tool]

    @property
    def prompt_text(self) -> str:
        return str(self.messages[-2]["content"])

    @property
    def calls(self) -> list[Any]:
        return list(self.messages[-1].get("tool_calls", []))

    @property
    def expected(self) -> str:
        return _comparable(self.messages[-1]["content"], self.calls)


class Questions:
    """Each conversation of a file, up to its last reply."""

    def __init__(self, settings: DataSettings, flag: str) -> None:
        """``flag`` is the option that asked for them, for errors."""
        corpus = Corpus(settings.dataset, settings)
        if not corpus.holds_chats():
            raise UsageError(f"{corpus.name} has no replies to compare with. Leave out {flag}.")
        self._template = settings.template
        self._questions = [
            _Question(record.place, messages[: reply_indices(messages)[-1] + 1], tools)
            for record, (messages, tools) in corpus.conversations()
        ]
        if not self._questions:
            raise UsageError(
                " ".join([f"{corpus.name} has no reply to compare with.", *corpus.notes()])
            )

    def exact_matches(self, model: Model, progress: OnProgress) -> dict[str, Any]:
        """Generate each reply greedily, and compare it with the data's."""
        tokenizer, total = model.tokenizer, len(self._questions)
        misses, may_think = [], "think" in (tokenizer.chat_template or "").lower()
        for start in range(0, total, REPLIES_AT_ONCE):
            questions = self._questions[start : start + REPLIES_AT_ONCE]
            # A longer reply could not match, even if it were spelt in a few more tokens.
            limit = 16 + max(
                2 * len(tokenizer.encode(it.expected)) + CALL_TOKENS * len(it.calls)
                for it in questions
            )
            if may_think:
                limit += REASONING_TOKENS
            answers = self._answers(model, questions, max_tokens=limit, **GREEDY)
            for done, (question, reply) in enumerate(answers, start + 1):
                expected, got = question.expected, _comparable(reply.text, reply.tool_calls)
                if reply.error or reply.finish_reason != "stop" or got != expected:
                    miss = {"place": question.place, "prompt_text": question.prompt_text}
                    misses.append(miss | {"expected": expected, "got": got, "error": reply.error})
                progress(done, total)
        matches = total - len(misses)
        return {
            "examples": total,
            "matches": matches,
            "exact_match": matches / total,
            "misses": misses,
        }

    def __len__(self) -> int:
        return len(self._questions)

    def outside(self, labels: Sequence[str]) -> list[str]:
        """Return each reply that is none of the labels."""
        known = {label.strip() for label in labels}
        return [it.expected for it in self._questions if it.expected not in known]

    def classify(self, model: Model, labels: Sequence[str], progress: OnProgress) -> dict[str, Any]:
        """Choose each reply among the labels, and compare it with the data's."""
        predictions = []
        for question, reply in self._answers(model, self._questions, choices=labels):
            probability = reply.probabilities[reply.text] if reply.probabilities else None
            got = None if reply.error else reply.text.strip()
            asked = question.place, question.prompt_text, question.expected
            predictions.append(Prediction(*asked, got, probability, reply.error))
            progress(len(predictions), len(self._questions))
        return classification_report(predictions, map(str.strip, labels))

    def _answers(
        self, model: Model, questions: list[_Question], **keywords: Any
    ) -> Iterator[tuple[_Question, Completion]]:
        rows = ({"messages": it.messages, "tools": it.tools} for it in questions)
        # The messages have their system prompt already, so the model's own must not be added.
        replies = model.stream_batch(rows, template=self._template, system="", **keywords)
        return zip(questions, replies, strict=True)


def _comparable(text: str, calls: list[Any]) -> str:
    """Return a reply without its reasoning, and with its tool calls in one canonical spelling."""
    lines = [text.rpartition(END_OF_REASONING)[2].strip()]
    for function in (call["function"] for call in calls):
        given = function["arguments"]
        arguments = json.loads(given) if isinstance(given, str) else given
        lines.append(function["name"] + json.dumps(arguments, ensure_ascii=False, sort_keys=True))
    return "\n".join(filter(None, lines))
