"""How to generate: the one table of keywords, with their defaults, rules, flags and samplers."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypedDict, cast, get_args

from harness import sampling
from harness.constraints import CONSTRAINTS
from harness.errors import UsageError
from harness.sampling import Rule, Transform
from harness.tokenizer.base import Tokenizer
from harness.tokenizer.config import SAMPLING_KEYS


class Setting(NamedTuple):
    default: Any
    rule: Rule
    help: str | None = None  # of its option in `run` and `chat`, if they share one
    short_flag: str | None = None
    sampler: str | None = None  # the name in harness.samplers that makes its step from its value


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _is_list_of(value: Any, holds: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(holds, value))


_TEXT = Rule("non-empty text", _is_text)
_TEXTS = Rule("one or more non-empty strings", lambda it: _is_text(it) or _is_list_of(it, _is_text))
_BIASES = Rule("a dict from token ids to numbers", lambda it: isinstance(it, Mapping))
_STEPS = Rule("a list of samplers or functions", lambda it: _is_list_of(it, callable))
_SCHEMA = Rule(
    "a JSON schema, as a dict, text or a Pydantic class", lambda it: isinstance(it, Mapping | str)
)
_SWITCH = Rule("True or False", lambda it: isinstance(it, bool))


class GenerationSettings(TypedDict, total=False):
    """Samplers run in the order of their rows. ``checked`` fills in every key."""

    max_tokens: Annotated[
        int | None,
        Setting(
            256,
            sampling.COUNT,
            "The most tokens to generate. [default: 256, or no limit in a chat]",
        ),
    ]
    logit_bias: Annotated[
        Mapping[int, float] | None,
        Setting(
            None,
            _BIASES,
            "Add X to the logit of the token ID. -inf bans the token. May be repeated.",
            sampler="LogitBias",
        ),
    ]
    repetition_penalty: Annotated[
        float,
        Setting(
            1.0,
            sampling.PENALTY,
            "A value above 1 discourages tokens that have already occurred.",
            sampler="RepetitionPenalty",
        ),
    ]
    repetition_window: Annotated[
        int | None,
        Setting(
            None,
            sampling.COUNT,
            "Apply the repetition penalty only to the latest N tokens. [default: all]",
        ),
    ]
    frequency_penalty: Annotated[
        float,
        Setting(
            0.0,
            sampling.ADDED_PENALTY,
            "Lower a token's logit by X each time it is generated.",
            sampler="FrequencyPenalty",
        ),
    ]
    presence_penalty: Annotated[
        float,
        Setting(
            0.0,
            sampling.ADDED_PENALTY,
            "Lower a token's logit by X once it has been generated.",
            sampler="PresencePenalty",
        ),
    ]
    samplers: Annotated[Sequence[Transform], Setting((), _STEPS, sampler="copied_chain")]
    top_k: Annotated[
        int,
        Setting(
            0,
            sampling.COUNT,
            "Sample only among the N likeliest tokens. 0 turns this off.",
            sampler="TopK",
        ),
    ]
    temperature: Annotated[
        float,
        Setting(
            1.0,
            sampling.TEMPERATURE,
            "The sampling temperature. 0 is greedy. [default: the model's, or 1]",
            "-t",
            "Temperature",
        ),
    ]
    top_p: Annotated[
        float,
        Setting(
            0.9,
            sampling.TOP_P,
            "Sample only among the likeliest tokens whose probabilities sum to X. 1 turns this "
            "off. [default: the model's, or 0.9]",
            "-p",
            "TopP",
        ),
    ]
    min_p: Annotated[
        float,
        Setting(
            0.0,
            sampling.SHARE,
            "Drop tokens that are less than X times as likely as the likeliest.",
            sampler="MinP",
        ),
    ]
    mirostat: Annotated[
        float | None,
        Setting(
            None,
            sampling.SURPRISE,
            "Use Mirostat v2, with a target surprise of X bits.",
            sampler="Mirostat",
        ),
    ]
    seed: Annotated[
        int | None,
        Setting(
            None,
            sampling.WHOLE,
            "The random seed. The same seed repeats a text. [default: a new one]",
            "-s",
        ),
    ]
    stop: Annotated[
        str | Sequence[str] | None,
        Setting(
            None, _TEXTS, r"Stop before this text. \n, \t and \\ are expanded. May be repeated."
        ),
    ]
    logprobs: Annotated[
        int | None,
        Setting(None, sampling.COUNT, "Add log-probabilities to --json, with N alternatives."),
    ]
    prompt_logprobs: Annotated[int | None, Setting(None, sampling.COUNT)]
    schema: Annotated[
        Mapping[str, Any] | str | type | None,
        Setting(None, _SCHEMA, "Write JSON that follows this JSON schema."),
    ]
    regex: Annotated[
        str | None, Setting(None, _TEXT, "Write text that matches this regular expression.")
    ]
    grammar: Annotated[
        str | None, Setting(None, _TEXT, "Write text that follows this GBNF grammar.")
    ]
    special_tokens: Annotated[
        bool, Setting(False, _SWITCH, "Show special tokens, such as <|im_start|>, in the text.")
    ]
    prompt_cache_key: Annotated[str | None, Setting(None, _TEXT)]
    slide: Annotated[bool, Setting(False, _SWITCH)]
    speculate: Annotated[
        bool, Setting(True, _SWITCH, "Turn speculative decoding off. The text is the same.")
    ]


SETTINGS: dict[str, Setting] = {
    name: get_args(row)[1] for name, row in GenerationSettings.__annotations__.items()
}
FUSED_SETTINGS = ("temperature", "top_p")  # sampling.sample applies these faster than samplers do


def checked(
    keywords: Mapping[str, Any], reply: bool = False, tokenizer: Tokenizer | None = None
) -> GenerationSettings:
    """Every setting, checked. A chat ``reply`` has no length limit unless it is given one.

    With a ``tokenizer``, the sampling defaults that came with it replace those of the table.
    """
    if hasattr(schema := keywords.get("schema"), "model_json_schema"):
        keywords = {**keywords, "schema": cast(Any, schema).model_json_schema()}
    for name, value in keywords.items():
        if name not in SETTINGS:
            raise UsageError(f"There is no setting {name!r}. Choose from {', '.join(SETTINGS)}.")
        if value is not None or (name != "max_tokens" and SETTINGS[name].default is not None):
            SETTINGS[name].rule.require(name, value)
    if sum(keywords.get(name) is not None for name in CONSTRAINTS) > 1:
        raise UsageError("Give only one of schema, regex and grammar.")
    defaults = {name: setting.default for name, setting in SETTINGS.items()}
    if reply:
        defaults["max_tokens"] = None
    if _replaces_sampling(keywords):
        defaults["top_p"] = 1.0
    if tokenizer:
        defaults |= model_defaults(tokenizer, keywords)
    return cast(GenerationSettings, defaults | dict(keywords))


def model_defaults(tokenizer: Tokenizer, given: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling settings of generation_config.json or a GGUF file that ``given`` leaves open."""
    if _replaces_sampling(given):
        return {}
    stated = dict(tokenizer.config.generation)
    if isinstance(top_k := stated.get("top_k"), float) and top_k.is_integer():
        stated["top_k"] = int(top_k)
    if stated.get("do_sample") is False:
        stated["temperature"] = 0.0
    if isinstance(banned := stated.get("suppress_tokens"), list):
        ids = [it for it in banned if type(it) is int and 0 <= it < tokenizer.vocab_size]
        stated["logit_bias"] = dict.fromkeys(ids, -math.inf) or None
    return {
        name: stated[name]
        for name in (*SAMPLING_KEYS, "logit_bias")
        if name not in given and SETTINGS[name].rule.holds(stated.get(name))
    }


def _replaces_sampling(keywords: Mapping[str, Any]) -> bool:
    """Mirostat and a caller's own samplers bring their own truncation."""
    return keywords.get("mirostat") is not None or bool(keywords.get("samplers"))


def sampler_steps(settings: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """The name, sampler and value of each fused setting and each one in force, in their order."""
    steps = []
    for name, setting in SETTINGS.items():
        value = settings[name]
        is_empty = isinstance(value, Mapping | Sequence) and not value
        is_in_force = value != setting.default and not is_empty
        if setting.sampler and (is_in_force or name in FUSED_SETTINGS):
            steps.append((name, setting.sampler, value))
    return steps
