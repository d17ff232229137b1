"""OpenAI's Chat Completions and Completions protocols."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from harness.engine.request import Logprob
from harness.engine.stream import Delta, TextStream
from harness.server.exchange import Json
from harness.server.fields import ChatRequest, CompletionRequest
from harness.server.generation import CallDeltas, Fields, Generation
from harness.tokenizer.base import StreamDecoder, Tokenizer

EMPTY_DELTA = Delta("", "", [])


class _Choices(Generation[Fields]):
    id_prefix: str
    objects: tuple[str, str]  # what a whole response is called, and a chunk
    last_event = b"[DONE]"

    @abstractmethod
    def choice(self, index: int, stream: TextStream) -> Choice: ...

    @cached_property
    def _choices(self) -> list[Choice]:
        return [self.choice(index, stream) for index, stream in enumerate(self.streams)]

    def on_delta(self, index: int, delta: Delta) -> Iterator[Json]:
        for chunk in self._choices[index].chunks(delta):
            yield self._envelope([chunk])

    def on_finish(self, index: int) -> Iterator[Json]:
        last = self._choices[index].chunk(EMPTY_DELTA, last=True)
        yield self._envelope([last]) | {"timings": self.timings(index)}

    def on_end(self) -> Iterator[Json]:
        if (options := self.body.stream_options) and options.include_usage:
            yield self._envelope([]) | {"usage": self._usage()}

    def whole(self) -> Json:
        whole = self._envelope([choice.whole() for choice in self._choices])
        return whole | {"usage": self._usage(), "timings": self.timings(0)}

    def _envelope(self, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.id}",
            "object": self.objects[self.is_streaming],
            "created": self.created,
            "model": self.served.name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self.streams[:: self.body.n or 1]
        prompt = sum(len(stream.prompt_tokens) for stream in firsts)
        completion = sum(len(stream.tokens) for stream in self.streams)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(it.cached_tokens for it in firsts)},
        }


class ChatCompletions(_Choices[ChatRequest]):
    body_type = ChatRequest
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def choice(self, index: int, stream: TextStream) -> Choice:
        return ChatChoice(index, stream, self.served.tokenizer)


class Completions(_Choices[CompletionRequest]):
    body_type = CompletionRequest
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def choice(self, index: int, stream: TextStream) -> Choice:
        body, tokenizer = self.body, self.served.tokenizer
        choice = TextChoice(index, stream, tokenizer)
        choice.shows_control_tokens = body.skip_special_tokens is False
        if body.echo:
            prompt = body.prompts[index // (body.n or 1)]
            choice.echo = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
        return choice


class Choice(ABC):
    """Writes the output of one stream as one of a response's ``choices``."""

    def __init__(self, index: int, stream: TextStream, tokenizer: Tokenizer) -> None:
        self.index, self.stream, self._tokenizer = index, stream, tokenizer
        self._begun = False

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if any(delta):
            yield self.chunk(delta)

    @abstractmethod
    def chunk(self, delta: Delta, last: bool = False) -> Json: ...

    def whole(self) -> Json:
        stream = self.stream
        return self.chunk(Delta(stream.text, stream.reasoning, stream.logprobs or []), last=True)

    def _finish_reason(self) -> str:
        return "stop" if self.stream.finish_reason == "stop" else "length"

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) or self._tokenizer.piece(token).encode()

    def _name(self, token: int) -> str:
        r"""The token's text, or OpenAI's ``bytes:\xe4\xbd`` if it is not valid UTF-8 alone."""
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatChoice(Choice):
    def __init__(self, index: int, stream: TextStream, tokenizer: Tokenizer) -> None:
        super().__init__(index, stream, tokenizer)
        self._call_deltas = CallDeltas(stream)

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if not self._begun:  # The role goes alone: openai counts a first chunk's logprobs twice.
            yield self.chunk(EMPTY_DELTA)
        yield from super().chunks(delta)
        for index, call, is_new, arguments in self._call_deltas.take():
            news: Json = {"function": {"arguments": arguments}}
            if is_new:
                news = {**call, "function": {**call["function"], "arguments": arguments}}
            yield self.chunk(EMPTY_DELTA) | {"delta": {"tool_calls": [{"index": index, **news}]}}

    def chunk(self, delta: Delta, last: bool = False) -> Json:
        fields: Json = {} if self._begun else {"role": "assistant", "content": ""}
        fields |= {"content": delta.text} if delta.text else {}
        fields |= {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        reason, self._begun = self._finish_reason() if last else None, True
        if reason == "stop" and self.stream.tool_calls:
            reason = "tool_calls"
        asked = self.stream.logprobs is not None and (delta.logprobs or last)
        logprobs = {"content": list(map(self._entry, delta.logprobs))} if asked else None
        return {"index": self.index, "delta": fields, "logprobs": logprobs, "finish_reason": reason}

    def whole(self) -> Json:
        choice = super().whole()
        message = choice["message"] = choice.pop("delta")
        if calls := self.stream.tool_calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return choice

    def _entry(self, entry: Logprob) -> Json:
        def described(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": [*self._bytes(token)]}

        alternatives = [described(*pair) for pair in entry["top"]]
        return described(entry["token"], entry["logprob"]) | {"top_logprobs": alternatives}


class TextChoice(Choice):
    echo: str | None = None
    shows_control_tokens = False
    _offset = _echoed = 0  # of the next token in the text; the prompt's tokens still to be listed

    def chunk(self, delta: Delta, last: bool = False) -> Json:
        stream, text, entries = self.stream, delta.text, list[Any](delta.logprobs)
        if self.echo is not None and not self._begun:
            first = {"token": stream.prompt_tokens[0], "logprob": None, "top": None}
            text, entries = self.echo + text, [first, *(stream.prompt_logprobs or ()), *entries]
            self._echoed = len(stream.prompt_tokens)
        if last and stream.stop_logprob:  # scorers count on an entry for each step
            entries.append(stream.stop_logprob)
        self._begun = True
        return {
            "index": self.index,
            "text": text,
            "logprobs": None if stream.logprobs is None else self._columns(entries),
            "finish_reason": self._finish_reason() if last else None,
        }

    @cached_property
    def _decoder(self) -> StreamDecoder:
        """A decoder at the start of the returned text, which is after the prompt unless echoed."""
        decoder = StreamDecoder(self._tokenizer)
        if self.echo is None:
            for token in self.stream.prompt_tokens:
                decoder.push(token)
        return decoder

    def _columns(self, entries: list[Any]) -> Json:
        """A token that starts inside a character has the offset of that character."""
        offsets, control_ids = [], set(self._tokenizer.control_tokens.values())
        for entry in entries:
            offsets.append(self._offset)
            if self._echoed > 0 or self.shows_control_tokens or entry["token"] not in control_ids:
                self._offset += len(self._decoder.push(entry["token"]))
            self._echoed -= 1
        return {
            "tokens": [self._name(entry["token"]) for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": list(map(self._alternatives, entries)),
            "text_offset": offsets,
        }

    def _alternatives(self, entry: Any) -> dict[str, float] | None:
        """The likeliest tokens and the chosen one, by name.

        Two tokens can have one name, as ``A`` and the byte token ``<0x41>`` do. The chosen or
        else the likelier one keeps it, and the other is called ``token_id:N``.
        """
        if entry["top"] is None:
            return None
        owners = {self._name(entry["token"]): entry["token"]}
        alternatives: dict[str, float] = {}
        for token, logprob in [*entry["top"], (entry["token"], entry["logprob"])]:
            name = self._name(token)
            owns_name = owners.setdefault(name, token) == token
            alternatives[name if owns_name else f"token_id:{token}"] = logprob
        return alternatives
