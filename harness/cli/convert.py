"""``harness convert``."""

from __future__ import annotations

from pathlib import Path

import click

from harness.cli import options
from harness.cli.progress import progress_bar
from harness.conversion import FORMATS, Conversion, format_for
from harness.errors import TokenizerError
from harness.files.paths import from_home
from harness.sources import locate_tokenizer
from harness.sources.model_files import ModelFiles
from harness.text.escapes import for_terminal


@click.command("convert")
@click.argument("source")
@click.argument("destination", type=click.Path(path_type=Path))
@click.option(
    "--format",
    type=click.Choice(FORMATS),
    help="[default: gguf for a .gguf name, llama2c for .bin and otherwise hf, in the type that "
    "the name holds, such as f16 or q8_0]",
)
@options.tokenizer
@click.option("--force", is_flag=True, help="Replace DESTINATION if it exists.")
def command(
    source: str, destination: Path, format: str | None, tokenizer: str | None, force: bool
) -> None:
    """Write a model and its tokenizer in another format.

    SOURCE is any MODEL. The paths that were written are printed.

    \b
    Examples:
      harness convert smollm2-135m smollm2-q8_0.gguf
      harness convert runs/book book.bin --format llama2c-int8
    """
    format = format or format_for(destination)
    files, warnings = ModelFiles(source, tokenizer), []
    try:
        found = tokenizer or locate_tokenizer(files.source, files.config.vocab_size)
        sources = [files.source.weights, from_home(found)]
    except TokenizerError as error:  # none was found; one that is found must load
        sources, encoder = [files.source.weights], None
        warnings.append(f"Only the weights were written. {error}")
    else:
        encoder = files.tokenizer
    conversion = Conversion(
        files.checkpoint, encoder, destination, format, Path(files.source.name).name
    )
    conversion.require_room(sources, force)
    with progress_bar(f"Writing {destination.name} as {format}", "million weights") as update:
        conversion.write(lambda done, total: update(done // 10**6, max(1, total // 10**6)))
    for warning in warnings + conversion.warnings:
        click.echo(for_terminal(f"Warning: {warning}"), err=True)
    for path in conversion.paths:
        click.echo(path)
