"""Write api.md from the docstrings, and commands.md from the commands' help.

Run ``python docs/make_reference.py`` after changing either. The pages must not depend on the
machine or on the version of Python, so annotations stay as written, and click does no layout.
"""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import harness
from harness import samplers
from harness.chat.parser import ToolCall
from harness.cli import main
from harness.cli.options import option_sections
from harness.conversion import ConversionResult
from harness.engine.request import Logprob
from harness.engine.stream import Delta
from harness.jobs.answers import Summary
from harness.model import MemoryUse
from harness.tokenizer.base import Tokenizer
from harness.training.api import TrainingResult
from harness.training.metrics import Measurement

NOTICE = "<!-- Do not edit. `python docs/make_reference.py` writes this page. -->"
WIDTH = 96

API_INTRODUCTION = """\
This page lists what `import harness` offers. [The library guide](library.md) has examples, and the
[generation settings](library.md#settings) that `**settings` stands for. `harness.hookimpl` and the
rest of the plugin interface are in [Writing a backend](plugins.md).

`harness.__version__` is the installed version, as a string. In the signatures, `PathLike` is a
string or a path, `Prompt` is a string or a list of token ids, and `Messages` is a list of dicts in
the format of OpenAI's chat API."""

COMMANDS_INTRODUCTION = """\
This page has the text that `harness COMMAND --help` prints. `harness --version` prints the version.
[Models](models.md) lists what a MODEL may be."""

# Callers get these from the exported names, and do not import them.
RETURNED = [Delta, Logprob, ToolCall, MemoryUse, TrainingResult, Measurement]
RETURNED += [ConversionResult, Summary]
# Only other modules of the package use these members.
INTERNAL = {"adapted", "fingerprint", "record_columns", "require_embeddable", "take"}
TOKENIZER_MEMBERS = {"special_tokens", "encode", "decode", "piece", "token_bytes"}


def api_page() -> Iterator[str]:
    exported = [getattr(harness, name) for name in harness.__all__ if name != "hookimpl"]
    classes = [it for it in exported if inspect.isclass(it)]
    errors = [it for it in classes if issubclass(it, Exception)]
    functions = [it for it in exported if it not in classes]
    sections = {
        "Functions": sorted(functions, key=lambda it: it is not harness.load),
        "Classes": [it for it in classes if it not in errors] + [Tokenizer],
        "Other result types": RETURNED,
        "Errors": sorted(errors, key=lambda it: it is not harness.HarnessError),
        "Samplers": [getattr(samplers, name) for name in samplers.__all__],
    }
    sections["Classes"].sort(key=lambda it: (it is not harness.Model, it is not harness.TextStream))
    sections["Samplers"].sort(key=lambda it: it is not samplers.Sampler)
    yield from ("# API reference", NOTICE, API_INTRODUCTION)
    yield "\n".join(
        f"- {title}: " + ", ".join(link(it.__name__) for it in items)
        for title, items in sections.items()
    )
    for title, items in sections.items():
        yield f"## {title}"
        if title == "Samplers":
            yield from ("Import these from `harness.samplers`.", docstring(samplers))
        for item in items:
            yield f"### {item.__name__}"
            if item in functions:
                yield from (signature(f"harness.{item.__name__}", item), docstring(item))
            else:
                yield from class_entry(item)


def class_entry(cls: type) -> Iterator[str]:
    is_sampler = issubclass(cls, samplers.Sampler) and cls is not samplers.Sampler
    if is_sampler:
        yield signature(cls.__name__, cls)
    yield docstring(cls)
    if issubclass(cls, Exception):
        yield "It derives from " + " and ".join(f"`{it.__name__}`" for it in cls.__bases__) + "."
    if is_sampler:
        return
    members = {
        name: member
        for name, member in vars(cls).items()
        if not name.startswith("_") and name not in INTERNAL
        if cls is not Tokenizer or name in TOKENIZER_MEMBERS
    }
    fields = inspect.get_annotations(cls)
    if missing := [name for name in fields if f"    {name}: " not in cls.__doc__]:
        raise ValueError(f"Add {missing} to the Attributes in the docstring of {cls.__name__}.")
    if properties := {name: it for name, it in members.items() if isinstance(it, property)}:
        yield table("Property", {name: docstring(it.fget) for name, it in properties.items()})
    for name, member in members.items():
        if inspect.isfunction(member):
            yield f"#### {cls.__name__}.{name}"
            yield from (signature(name, member), docstring(member))


def signature(name: str, target: Any) -> str:
    """Return a code block with the signature. The annotations are the strings in the source."""
    found, parts, is_keyword_only = inspect.signature(target), [], False
    for it in found.parameters.values():
        if it.name == "self":
            continue
        if it.kind is it.KEYWORD_ONLY and not is_keyword_only:
            parts.append("*")
        is_keyword_only |= it.kind in (it.KEYWORD_ONLY, it.VAR_POSITIONAL)
        if it.kind is it.VAR_KEYWORD:
            parts.append(f"**{it.name}")
            continue
        part = f"{'*' * (it.kind is it.VAR_POSITIONAL)}{it.name}: {it.annotation}"
        if it.default is not it.empty:
            part += " = " + ("..." if callable(it.default) else repr(it.default).replace("'", '"'))
        parts.append(part)
    start = f"{'async ' * inspect.iscoroutinefunction(target)}{name}("
    end = ")" if inspect.isclass(target) else f") -> {found.return_annotation}"
    text = start + ", ".join(parts) + end
    if len(text) > WIDTH:
        text = "\n".join([start, *(f"    {part}," for part in parts), end])
    return f"```text\n{text}\n```"


def docstring(target: Any) -> str:
    """Return a docstring as Markdown, with a table for each Args or Attributes section."""
    if not target.__doc__:
        raise ValueError(f"{target.__qualname__} is public, so it needs a docstring.")
    paragraphs = []
    for paragraph in inspect.cleandoc(target.__doc__).replace("``", "`").split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if title in ("Args", "Attributes"):
            rows = re.findall(r"^(\w+): (.*(?:\n .*)*)", textwrap.dedent(body), re.M)
            paragraph = table("Argument" if title == "Args" else "Attribute", dict(rows))
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def commands_page() -> Iterator[str]:
    commands = list(subcommands(click.Context(main, info_name="harness")))
    yield from ("# Command reference", NOTICE, COMMANDS_INTRODUCTION)
    yield "\n".join(f"- {link(name)}: {help_paragraphs(it)[0]}" for name, it in commands)
    for name, context in commands:
        arguments = [it for it in context.command.params if isinstance(it, click.Argument)]
        usage = [name, *(it.metavar or it.name.upper() for it in arguments)]
        sections = option_sections(context)
        yield f"## {name}"
        yield f"```text\n{' '.join(usage)}{' [OPTIONS]' * bool(sections)}\n```"
        yield from help_paragraphs(context)
        for title, rows in sections.items():
            yield table(title if len(sections) > 1 else "Option", dict(rows), is_plain=True)


def subcommands(parent: click.Context, path: str = "harness") -> Iterator[tuple[str, Any]]:
    """Yield the name and the context of each command below this one."""
    if isinstance(group := parent.command, click.Group):
        for name in group.list_commands(parent):
            context = click.Context(group.get_command(parent, name), help_option_names=[])
            yield f"{path} {name}", context
            yield from subcommands(context, f"{path} {name}")


def help_paragraphs(context: click.Context) -> list[str]:
    """Return a command's description. click marks its examples with a backspace."""
    paragraphs = inspect.cleandoc(context.command.help).split("\n\n")
    for index, paragraph in enumerate(paragraphs):
        if paragraph.startswith("\b"):
            examples = textwrap.dedent(paragraph.split("\n", 2)[2])
            paragraphs[index] = f"```sh\n{examples}\n```"
    return paragraphs


def table(title: str, rows: dict[str, str], is_plain: bool = False) -> str:
    """Return a table of names and descriptions. Plain text is escaped, as it is not Markdown."""
    lines = [f"| {title} | Description |", "|---|---|"]
    for name, text in rows.items():
        text = re.sub(r"[\\<*]", r"\\\g<0>", text) if is_plain else text
        cells = (cell.replace("|", r"\|") for cell in (f"`{name}`", " ".join(text.split())))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def link(heading: str) -> str:
    return f"[`{heading}`](#{heading.lower().replace(' ', '-')})"


def pages() -> dict[Path, str]:
    """Return the text that each page should have."""
    blocks = {"api.md": api_page(), "commands.md": commands_page()}
    return {Path(__file__).with_name(name): "\n\n".join(it) + "\n" for name, it in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8", newline="\n")
