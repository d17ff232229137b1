"""``harness tokenize``: print the token ids of a text."""

from __future__ import annotations

import json

import click

from harness.cli import options
from harness.cli.options import Command
from harness.cli.output import print_table
from harness.sources.model_files import ModelFiles
from harness.tokenizer.long_texts import encode_in_blocks


@click.command("tokenize", cls=Command)
@click.argument("name", metavar="MODEL")
@options.prompt
@options.tokenizer
@click.option("--pieces", is_flag=True, help="Show a table with each token's spelling.")
def command(name: str, prompt: str | None, tokenizer: str | None, pieces: bool) -> None:
    """Print the token ids of a text, as a JSON list.

    \b
    Example:
      harness tokenize smollm2-135m -i "Hello, world" --pieces
    """
    if prompt is None:
        raise click.UsageError("Give the text with -i or -f.")
    encoder = ModelFiles(name, tokenizer, task=None).tokenizer
    blocks = filter(None, encode_in_blocks(encoder, prompt))
    if pieces:
        rows = [(token, repr(encoder.piece(token))) for ids in blocks for token in ids]
        print_table(rows, ["id", "piece"])
        return
    separator = "["
    for ids in blocks:
        click.echo(separator + json.dumps(ids)[1:-1], nl=False)
        separator = ", "
    click.echo("[]" if separator == "[" else "]")
