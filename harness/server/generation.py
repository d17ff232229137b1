"""What the routes that generate share: making a request's streams, and reading them."""

from __future__ import annotations

import asyncio
import os
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeVar

from harness.engine.request import CutShort
from harness.engine.stream import Delta, TextStream
from harness.server.exchange import Exchange, Json, Service
from harness.server.fields import ChatRequest, Request

if TYPE_CHECKING:
    from harness.chat.parser import ToolCall

Fields = TypeVar("Fields", bound=Request)


class Generation(Exchange[Fields]):
    """A protocol writes the ``whole`` reply, and the events of a streamed one."""

    task = "generate"

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self.id, self.created = os.urandom(16).hex(), int(time.time())
        self.streams: list[TextStream] = []  # one for each choice
        self._first_token_at: dict[int, float] = {}
        self._finished_at: dict[int, float] = {}

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def on_delta(self, index: int, delta: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def on_finish(self, index: int) -> Iterable[Json]: ...

    def on_end(self) -> Iterable[Json]:
        """The events that follow the last choice."""
        return ()

    def read(self, fields: Json) -> Fields:
        body = super().read(fields)
        body.check(fields)
        return body

    @property
    def n_choices(self) -> int:
        return self.body.choices

    def timings(self, index: int) -> Json:
        """A finished choice's speed, in llama-server's fields. Any wait counts as prompt time."""
        stream, finished = self.streams[index], self._finished_at[index]
        first = self._first_token_at.get(index, finished)
        n_prompt, n_generated = len(stream.prompt_tokens) - stream.cached_tokens, len(stream.tokens)
        prefill, decoding = first - self.arrived, finished - first
        return {
            "cache_n": stream.cached_tokens,
            "prompt_n": n_prompt,
            "prompt_ms": 1000 * prefill,
            "prompt_per_second": n_prompt / prefill,
            "predicted_n": n_generated,
            "predicted_ms": 1000 * decoding,
            "predicted_per_second": stream.tokens_per_s,
        }

    async def answer(self) -> Json | None:
        self.streams = await self.prepare(self._make_streams, self.body.is_constrained)
        async with AsyncExitStack() as streams:
            streams.callback(self._count_tokens)
            for stream in self.streams:
                await streams.enter_async_context(stream)
            if self.body.stream:
                await self.start_events()
            await asyncio.gather(*map(self._relay, range(len(self.streams))))
        if not self.body.stream:
            return self.whole()
        await self.send_events(self.on_end())
        return None

    def _make_streams(self) -> list[TextStream]:
        """This runs on a preparing thread, and stops between prompts if the client has gone."""
        streams = []
        for stream in self.body.streams(self.model, **self.service.defaults):
            if self.has_ended:
                return []
            streams.append(stream)
        return streams

    async def _relay(self, index: int) -> None:
        """Read one choice to its end, and send its events if the reply is streamed."""
        with suppress(CutShort):  # The choice then ends with "length".
            async for delta in self.streams[index].adeltas():
                if index not in self._first_token_at:
                    self._first_token_at[index] = now = time.perf_counter()
                    self.service.metrics.first_token_seconds.observe(now - self.arrived)
                if self.is_streaming:
                    await self.send_events(self.on_delta(index, delta))
        self._finished_at[index] = time.perf_counter()
        if self.is_streaming and self.streams[index].finish_reason:
            await self.send_events(self.on_finish(index))

    def _count_tokens(self) -> None:
        for stream in self.streams:
            counts = len(stream.prompt_tokens), stream.cached_tokens, len(stream.tokens)
            self.service.metrics.count_tokens(*counts)


class CallDeltas:
    """Keeps track of how much of a stream's tool calls has been sent."""

    def __init__(self, stream: TextStream) -> None:
        self._stream, self.sent = stream, list[int]()  # the length of each call's arguments

    def take(self) -> Iterator[tuple[int, ToolCall, bool, str]]:
        """For each changed call: its index, the call, whether it is new, and its new arguments."""
        for index, call in enumerate(self._stream.streamed_calls):
            arguments, is_new = call["function"]["arguments"], index == len(self.sent)
            if is_new:
                self.sent.append(0)
            news, self.sent[index] = arguments[self.sent[index] :], len(arguments)
            if is_new or news:
                yield index, call, is_new, news


@dataclass
class Part:
    """Some reasoning, some text, or a tool call."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    pieces: list[str] = field(default_factory=list)  # of the text, or of the call's arguments
    call_id: str = ""
    name: str = ""  # of the tool

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class PartedReply(Generation[ChatRequest]):
    """One reply that is a list of parts, each of which is opened, extended and closed in turn."""

    body_type = ChatRequest
    shows_reasoning = True

    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self.parts: list[Part] = []
        self._call_deltas: CallDeltas | None = None  # None until the first events are sent

    @abstractmethod
    def started(self) -> Iterable[Json]: ...

    @abstractmethod
    def opened(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def extended(self, part: Part, piece: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def reply(self) -> Json:
        """The reply that ``parts`` make."""

    def read_as_chat(self, fields: Json, translated: Json) -> ChatRequest:
        """A chat field such as ``seed`` applies too, unless the protocol's own field is given."""
        given = {name: value for name, value in translated.items() if value is not None}
        return super().read(fields | given | {"n": 1})

    @property
    def stream(self) -> TextStream:
        return self.streams[0]

    def whole(self) -> Json:
        stream = self.stream
        if stream.reasoning and self.shows_reasoning:
            self.parts.append(Part(0, "reasoning", [stream.reasoning]))
        if stream.text or not stream.tool_calls:
            self.parts.append(Part(len(self.parts), "text", [stream.text]))
        for call in stream.tool_calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            self.parts.append(Part(len(self.parts), "call", [arguments], call["id"], name))
        return self.reply()

    def on_delta(self, index: int, delta: Delta) -> Iterator[Json]:
        if self._call_deltas is None:
            self._call_deltas = CallDeltas(self.stream)
            yield from self.started()
        follows_calls = bool(self._call_deltas.sent)  # Then the open call must be finished first.
        if self.shows_reasoning:
            yield from self._add_text("reasoning", delta.reasoning)
        yield from self._add_text("text", "" if follows_calls else delta.text)
        for _, call, is_new, arguments in self._call_deltas.take():
            if is_new:
                name = call["function"]["name"]
                yield from self._open(Part(len(self.parts), "call", [], call["id"], name))
            yield from self._extend(arguments)
        yield from self._add_text("text", delta.text if follows_calls else "")

    def on_finish(self, index: int) -> Iterator[Json]:
        yield from self.on_delta(index, Delta("", "", []))
        if all(part.kind == "reasoning" for part in self.parts):  # An empty answer is a part too.
            yield from self._open(Part(len(self.parts), "text"))
        yield from self.closed(self.parts[-1])

    def _add_text(self, kind: Literal["reasoning", "text"], text: str) -> Iterator[Json]:
        if text and not (self.parts and self.parts[-1].kind == kind):
            yield from self._open(Part(len(self.parts), kind))
        yield from self._extend(text)

    def _open(self, part: Part) -> Iterator[Json]:
        if self.parts:
            yield from self.closed(self.parts[-1])
        self.parts.append(part)
        yield from self.opened(part)

    def _extend(self, piece: str) -> Iterator[Json]:
        if piece:
            self.parts[-1].pieces.append(piece)
            yield from self.extended(self.parts[-1], piece)
