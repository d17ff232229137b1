"""``harness diff``: find the first wrong step in a port's tensor dump."""

from __future__ import annotations

import json
from pathlib import Path

import click

from harness.cli import options
from harness.cli.options import Command
from harness.cli.output import print_table
from harness.diff import report
from harness.diff.compare import diff
from harness.diff.rounding import PRECISIONS, Precision
from harness.errors import HarnessError
from harness.files.atomic import require_writable, write_file
from harness.sources.model_files import ModelFiles
from harness.system.terminal import for_terminal


class Unusable(click.ClickException):
    exit_code = 2  # 1 means that the port has a fault.


@click.command("diff", cls=Command)
@click.argument("name", metavar="MODEL")
@click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    help="The port's number format, which sets how much rounding error is allowed. [default: "
    "inferred from the dump's matrix products]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option(
    "--html",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write an HTML report with the error of every layer and step.",
)
@options.adapter
def command(
    name: str,
    folder: Path,
    precision: Precision | None,
    as_json: bool,
    html: Path | None,
    adapter: tuple[str, ...],
) -> None:
    """Find the first wrong step in a port's tensor dump, and name its cause.

    \b
    Example:
      harness diff smollm2-135m dump --html report.html

    DIR holds tokens.i32 and any of the files that `harness trace` writes. MODEL must be the file
    that the port ran. The exit status is 1 if there is a fault, and 2 if the dump is unusable.
    """
    try:
        if html:
            require_writable(html)
        verdict = diff(ModelFiles(name, None, adapter).checkpoint, folder, precision)
    except HarnessError as error:
        raise Unusable(for_terminal(str(error))) from error
    if as_json:
        click.echo(json.dumps(report.as_json(verdict)))
    else:
        click.echo("\n".join([*report.summary(verdict), ""]))
        print_table(report.by_kind(verdict), ["step", "adds at most", "total error", ""])
    if html:
        write_file(
            html,
            report.as_html(verdict, f"{folder}, compared with {name}").encode(errors="replace"),
        )
    if verdict.first_wrong:
        raise click.exceptions.Exit(1)
