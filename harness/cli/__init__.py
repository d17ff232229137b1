"""The ``harness`` command. Each subcommand is a module with a ``command``, imported when used."""

from __future__ import annotations

import importlib
import io
import signal
import sys
from typing import Any

import click

from harness.errors import HarnessError
from harness.text.escapes import for_terminal

COMMANDS = [
    "run",
    "chat",
    "train",
    "bench",
    "check",
    "eval",
    "convert",
    "tokenize",
    "backends",
    "models",
]


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except HarnessError as error:
            raise click.ClickException(for_terminal(str(error))) from error  # it may quote a file
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:  # a full disk, say
            raise click.ClickException(for_terminal(str(error))) from error
        except KeyboardInterrupt:
            click.echo(err=True)
            ctx.exit(128 + signal.SIGINT)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="llama-harness")
def main() -> None:
    """Run small Llama models on a CPU.

    \b
    Example:
      harness run smollm2-135m -i "Once upon a time"
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
