import re
import shlex

import click
import pytest

from harness.cli import COMMANDS, main
from support.commands import harness


@pytest.mark.parametrize("command", ["", *COMMANDS, "models pull"])
def test_the_help_has_an_example_whose_flags_exist(command):
    shown = harness(*command.split(), "--help").stdout.partition("Example")[2].partition("\n\n")[0]
    lines = re.findall(r"\bharness .*", shown.replace("\\\n", ""))
    examples = [shlex.split(line, comments=True) for line in lines]
    assert any(" ".join(words).startswith(f"harness {command}") for words in examples)
    for _, name, *words in examples:
        parameters = main.get_command(click.Context(main), name).params
        flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("-")} <= flags
