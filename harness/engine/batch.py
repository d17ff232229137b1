"""Running the rows of a batch as concurrent requests, and giving their results in order."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from harness.engine.choice import ChoiceRequest
from harness.engine.request import FinishReason, GenerationRequest, Group, Logprob
from harness.engine.runner import Runner
from harness.errors import HarnessError, UsageError

if TYPE_CHECKING:
    from harness.chat.parser import ToolCall
    from harness.engine.rows import Row

BATCHES_AHEAD = 16  # This bounds the results that wait behind one long row.

RowRequest = GenerationRequest | ChoiceRequest


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The result for one row of a batch.

    Attributes:
        prompt_tokens: The token ids of the prompt, after any chat template.
        text: The new text. With ``choices``, it is the likeliest choice.
        tokens: The new token ids, without the stop token.
        finish_reason: "stop", "length" or "context", as for a ``TextStream``, or "error".
        seed: The seed of this row.
        logprobs: An entry for each of ``tokens``, if ``logprobs`` was set.
        error: Why the row failed, or None.
        id: The record's own ``id`` field, if it has one.
        reference: The reply that came with the row, which the model did not see.
        reasoning: What a reasoning model wrote before its answer.
        tool_calls: The reply's tool calls.
        prompt_logprobs: An entry for each prompt token but the first, if that setting was given.
        probabilities: With ``choices``, the probability of each.
    """

    prompt_tokens: list[int]
    text: str
    tokens: list[int]
    finish_reason: FinishReason
    seed: int
    logprobs: list[Logprob] | None = None
    error: str | None = None
    id: Any = None
    reference: str | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None
    probabilities: dict[str, float] | None = None


def run_batch(
    runner: Runner,
    rows: Iterable[Row | None],
    request_for: Callable[[Row, int], RowRequest],
    first_seed: int,
    size: int,
) -> Iterator[Completion]:
    """Run ``request_for(row, seed)`` for each row, ``size`` at a time, and yield them in order.

    None stands for a row that has not arrived yet, so that the rows in progress can go on.
    """
    batch, unread = _Batch(runner, request_for, first_seed), iter(rows)
    try:
        while True:
            while len(batch.active) < size and len(batch.done) < BATCHES_AHEAD * size:
                try:
                    row = next(unread)
                except StopIteration:
                    yield from batch.drain()
                    return
                except Exception:
                    yield from batch.drain()  # The rows before the fault are still answered.
                    raise
                if row is None:
                    break
                batch.add(row)
                yield from batch.results()
            batch.advance()
            yield from batch.results()
    finally:
        for request in batch.active:
            request.on_progress = None
            runner.abort(request)


class _Batch:
    def __init__(
        self, runner: Runner, request_for: Callable[[Row, int], RowRequest], first_seed: int
    ) -> None:
        self._runner, self._request_for, self._group = runner, request_for, Group()
        self._unanswered: deque[Row] = deque()
        self._progressed: deque[RowRequest] = deque()
        self._next_seed, self._thread = first_seed, threading.get_ident()
        self.active: dict[RowRequest, int] = {}  # to its row's seed
        self.done: dict[int, Completion] = {}  # by that seed

    def add(self, row: Row) -> None:
        seed, self._next_seed = self._next_seed, self._next_seed + 1
        self._unanswered.append(row)
        try:
            if row.error:
                raise UsageError(row.error)
            request = self._request_for(row, seed)
        except HarnessError as error:
            self.done[seed] = _refusal(seed, error)
            return
        if request.finished:
            self.done[seed] = _completion(request, seed)
            return
        request.group, request.on_progress = self._group, partial(self._progressed.append, request)
        self.active[request] = seed
        self._runner.want(request, math.inf, self._thread)

    def advance(self) -> None:
        """Wait until some row has a new token, and collect the rows that have finished."""
        if self.active:
            self._runner.wait(self._group, self._progressed.__len__)
        for _ in range(len(self._progressed)):
            request = self._progressed.popleft()
            while request.pending_logits is not None and not request.finished:
                assert isinstance(request, GenerationRequest)
                request.sample_pending()
                if request.finished:
                    self._runner.abort(request)
            if request.finished and request in self.active:
                request.on_progress = None
                seed = self.active.pop(request)
                self.done[seed] = _completion(request, seed)

    def results(self) -> Iterator[Completion]:
        """The finished rows that have no unfinished row before them."""
        while done := self.done.pop(self._next_seed - len(self._unanswered), None):
            row = self._unanswered.popleft()
            if row.error_if_empty and done.finish_reason == "stop" and not done.tokens:
                done = replace(done, finish_reason="error", error=row.error_if_empty)
            yield replace(done, id=row.id, reference=row.reference)

    def drain(self) -> Iterator[Completion]:
        while self.active:
            self.advance()
            yield from self.results()


def _completion(request: RowRequest, seed: int) -> Completion:
    """A row's own fault is its result. One of the engine, or of the caller's code, is raised."""
    if request.error and (request.failed_externally or not isinstance(request.error, HarnessError)):
        raise request.take_error()
    if isinstance(request, ChoiceRequest):
        if request.error:
            return _refusal(seed, request.take_error())
        result = request.result()
        return Completion(
            prompt_tokens=result.prompt_tokens,
            text=result.choice,
            tokens=request.output_ids,
            finish_reason="stop",
            seed=seed,
            probabilities=result.probabilities,
        )
    error = str(request.take_error()) if request.error else None
    return Completion(
        prompt_tokens=request.prompt_ids,
        text="".join([output.text for output in request.outputs]),
        tokens=request.output_ids,
        finish_reason="error" if error else request.finish_reason or "error",
        seed=request.seed,
        logprobs=request.logprobs,
        error=error,
        reasoning="".join([output.reasoning for output in request.outputs]),
        tool_calls=request.detokenizer.tool_calls,
        prompt_logprobs=request.prompt_logprobs,
    )


def _refusal(seed: int, error: Exception) -> Completion:
    return Completion(
        prompt_tokens=[], text="", tokens=[], finish_reason="error", seed=seed, error=str(error)
    )
