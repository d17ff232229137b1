"""``harness check``: runs the checks on backends, ports or servers, and prints their reports."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from harness import plugins
from harness.cli import options
from harness.cli.options import Command, heading
from harness.cli.output import progress_bar, remark
from harness.conformance.suite import Report, cases_for, isolated_outcomes, resolve
from harness.contracts import Backend
from harness.errors import UsageError
from harness.ports.check import candidate_for, verdicts
from harness.ports.command import Template, read_ports
from harness.ports.invocations import Candidate, Verdict
from harness.ports.program import excerpt
from harness.system.terminal import for_terminal


@click.command("check", cls=Command)
@click.argument("model", metavar="[MODEL]", required=False)
@heading("Backends")
@click.option(
    "--backend",
    "names",
    metavar="NAME",
    multiple=True,
    help="Check this backend: a name from `harness backends`, or a .py file. May be repeated. "
    "[default: all available]",
)
@heading("Ports of llama2.c")
@click.option(
    "--command",
    "program",
    metavar="PROGRAM",
    help="Check the llama2.c port that this command runs. If its flags differ from llama2.c's, "
    "write the whole command line with these placeholders: {model} or {model_int8}, "
    "{tokenizer}, {temperature}, {steps}, {prompt}, {seed}, {top_p} and {threads}.",
)
@click.option(
    "--ports",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Check each port that this TOML file lists.",
)
@click.option(
    "--only",
    type=click.Choice(["maths", "tokenizer", "sampler"]),
    multiple=True,
    help="Check only this part of a port. May be repeated. [default: all]",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="How long one run of a port, or one request to a server, may take.",
)
@click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keep the files of a port's failing cases in this folder.",
)
@heading("Servers")
@click.option("--url", metavar="URL", help="Check that this OpenAI-compatible server runs MODEL.")
@click.option("--served-model", metavar="NAME", help="Which of the server's models to ask.")
@click.option("--api-key", metavar="KEY", help="The server's key. HARNESS_API_KEY sets it too.")
@click.option(
    "--precision",
    type=click.Choice(["16-bit", "8-bit", "4-bit"]),
    help="The lowest precision to accept from the server. [default: 8-bit, or the error of "
    "llama-quantize's Q4_0]",
)
@options.tokenizer
@options.template
def command(
    model: str | None,
    url: str | None,
    names: tuple[str, ...],
    program: str | None,
    ports: Path | None,
    only: tuple[str, ...],
    timeout: float | None,
    keep: Path | None,
    **for_server: Any,
) -> None:
    """Check that backends, llama2.c ports or servers compute a model correctly.

    \b
    Examples:
      harness check --backend c_ref
      harness check --backend ./mine.py
      harness check --command ./run
      harness check --command 'python3 llama2.py {model} {temperature} {steps} {prompt}'
      harness check --ports ports.toml --only maths
      harness check --url http://localhost:8080 smollm2-135m

    MODEL is for --url, and names the model that the server should be running. The exit status is 1
    if any case fails.
    """
    modes = {"--backend": names or None, "--command": program, "--ports": ports, "--url": url}
    given = [flag for flag, value in modes.items() if value is not None]
    if len(given) > 1:
        raise click.UsageError(f"Give {given[0]} or {given[1]}, not both.")
    if url is not None:
        from harness.cli.check_url import check_url

        if model is None:
            raise click.UsageError("--url needs the MODEL that the server should be running.")
        if keep is not None or only:
            raise click.UsageError("--only and --keep need --command or --ports.")
        passed = check_url(url, model, timeout=timeout, **for_server)
    elif model is not None or any(value is not None for value in for_server.values()):
        raise click.UsageError("MODEL and the options for servers need --url.")
    elif program is not None:
        passed = check_command(program, timeout, keep, only)
    elif ports is not None:
        passed = check_ports(ports, timeout, keep, only)
    elif timeout is not None or keep is not None or only:
        raise click.UsageError("--only, --timeout and --keep need --command or --ports.")
    else:
        backends = [resolve(name) for name in dict.fromkeys(names or _available())]
        results = [_check_backend(backend) for backend in backends]
        passed = all(results)
    if not passed:
        raise click.exceptions.Exit(1)


def _available() -> list[str]:
    registry, names = plugins.installed(), []
    for plugin, error in registry.failures.items():
        remark(f"The plugin {plugin} failed to load, so it is not checked. {error}")
    for name, backend in registry.backends.items():
        if reason := backend.unavailable():
            remark(f"{name} is unavailable, so it is not checked: {reason}")
        else:
            names.append(name)
    return names or [registry.backend().name]  # which raises: checking nothing is no success


def _check_backend(backend: Backend) -> bool:
    outcomes, cases = [], cases_for(backend)
    with (
        progress_bar(backend.name, "cases") as update,
        closing(isolated_outcomes(plugins.argument_for(backend), cases)) as running,
    ):
        for outcome in running:
            outcomes.append(outcome)
            update(sum(each.case in cases for each in outcomes), len(cases))
    report, kernels = Report(outcomes, not backend.trains), backend.kernels()
    details = f"{backend.precision}, {kernels} kernels" if kernels else backend.precision
    body = str(report) if report.passed else f"FAILED\n{report}".replace("\n", "\n  ")
    click.echo(for_terminal(f"{backend.name} ({details}): {body}"))
    return report.passed


def check_command(
    command: str, timeout: float | None, keep: Path | None, only: Collection[str] = ()
) -> bool:
    """Print a verdict on each part of the program, and return whether none of them failed."""
    template = Template.parse(command, plain_braces=True)
    return _check_port(candidate_for(template, timeout, keep), only)


def check_ports(
    file: Path, timeout: float | None, keep: Path | None, only: Collection[str] = ()
) -> bool:
    """Check each port of a file. One that cannot be started does not stop the others."""
    ports, failed = read_ports(file), []
    for number, port in enumerate(ports, 1):
        click.echo(for_terminal(f"{port.name} ({port.language})" if port.language else port.name))
        own = keep and keep / "-".join([str(number), *re.findall(r"[\w.]+", port.name[:40])])
        try:
            passed = _check_port(candidate_for(port.template, timeout, own), only, indent="  ")
        except UsageError as error:
            click.echo(for_terminal(f"  not checked: {error}"))
            passed = False
        if not passed:
            failed.append(port.name)
    others = f" These did not: {', '.join(failed)}." if failed else ""
    click.echo(for_terminal(f"{len(ports) - len(failed)} of {len(ports)} ports passed.{others}"))
    return not failed


def _check_port(candidate: Candidate, only: Collection[str], indent: str = "") -> bool:
    passed = True
    for verdict in verdicts(candidate, only):
        for line in _report(verdict):
            click.echo(indent + for_terminal(line))
        passed &= verdict.ok
    return passed


def _report(verdict: Verdict) -> Iterator[str]:
    total = len(verdict.passed) + len(verdict.failures)
    if verdict.failures:
        yield f"{verdict.part}: FAILED ({len(verdict.failures)} of {total} cases)"
    elif total:
        yield f"{verdict.part}: passed ({total} cases)"
    else:
        yield f"{verdict.part}: not {'offered' if verdict.not_offered else 'checked'}"
    for failure in verdict.failures:
        yield f"  {failure.case}: {failure.problem}"
        if failure.cause:
            yield f"    likely cause: {failure.cause}"
        else:
            yield from (f"    it said: {line}" for line in excerpt(failure.result.diagnostics))
        yield f"    reproduce: {failure.command}"
    for reason in dict.fromkeys(verdict.not_offered.values()):
        cases = [case for case, why in verdict.not_offered.items() if why == reason]
        yield f"  not offered, as {reason}: {', '.join(cases)}"
    for note in verdict.notes:
        yield f"  {note}"
