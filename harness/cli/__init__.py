"""The ``harness`` command. Each subcommand is a module with a ``command``, imported when used."""

from __future__ import annotations

import errno
import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from harness.errors import HarnessError
from harness.system.processes import reader_has_gone
from harness.system.terminal import KILL_SIGNALS, for_terminal, write_utf8

COMMANDS = [
    "run",
    "chat",
    "embed",
    "serve",
    "train",
    "bench",
    "check",
    "trace",
    "diff",
    "eval",
    "convert",
    "tokenize",
    "backends",
    "models",
]
BLAS_TIMEOUT = "OPENBLAS_THREAD_TIMEOUT"


class Commands(click.Group):
    """Imports each command when it is used, and turns its errors into one-line messages."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Run as the process's own program, which may change settings of the whole process."""
        try:
            _import_shared_modules()
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        return self.main(*arguments, **options)

    def main(self, *arguments: Any, **options: Any) -> Any:
        write_utf8()
        # click would expand * and %NAME% in a prompt.
        return super().main(*arguments, **options, windows_expand_args=False)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        if sys.stdout is None:
            raise click.ClickException("Standard output is closed. Redirect it to /dev/null.")
        try:
            with _exiting_on_kill():
                return super().invoke(ctx)
        except HarnessError as error:
            raise click.ClickException(for_terminal(str(error))) from error  # It may quote a file.
        except OSError as error:  # The disk may be full, for example.
            if error.errno != errno.EIO and reader_has_gone(error):
                raise BrokenPipeError(errno.EPIPE, error.strerror) from None  # click exits quietly.
            raise click.ClickException(for_terminal(str(error))) from error
        except MemoryError as error:
            raise click.ClickException(
                "Memory ran out. Free some, or use a smaller model, context or batch."
            ) from error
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


def _import_shared_modules() -> None:
    """Import NumPy and the modules that every command uses, with less overhead than usual."""
    # OpenBLAS's idle threads would spin for 2**28 cycles, on cores that loading a model needs.
    # It reads this exponent when NumPy is imported. Child processes must not inherit it.
    is_ours = BLAS_TIMEOUT not in os.environ
    os.environ.setdefault(BLAS_TIMEOUT, "22")
    gc.disable()
    importlib.import_module("harness.cli.options")
    gc.freeze()  # Modules are never garbage, so no collection needs to visit them, even at exit.
    gc.enable()
    if is_ours:
        del os.environ[BLAS_TIMEOUT]


@contextmanager
def _exiting_on_kill() -> Iterator[None]:
    """Turn `kill` or a hang-up into SystemExit, so that no child or partial file is left."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in KILL_SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, leave))
        yield
