"""How to generate: the keywords that every generating call takes, and their checking."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypedDict

from harness.errors import UsageError

if TYPE_CHECKING:
    from harness.samplers import Transform


class Keywords(TypedDict, total=False):
    """The fields of Settings, for type checkers."""

    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    logit_bias: Mapping[int, float] | None
    mirostat: float | None
    samplers: Sequence[Transform]
    seed: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    schema: Mapping[str, Any] | str | None
    regex: str | None
    grammar: str | None
    slide: bool


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_tokens: int | None = 256  # new tokens; None means no limit but the context
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 0.9  # off unless strictly between 0 and 1
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    mirostat: float | None = None  # the target surprise, in bits
    samplers: Sequence[Transform] = ()
    seed: int | None = None  # None draws a fresh one
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None  # how many alternatives to report beside each token
    schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None  # GBNF
    slide: bool = False

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], reply: bool = False) -> Settings:
        """Checked settings. A chat ``reply`` has no length limit unless it is given one."""
        for name in keywords:
            if name not in _RULES:
                raise UsageError(f"There is no setting {name!r}. Choose from {', '.join(_RULES)}.")
        defaults: dict[str, Any] = {"max_tokens": None} if reply else {}
        if keywords.get("mirostat") is not None or keywords.get("samplers"):
            defaults["top_p"] = 1.0  # these bring their own truncation
        return cls(**{**defaults, **keywords})

    def __post_init__(self) -> None:
        for name, (expected, holds) in _RULES.items():
            value = getattr(self, name)
            optional = name == "max_tokens" or getattr(Settings, name) is None
            if not ((optional and value is None) or holds(value)):
                raise UsageError(f"{name} must be {expected}, not {value!r:.80}.")
        if sum(each is not None for each in (self.schema, self.regex, self.grammar)) > 1:
            raise UsageError("Give only one of schema, regex and grammar.")
        if self.constrained and self.stop:
            raise UsageError("A stop string would cut constrained output short. Leave it out.")

    @property
    def has_samplers(self) -> bool:
        """Whether more than the temperature and top-p shapes the choice of a token."""
        filters = self.top_k or self.min_p or self.mirostat is not None
        return bool(filters or self.repetition_penalty != 1 or self.logit_bias or self.samplers)

    @property
    def constrained(self) -> bool:
        return (self.schema, self.regex, self.grammar) != (None, None, None)


def _count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 0


def _number(low: float, high: float) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Real) and low <= float(value) <= high


def _list_of(value: Any, holds: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(holds, value))


def _text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "max_tokens": ("a whole number from 0 up", _count),
    "temperature": ("0 or more", _number(0, 1e30)),
    "top_k": ("a whole number from 0 up", _count),
    "top_p": ("a number from 0 to 1", _number(-math.inf, math.inf)),
    "min_p": ("a number from 0 to 1", _number(0, 1)),
    "repetition_penalty": ("a number from 0.001 to 1,000", _number(1e-3, 1e3)),
    "logit_bias": ("a dict from token ids to numbers", lambda value: isinstance(value, Mapping)),
    "mirostat": ("a surprise from 0 to 100 bits", _number(0, 100)),
    "samplers": ("a list of samplers or functions", lambda value: _list_of(value, callable)),
    "seed": ("a whole number", lambda value: isinstance(value, Integral)),
    "stop": ("one or more non-empty strings", lambda value: _text(value) or _list_of(value, _text)),
    "logprobs": ("a whole number from 0 up", _count),
    "schema": ("a JSON schema, as a dict or text", lambda value: isinstance(value, Mapping | str)),
    "regex": ("non-empty text", _text),
    "grammar": ("non-empty text", _text),
    "slide": ("True or False", lambda value: isinstance(value, bool)),
}
