"""The options that say how to generate, shared by ``run`` and ``chat``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import click

from harness.cli.options import read_text, together
from harness.generation.settings import Keywords, Settings
from harness.text.escapes import expand_escapes


def _biases(context: click.Context, option: click.Parameter, pairs: list[str]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in pairs)}
    except ValueError:
        raise click.BadParameter("give a token id and a number, such as 13=-inf") from None


def _file_text(context: click.Context, option: click.Parameter, file: Any) -> str | None:
    return None if file is None else read_text(file)


def _option(*names: str, help: str, metavar: str = "X", **details: Any) -> Any:
    return click.option(*names, help=help, metavar=metavar, **details)


_count: dict[str, Any] = {"type": click.IntRange(min=0), "metavar": "N"}
_file: dict[str, Any] = {"type": click.File("rb"), "metavar": "FILE", "callback": _file_text}

sampling_options = together(
    _option(
        "--max-tokens",
        **_count,
        help=f"Length in new tokens. [default: {Settings.max_tokens}; a reply has no limit]",
    ),
    _option("-t", "--temperature", type=float, help="0 is greedy. [default: 1]"),
    _option(
        "-p",
        "--top-p",
        type=float,
        help="Sample among the likeliest tokens that hold this much probability; 1 is off. "
        f"[default: {Settings.top_p}]",
    ),
    _option("--top-k", **_count, help="Sample among this many of the likeliest; 0 is off."),
    _option("--min-p", type=float, help="Drop tokens under this share of the likeliest's chance."),
    _option("--repetition-penalty", type=float, help="Above 1 discourages tokens already used."),
    _option(
        "--logit-bias",
        metavar="ID=X",
        multiple=True,
        callback=_biases,
        help="Add X to a token's logit; -inf bans it. May be repeated.",
    ),
    _option("--mirostat", type=float, metavar="BITS", help="Hold the mean surprise at this level."),
    _option("-s", "--seed", type=int, metavar="N", help="Repeat a run. [default: a fresh one]"),
    _option(
        "--stop",
        metavar="TEXT",
        multiple=True,
        help=r"End before this text, with \n, \t and \\ expanded. May be repeated.",
    ),
    _option("--logprobs", **_count, help="Add log-probabilities to --json, with N alternatives."),
    _option("--schema", **_file, help="Write JSON that follows this JSON schema."),
    _option("--regex", metavar="PATTERN", help="Write text that matches this regular expression."),
    _option("--grammar", **_file, help="Write text that follows this GBNF grammar."),
)


def sampling_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The checked keywords for ``generate`` among a command's values: those that were given."""
    settings = {
        name: value
        for name, value in values.items()
        if name in Keywords.__annotations__ and value not in (None, (), {})
    }
    if "stop" in settings:
        settings["stop"] = list(map(expand_escapes, settings["stop"]))
    Settings.from_keywords(settings)  # before the model is downloaded or loaded
    return settings
