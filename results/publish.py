"""Rewrite the published tables and chart from the results in this folder.

    python results/publish.py

A page marks each table's place with ``<!-- table: NAME -->`` and ``<!-- end of table -->``.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from harness.bench import chart, page, tables
from harness.bench.contracts import INFERENCE
from harness.bench.results import Cell, Results
from harness.files.atomic import atomic_write

FOLDER = Path(__file__).parent
PAGES = [FOLDER.parent / name for name in ("README.md", "docs/performance.md", "docs/ports.md")]
PLACE = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end of table -->)", re.DOTALL)
OURS = {"float32": "c_ref", "int8": "quant_int8"}
COLUMNS = [text for name in OURS.values() for text in (name, "Best peer", "Ratio")]


def load(name: str) -> Results:
    return Results.load(FOLDER / f"{name}.json")


def speed(cell: Cell, share: bool = False) -> str:
    parts = [tables.figure(cell.tokens_per_s or 0), tables.marks(cell)]
    if share and cell.share:
        parts.append(f"({cell.share:.0%})")
    return " ".join(filter(None, parts))


def rows(workload: str, *files: str) -> Iterator[tuple[list[Cell], list[Cell]]]:
    """For each model, the timed cells of the backends and those of the peers. A later file's model
    replaces an earlier one's, so a row never mixes runs."""
    found = {}
    for results in map(load, files):
        timed = [cell for cell in results.cells if cell.workload == workload and cell.samples]
        backends = results.backends
        for model in dict.fromkeys(cell.model for cell in timed):
            row = [cell for cell in timed if cell.model == model]
            found[model] = (
                [cell for cell in row if cell.backend in backends],
                [cell for cell in row if cell.backend not in backends],
            )
    yield from found.values()


def duel(backends: list[Cell], peers: list[Cell], precision: str, share: bool) -> list[str]:
    """Our backend and the fastest peer of one precision, each at its best thread count."""
    ours = [cell for cell in backends if cell.backend == OURS[precision]]
    theirs = [cell for cell in peers if cell.precision == precision]
    us, them = (
        max(cells, key=lambda cell: cell.tokens_per_s or 0, default=None)
        for cells in (ours, theirs)
    )
    if not (us and us.tokens_per_s and them and them.tokens_per_s):
        return [speed(us, share) if us else "", "", ""]
    peer = f"{speed(them)} {them.backend.removesuffix('-int8')}"
    return [speed(us, share), peer, f"{us.tokens_per_s / them.tokens_per_s:.2f}x"]


def duels(ours: list[Cell], peers: list[Cell], share: bool) -> list[str]:
    return [text for precision in OURS for text in duel(ours, peers, precision, share)]


def inference(workload: str, *files: str, share: bool = True) -> str:
    body = [
        [tables.model_label(ours[0]), *duels(ours, peers, share)]
        for ours, peers in rows(workload, *files)
    ]
    return tables.table(body, ["Model", *COLUMNS], markdown=True)


def every_workload(file: str) -> str:
    body = [
        [workload, ours[0].model, *duels(ours, peers, share=False)]
        for workload in INFERENCE
        for ours, peers in rows(workload, file)
    ]
    return tables.table(body, ["Workload", "Model", *COLUMNS], markdown=True)


def training(*files: str) -> str:
    body = []
    for ours, peers in (row for name in files for row in rows("train", name)):
        speeds = duel(ours, peers, "float32", share=True)
        body.append([tables.model_label(ours[0]), ours[0].batch, *speeds, peers[0].setting])
    headers = ["Model", "Batch", "c_ref", "Peer", "Ratio", "Its best setting"]
    return tables.table(body, headers, markdown=True)


def replies(*files: str) -> str:
    body = []
    for results in map(load, files):
        for cells in tables.sections(results).values():
            for model in dict.fromkeys(cell.model for cell in cells):
                row = [cell for cell in cells if cell.model == model and cell.samples]
                ours, plain = (cell for cell in row if cell.backend in results.backends)
                peers = [cell for cell in row if cell.backend not in results.backends]
                gain = (ours.tokens_per_s or 0) / (plain.tokens_per_s or 1)
                what = [model, ours.backend, ours.task, f"{ours.temperature:g}"]
                speeds = [speed(plain), speed(ours), f"{gain:.2f}x"]
                kept = f"{ours.guesses_kept / ours.guesses:.0%}"
                body.append([*what, *speeds, kept, *duel([ours], peers, ours.precision, False)[1:]])
    headers = ["Model", "Backend", "Prompts", "Temperature", "Plain", "Speculating", "Gain", "Kept"]
    return tables.table(body, [*headers, "Best peer", "Ratio"], markdown=True)


def port_commands() -> str:
    body = [
        f"| {tables.plain(name, True)} | `{about['command']}` |"
        for name, about in load("ports").ports.items()
    ]
    return "\n".join(["| Port | Command |", "|---|---|", *body])


TABLES: dict[str, Callable[[], str]] = {
    "machine": lambda: tables.machine_line(load("standard")) + ".",
    "headline": lambda: inference("decode", "standard", "16-bit", share=False),
    "decode": lambda: inference("decode", "standard", "smallest", "16-bit"),
    "long-context": lambda: inference("decode", "long-context"),
    "prefill": lambda: inference("prefill", "standard", "long-prompt", "16-bit"),
    "batch": lambda: inference("batch", "standard", "16-bit"),
    "replies": lambda: replies(
        *(f"replies-{it}" for it in ("135m", "135m-sampled", "larger", "copying"))
    ),
    "replies-machine": lambda: tables.machine_line(load("replies-135m")) + ".",
    "avx2": lambda: every_workload("avx2"),
    "training": lambda: training("train-1", "train-8", "train-4", "train-16"),
    "port-verdicts": lambda: tables.table(*tables.port_verdicts(load("ports")), markdown=True),
    "port-commands": port_commands,
    "port-run": lambda: f"```sh\nharness bench {shlex.join(load('ports').command)}\n```",
}


def pages() -> Iterator[tuple[Path, str]]:
    """Each page, and what it should hold."""
    for path in PAGES:
        text = path.read_text(encoding="utf-8")
        yield path, PLACE.sub(lambda place: f"{place[1]}{TABLES[place[2]]()}\n{place[3]}", text)
    for name in ("standard", "ports"):
        yield FOLDER / f"{name}.md", tables.render(load(name), "markdown") + "\n"
    yield FOLDER / "ports.html", page.page(load("ports")) + "\n"


if __name__ == "__main__":
    for path, content in pages():
        with atomic_write(path) as file:
            file.write(content.encode())
    standard = load("standard")
    decoding = [cell for cell in standard.cells if cell.workload == "decode"]
    chart.draw(replace(standard, cells=decoding), FOLDER / "decode.png")
