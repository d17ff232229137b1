"""``harness check``."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

import click

from harness import plugins
from harness.cli.output import remark
from harness.cli.progress import progress_bar
from harness.conformance.isolation import isolated_outcomes
from harness.conformance.suite import Report, cases_for, resolve
from harness.contracts import Backend
from harness.text.escapes import for_terminal


@click.command("check")
@click.option(
    "--backend",
    "names",
    metavar="NAME",
    multiple=True,
    help="One of `harness backends`; may be repeated. [default: all that are available]",
)
@click.option(
    "--command", "program", metavar="PROGRAM", help="Check a program with llama2.c's command line."
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="With --command: how long one run of the program may take.",
)
@click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="With --command: where to keep the files of failing cases.",
)
def command(
    names: tuple[str, ...], program: str | None, timeout: float | None, keep: Path | None
) -> None:
    """Check that backends, or a llama2.c port, compute a Llama rightly.

    The exit status is 1 if any case fails.

    \b
    Examples:
      harness check --backend c_ref
      harness check --command ./run
    """
    if program is not None:
        if names:
            raise click.UsageError("Give --backend or --command, not both.")
        from harness.cli.check_command import check_command

        passed = check_command(program, timeout, keep)
    elif timeout is not None or keep is not None:
        raise click.UsageError("--timeout and --keep need --command.")
    else:
        backends = [resolve(name) for name in dict.fromkeys(names or _available())]
        verdicts = [_check(backend) for backend in backends]
        passed = all(verdicts)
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


def _check(backend: Backend) -> bool:
    outcomes, cases = [], cases_for(backend)
    with (
        progress_bar(backend.name, "cases") as update,
        closing(isolated_outcomes(backend.name, cases)) as running,
    ):
        for outcome in running:
            outcomes.append(outcome)
            update(len(outcomes), len(cases))
    report, kernels = Report(outcomes, not backend.trains), backend.kernels()
    details = f"{backend.precision}, {kernels} kernels" if kernels else backend.precision
    body = str(report) if report.passed else f"FAILED\n{report}".replace("\n", "\n  ")
    click.echo(for_terminal(f"{backend.name} ({details}): {body}"))
    return report.passed
