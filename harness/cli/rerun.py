"""The arguments that repeat a command, in a form that can be published."""

from __future__ import annotations

from collections.abc import Collection

import click
from click.core import ParameterSource

from harness.bench.publishing import shareable, shareable_word
from harness.ports.program import split_command


def arguments(context: click.Context, leaving_out: Collection[str]) -> list[str]:
    words = []
    for parameter in context.command.params:
        name = parameter.name or ""
        if name in leaving_out or context.get_parameter_source(name) != ParameterSource.COMMANDLINE:
            continue
        value = context.params[name]
        flag = [max(parameter.opts, key=len)] * isinstance(parameter, click.Option)
        if value is True:
            words += flag
            continue
        for each in map(str, value if isinstance(value, tuple | list) else [value]):
            peer, equals, command = each.partition("=")
            if name == "peers" and equals:
                words += [*flag, f"{peer}={shareable(split_command(command))}"]
            else:
                words += [*flag, shareable_word(each)]
    return words
