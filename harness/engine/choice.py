"""Choosing among options: a request that computes its prompt, and then the trie of the options."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.constraints import CONSTRAINTS
from harness.engine.options import PHRASE_END, JoinedPrompt, OptionSet
from harness.engine.prefix_cache import shared_length
from harness.engine.request import ModelInfo, Request
from harness.errors import PromptTooLong, UsageError
from harness.sampling import log_softmax, not_finite


@dataclass(frozen=True, kw_only=True)
class ChoiceResult:
    """The result of ``Model.choose``.

    Attributes:
        choice: The likeliest option, or the first of those that tie.
        probabilities: The probability of each option, in the order given. They sum to 1.
        prompt_tokens: The token ids of the prompt.
        cached_tokens: How many of those came from the prefix cache.
    """

    choice: str
    probabilities: dict[str, float]
    prompt_tokens: list[int] = field(repr=False)
    cached_tokens: int = field(repr=False, compare=False)


class ChoiceRequest(Request):
    """Scores the nodes of the trie in depth-first order, in one KV cache.

    ``token_ids`` is always the path to the next node. So the scheduler cuts the cache back at each
    fork, as it does after a rejected draft, and a preempted request resumes where it was.
    """

    decodes = False

    def __init__(
        self, prompt: JoinedPrompt, options: OptionSet, model: ModelInfo, cache_key: str | None
    ) -> None:
        self._options, self._trie = options, options.trie_after(prompt)
        super().__init__(prompt.fixed_ids + self._trie.stem, model)
        self._prompt, self._root = prompt, len(self.token_ids) - 1  # the position of the first node
        # The last token of an option is never computed.
        self.max_length = len(prompt.fixed_ids) + max(map(len, self._trie.paths)) - 1
        if self.max_length > self.max_context:
            raise PromptTooLong(
                f"The prompt and its longest option need {self.max_length:,} tokens, but there is "
                f"room for {self.max_context:,}. Shorten one of them."
            )
        self.stop_ids, self.cache_key = model.tokenizer().stop_ids, cache_key or ""
        self._n_scored = 0  # of the nodes
        self._logprobs = np.zeros(len(options.texts))  # of each option's tokens so far

    def lookahead(self) -> Iterator[tuple[int, int]]:
        nodes = self._trie.nodes
        for index in range(self._n_scored + 1, len(nodes)):
            yield self._root + nodes[index].depth, nodes[index].token

    def process(self, logits: NDArray[np.float32]) -> None:
        nodes = self._trie.nodes
        for row in logits:
            node = nodes[self._n_scored]
            self._logprobs[node.options] += self._logprobs_of(node.next_tokens, row)
            self._n_scored += 1
            if self._n_scored < len(nodes):
                self.logits_from = self._root + nodes[self._n_scored].depth
                self.token_ids[self.logits_from :] = [nodes[self._n_scored].token]
        if self._n_scored == len(nodes):
            self.logits_from = self._root + 1  # The prefix cache keeps the prompt alone.
            self.error = None if np.isfinite(self._logprobs.max()) else not_finite()
            self.finished = True

    def _logprobs_of(self, tokens: list[int], logits: NDArray[np.float32]) -> NDArray[np.float32]:
        with np.errstate(invalid="ignore"):  # NaN is reported at the end.
            logprobs = log_softmax(logits, np.float32)
            wanted = logprobs[tokens]
            if PHRASE_END in tokens:  # A token that goes on to a longer option is no end.
                ends = logprobs[np.setdiff1d(self._options.phrase_end_ids, tokens)]
                wanted[tokens.index(PHRASE_END)] = np.logaddexp.reduce(ends, dtype=np.float64)
        return wanted

    def result(self) -> ChoiceResult:
        """Call this once the request has finished. It raises the request's error, if any."""
        if self.error:
            raise self.take_error()
        weights, texts = np.exp(self._logprobs - self._logprobs.max()), self._options.texts
        return ChoiceResult(
            choice=texts[weights.argmax()],
            probabilities=dict(zip(texts, (weights / weights.sum()).tolist(), strict=True)),
            prompt_tokens=self._prompt.ids,
            cached_tokens=min(self.cached_tokens, len(self._prompt.ids)),
        )

    @property
    def output_ids(self) -> list[int]:
        """The tokens that the likeliest option adds to the prompt, without a stop token."""
        path = self._trie.paths[self._logprobs.argmax()]
        first = shared_length(list(self._prompt.join.ids), path)
        return [it for it in path[first:] if it != PHRASE_END and it not in self.stop_ids]


def require_unconstrained(settings: Mapping[str, Any]) -> None:
    """Nothing is sampled for a choice, so a constraint would be ignored."""
    if any(settings.get(name) is not None for name in CONSTRAINTS):
        raise UsageError("Choices cannot have a schema, a regex or a grammar too. Give only one.")
