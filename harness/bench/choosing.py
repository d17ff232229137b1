"""The choose workload: sorting queries into labels that a shared system prompt lists."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from harness.bench.contracts import Session, Unsupported, Workload, prompts
from harness.bench.model_session import engine_logits
from harness.errors import PromptTooLong
from harness.model import Model

TOKENS_PER_QUERY = 300  # roughly, of a query and the trie of the labels


def labels() -> list[str]:
    return list(prompts()["choose"]["labels"].split())


def conversation(number: int) -> list[dict[str, str]]:
    """A query starts with its number, so the prefix cache holds only the system prompt of it."""
    texts = prompts()["choose"]
    query = texts["queries"][number % len(texts["queries"])]
    return [
        {"role": "system", "content": "\n".join([texts["instruction"], *labels()])},
        {"role": "user", "content": f"{number}. {query}"},
    ]


class ChoiceSession(Session):
    """Calls ``Model.choose`` for one query at a time. The warm-up computes the system prompt."""

    def __init__(self, model: Model) -> None:
        self._model, self._numbers = model, itertools.count(1)

    def run(self, workload: Workload) -> None:
        try:
            for number in itertools.islice(self._numbers, workload.length):
                self._model.choose(conversation(number), labels())
        except PromptTooLong:
            raise Unsupported("the list of labels does not fit in the model's context") from None

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return engine_logits(self._model._engine, tokens)
