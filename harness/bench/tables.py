"""Results as text: models down the side, contenders across the top. Ports get a row each."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from tabulate import tabulate

from harness.bench.labels import (
    cell_notes,
    figure,
    machine_line,
    mark_meanings,
    marks,
    model_label,
    plain,
    seconds,
    spread,
    standing_title,
    threads_label,
    workload_label,
)
from harness.bench.results import Cell, Results
from harness.bench.standings import Standing, language, part_verdict, standings, verdict


def render(results: Results, style: str) -> str:
    if style == "json":
        return results.as_json()
    if style == "csv":
        return _csv(results.cells)
    return "\n\n".join(_Report(results, markdown=style == "markdown").blocks())


def table(rows: Iterable[Sequence[object]], headers: Sequence[str], markdown: bool) -> str:
    head, *body = ([plain(text, markdown) for text in row] for row in [headers, *rows])
    return tabulate(body, head, "github" if markdown else "simple", disable_numparse=True)


def sections(results: Results) -> dict[str, list[Cell]]:
    """The cells of each workload and thread count, under a title."""
    titled: dict[str, list[Cell]] = {}
    for cell in results.cells:
        titled.setdefault(f"{workload_label(cell)}, {threads_label(cell.threads)}", []).append(cell)
    return titled


def contenders(results: Results) -> list[str]:
    return list(dict.fromkeys([*results.contenders, *(cell.backend for cell in results.cells)]))


def port_verdicts(results: Results) -> tuple[list[list[str]], list[str]]:
    """Rows and headers."""
    ports, rows = results.ports, []
    parts = list({part: None for about in ports.values() for part in about.get("verdicts", {})})
    for name, about in ports.items():
        found = about.get("verdicts", {})
        texts = [part_verdict(found[part]) if part in found else "not checked" for part in parts]
        rows.append([name, about.get("version") or "", *texts])
    return rows, ["port", "commit", *parts]


class _Report:
    def __init__(self, results: Results, markdown: bool) -> None:
        self._results, self._markdown = results, markdown
        self._notes: dict[str, int] = {}

    def blocks(self) -> Iterator[str]:
        results = self._results
        yield plain(machine_line(results), self._markdown)
        if not results.complete:
            yield "This run was interrupted. These are the cells that it finished."
        if results.ports:
            for standing in standings(results):
                title = f"{standing_title(standing)}. Tokens a second"
                yield self._titled(title, *self._standing(standing))
            yield self._titled("Verdicts", *port_verdicts(results))
        else:
            for title, cells in sections(results).items():
                yield self._titled(f"{title}: tokens a second", *self._speeds(cells))
        if not results.ports and (costs := list(self._costs())):
            headers = ["model", "contender", "threads", "load", "warm-up", "first token", "memory"]
            yield self._titled("Costs left out of the speeds", costs, headers)
        if results.limits:
            headers = ["model", "precision", "threads", "weights MB", "read GB/s", "peak GFLOPS"]
            yield self._titled("Measured limits", list(self._limits()), headers)
        bullet = "- " * self._markdown
        yield "\n".join(bullet + plain(line, self._markdown) for line in self._legend())

    def _titled(self, title: str, rows: list[list[str]], headers: list[str]) -> str:
        title = f"**{plain(title, True)}**" if self._markdown else plain(title)
        return f"{title}\n\n{table(rows, headers, self._markdown)}"

    def _speeds(self, cells: list[Cell]) -> tuple[list[list[str]], list[str]]:
        present = {cell.backend for cell in cells}
        names, rows = [name for name in contenders(self._results) if name in present], []
        for model in dict.fromkeys(cell.model for cell in cells):
            row = {cell.backend: cell for cell in cells if cell.model == model}
            length = max(cell.length for cell in row.values())
            texts = [self._speed(row[name]) if name in row else "" for name in names]
            rows.append([model_label(next(iter(row.values()))), str(length), *texts])
        return rows, ["model", "tokens", *names]

    def _standing(self, standing: Standing) -> tuple[list[list[str]], list[str]]:
        results, rows = self._results, []
        for name, row in standing.rows.items():
            speeds = [self._speed(row[count]) if count in row else "" for count in standing.threads]
            timed = [cell for _, cell in sorted(row.items()) if cell.samples]
            start_up = " / ".join(seconds(cell.load_s) for cell in timed)
            warm_up = " / ".join(seconds(cell.warmup_s) for cell in timed)
            about = name, language(results, name), verdict(results, name)
            rows.append([*about, *speeds, start_up, warm_up])
        threads = map(threads_label, standing.threads)
        return rows, ["contender", "language", "verdict", *threads, "start-up", "warm-up"]

    def _speed(self, cell: Cell) -> str:
        if cell.tokens_per_s is None:
            return f"{cell.status} {self._note(f'{cell.backend}: {cell.reason}')}"
        parts = [figure(cell.tokens_per_s), spread(cell)]
        if cell.share is not None:
            parts.append(f"({cell.share:.0%})")
        if cell.guesses:
            parts.append(f"({cell.guesses_kept / cell.guesses:.0%} of guesses kept)")
        if cell.waits_s:
            median, slow = (figure(1e3 * cell.wait(share)) for share in (0.5, 0.95))
            parts.append(f"(first token: median {median} ms, 95% by {slow})")
        notes = "".join(map(self._note, cell_notes(cell)))
        return " ".join(filter(None, [*parts, marks(cell), notes]))

    def _note(self, text: str) -> str:
        return f"[{self._notes.setdefault(text, len(self._notes) + 1)}]"

    def _costs(self) -> Iterator[list[str]]:
        timed: dict[tuple[str, str, int], list[Cell]] = {}
        for cell in self._results.cells:
            if cell.samples:
                name = cell.backend + " (train)" * (cell.workload == "train")
                timed.setdefault((cell.model, name, cell.threads), []).append(cell)
        for (model, name, threads), cells in timed.items():
            prompts = (
                f"{figure(cell.first_token_s * 1e3)} ms after {cell.length}"
                for cell in cells
                if cell.first_token_s
            )
            memory = max(cell.peak_memory_bytes or 0 for cell in cells)
            times = seconds(cells[0].load_s), seconds(cells[0].warmup_s)
            yield [model, name, str(threads), *times, next(prompts, ""), f"{memory / 1e6:,.0f} MB"]

    def _limits(self) -> Iterator[list[str]]:
        for limit in self._results.limits:
            sizes = limit["weight_bytes"] / 1e6, limit["bytes_per_s"] / 1e9
            flops = figure(limit["flops"] / 1e9) if limit["flops"] else ""
            which = limit["model"], limit["precision"], str(limit["threads"])
            yield [*which, *map(figure, sizes), flops]

    def _legend(self) -> Iterator[str]:
        results = self._results
        share = " (share of the measured limit)" if results.limits else ""
        yield f"Each cell: median ± half the interquartile range{share}."
        yield from mark_meanings(results)
        yield from (f"[{number}] {text}" for text, number in self._notes.items())
        about = results.contenders.items()
        if int8 := [name for name, each in about if each.get("precision") == "int8"]:
            yield f"With int8 weights: {', '.join(int8)}."
        times = {name: each.get("compile_and_check_s") for name, each in about}
        if checks := [f"{name} {time:.1f} s" for name, time in times.items() if time is not None]:
            yield f"Compiling and the conformance check, once a run: {', '.join(checks)}."


def _csv(cells: list[Cell]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    rows = [cell.as_dict() for cell in cells]
    columns = [name for name in next(iter(rows), ()) if name != "settings_tried"]
    writer.writerow(columns)
    writer.writerows([_csv_value(row[name]) for name in columns] for row in rows)
    return out.getvalue().removesuffix("\n")


def _csv_value(value: object) -> object:
    if isinstance(value, list):
        return " ".join(f"{sample:.6g}" for sample in value)
    if isinstance(value, str):  # a spreadsheet would run these as formulas
        return re.sub(r"^(?=[=+\-@])", "'", plain(value))
    return value
