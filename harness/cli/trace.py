"""``harness trace``: write the reference value of every step of a forward pass."""

from __future__ import annotations

from pathlib import Path

import click

from harness.cli import options
from harness.cli.options import Command
from harness.cli.output import remark
from harness.diff.dump import write_trace
from harness.engine.request import checked_ids, prompt_ids
from harness.sources.model_files import ModelFiles


def _ids(_: object, __: object, text: str | None) -> list[int] | None:
    try:
        return None if text is None else list(map(int, text.strip("[] ").replace(",", " ").split()))
    except ValueError:
        raise click.BadParameter("give whole numbers, such as 1,403,407") from None


@click.command("trace", cls=Command)
@click.argument("name", metavar="MODEL")
@options.prompt
@click.option(
    "--tokens",
    metavar="IDS",
    callback=_ids,
    help="Token ids, such as 1,403,407, in place of a text.",
)
@click.option(
    "--out",
    required=True,
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="The folder to write. This is required.",
)
@click.option("--force", is_flag=True, help="Replace a dump that is already there.")
@options.adapter
@options.tokenizer
def command(
    name: str,
    prompt: str | None,
    tokens: list[int] | None,
    out: Path,
    force: bool,
    adapter: tuple[str, ...],
    tokenizer: str | None,
) -> None:
    """Write the reference value of every step of a forward pass.

    \b
    Example:
      harness trace smollm2-135m -i "Once upon a time" --out reference

    The folder gets tokens.i32, and NAME.f32 for each step: little-endian float32, with a row for
    each position. `harness diff` judges a port's dump in the same format.
    """
    given = tokens if prompt is None else prompt
    if given is None or (prompt is not None and tokens is not None):
        raise click.UsageError("Give a text with -i or -f, or else ids with --tokens.")
    files = ModelFiles(name, tokenizer, adapter)
    if isinstance(given, str):
        given = prompt_ids(given, files.tokenizer, files.config)
    ids = checked_ids(given, files.config)
    count = write_trace(files.checkpoint, ids, out, force)
    remark(f"Wrote {count:,} steps for the tokens {ids!s:.200}.")
    click.echo(out)
