"""``harness bench``: its options, and the choice of models and contenders."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
from click.core import ParameterSource

from harness import plugins
from harness.bench.contracts import INFERENCE, Kind, Peer
from harness.bench.plan import BABY, KINDS, PORT_MODELS, STANDARD_MODELS, Plan, find_models
from harness.bench.results import Results, shareable, shareable_word
from harness.cli import options
from harness.cli.options import Command, heading
from harness.cli.output import progress_bar, remark
from harness.contracts import CacheType, Precision, TrainingPrecision
from harness.errors import UsageError
from harness.ports.command import read_ports
from harness.ports.program import split_command
from harness.sampling import TEMPERATURE
from harness.system.machine import thread_count

if TYPE_CHECKING:
    from harness.bench.runner import Benchmark

SAVED = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT = click.Path(dir_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
DAY = 86_400
PROFILE_OPTIONS = {"names", "profile", "download", "backends", "kinds", "temperatures"}
PROFILE_OPTIONS |= {"length", "depth", "batch", "threads", "cache", "style"}


def _thread_counts(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    return [COUNT(part) for text in texts for part in text.split(",")]


def _seconds(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value <= DAY:
        raise click.BadParameter(f"it must be above 0, and at most {DAY:,}.")
    return value


def _temperatures(_: click.Context, __: click.Parameter, values: tuple[float, ...]) -> Any:
    for value in values:
        TEMPERATURE.require("--temperature", value)
    return tuple(dict.fromkeys(values))


def _count(*names: str, help: str, **more: Any) -> Callable[[Any], Any]:
    more.setdefault("type", COUNT)
    return click.option(*names, help=help, metavar="N", show_default=True, **more)


@click.command("bench", cls=Command)
@click.argument("names", metavar="[MODEL]...", nargs=-1)
@heading("Contenders")
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Time the standard models, on every backend and installed peer.",
)
@click.option(
    "--download",
    is_flag=True,
    help="Download missing models. Otherwise random weights of their shape are timed.",
)
@click.option(
    "--backend",
    "backends",
    metavar="NAME",
    multiple=True,
    help="A backend to time, or a .py file. [default: all]",
)
@click.option(
    "--peer",
    "peers",
    metavar="NAME[=COMMAND]",
    multiple=True,
    help="A peer to time: another inference program, or a server's URL.",
)
@click.option("--ports", type=SAVED, help="Check and time each port that this TOML file lists.")
@click.option("--no-peers", is_flag=True, help="With --all: leave out the installed peers.")
@click.option(
    "--only",
    type=click.Choice(get_args(Precision)),
    help="Time only the backends and peers of this precision.",
)
@click.option(
    "--setting",
    "settings",
    metavar="NAME",
    multiple=True,
    help="Time only this setting of any peer that has it. [default: try each setting, and keep "
    "the fastest]",
)
@heading("Work")
@click.option(
    "--workload",
    "kinds",
    type=click.Choice(KINDS),
    multiple=True,
    help="What to time. [default: decode, prefill and batch; with --ports, decode]",
)
@click.option(
    "--task",
    "tasks",
    type=click.Choice(Plan.tasks),
    multiple=True,
    default=Plan.tasks,
    help="The prompts to generate from, or the texts to embed. [default: all]",
)
@click.option(
    "-t",
    "--temperature",
    "temperatures",
    type=float,
    multiple=True,
    default=Plan.temperatures,
    callback=_temperatures,
    help="The sampling temperature. [default: 0 and 0.8; with --profile, 0]",
)
@_count(
    "--length",
    help="The tokens in each sequence, or the queries in the choose workload. [default: by the "
    "model's size]",
)
@_count(
    "--depth",
    type=click.IntRange(min=0),
    default=0,
    help="The tokens that are already in the context when timing starts.",
)
@_count(
    "--batch",
    type=click.IntRange(1, 1024),
    help="Sequences in a batch, or clients to serve. [default: 8, or 1 for train]",
)
@click.option(
    "--lora",
    "rank",
    type=click.IntRange(0, 1024),
    default=0,
    metavar="RANK",
    help="In the train workload, train only LoRA adapters of this rank.",
)
@click.option(
    "-j",
    "--threads",
    metavar="N[,N...]",
    multiple=True,
    callback=_thread_counts,
    help="Thread counts to sweep. [default: one for each usable core; with --ports, also 1]",
)
@options.cache
@click.option(
    "--precision",
    "training_precision",
    type=click.Choice(get_args(TrainingPrecision)),
    default="float32",
    help="The precision of matrix products in the train workload.",
)
@heading("Method")
@click.option(
    "--profile",
    is_flag=True,
    help="Show where the time of a token goes, for decode (the default), prefill or batch.",
)
@_count(
    "--repeats",
    type=click.IntRange(1, 1000),
    default=Plan.repeats,
    help="The timed samples for each result.",
)
@click.option(
    "--budget",
    type=float,
    callback=_seconds,
    default=Plan.budget,
    metavar="SECONDS",
    show_default=True,
    help="The time allowed for the samples of one result. Slower work is shortened or skipped.",
)
@click.option(
    "--timeout",
    type=float,
    callback=_seconds,
    metavar="SECONDS",
    help="The time after which a backend or peer counts as hung. [default: 60, or ten times "
    "--budget if that is more]",
)
@heading("Results")
@click.option(
    "--format",
    "style",
    type=click.Choice(["terminal", "markdown", "csv", "json", "html"]),
    default="terminal",
    help="How to print the results.",
)
@click.option(
    "--json", "json_file", type=OUTPUT, help="Save the results in this file, as each one finishes."
)
@click.option("--chart", type=OUTPUT, help="Draw the results in a .png, .svg or .pdf file.")
@click.option("--show", type=SAVED, help="Print or draw these saved results, and time nothing.")
@click.option(
    "--compare", type=SAVED, nargs=2, metavar="OLD NEW", help="Compare two files of saved results."
)
def command(
    names: tuple[str, ...],
    everything: bool,
    profile: bool,
    style: str,
    json_file: Path | None,
    chart: Path | None,
    show: Path | None,
    compare: tuple[Path, Path] | None,
    **choices: Any,
) -> None:
    """Time backends and other programs side by side, after checking their answers.

    \b
    Examples:
      harness bench --all --json results.json
      harness bench stories15M --workload decode -j 1,2
      harness bench smollm2-135m --profile
      harness bench --ports ports.toml --format html > ports.html
      harness bench --workload train --peer pytorch
      harness bench smollm2-135m --download --workload generate --backend c_ref
      harness bench smollm2-135m --workload serve --peer theirs=http://localhost:8080/v1
      harness bench model.gguf --workload start --peer llama.cpp=./llama-completion
      harness bench all-minilm-l6-v2 --download --workload embed --peer onnxruntime
      harness bench --show results.json --format markdown --chart results.png

    A peer is another inference program, and a port is a version of llama2.c in another language.
    --backend, --peer, --setting, --workload, --task and -t may be repeated.
    """
    from harness.bench.chart import require_drawable
    from harness.bench.tables import comparison

    if profile:
        _profile(click.get_current_context(), names, style, **choices)
        return
    given = [bool(names or everything), bool(show), bool(compare)].count(True)
    if given > 1 or not (given or "train" in choices["kinds"] or choices["ports"]):
        raise click.UsageError("Give models or --all, or else one of --show and --compare.")
    if compare:
        if json_file or chart or choices["ports"] or style not in ("terminal", "markdown"):
            raise click.UsageError("--compare only prints a table, for a terminal or as Markdown.")
        old, new = map(Results.load, compare)
        click.echo(comparison(old, new, markdown=style == "markdown"))
        return
    if chart:
        require_drawable(chart)
    for path in filter(None, [json_file, chart]):
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UsageError(f"Cannot write {path}. Check that its folder exists and is writable.")
    if json_file and json_file.is_file() and json_file.stat().st_size:
        _require_replaceable(json_file)
    if show:
        if choices["backends"] or choices["peers"] or choices["ports"] or choices["kinds"]:
            raise click.UsageError(
                "--show prints a whole run. Leave out --backend, --peer, --ports and --workload."
            )
        _report(Results.load(show), style, json_file, chart)
        return
    benchmark = _benchmark(names, everything, **choices)
    outputs = "style", "json_file", "chart"
    benchmark.results.command = _command_line(click.get_current_context(), leaving_out=outputs)
    try:
        _run(benchmark, json_file)
    finally:
        if benchmark.results.cells:
            _report(benchmark.results, style, json_file, chart)
    statuses = {cell.status for cell in benchmark.results.cells}
    if json_file and "ok" not in statuses:
        remark(f"Nothing was timed, so any earlier results in {json_file} are kept.")
    if "failed" in statuses and "ok" not in statuses:
        raise click.exceptions.Exit(1)


def _profile(context: click.Context, names: tuple[str, ...], style: str, **choices: Any) -> None:
    from harness.bench import profile

    given = {
        it.name: max(it.opts, key=len)
        for it in context.command.params
        if context.get_parameter_source(it.name or "") == ParameterSource.COMMANDLINE
    }
    if style in ("csv", "html") or "json_file" in given:
        raise click.UsageError("--profile prints a table, or JSON with --format json.")
    if others := [flag for name, flag in given.items() if name not in PROFILE_OPTIONS]:
        raise click.UsageError(f"--profile cannot go with {' or '.join(others)}.")
    if not names or not set(choices["kinds"]) <= set(INFERENCE):
        raise click.UsageError("--profile needs a model, and times decode, prefill or batch.")
    plan = Plan(
        kinds=choices["kinds"] or ("decode",),
        threads=tuple(dict.fromkeys(map(thread_count, choices["threads"] or [None]))),
        temperatures=choices["temperatures"] if "temperatures" in given else (0.0,),
        **{size: choices[size] for size in ("length", "depth", "batch")},
    )
    models = find_models(names, choices["download"])
    found = profile.profiles(models, choices["backends"], plan, choices["cache"])
    if style == "json":
        click.echo(profile.as_json(found))
        return
    for number, each in enumerate(found):
        click.echo(("\n" if number else "") + profile.as_table(each, style == "markdown"))


def _command_line(context: click.Context, leaving_out: Collection[str]) -> list[str]:
    """Rebuild the arguments that the user gave, without absolute paths, for the saved results."""
    words = []
    for parameter in context.command.params:
        name = parameter.name or ""
        if name in leaving_out or context.get_parameter_source(name) != ParameterSource.COMMANDLINE:
            continue
        value = context.params[name]
        flag = [max(parameter.opts, key=len)] if isinstance(parameter, click.Option) else []
        if value is True:
            words += flag
            continue
        for each in map(str, value if isinstance(value, tuple | list) else [value]):
            peer, equals, command = each.partition("=")
            if name == "peers" and equals:
                words += [*flag, f"{peer}={shareable(split_command(command))}"]
            else:
                words += [*flag, shareable_word(each)]
    return words


def _require_replaceable(json_file: Path) -> None:
    try:
        Results.load(json_file)
    except UsageError as error:
        raise UsageError(
            f"--json would overwrite {json_file}, which holds no benchmark results. "
            "Name another file."
        ) from error


def _save(results: Results, json_file: Path | None) -> None:
    """Save the results, unless nothing was timed and the file holds an earlier run."""
    if not json_file or not results.cells:
        return
    earlier = json_file.is_file() and json_file.stat().st_size
    if not earlier or any(cell.samples for cell in results.cells):
        results.save(json_file)


def _benchmark(
    names: tuple[str, ...],
    everything: bool,
    download: bool,
    backends: tuple[str, ...],
    peers: tuple[str, ...],
    ports: Path | None,
    no_peers: bool,
    only: Precision | None,
    kinds: tuple[Kind, ...],
    threads: list[int],
    timeout: float | None,
    cache: CacheType,
    **sizes: Any,
) -> Benchmark:
    from harness.bench.peers.llama2c import ListedPort
    from harness.bench.runner import Benchmark

    cores = thread_count(None)
    if any(count > cores for count in threads):
        remark(f"Only {cores} cores are usable, so no more threads than that are timed.")
    timeout = timeout or max(Plan.timeout, 10 * sizes["budget"])
    if ports:
        kinds, threads = kinds or ("decode",), threads or [1, cores]
    plan = Plan(
        kinds=tuple(dict.fromkeys(kinds)) or INFERENCE,
        threads=tuple(dict.fromkeys(map(thread_count, threads))) or (cores,),
        timeout=timeout,
        load_timeout=2 * timeout,
        **sizes,
    )
    registry = plugins.installed()
    installed = everything and not (backends or no_peers)
    contenders = _contenders(backends, peers, plan.kinds if installed else (), cache)
    contenders += map(ListedPort, read_ports(ports) if ports else ())
    contenders = [each for each in contenders if only in (None, each.precision)]
    if not contenders:
        raise UsageError(f"No contender is {only}. Change --only.")
    probes = registry.probes()
    for plugin, error in registry.failures.items():
        remark(f"The plugin {plugin} failed to load, so it is not timed. {error}")
    named = [*(STANDARD_MODELS if everything else ()), *names]
    models = find_models(named or (PORT_MODELS if ports else [BABY]), download)
    return Benchmark(models, contenders, plan, probes)


def _contenders(
    backends: tuple[str, ...],
    specs: tuple[str, ...],
    installed_for: tuple[Kind, ...],
    cache: CacheType,
) -> list[Peer]:
    """Return the backends, the named peers, and the installed peers that do these workloads."""
    from harness.bench.peers import parse_peer
    from harness.bench.workloads import BackendPeer

    registry = plugins.installed()
    chosen = map(registry.backend, dict.fromkeys(backends))
    peers = [peer for spec in dict.fromkeys(specs) for peer in parse_peer(spec)]
    named = {peer.name for peer in peers}
    if installed_for:
        able = [peer for peer in registry.peers() if set(peer.kinds) & set(installed_for)]
        peers += [peer for peer in able if peer.name not in named and not peer.unavailable()]
    ours = chosen if backends else registry.backends.values()
    return [*(BackendPeer(backend, cache) for backend in ours), *peers]


def _run(benchmark: Benchmark, json_file: Path | None) -> None:
    results, said = benchmark.results, [""]
    with progress_bar("Timing", "cells") as update:

        def announce(activity: str) -> None:
            update(len(results.cells), benchmark.total, activity)
            if activity != said[0] and not sys.stderr.isatty():
                remark(f"[{len(results.cells)}/{benchmark.total} cells] {activity}")
            said[0] = activity

        benchmark.run(announce, lambda: _save(results, json_file))


def _report(results: Results, style: str, json_file: Path | None, chart: Path | None) -> None:
    from harness.bench.chart import draw, page
    from harness.bench.tables import render

    try:
        click.echo(page(results) if style == "html" else render(results, style))
    finally:  # whatever became of stdout
        _save(results, json_file)
    if chart:
        draw(results, chart)
