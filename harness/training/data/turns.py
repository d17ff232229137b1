"""A conversation's tokens, and which of them are the assistant's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness.errors import UsageError
from harness.text.chat import ChatTemplate
from harness.text.messages import Tool
from harness.text.tokenizer import Tokenizer

# Of a prompt's last tokens, this many may change once the reply follows: they merge with its
# first characters, or they are an opening that the template writes only in a prompt.
LOOSE_TOKENS = 8

Row = tuple[list[int], list[bool]]  # ids, and whether each is to be learnt


def replies(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The places of the messages to learn. An opening greeting answers no prompt."""
    return [
        place
        for place, message in enumerate(messages)
        if place and message["role"] == "assistant" and message.get("weight") != 0
    ]


class TurnMarker:
    """Needs no markup in the template: a reply is what follows the prompt that `chat` would give
    for it, up to the token at which `chat` would stop. A message cannot spell such a token.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._template, self._stop_ids = ChatTemplate(tokenizer), tokenizer.stop_ids

    def rows(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool], longest: int
    ) -> Iterator[Row]:
        """One row, unless the template rewrites earlier turns. It ends once past ``longest``."""
        ids: list[int] = []
        learnt: list[bool] = []
        for place in replies(messages):
            through, start = self._through_reply(messages, tools, place)
            if through[: len(ids)] != ids:
                yield ids, learnt
                learnt = []
            learnt += [index >= start for index in range(len(learnt), len(through))]
            if len(ids := through) > longest:
                break
        yield ids, learnt

    def _through_reply(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Tool], place: int
    ) -> tuple[list[int], int]:
        """The ids up to the end of this reply's turn, and the index at which the reply starts."""
        prompt, ids = (
            self._template.ids(messages[:end], tools=tools) for end in (place, place + 1)
        )
        pairs = enumerate(zip(prompt, ids, strict=False))
        start = next((at for at, (a, b) in pairs if a != b), len(prompt))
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
