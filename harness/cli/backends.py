"""``harness backends``."""

from __future__ import annotations

import click

from harness import plugins
from harness.cli.output import print_table, remark


@click.command("backends")
def command() -> None:
    """List the installed backends, most preferred first.

    \b
    Example:
      harness backends
    """
    registry = plugins.installed()
    rows, reasons, status = [], [], "default"
    for name, backend in registry.backends.items():
        if reason := backend.unavailable():
            rows.append([name, backend.precision, "unavailable", "", backend.summary])
            reasons.append(f"{name} is unavailable: {reason}")
        else:
            rows.append([name, backend.precision, status, backend.kernels() or "", backend.summary])
            status = "available"
    print_table(rows, ["backend", "precision", "status", "kernels", "summary"])
    for reason in reasons:
        click.echo(f"\n{reason}")
    for plugin, error in registry.failures.items():
        remark(f"The plugin {plugin} failed to load. {error}")
