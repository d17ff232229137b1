"""``harness check --url``: checks an OpenAI-compatible server, and prints the report."""

from __future__ import annotations

import os
from collections.abc import Iterator

import click

from harness.cli.serve import KEY_VARIABLE
from harness.endpoint.check import Verdict, verdicts
from harness.endpoint.client import Client
from harness.endpoint.limits import Precision
from harness.endpoint.replies import Server
from harness.sources.model_files import ModelFiles
from harness.system.terminal import for_terminal

DEFAULT_TIMEOUT = 300.0  # seconds for each request, which may wait behind nine others


def check_url(
    url: str,
    model: str,
    *,
    served_model: str | None = None,
    api_key: str | None = None,
    timeout: float | None = None,
    tokenizer: str | None = None,
    template: str | None = None,
    precision: Precision | None = None,
) -> bool:
    """Print a verdict on each part of the server, and return whether it runs the model rightly."""
    key = (os.environ.get(KEY_VARIABLE) or None) if api_key is None else api_key
    client = Client(url, key and key.strip(), DEFAULT_TIMEOUT if timeout is None else timeout)
    name = client.choose_model(served_model, default=model)
    files = ModelFiles(model, tokenizer)
    click.echo(for_terminal(f"{client.quoted(name)} at {client.base}, against {model}"))
    found = []
    for verdict in verdicts(Server(client, name, files.tokenizer), files, template, precision):
        for line in _report(verdict):
            click.echo(for_terminal(line))
        found.append(verdict)
    failed = [it for it in found if it.failures]
    is_checked = any(it.part == "greedy" and it.passed for it in found)
    if failed:
        is_undecided = all(it.is_undecided for it in failed)
        click.echo("The server is not shown to be right." if is_undecided else "The server failed.")
    else:
        click.echo("The server passed." if is_checked else "No token could be checked: no pass.")
    return is_checked and not failed


def _report(verdict: Verdict) -> Iterator[str]:
    total = len(verdict.passed) + len(verdict.failures)
    if verdict.failures:
        word = "UNDECIDED" if verdict.is_undecided else "FAILED"
        yield f"{verdict.part}: {word} ({len(verdict.failures)} of {total} cases)"
    elif total:
        yield f"{verdict.part}: passed ({total} cases)"
    else:
        yield f"{verdict.part}: not {'offered' if verdict.not_offered else 'checked'}"
    for prefix, reasons in (("", verdict.failures), ("not offered", verdict.not_offered)):
        for reason in dict.fromkeys(reasons.values()):
            cases = ", ".join(case for case, why in reasons.items() if why == reason)
            yield f"  {prefix}, as {reason}: {cases}" if prefix else f"  {cases}: {reason}"
    for note in verdict.notes:
        yield f"  {note}"
