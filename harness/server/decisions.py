"""OpenAI's Decisions protocol: questions about one input, each answered by ``Model.choose``."""

from __future__ import annotations

import json
import os
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from harness.server.exchange import Exchange, Json
from harness.server.fields import MAX_MESSAGES, CacheKey
from harness.server.guards import Refusal
from harness.server.responses import usage

MAX_QUESTIONS, MAX_OPTIONS = 400, 255

Text = Annotated[str, Meta(min_length=1)]


class Part(Struct):
    type: Literal["input_text", "output_text", "refusal", "input_json", "input_image"]
    text: str | None = None
    refusal: str | None = None
    data: dict[str, Any] | list[Any] | None = None

    def as_text(self) -> str:
        if self.type == "input_image":
            message = "The model reads only text. Leave out the images."
            raise Refusal(400, message, code="unsupported_parameter")
        data = None if self.data is None else json.dumps(self.data, ensure_ascii=False)
        text = {"input_json": data, "refusal": self.refusal}.get(self.type, self.text)
        if text is None:
            raise Refusal(400, f"A part of the type {self.type} lacks its content. Add it.")
        return text


Content = str | list[Part]


class Item(Struct):
    """A message, a tool call or a tool's output."""

    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Content | None = None

    def as_text(self) -> str:
        """An entry of a transcript."""
        speaker: str | None
        if self.type == "message":
            speaker, content = self.role, self.content
        elif self.type.endswith("_output"):
            speaker, content = self.call_id and f"output of {self.call_id}", self.output
        else:
            speaker = self.call_id and self.name and f"{self.call_id} calls {self.name}"
            content = self.arguments if self.type == "function_call" else self.input
        if not speaker or content is None:
            message = f"An item of the type {self.type} lacks a required field. Add it."
            raise Refusal(400, message, "input")
        return f"{speaker}: {_text(content)}"


class Question(Struct, tag_field="type", kw_only=True):
    instructions: Content
    name: str | None = None

    def options(self) -> list[tuple[str, str | None]]:
        """Each reply that the model may give, and its description."""
        raise NotImplementedError

    def answer(self, probabilities: list[float]) -> Json:
        """The fields of the answer, given the probability of each option."""
        raise NotImplementedError

    def prompt(self) -> str:
        listed = (f"- {text}: {about}" if about else f"- {text}" for text, about in self.options())
        return "\n".join([_text(self.instructions), "Answer with exactly one of these:", *listed])


class Predicate(Question, tag="predicate"):
    def options(self) -> list[tuple[str, str | None]]:
        return [("Yes", None), ("No", None)]

    def answer(self, probabilities: list[float]) -> Json:
        return {"type": "predicate", "probability": probabilities[0]}

    def prompt(self) -> str:
        return f"{_text(self.instructions)}\nIs that so? Answer Yes or No."


class Option(Struct):
    value: Text | bool
    description: str | None = None


class Choice(Question, tag="choice"):
    choices: Annotated[list[Option], Meta(min_length=2, max_length=MAX_OPTIONS)]

    def options(self) -> list[tuple[str, str | None]]:
        """If a string and a boolean read the same, every value is written as JSON."""
        values = [choice.value for choice in self.choices]
        texts = [it if isinstance(it, str) else json.dumps(it) for it in values]
        if len(set(texts)) < len(set(values)):
            texts = [json.dumps(it, ensure_ascii=False) for it in values]
        return [(text, it.description) for text, it in zip(texts, self.choices, strict=True)]

    def answer(self, probabilities: list[float]) -> Json:
        pairs = zip(self.choices, probabilities, strict=True)
        return {
            "type": "choice",
            "choice": self.choices[probabilities.index(max(probabilities))].value,
            "confidence": max(probabilities),
            "probabilities": [{"value": it.value, "probability": share} for it, share in pairs],
        }


class Level(Struct):
    label: Text
    description: str | None = None


class Score(Question, tag="score"):
    levels: Annotated[list[Level], Meta(min_length=2, max_length=MAX_OPTIONS)]

    def options(self) -> list[tuple[str, str | None]]:
        return [(level.label, level.description) for level in self.levels]

    def answer(self, probabilities: list[float]) -> Json:
        return {
            "type": "score",
            "score": sum(index * share for index, share in enumerate(probabilities)),
            "confidence": max(probabilities),
            "probabilities": [
                {"value": index, "label": self.levels[index].label, "probability": share}
                for index, share in enumerate(probabilities)
            ],
        }


class DecisionRequest(Struct):
    input: str | Annotated[list[Item], Meta(min_length=1, max_length=MAX_MESSAGES)]
    questions: Annotated[
        list[Predicate | Choice | Score], Meta(min_length=1, max_length=MAX_QUESTIONS)
    ]
    prompt_cache_key: CacheKey | None = None

    def input_text(self) -> str:
        """A lone user's message is its text, and anything else a transcript."""
        if isinstance(self.input, str):
            return self.input
        transcript = "\n".join(item.as_text() for item in self.input)
        return transcript.removeprefix("user: ") if len(self.input) == 1 else transcript


class Decisions(Exchange[DecisionRequest]):
    body_type, task = DecisionRequest, "generate"

    async def answer(self) -> Json:
        """The input comes first in each prompt, so the questions share it as a cached prefix."""
        service, text = self.service, self.body.input_text()
        prompts = [question.prompt() for question in self.body.questions]
        # Without a key they could share only whole messages, so several get a key of their own.
        key = self.body.prompt_cache_key or (os.urandom(16).hex() if len(prompts) > 1 else None)
        answers, n_tokens, n_cached = [], 0, 0
        for question, prompt in zip(self.body.questions, prompts, strict=True):
            result = await self.model.achoose(
                [{"role": "user", "content": f"{text}\n\n{prompt}"}],
                [option for option, _ in question.options()],
                template=service.defaults.get("template"),
                variables=service.defaults.get("variables"),
                prompt_cache_key=key,
                executor=self.preparer(),
            )
            service.metrics.count_tokens(len(result.prompt_tokens), result.cached_tokens)
            n_tokens += len(result.prompt_tokens)
            n_cached += result.cached_tokens
            fields = question.answer(list(result.probabilities.values()))
            answers.append({"name": question.name, **fields})
        return {"model": self.served.name, "answers": answers, "usage": usage(n_tokens, n_cached)}


def _text(content: Content) -> str:
    return content if isinstance(content, str) else "\n".join(part.as_text() for part in content)
