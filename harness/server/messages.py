"""Anthropic's Messages protocol, translated to a chat request."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from harness.server.exchange import Json
from harness.server.fields import MAX_MESSAGES, ChatRequest
from harness.server.generation import Part, PartedReply
from harness.server.guards import NO_THREADS, Refusal, unsupported

UNSUPPORTED = ("mcp_servers", "container")
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
STOP_REASONS = {"length": "max_tokens", "context": "model_context_window_exceeded"}
DELTAS = {  # the type of a part's deltas, and the field that holds their text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str | None = None  # This and the next two are a tool_use block's.
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None  # This and the next are a tool_result block's.
    content: Any = None


class Message(Struct):
    role: str
    content: str | list[Block]


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputConfig(Struct):
    format: Json | None = None
    effort: str | None = None


class MessagesRequest(Struct):
    messages: Annotated[list[Message], Meta(max_length=MAX_MESSAGES)]
    system: str | list[Block] | None = None
    stop_sequences: list[str] | None = None
    tools: list[Json] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None


class Messages(PartedReply):
    def read(self, fields: Json) -> ChatRequest:
        request = msgspec.convert(fields, MessagesRequest)
        for name in filter(fields.get, UNSUPPORTED):
            raise unsupported(name, name)
        if fields.get("thread"):  # Its later requests would hold only their new messages.
            remedy = "Leave it out, and send the whole conversation."
            raise Refusal(400, f"thread is not supported. {remedy}", "thread", NO_THREADS)
        # Clients take the first block to be the answer, unless they have asked for thinking.
        self.shows_reasoning = request.thinking is not None and request.thinking.type != "disabled"
        is_set = "enable_thinking" in (self.service.defaults.get("variables") or {})
        messages = [{"role": "system", "content": _text(request.system)}] if request.system else []
        messages += [each for message in _turns(request.messages) for each in _translated(message)]
        output, choice = request.output_config or OutputConfig(), request.tool_choice
        is_single = choice and choice.disable_parallel_tool_use
        translated = {
            "messages": messages,
            "stop": request.stop_sequences,
            "tools": list(map(_tool, request.tools or [])) or None,
            "tool_choice": TOOL_CHOICES.get(choice.type, {"name": choice.name}) if choice else None,
            "parallel_tool_calls": None if is_single is None else not is_single,
            "response_format": output.format or fields.get("output_format"),
            "enable_thinking": None if is_set and not request.thinking else self.shows_reasoning,
            "reasoning_effort": output.effort,
        }
        return self.read_as_chat(fields, translated)

    def reply(self) -> Json:
        content = list(map(_block, self.parts))
        return self._message() | self._ending() | {"content": content, "timings": self.timings(0)}

    def started(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def opened(self, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": part.index, "content_block": _block(part)}

    def extended(self, part: Part, piece: str) -> Iterator[Json]:
        kind, field = DELTAS[part.kind]
        delta = {"type": kind, field: piece}
        yield {"type": "content_block_delta", "index": part.index, "delta": delta}

    def closed(self, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": part.index}

    def on_end(self) -> Iterator[Json]:
        fields = {"delta": self._ending(), "usage": self._usage(), "timings": self.timings(0)}
        yield {"type": "message_delta", **fields}
        yield {"type": "message_stop"}

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.served.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        stream = self.stream
        usual = "tool_use" if stream.tool_calls else "end_turn"
        reason = STOP_REASONS.get(str(stream.finish_reason), usual)
        return {
            "stop_reason": "stop_sequence" if stream.stop_string else reason,
            "stop_sequence": stream.stop_string,
        }

    def _usage(self) -> Json:
        """Unlike OpenAI's, these input tokens leave out the cached ones."""
        stream = self.stream
        return {
            "input_tokens": len(stream.prompt_tokens) - stream.cached_tokens,
            "cache_read_input_tokens": stream.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(stream.tokens),
        }


class CountTokens(Messages):
    needs_weights = False

    async def answer(self) -> Json:
        encode = partial(self.body.prompt_ids, self.served.tokenizer, self.service.defaults)
        return {"input_tokens": len(await self.prepare(encode))}


def _turns(messages: list[Message]) -> Iterator[Message]:
    """As at Anthropic, consecutive messages of one role are a single turn."""
    for role, group in groupby(messages, lambda message: message.role):
        yield Message(role, [block for message in group for block in _blocks(message.content)])


def _blocks(content: str | list[Block]) -> list[Block]:
    return [Block("text", content)] if isinstance(content, str) else content


def _translated(message: Message) -> Iterator[Json]:
    """Each tool result is a message of its own, and they come before the rest."""
    rest: Json = {}
    texts = []
    for block in _blocks(message.content):
        if block.type == "tool_result":
            content = _text(msgspec.convert(block.content or "", str | list[Block]))
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
        elif block.type == "tool_use":
            call = {"id": block.id, "name": block.name, "arguments": block.input}
            rest.setdefault("tool_calls", []).append(call)
        elif block.type in ("thinking", "redacted_thinking"):
            rest["reasoning_content"] = rest.get("reasoning_content", "") + block.thinking
        else:
            texts.append(block)
    if texts or message.role == "assistant":
        yield {"role": message.role, "content": _text(texts), **rest}


def _text(content: str | list[Block]) -> str:
    for block in (blocks := _blocks(content)):
        if block.type != "text":
            raise unsupported(f"A block of the type {block.type!r}", "messages", "Send only text.")
    return "\n".join(block.text for block in blocks)


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        remedy = "The model can call only tools that have an input_schema."
        raise unsupported(f"The tool {tool['type']!r}", "tools", remedy)
    tool = tool | {"parameters": tool.get("input_schema")}
    names = "name", "description", "parameters", "strict"
    return {name: tool[name] for name in names if tool.get(name) is not None}


def _block(part: Part) -> Json:
    if part.kind == "call":
        arguments = msgspec.Raw(part.text or "{}")
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}
    if part.kind == "reasoning":  # Clients send a thinking block back only if it has a signature.
        return {"type": "thinking", "thinking": part.text, "signature": "unsigned"}
    return {"type": "text", "text": part.text}
