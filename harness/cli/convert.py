"""``harness convert``."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from harness.cli import options
from harness.cli.output import remark
from harness.cli.progress import Update, progress_bar
from harness.conversion import FORMATS, QUANTISED, Conversion, format_for
from harness.errors import TokenizerError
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
@click.option(
    "--calibration",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="For 4 bits: UTF-8 text like what the model will see. [default: the model writes some]",
)
@click.option("-s", "--seed", type=click.IntRange(0, 2**32), help="For that text. [default: 0]")
@options.tokenizer
@click.option("--force", is_flag=True, help="Replace DESTINATION if it exists.")
def command(
    source: str,
    destination: Path,
    format: str | None,
    calibration: Path | None,
    seed: int | None,
    tokenizer: str | None,
    force: bool,
) -> None:
    """Write a model and its tokenizer in another format.

    SOURCE is any MODEL. The paths that were written are printed.

    \b
    Examples:
      harness convert smollm2-135m smollm2-q8_0.gguf
      harness convert smollm2-135m smollm2-q4_0.gguf
      harness convert runs/book book.bin --format llama2c-int8
    """
    format = format or format_for(destination)
    if format not in QUANTISED and (calibration or seed is not None):
        raise click.UsageError(f"--calibration and --seed are for {' and '.join(QUANTISED)}.")
    files, warnings = ModelFiles(source, tokenizer), []
    try:
        found = files.own_tokenizer.located or locate_tokenizer(
            files.source, files.config.vocab_size
        )
        sources = [files.source.weights, found]
    except TokenizerError as error:  # none was found; one that is found must load
        sources, encoder = [files.source.weights], None
        warnings.append(f"Only the weights were written. {error}")
    else:
        encoder = files.tokenizer
    conversion = Conversion(
        files.checkpoint, encoder, destination, format, Path(files.source.name).name
    )
    conversion.require_room(sources, force)
    score = None
    if format in QUANTISED:
        with progress_bar("Quantising", "") as update:
            score = conversion.quantise(calibration, seed or 0, _also_in_words(update))
    with progress_bar(f"Writing {destination.name} as {format}", "million weights") as update:
        conversion.write(lambda done, total: update(done // 10**6, max(1, total // 10**6)))
    for warning in warnings + conversion.warnings:
        click.echo(for_terminal(f"Warning: {warning}"), err=True)
    if score:
        remark(
            f"Mean KL divergence from the original: {score.kl / score.tokens:.3g}, on "
            f"{score.tokens:,} tokens that were not calibrated on. The likeliest token is the same "
            f"for {score.agreements / score.tokens:.1%}."
        )
    for path in conversion.paths:
        click.echo(path)


def _also_in_words(update: Update) -> Update:
    """Quantising takes minutes, so a log gets a line for each quarter of each stage."""
    said = set()

    def both(done: int, total: int | None, activity: str = "", /) -> None:
        update(done, total, activity)
        line = f"{activity}: {4 * done // (total or 1) * 25}%"
        if line not in said and not sys.stderr.isatty():
            said.add(line)
            remark(line)

    return both
