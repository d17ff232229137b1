"""OpenAI's Responses protocol, translated to a chat request."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from harness.server.exchange import Json, Service
from harness.server.fields import MAX_MESSAGES, ChatRequest, Limit
from harness.server.generation import Part, PartedReply
from harness.server.guards import Refusal, unsupported
from harness.server.store import Stored

UNSUPPORTED = ("background", "conversation", "prompt", "context_management", "top_logprobs")
LOGPROBS = "message.output_text.logprobs"
ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Content(Struct):
    type: str
    text: str = ""
    refusal: str = ""


class Item(Struct):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[Content] | None = None
    summary: list[Content] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Any = None  # A hosted tool's item may have anything here.


class TextOptions(Struct):
    format: Json | None = None


class Reasoning(Struct):
    effort: str | None = None


class ResponsesRequest(Struct):
    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Limit | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    metadata: dict[str, str] | None = None
    include: list[str] | None = None


class Responses(PartedReply):
    def __init__(self, service: Service) -> None:
        super().__init__(service)
        self._sequence_numbers = itertools.count()

    # From the request to a chat

    def read(self, fields: Json) -> ChatRequest:
        self._request = request = msgspec.convert(fields, ResponsesRequest)
        for name in filter(fields.get, UNSUPPORTED):
            raise unsupported(name, name)
        if LOGPROBS in (request.include or ()):
            raise unsupported(LOGPROBS, "include", "/v1/chat/completions gives log-probabilities.")
        self._messages: list[Json] = []
        if request.previous_response_id is not None:
            stored = self.service.responses.get(
                request.previous_response_id, "previous_response_id"
            )
            self.hold(len(stored.messages))
            self._messages = msgspec.json.decode(stored.messages)
        given = request.input
        self._add_items([Item(role="user", content=given)] if isinstance(given, str) else given)
        if not self._messages:
            raise Refusal(
                400, "The request has no input. Give a text, or a list of items.", "input"
            )
        system = (
            [{"role": "system", "content": request.instructions}] if request.instructions else []
        )
        form, choice = request.text and request.text.format, request.tool_choice
        if isinstance(choice, dict) and choice.get("type") not in ("function", "allowed_tools"):
            raise unsupported(f"The tool_choice {choice.get('type')!r}", "tool_choice")
        translated = {
            "messages": system + self._messages,
            "max_tokens": request.max_output_tokens,
            "tools": list(map(_tool, request.tools or [])) or None,
            "response_format": form,
            "reasoning_effort": request.reasoning and request.reasoning.effort,
            "continue_final_message": False,
        }
        return self.read_as_chat(fields, translated)

    def _add_items(self, items: list[Item]) -> None:
        """Adjacent reasoning, text and calls of the assistant's are one message."""
        for item in map(self._resolved, items):
            kind = item.type or "message"
            if kind == "function_call_output":
                output = _text(msgspec.convert(item.output, str | list[Content]))
                message = {"role": "tool", "tool_call_id": item.call_id, "content": output}
                self._messages.append(message)
            elif kind == "message" and item.role != "assistant":
                self._messages.append({"role": item.role, "content": _text(item.content)})
            elif kind == "message":
                texts = self._assistant()["content"], _text(item.content)
                self._assistant()["content"] = "\n".join(filter(None, texts))
            elif kind == "reasoning":
                self._assistant()["reasoning_content"] = _text(item.content or item.summary)
            elif kind == "function_call":
                call = {"id": item.call_id, "name": item.name, "arguments": item.arguments}
                self._assistant().setdefault("tool_calls", []).append(call)
            else:
                raise unsupported(f"An input item of the type {kind!r}", "input")

    def _assistant(self) -> Json:
        if not (self._messages and self._messages[-1]["role"] == "assistant"):
            self._messages.append({"role": "assistant", "content": ""})
        return self._messages[-1]

    def _resolved(self, item: Item) -> Item:
        """Look up a reference to an output item, whose id holds that of its response."""
        if item.type != "item_reference" and (item.type or item.role or not item.id):
            return item
        response_id = "resp_" + (item.id or "").partition("_")[2].partition("_")[0]
        stored = self.service.responses.get(response_id, "input").response
        self.hold(len(stored))
        for output in msgspec.json.decode(stored)["output"]:
            if output["id"] == item.id:
                return msgspec.convert(output, Item)
        raise Refusal(404, f"There is no item {item.id!r:.80}. Send the item itself.", "input")

    # From the reply's parts to a response

    def reply(self) -> Json:
        stream, is_whole = self.stream, self.stream.finish_reason == "stop"
        n_input, n_output = len(stream.prompt_tokens), len(stream.tokens)
        response: Json = self._response() | {
            "status": "completed" if is_whole else "incomplete",
            "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
            "output": list(map(self._item, self.parts)),
            "usage": usage(n_input, stream.cached_tokens, n_output, stream.reasoning_tokens),
            "timings": self.timings(0),
        }
        if self._request.store is not False:
            whole = [item for item in response["output"] if not _is_cut_call(item)]
            self._add_items(msgspec.convert(whole, list[Item]))
            stored = Stored(msgspec.json.encode(response), msgspec.json.encode(self._messages))
            self.service.responses.put(response["id"], stored)
        return response

    def started(self) -> Iterator[Json]:
        yield self._event("created", response=self._response())
        yield self._event("in_progress", response=self._response())

    def opened(self, part: Part) -> Iterator[Json]:
        item = self._item(part) | {"status": "in_progress"}
        item |= {} if part.kind == "call" else {"content": []}
        yield self._event("output_item.added", output_index=part.index, item=item)
        if part.kind != "call":
            yield self._event("content_part.added", **self._place(part), part=_content(part))

    def extended(self, part: Part, piece: str) -> Iterator[Json]:
        yield self._event(f"{EVENTS[part.kind]}.delta", **self._place(part), delta=piece)

    def closed(self, part: Part) -> Iterator[Json]:
        done, place = f"{EVENTS[part.kind]}.done", self._place(part)
        if part.kind == "call":
            yield self._event(done, **place, name=part.name, arguments=part.text)
        else:
            yield self._event(done, **place, text=part.text)
            yield self._event("content_part.done", **place, part=_content(part))
        yield self._event("output_item.done", output_index=part.index, item=self._item(part))

    def on_end(self) -> Iterator[Json]:
        response = self.reply()
        yield self._event(response["status"], response=response)

    def error_event(self, refusal: Refusal) -> Json:
        """The openai client raises only for an event that has ``error``."""
        fields = {"type": "error", "code": refusal.code, "message": refusal.message}
        return self._event("", **fields, param=refusal.param) | super().error_event(refusal)

    def _event(self, name: str, /, **fields: Any) -> Json:
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return {
            "type": f"response.{name}",
            "sequence_number": next(self._sequence_numbers),
        } | fields

    def _response(self) -> Json:
        request, body = self._request, self.body
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.served.name,
            "status": "in_progress",
            "error": None,
            "output": [],
            "instructions": request.instructions,
            "previous_response_id": request.previous_response_id,
            "store": request.store is not False,
            "max_output_tokens": request.max_output_tokens,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "tools": request.tools or [],
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": {"format": (request.text and request.text.format) or {"type": "text"}},
            "metadata": request.metadata or {},
        }

    def _item(self, part: Part) -> Json:
        stream, item = self.stream, {"id": self._place(part)["item_id"]}
        is_whole = part is not self.parts[-1] or stream.finish_reason in (None, "stop")
        if part.kind == "call":
            calls = stream.tool_calls if stream.finish_reason else stream.streamed_calls
            is_whole = any(call["id"] == part.call_id for call in calls)
        item["status"] = "completed" if is_whole else "incomplete"
        if part.kind == "call":
            call = {"call_id": part.call_id, "name": part.name, "arguments": part.text}
            return item | {"type": "function_call", **call}
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_content(part)]}
        return item | {"type": "message", "role": "assistant", "content": [_content(part)]}

    def _place(self, part: Part) -> Json:
        item_id = f"{ID_PREFIXES[part.kind]}_{self.id}_{part.index}"
        place = {"item_id": item_id, "output_index": part.index}
        return place if part.kind == "call" else place | {"content_index": 0}


def usage(n_input: int, n_cached: int, n_output: int = 0, n_reasoning: int = 0) -> Json:
    return {
        "input_tokens": n_input,
        "input_tokens_details": {"cached_tokens": n_cached, "cache_write_tokens": 0},
        "output_tokens": n_output,
        "output_tokens_details": {"reasoning_tokens": n_reasoning},
        "total_tokens": n_input + n_output,
    }


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        remedy = "The model can call only tools of the type function."
        raise unsupported(f"The tool {tool.get('type')!r}", "tools", remedy)
    names = "name", "description", "parameters", "strict"
    return {name: tool[name] for name in names if tool.get(name) is not None}


def _text(content: str | list[Content] | None) -> str:
    if isinstance(content, str):
        return content
    for part in content or []:
        if not (part.type.endswith("text") or part.type == "refusal"):
            raise unsupported(f"Content of the type {part.type!r}", "input", "Send only text.")
    return "\n".join(part.text or part.refusal for part in content or [])


def _content(part: Part) -> Json:
    content: Json = {"type": EVENTS[part.kind], "text": part.text}
    return content | {"annotations": []} if part.kind == "text" else content


def _is_cut_call(item: Json) -> bool:
    return bool(item["type"] == "function_call" and item["status"] == "incomplete")
