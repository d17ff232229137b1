"""The user's handle on one generation request, for a thread or for an asyncio task."""

from __future__ import annotations

import threading
import time
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

from harness.engine.request import FinishReason, GenerationRequest, Logprob, Output, Prompt
from harness.engine.runner import Runner
from harness.errors import UsageError

if TYPE_CHECKING:
    from harness.chat.parser import ToolCall

# A request may be this many tokens ahead of its reader. So it stays in the batch while the reader
# handles a token, and costs little if the reader has gone away.
RUN_AHEAD = 64


class Delta(NamedTuple):
    """What one or more tokens added to a stream.

    Attributes:
        text: The new text of the answer.
        reasoning: The new text of the reasoning.
        logprobs: An entry for each new token. It is empty unless ``logprobs`` was set.
    """

    text: str
    reasoning: str
    logprobs: list[Logprob]


class TextStream(Iterator[str], AsyncIterator[str]):
    """The text that ``generate`` or ``chat`` writes. It is generated as you read it.

    Iterate with ``for`` or ``async for`` to get it piece by piece. The properties describe what has
    been read so far. A ``with`` or ``async with`` block closes the stream.
    """

    def __init__(self, runner: Runner, request: GenerationRequest) -> None:
        self._runner, self._request = runner, request
        self._lock = threading.RLock()  # Threads that read one stream take turns.
        self._run_ahead = RUN_AHEAD
        self._n_read = 0  # of the request's outputs
        self._closed = False
        self._first_read_at = self._last_read_at = 0.0

    def __next__(self) -> str:
        with self._lock:
            while self._wait():
                if text := self._read(1)[0].text:
                    return text
        raise StopIteration

    async def __anext__(self) -> str:
        while await self._wait_async():
            if text := self._read(1)[0].text:
                return text
        raise StopAsyncIteration

    def deltas(self) -> Iterator[Delta]:
        """Yield the output as ``Delta`` tuples, which add reasoning and log-probabilities."""
        while True:
            with self._lock:
                if not self._wait():
                    return
                delta = self._read_delta()
            yield delta

    async def adeltas(self) -> AsyncIterator[Delta]:
        """The same as ``deltas``, for asyncio."""
        while await self._wait_async():
            yield self._read_delta()

    def sibling(self, seed: int | None, prompt: Prompt | None = None) -> TextStream:
        """Return another stream with the same settings, and by default the same prompt.

        Call it before either is read. A constraint is not compiled again, and the scheduler counts
        the two streams as one client.
        """
        return TextStream(self._runner, self._request.sibling(seed, prompt))

    def close(self) -> None:
        """Stop early, from any thread. The properties keep what was read."""
        self._abort()
        with self._lock:  # A thread that is reading returns after the current pass.
            pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._abort()

    def __del__(self) -> None:
        self._abort()

    def _abort(self) -> None:
        self._closed = True
        if not self._request.finished:
            self._runner.abort(self._request)

    def _has_news(self) -> bool:
        request = self._request
        return (
            len(request.outputs) > self._n_read
            or request.finished
            or request.pending_logits is not None
        )

    def _wait(self) -> bool:
        """Block until the request has unread output. False if no more will come."""
        request = self._request
        if self._closed:
            return False
        try:
            self._runner.want(request, self._n_read + self._run_ahead, threading.get_ident())
            if len(request.outputs) > self._n_read:
                return True
            self._runner.wait(request.group, self._has_news)
            if len(request.outputs) == self._n_read and not request.finished:
                self._sample()
        except BaseException:
            self._abort()
            raise
        return self._has_unread()

    async def _wait_async(self) -> bool:
        """The same as ``_wait``, without blocking the event loop."""
        import asyncio

        request = self._request
        if request.on_progress:
            raise UsageError("Another task is waiting for this stream. Read it from one task.")
        await self._runner.wait_async(request, self._n_read + self._run_ahead, self._has_news)
        if len(request.outputs) == self._n_read and not request.finished:
            executor = (
                self._runner.slow_mask_executor if request.group.has_slow_constraint else None
            )
            await asyncio.get_running_loop().run_in_executor(executor, self._sample)
        elif not request.finished:
            self._runner.want(request, self._n_read + self._run_ahead, reader=None)
        return not self._closed and self._has_unread()

    def _sample(self) -> None:
        """Sample the token that the scheduler left to the reader."""
        request = self._request
        with self._lock:
            if request.pending_logits is not None and not request.finished:
                request.sample_pending()
                if request.finished:
                    self._runner.abort(request)

    def _has_unread(self) -> bool:
        """Once every output has been read, this raises the request's error, if it has one."""
        if len(self._request.outputs) > self._n_read:
            return True
        if self._request.error and not self._closed:
            raise self._request.take_error()
        return False

    def _read(self, count: int) -> list[Output]:
        """Take the next outputs, and mark them as read."""
        first = self._n_read
        self._n_read, self._last_read_at = first + count, time.perf_counter()
        if not first:
            self._first_read_at = self._last_read_at
        return self._request.outputs[first : first + count]

    def _read_delta(self) -> Delta:
        request, first = self._request, self._n_read
        outputs = self._read(len(request.outputs) - first)
        text, reasoning = (
            "".join(it.text for it in outputs),
            "".join(it.reasoning for it in outputs),
        )
        return Delta(text, reasoning, (request.logprobs or [])[first : self._n_read])

    @property
    def prompt_tokens(self) -> list[int]:
        """The token ids of the prompt, after any chat template."""
        return list(self._request.prompt_ids)

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the prefix cache."""
        return self._request.cached_tokens

    @property
    def draft_tokens(self) -> tuple[int, int]:
        """The counts of draft tokens that speculative decoding has (verified, accepted)."""
        return self._request.n_drafted, self._request.n_accepted

    @property
    def logprobs(self) -> list[Logprob] | None:
        """An entry for each of ``tokens``, or None unless the ``logprobs`` setting was given."""
        logprobs = self._request.logprobs
        return None if logprobs is None else logprobs[: self._n_read]

    @property
    def stop_logprob(self) -> Logprob | None:
        """The entry for the stop token, if one ended the text and ``logprobs`` was set."""
        return self._request.stop_logprob if self.finish_reason else None

    @property
    def prompt_logprobs(self) -> list[Logprob] | None:
        """An entry for each prompt token but the first, if ``prompt_logprobs`` was set."""
        return self._request.prompt_logprobs

    @property
    def text(self) -> str:
        """The new text so far, without the prompt, the reasoning or any tool calls."""
        return "".join([output.text for output in self._request.outputs[: self._n_read]])

    @property
    def reasoning(self) -> str:
        """What a reasoning model wrote before its answer. It is not part of ``text``."""
        return "".join([output.reasoning for output in self._request.outputs[: self._n_read]])

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The reply's tool calls, once it has ended."""
        return self._request.detokenizer.tool_calls if self.finish_reason else []

    @property
    def streamed_calls(self) -> tuple[ToolCall, ...]:
        """The tool calls that have begun. The last one's arguments may be incomplete."""
        return self._request.outputs[self._n_read - 1].calls if self._n_read else ()

    @property
    def reasoning_tokens(self) -> int:
        """How many tokens came before the end of the reasoning."""
        outputs = enumerate(self._request.outputs[: self._n_read], 1)
        return max((count for count, output in outputs if output.reasoning), default=0)

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the text, if one did."""
        return self._request.detokenizer.stop_string if self.finish_reason else None

    @property
    def tokens(self) -> list[int]:
        """The new token ids, without the stop token."""
        return self._request.output_ids[: self._n_read]

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the text ended, or None if it has not.

        It is "stop" after a stop token or a stop string, "length" at ``max_tokens``, and "context"
        when the context is full.
        """
        request = self._request
        is_all_read = len(request.output_ids) <= self._n_read == len(request.outputs)
        return request.finish_reason if is_all_read else None

    @property
    def seed(self) -> int:
        """The seed that was used. Give it again to repeat this text."""
        return self._request.seed

    @property
    def tokens_per_s(self) -> float | None:
        """The decoding speed, including the reader's own time. It is None before two tokens."""
        seconds = self._last_read_at - self._first_read_at
        return (self._n_read - 1) / seconds if seconds else None
