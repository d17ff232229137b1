"""The fields of a request to generate, and the library call that they stand for.

They are those of OpenAI's Chat Completions and Completions. The other protocols translate to them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from harness.chat.template import ChatTemplate
from harness.config import LIMITS
from harness.engine.params import model_defaults
from harness.engine.stream import TextStream
from harness.model import Model
from harness.server.exchange import Json
from harness.server.guards import Refusal
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.config import REPETITION_WINDOW

MAX_CHOICES = 64  # n times the prompts
MAX_MESSAGES = 4096
MAX_STOPS, MAX_STOP_LENGTH, MAX_ALTERNATIVES, MAX_BIASES = 16, 256, 20, 1024
COMPLETION_TOKENS = 16  # OpenAI's default for plain completions
RANDOM_SEEDS = (-1, 2**32 - 1)  # as in llama-server

Limit = Annotated[int, Meta(ge=-1, le=2**31)]  # -1 is none
Share = Annotated[float, Meta(ge=0, le=1)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_ALTERNATIVES)]
Bias = float | bool  # false bans a token
CacheKey = Annotated[str, Meta(max_length=1024)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]

# Fields of OpenAI and of other servers that would change a reply, with the values that do nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "functions", "function_call", "web_search_options", "suffix"), ()),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), ()),
    **dict.fromkeys(("top_a", "min_tokens", "use_beam_search", "stop_token_ids", "bad_words"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "chat_template", "lora"), ()),
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty", "best_of"), (1,)),
    **dict.fromkeys(
        ("allowed_token_ids", "truncate_prompt_tokens", "samplers", "max_new_tokens"), ()
    ),
    **dict.fromkeys(("include_stop_str_in_output", "min_keep"), ()),
    **dict.fromkeys(("no_repeat_ngram_size", "logits_processors", "n_indent"), ()),
    **dict.fromkeys(("ebnf", "grammar_lazy", "grammar_triggers", "prompt_logprobs"), ()),
    **dict.fromkeys(("thinking_budget_tokens", "reasoning_budget_tokens"), (-1,)),
    "top_n_sigma": (-1,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # as llama-server takes it


class Request(Struct, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    temperature: float | None = None
    top_p: Share | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: (
        Annotated[dict[str, Bias], Meta(max_length=MAX_BIASES)]
        | Annotated[list[tuple[int | str, Bias]], Meta(max_length=MAX_BIASES)]
        | None
    ) = None
    response_format: ResponseFormat | None = None
    prompt_cache_key: CacheKey | None = None
    # As in llama-server.
    n_predict: int | None = None
    top_k: int | None = None
    min_p: Share | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Limit | None = None
    ignore_eos: bool | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    # As in vLLM or SGLang.
    repetition_penalty: float | None = None
    regex: str | None = None
    cache_salt: CacheKey | None = None
    skip_special_tokens: bool | None = None

    @property
    def choices(self) -> int:
        return self.n or 1

    @property
    def is_constrained(self) -> bool:
        return any([self.response_format, self.json_schema, self.grammar, self.regex])

    def check(self, fields: Json) -> None:
        """``fields`` are all those of the request, known or not."""
        for name in sorted(UNSUPPORTED.keys() & fields.keys()):
            is_empty = fields[name] in (None, False, "", [])
            if not (is_empty or fields[name] in UNSUPPORTED[name]):
                message = f"{name} would change the reply, and is not supported. Leave it out."
                raise Refusal(400, message, name, "unsupported_parameter")
        if self.choices > MAX_CHOICES:
            message = f"The prompts times n are over {MAX_CHOICES}. Divide them among requests."
            raise Refusal(400, message, "prompt")

    def streams(self, model: Model, **defaults: Any) -> Iterator[TextStream]:
        """One for each choice. Each prompt is encoded once, and the constraint compiled once."""
        raise NotImplementedError

    def _with_other_choices(self, first: TextStream) -> Iterator[TextStream]:
        yield first
        for choice in range(1, self.n or 1):
            yield first.sibling(self._seed(choice))

    def _seed(self, choice: int) -> int | None:
        return None if self.seed is None or self.seed in RANDOM_SEEDS else self.seed + choice

    def settings(self, model: Model) -> dict[str, Any]:
        """The library's settings for the fields that were given."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        top_p = self.top_p
        if top_p is None and "top_p" not in model_defaults(model.tokenizer, {}):
            top_p = 1.0  # OpenAI's default
        settings = {
            "temperature": self.temperature,
            "top_p": top_p,
            "top_k": 1 if top_p == 0 else self.top_k and max(0, self.top_k),
            "min_p": self.min_p,
            "seed": self._seed(0),
            "stop": list(filter(None, stops)) or None,
            "frequency_penalty": self.frequency_penalty,
            "presence_penalty": self.presence_penalty,
            "repetition_penalty": self.repetition_penalty or self.repeat_penalty,
            "logit_bias": self._biases(model) or None,
            "schema": self._schema(),
            "grammar": self.grammar or None,
            "regex": self.regex or None,
            "special_tokens": self.skip_special_tokens is False,
            "prompt_cache_key": self.cache_salt or self.prompt_cache_key or None,
        }
        given: dict[str, Any] = {
            name: value for name, value in settings.items() if value is not None
        }
        limits = self.max_completion_tokens, self.max_tokens, self.n_predict
        if (limit := next((it for it in limits if it is not None), None)) is not None:
            given["max_tokens"] = None if limit < 0 else limit
        if self.repeat_last_n is not None:
            given["repetition_window"] = None if self.repeat_last_n < 0 else self.repeat_last_n
        elif self.repetition_penalty:
            given["repetition_window"] = None
        elif self.repeat_penalty:
            given["repetition_window"] = REPETITION_WINDOW
        return given

    def _biases(self, model: Model) -> dict[int, float]:
        """As in llama-server, a key that is no number stands for each token of that text."""
        given, tokenizer = self.logit_bias or {}, model.tokenizer
        if isinstance(given, dict):
            given = [(int(k) if re.fullmatch(r"-?\d{1,12}", k) else k, v) for k, v in given.items()]
        biases: dict[int, float] = {}
        for key, bias in given:
            if bias is True or (isinstance(key, str) and len(key) > MAX_STOP_LENGTH):
                message = "logit_bias takes token ids or short texts, each with a number or false."
                raise Refusal(400, message, "logit_bias")
            for token in [key] if isinstance(key, int) else tokenizer.encode(key, bos=False):
                biases[token] = biases.get(token, 0) + (-math.inf if bias is False else bias)
        if self.ignore_eos:
            stop_ids = (it for it in tokenizer.stop_ids if it < model.config.vocab_size)
            biases |= dict.fromkeys(stop_ids, -math.inf)
        return biases

    def _schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return self.json_schema
        given = wanted.json_schema.schema if wanted.json_schema else wanted.schema
        if given is None and wanted.type == "json_schema":
            message = "response_format needs its schema in json_schema.schema."
            raise Refusal(400, message, "response_format")
        return {"type": "object"} if given is None else given


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[Any], Meta(max_length=MAX_MESSAGES)]
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    reasoning_effort: Annotated[str, Meta(max_length=16)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    enable_thinking: bool | None = None
    echo: bool | None = None

    @property
    def is_constrained(self) -> bool:
        return super().is_constrained or bool(self.tools)

    def streams(self, model: Model, **defaults: Any) -> Iterator[TextStream]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.echo:
            raise Refusal(400, "echo is for /v1/completions. Leave it out.", "echo")
        defaults["variables"] = self._variables(defaults)
        first = model.chat(
            self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            **defaults | self.settings(model),
        )
        return self._with_other_choices(first)

    def prompt_ids(self, tokenizer: Tokenizer, defaults: Mapping[str, Any]) -> list[int]:
        """The prompt that ``streams`` would compute, even if it is longer than the context."""
        template = ChatTemplate(tokenizer, defaults.get("template"), self._variables(defaults))
        return template.prompt(self.messages, LIMITS["seq_len"], self.tools, self.tool_choice).ids

    def _variables(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        variables = dict(defaults.get("variables") or {})
        if self.enable_thinking is not None:
            variables |= dict.fromkeys(("enable_thinking", "thinking"), self.enable_thinking)
        if self.reasoning_effort == "none":
            variables |= {"enable_thinking": False, "thinking": False}
        elif self.reasoning_effort:  # a template with no degrees of effort reasons as it would
            variables["reasoning_effort"] = self.reasoning_effort
        # Unless this variable is set, a last message of the assistant's is continued.
        if self.continue_final_message is False or (
            self.add_generation_prompt and not self.continue_final_message
        ):
            variables["add_generation_prompt"] = self.add_generation_prompt is not False
        elif self.add_generation_prompt is False and not self._ends_with_assistant():
            variables["add_generation_prompt"] = False
        return variables | (self.chat_template_kwargs or {})

    def _ends_with_assistant(self) -> bool:
        return any(
            isinstance(it, dict) and it.get("role") == "assistant" for it in self.messages[-1:]
        )


class CompletionRequest(Request, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool | None = None
    logprobs: Alternatives | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or all(type(it) is int for it in self.prompt)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def choices(self) -> int:
        return len(self.prompts) * (self.n or 1)

    def streams(self, model: Model, **defaults: Any) -> Iterator[TextStream]:
        usual: dict[str, Any] = {"max_tokens": COMPLETION_TOKENS, "logprobs": self.logprobs}
        usual["speculate"] = defaults.get("speculate", True)
        usual["prompt_logprobs"] = self.logprobs if self.echo else None
        first = model.generate(self.prompts[0], **usual | self.settings(model))
        yield from self._with_other_choices(first)
        for prompt in self.prompts[1:]:
            yield from self._with_other_choices(first.sibling(self._seed(0), prompt))
