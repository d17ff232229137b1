"""``harness embed``: a vector for each row of a file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from harness.cli import options
from harness.cli.options import Command, heading
from harness.cli.output import remark, remark_on_default, row_progress
from harness.data.readers import DataFile
from harness.files.paths import expand_user
from harness.jobs.vectors import embed_file, require_files
from harness.loading import load_files
from harness.sources.model_files import ModelFiles


@click.command("embed", cls=Command)
@click.argument("name", metavar="MODEL")
@click.argument("file", type=click.Path(path_type=Path))
@heading("Output")
@click.option(
    "--out", required=True, metavar="FILE", help="The .npy file to write. This is required."
)
@options.force
@heading("Texts")
@click.option(
    "--input-column",
    metavar="NAME",
    help="The field that holds the text. [default: text, prompt or instruction]",
)
@options.encoding
@click.option(
    "--truncate",
    is_flag=True,
    help="Keep the start of a text that is over the model's limit. By default it is an error.",
)
@click.option("--prompt", metavar="TEXT", help='Put this before each text, such as "query: ".')
@click.option(
    "--prompt-name",
    metavar="NAME",
    help="Put the model's own prompt of this name before each text.",
)
@heading("Model")
@options.backend
@options.threads
def command(
    name: str,
    file: Path,
    out: str,
    force: bool,
    backend: str | None,
    threads: int | None,
    **keywords: Any,
) -> None:
    """Write an embedding vector for each row of a file.

    \b
    Example:
      harness embed all-MiniLM-L6-v2 rows.csv --out vectors.npy

    FILE is JSON, CSV, TSV or Parquet, or plain text with one text on each line.
    """
    require_files(DataFile(expand_user(file), keywords["encoding"]), expand_user(out), force)
    with load_files(ModelFiles(name, task="embed"), backend, threads, "float32") as model:
        remark_on_default(model.backend, backend)
        with row_progress("Embedding") as (advance, note):
            rows, dim = embed_file(
                model, file, out, force=force, on_note=note, on_progress=advance, **keywords
            )
    remark(f"Wrote {rows:,} vectors of {dim:,} values to {out}.")
