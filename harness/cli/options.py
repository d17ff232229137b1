"""The options that several commands share, and how ``--help`` lists them."""

from __future__ import annotations

import functools
import io
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple, get_args

import click

from harness import plugins, sampling
from harness.cli.output import remark, remark_on_default
from harness.contracts import CacheType
from harness.engine.params import SETTINGS, checked, model_defaults
from harness.errors import UsageError
from harness.loading import load_files
from harness.model import Model
from harness.sources.model_files import ModelFiles, PathLike
from harness.system.terminal import expand_escapes
from harness.tasks import Task

Decorator = Callable[[Any], Any]

MAX_PROMPT_BYTES = 16 << 20  # several times what the longest context holds


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuse a repeated name, file or text, of which click would silently keep the last."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            is_file = isinstance(option.type, click.Path | click.File)
            is_text = is_file or option.type is click.STRING
            if is_text and not option.multiple and given.count(option) > 1:
                raise click.UsageError(f"{option.opts[-1]} takes one value. Give it once.", ctx)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = option_sections(ctx)
        for title, rows in sections.items():
            with formatter.section(title if len(sections) > 1 else "Options"):
                formatter.write_dl(rows, col_max=26)


def option_sections(ctx: click.Context) -> dict[str, list[tuple[str, str]]]:
    """Return the flags and help of each option, by heading, without click's numeric ranges."""
    sections: dict[str, list[tuple[str, str]]] = {}
    for option in ctx.command.get_params(ctx):
        if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
            flags = re.sub("FLOAT( RANGE)?", "X", re.sub("INTEGER( RANGE)?", "N", record[0]))
            default = option.get_help_extra(ctx).get("default")
            text = (option.help or "") + (f" [default: {default}]" if default else "")
            title = getattr(option, "heading", "Other options")
            sections.setdefault(title, []).append((flags, text))
    return sections


def heading(title: str) -> Decorator:
    """List under this title the options from here down to the next heading."""

    def label(function: Any) -> Any:
        for option in function.__click_params__:
            vars(option).setdefault("heading", title)
        return function

    return label


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def read_text(file: BinaryIO) -> str:
    data = file.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise UsageError(f"{file_name(file)} is over {MAX_PROMPT_BYTES >> 20} MiB. Shorten it.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{file_name(file)} is not UTF-8 text (byte {error.start:,}). Save it as UTF-8."
        ) from None


def file_name(file: BinaryIO) -> str:
    return str(getattr(file, "name", "<stdin>"))


# click calls these with the context, the option and its value.


def _variables(_: object, option: click.Parameter, pairs: list[str]) -> dict[str, Any] | None:
    variables = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not (equals and name.isidentifier()):
            raise click.BadParameter("give a name and a value, such as enable_thinking=false")
        try:
            variables[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except (ValueError, RecursionError):
            variables[name] = value
    return variables or None


def _with_escapes(_: object, option: click.Parameter, text: str | None) -> str | None:
    return None if text is None else expand_escapes(text)


def _biases(_: object, option: click.Parameter, pairs: list[str]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in pairs)}
    except ValueError:
        raise click.BadParameter("give a token id and a number, such as 13=-inf") from None


def _read_constraint(_: object, option: click.Parameter, file: Any) -> str | None:
    """Return a schema's or a grammar's text. It is checked now, so errors can name its file."""
    if file is None:
        return None
    from harness.constraints import gbnf, json_schema, limits

    text = read_text(file)
    try:
        (json_schema.Document if option.name == "schema" else gbnf.read_gbnf)(text)
    except limits.PatternError as error:
        raise UsageError(
            f"The {option.name} in {file_name(file)} cannot be used: {error}"
        ) from None
    return text


def _choices(
    ctx: click.Context, option: click.Parameter, text: str | None
) -> tuple[str, ...] | None:
    """Return the lines of the file that the text names, or else its comma-separated parts."""
    if text is None:
        return None
    if os.path.exists(text):  # noqa: PTH110 (Path.exists raises if a list is too long for a name)
        file: Any = click.File("rb").convert(text, option, ctx)
        parts = read_text(file).split("\n")
    elif "," in text:
        parts = text.split(",")
    else:
        raise click.BadParameter(f"{text!r} is neither a file nor a list such as yes,no")
    # A file may be a column of labels, so a repeated choice counts once.
    found = tuple(dict.fromkeys(filter(None, map(str.strip, parts))))
    if len(found) < 2:
        raise click.BadParameter("give at least two different choices; in a file, one to a line")
    return found


backend = click.option(
    "--backend",
    metavar="NAME",
    help="A name from `harness backends`, or a .py file that defines a backend. [default: "
    "chosen for the model]",
)
threads = click.option(
    "-j",
    "--threads",
    type=click.IntRange(min=1),
    metavar="N",
    help="Use at most this many threads. [default: one for each usable core]",
)
cache = click.option(
    "--cache",
    type=click.Choice(get_args(CacheType)),
    default="float32",
    show_default=True,
    help="The type of the KV cache. float16 halves its memory and is faster in long contexts, "
    "but is less exact.",
)
draft = click.option(
    "--draft",
    metavar="MODEL",
    help="A draft model for speculative decoding: a smaller one with the same vocabulary. It "
    "does not change the text.",
)
adapter = click.option(
    "--adapter",
    metavar="NAME",
    multiple=True,
    help="A LoRA adapter to merge in: a PEFT folder, a run or a hub id. May be repeated.",
)
tokenizer = click.option(
    "-z", "--tokenizer", metavar="PATH", help="A tokenizer file or folder. [default: the model's]"
)
template = click.option(
    "--template",
    metavar="chatml|llama2|FILE",
    help="The chat template: a built-in one, or a Jinja file. [default: the model's own]",
)
variables = click.option(
    "--variable",
    "variables",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_variables,
    help="Set a variable of the chat template, such as enable_thinking=false. May be repeated.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
columns = together(
    click.option(
        "--input-column",
        metavar="NAME",
        help="The field that holds the user's turn, or plain text. "
        "[default: messages, conversations, prompt, instruction or text]",
    ),
    click.option(
        "--output-column",
        metavar="NAME",
        help="The field that holds the reply. [default: completion or output]",
    ),
)
system = click.option(
    "--system",
    metavar="TEXT",
    callback=_with_escapes,
    help=r"The system prompt of conversations that have none, with \n, \t and \\ expanded.",
)
choices = click.option(
    "--choices",
    metavar="A,B,C|FILE",
    callback=_choices,
    help="Answer with the likeliest of these choices. A file has one on each line. [default: a "
    "tuned classifier's labels]",
)
force = click.option("--force", is_flag=True, help="Replace the --out file if it exists.")
encoding = click.option(
    "--encoding", default="utf-8", show_default=True, help="The text encoding of the input file."
)


def prompt(command: Callable[..., None]) -> Any:
    """Add -i, -f and --no-escape. The command gets the text as ``prompt``, or None."""

    @click.option("-i", "--prompt", help=r"The input text, with \n, \t and \\ expanded.")
    @click.option(
        "-f",
        "--prompt-file",
        type=click.File("rb"),
        help="Read the input text from a UTF-8 file, or from standard input with -.",
    )
    @click.option("--no-escape", is_flag=True, help="Do not expand backslash escapes in -i.")
    @functools.wraps(command)
    def with_text(prompt_file: BinaryIO | None, no_escape: bool, **values: Any) -> None:
        for name in ("prompt", "system"):
            if values.get(name) and not no_escape:
                values[name] = expand_escapes(values[name])
        if prompt_file is not None:
            if values["prompt"] is not None:
                raise click.UsageError("Give -i or -f, not both.")
            values["prompt"] = read_text(prompt_file)
            if not values["prompt"]:
                remark("Warning: the -f file is empty.")
        command(**values)

    return with_text


_FILE: dict[str, Any] = {"type": click.File("rb"), "metavar": "FILE", "callback": _read_constraint}
# These say how an option is parsed: by its name, or else by its rule. Any other takes a number.
_PARSING: dict[object, dict[str, Any]] = {
    "logit_bias": {"metavar": "ID=X", "multiple": True, "callback": _biases},
    "stop": {"metavar": "TEXT", "multiple": True},
    "schema": _FILE,
    "regex": {"metavar": "PATTERN"},
    "grammar": _FILE,
    sampling.COUNT: {"type": click.IntRange(min=0), "metavar": "N"},
    sampling.WHOLE: {"type": int, "metavar": "N"},
}


def _option(name: str) -> Decorator:
    """Make the option of a generation setting. It is None unless given."""
    setting, flag = SETTINGS[name], name.replace("_", "-")
    if isinstance(setting.default, bool):
        flag = f"--no-{flag}" if setting.default else f"--{flag}"
        return click.option(
            flag, name, flag_value=not setting.default, default=None, help=setting.help
        )
    flags = filter(None, [setting.short_flag, f"--{flag}"])
    parsing = _PARSING.get(name) or _PARSING.get(setting.rule, {"type": float, "metavar": "X"})
    return click.option(*flags, help=setting.help, **parsing)


_OUTPUT = ("max_tokens", "stop", "schema", "regex", "grammar", "logprobs", "special_tokens")
_SAMPLING = [
    name for name, it in SETTINGS.items() if it.help and name not in (*_OUTPUT, "speculate")
]
sampling_options = together(
    heading("Sampling"),
    *map(_option, _SAMPLING),
    heading("Speed"),
    _option("speculate"),
    heading("Output"),
    *map(_option, _OUTPUT),
)


def sampling_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the generation settings that were given, from among a command's values."""
    settings = {
        name: value
        for name, value in values.items()
        if name in SETTINGS and value not in (None, (), {})
    }
    if "stop" in settings:
        settings["stop"] = list(map(expand_escapes, settings["stop"]))
    checked(settings)  # A mistake is refused before the model is downloaded or loaded.
    return settings


class ModelOptions(NamedTuple):
    backend: str | None
    tokenizer: str | None
    adapter: tuple[str, ...]
    threads: int | None
    cache: CacheType
    draft: str | None

    def files(self, name: PathLike, task: Task | None = "generate") -> ModelFiles:
        return ModelFiles(name, self.tokenizer, self.adapter, task)

    def open(self, files: ModelFiles, settings: Mapping[str, Any]) -> Model:
        if self.draft is not None and settings.get("speculate") is False:
            raise click.UsageError("--draft is for speculation. Leave out it or --no-speculate.")
        model = load_files(files, self.backend, self.threads, self.cache, self.draft)
        remark_on_default(model.backend, self.backend)
        if model.task == "generate" and (taken := model_defaults(model.tokenizer, settings)):
            listed = ", ".join(
                "suppress_tokens" if name == "logit_bias" else f"{name} {value:g}"
                for name, value in taken.items()
            )
            remark(f"The model's own sampling defaults apply: {listed}.")
        chosen = plugins.installed().backend(self.backend or model.backend)
        if self.draft is not None and not chosen.chunk_invariant:
            remark(f"The backend {model.backend} cannot speculate exactly, so --draft is not used.")
        return model


def model_options(command: Callable[..., None]) -> Any:
    """Add the options that load a model. The command gets them as ``chosen``, a ModelOptions."""

    @heading("Model")
    @backend
    @tokenizer
    @adapter
    @heading("Speed")
    @threads
    @cache
    @draft
    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        chosen = ModelOptions(*map(values.pop, ModelOptions._fields))
        command(chosen=chosen, **values)

    return gathered
