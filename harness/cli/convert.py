"""``harness convert``: write a model in another format."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from harness.cli import options
from harness.cli.options import Command, heading
from harness.cli.output import Update, progress_bar, remark
from harness.conversion import FORMATS, WRITING, convert


@click.command("convert", cls=Command)
@click.argument("source")
@click.argument("destination", type=click.Path(path_type=Path))
@heading("Output")
@click.option(
    "--format",
    type=click.Choice(FORMATS),
    help="The format to write. By default, a name that ends in .gguf means gguf, .bin means "
    "llama2c, and any other means a Hugging Face folder (hf). A type in the name, such as "
    "f16 or q8_0, is used too.",
)
@heading("4-bit quantisation")
@click.option(
    "--calibration",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A UTF-8 file of text like that which the model will see. [default: the model "
    "generates some]",
)
@click.option(
    "-s",
    "--seed",
    type=click.IntRange(0, 2**32),
    help="The random seed for the calibration text. [default: 0]",
)
@heading("Model")
@options.adapter
@options.tokenizer
@heading("Output")
@click.option("--force", is_flag=True, help="Replace DESTINATION if it exists.")
def command(source: str, destination: Path, **keywords: Any) -> None:
    """Write a model and its tokenizer in another format.

    \b
    Examples:
      harness convert smollm2-135m smollm2-q8_0.gguf
      harness convert smollm2-135m smollm2-q4_0.gguf
      harness convert runs/book book.bin --format llama2c-int8

    SOURCE is any model that `harness run` takes. The command prints the paths that it wrote.
    """
    with progress_bar("Converting", "") as update:
        result = convert(source, destination, **keywords, progress=_with_log_lines(update))
    for warning in result.warnings:
        remark(f"Warning: {warning}")
    if score := result.divergence:
        remark(
            f"Mean KL divergence from the original: {score.kl / score.tokens:.3g}, on "
            f"{score.tokens:,} tokens that were not calibrated on. The likeliest token is the same "
            f"for {score.agreements / score.tokens:.1%}."
        )
    for path in result.paths:
        click.echo(path)


def _with_log_lines(update: Update) -> Update:
    """Quantising takes minutes, so without a terminal, print a line for each quarter of a stage."""
    logged = set()

    def update_and_log(done: int, total: int | None, activity: str = "", /) -> None:
        update(done, total, activity)
        line = f"{activity}: {4 * done // (total or 1) * 25}%"
        if line not in logged and activity != WRITING and not sys.stderr.isatty():
            logged.add(line)
            remark(line)

    return update_and_log
