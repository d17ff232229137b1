"""``harness models``: list the catalogue, and download from it."""

from __future__ import annotations

import click

from harness.cli.output import print_table
from harness.sources import find_on_disk, load_catalogue, locate_model
from harness.sources.model_files import ModelFiles


@click.group("models", invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """List the models known by name, and where each is on disk.

    \b
    Examples:
      harness models
      harness models pull stories15M
    """
    if context.invoked_subcommand:
        return
    rows = [
        (
            model.name,
            model.task,
            f"{model.config.n_parameters:,}",
            f"{model.size / 1e6:,.0f} MB" if model.size else "-",
            "real weights" if model.tested else "random weights",
            str(find_on_disk(model) or "not downloaded"),
        )
        for model in load_catalogue().models
    ]
    headers = ("name", "task", "parameters", "size", "tested on", "on disk")
    print_table(rows, headers, colalign=("left", "left", "right", "right", "left", "left"))


@command.command()
@click.argument("name")
def pull(name: str) -> None:
    """Download a model and its tokenizer, and print the model's path.

    NAME is a name from `harness models`, or a Hugging Face id. A model that is already cached is
    updated if the hub has a newer revision.

    \b
    Example:
      harness models pull smollm2-135m
    """
    locate_model(name, update=True)
    files = ModelFiles(name, task=None)
    files.own_tokenizer.get()
    click.echo(files.source.weights)
