"""Results as text: one run's tables, and the comparison of two runs."""

from __future__ import annotations

import csv
import io
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tabulate import tabulate

from harness.bench.results import Cell, PartVerdict, Results
from harness.errors import UsageError
from harness.system.terminal import for_terminal

MARKS = {
    "~": "noisy: the spread is over 5%",
    "!": "contended: other processes were using the CPU",
    "^": "timed by the program's own clock",
    "?": "its output could not be checked",
}

SIGNIFICANCE = 0.05
FEWEST_SAMPLES = 3


def render(results: Results, style: str) -> str:
    if style == "json":
        return results.as_json()
    if style == "csv":
        return _csv(results.cells)
    return "\n\n".join(_Report(results, markdown=style == "markdown").blocks())


class _Report:
    """The terminal or Markdown report, which numbers its footnotes as it goes."""

    def __init__(self, results: Results, markdown: bool) -> None:
        self._results, self._markdown = results, markdown
        self._notes: dict[str, int] = {}

    def blocks(self) -> Iterator[str]:
        results = self._results
        yield plain(machine_line(results), self._markdown)
        if not results.complete:
            yield "This run was interrupted. These are the cells that it finished."
        if results.ports:
            for ranking in rankings(results):
                title = f"{ranking_title(ranking)}. {unit(ranking.cells[0]).capitalize()}"
                yield self._titled(title, *self._ranking(ranking))
            yield self._titled("Verdicts", *port_verdicts(results))
        else:
            for title, cells in sections(results).items():
                yield self._titled(f"{title}: {unit(cells[0])}", *self._speeds(cells))
            if costs := list(self._costs()):
                headers = [
                    "model",
                    "contender",
                    "threads",
                    "load",
                    "warm-up",
                    "first token",
                    "memory",
                ]
                yield self._titled("Costs left out of the speeds", costs, headers)
        if results.limits:
            headers = ["model", "precision", "threads", "weights MB", "read GB/s", "peak GFLOPS"]
            yield self._titled("Measured limits", list(self._limits()), headers)
        bullet = "- " if self._markdown else ""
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
        return rows, ["model", counted(cells[0]), *names]

    def _ranking(self, ranking: Ranking) -> tuple[list[list[str]], list[str]]:
        results, rows = self._results, []
        for name, row in ranking.rows.items():
            speeds = [self._speed(row[count]) if count in row else "" for count in ranking.threads]
            timed = [cell for _, cell in sorted(row.items()) if cell.samples]
            start_up = " / ".join(seconds(cell.load_s) for cell in timed)
            warm_up = " / ".join(seconds(cell.warmup_s) for cell in timed)
            about = name, language(results, name), verdict(results, name)
            rows.append([*about, *speeds, start_up, warm_up])
        threads = map(threads_label, ranking.threads)
        return rows, ["contender", "language", "verdict", *threads, "start-up", "warm-up"]

    def _speed(self, cell: Cell) -> str:
        if cell.tokens_per_s is None:
            return f"{cell.status} {self._note(f'{cell.backend}: {cell.reason}')}"
        parts = [headline(cell), spread(cell)]
        if cell.share is not None:
            parts.append(f"({cell.share:.0%})")
        if cell.guesses:
            parts.append(f"({cell.guesses_kept / cell.guesses:.0%} of drafts accepted)")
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
            if cell.samples and cell.workload != "start":
                name = f"{cell.backend} (train)" if cell.workload == "train" else cell.backend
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


def comparison(old: Results, new: Results, markdown: bool = False) -> str:
    before, after = ({cell.key: cell for cell in run.cells} for run in (old, new))
    if not before.keys() & after.keys():
        raise UsageError(
            "The two runs have no cell in common. "
            "Run both with the same models, backends, workloads and threads."
        )
    rows = []
    for key in before | after:
        a, b = before.get(key), after.get(key)
        ratio = ""
        if a and b and a.tokens_per_s and b.tokens_per_s:
            ratio = f"{b.tokens_per_s / a.tokens_per_s:.2f}x"
        outcome = compare_cells(a, b) if a and b else f"only in the {'old' if a else 'new'} run"
        rows.append([*key, _speed(a), _speed(b), ratio, outcome])
    headers = ["model", "contender", "workload", "threads", "old", "new", "ratio", "verdict"]
    lines = [f"Old: {machine_line(old)}", f"New: {machine_line(new)}"]
    if any(cell.noisy for cell in old.cells + new.cells):
        lines.append("Trust no verdict on a cell marked noisy (~): run it again.")
    return "\n\n".join([table(rows, headers, markdown), *(plain(each, markdown) for each in lines)])


def compare_cells(old: Cell, new: Cell) -> str:
    if not (old.samples and new.samples):
        return f"not comparable: {old.status}, then {new.status}"
    for what in "length", "depth", "batch", "precision":
        if getattr(old, what) != getattr(new, what):
            return f"not comparable: {what} {getattr(old, what)}, then {getattr(new, what)}"
    if old.contended or new.contended:
        return "not comparable: other processes were using the CPU"
    if min(len(old.samples), len(new.samples)) < FEWEST_SAMPLES:
        return "not significant: too few samples"
    before, after = ([math.log(sample) for sample in cell.samples] for cell in (old, new))
    if welch_p_value(before, after) >= SIGNIFICANCE:
        return "not significant"
    return "faster" if statistics.mean(after) > statistics.mean(before) else "slower"


def welch_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the two-sided p-value of Welch's t-test, which does not assume equal variance."""
    a, b = (statistics.variance(each) / len(each) for each in (first, second))
    difference = abs(statistics.mean(first) - statistics.mean(second))
    if a + b == 0:
        return float(difference == 0)
    freedom = (a + b) ** 2 / (a**2 / (len(first) - 1) + b**2 / (len(second) - 1))
    # With t = sqrt(freedom) tan(angle), Student's density is proportional to a power of cos(angle).
    start = math.atan(difference / math.sqrt((a + b) * freedom))
    tail, half = (
        np.trapezoid(np.cos(angles) ** (freedom - 1), angles)
        for angles in (np.linspace(low, math.pi / 2, 2000) for low in (start, 0))
    )
    return float(tail / half)


def _speed(cell: Cell | None) -> str:
    if not (cell and cell.tokens_per_s):
        return ""
    setting = f" ({cell.setting})" if cell.setting else ""
    return f"{headline(cell)} {marks(cell)}{setting}"


def table(rows: Iterable[Sequence[object]], headers: Sequence[str], markdown: bool) -> str:
    head, *body = ([plain(text, markdown) for text in row] for row in [headers, *rows])
    return tabulate(body, head, "github" if markdown else "simple", disable_numparse=True)


def sections(results: Results) -> dict[str, list[Cell]]:
    """Group the cells by workload and thread count, under titles."""
    titled: dict[str, list[Cell]] = {}
    for cell in results.cells:
        titled.setdefault(f"{workload_label(cell)}, {threads_label(cell.threads)}", []).append(cell)
    return titled


def contenders(results: Results) -> list[str]:
    return list(dict.fromkeys([*results.contenders, *(cell.backend for cell in results.cells)]))


@dataclass(frozen=True)
class Ranking:
    """The contenders on one model and workload. Those that do not offer it are left out."""

    threads: list[int]
    rows: dict[str, dict[int, Cell]]  # by contender, fastest first, then by thread count

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows.values() for cell in row.values()]


def rankings(results: Results) -> list[Ranking]:
    tables: dict[tuple[str, str], dict[str, dict[int, Cell]]] = {}
    for cell in results.cells:
        if cell.offered:
            rows = tables.setdefault((cell.model, cell.description), {})
            rows.setdefault(cell.backend, {})[cell.threads] = cell
    return [
        Ranking(
            sorted({threads for row in rows.values() for threads in row}),
            dict(sorted(rows.items(), key=lambda item: -_best(item[1]))),
        )
        for rows in tables.values()
    ]


def _best(row: dict[int, Cell]) -> float:
    return max(cell.tokens_per_s or 0 for cell in row.values())


def plain(text: object, markdown: bool = False) -> str:
    """Escape text as one line in which a terminal, or Markdown, finds nothing to interpret."""
    line = for_terminal(" ".join(str(text).split()))
    # An underscore inside a word is already literal.
    return (
        re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line) if markdown else line
    )


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def unit(cell: Cell) -> str:
    return "time to the first token" if cell.workload == "start" else f"{counted(cell)} a second"


def counted(cell: Cell) -> str:
    """Return what a cell's length and speed count."""
    return "queries" if cell.workload == "choose" else "tokens"


def headline(cell: Cell) -> str:
    """Return a timed cell's median, in its ``unit``."""
    if cell.workload == "start":
        return f"{figure(cell.first_token_s or 0)} s"
    return figure(cell.tokens_per_s or 0)


def marks(cell: Cell) -> str:
    applies = cell.noisy, cell.contended, cell.own_clock, cell.checked is None
    return "".join(mark for mark, on in zip(MARKS, applies, strict=True) if on and cell.samples)


def model_label(cell: Cell) -> str:
    return f"{cell.model} (random weights)" if cell.weights == "random" else cell.model


def spread(cell: Cell) -> str:
    return "" if cell.spread is None else f"±{cell.spread:.0%}"


def seconds(value: float | None) -> str:
    return f"{value or 0:.2f} s"


def threads_label(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def workload_label(cell: Cell) -> str:
    what = f"Batch of {cell.batch}" if cell.workload == "batch" else cell.description.capitalize()
    what += " in bf16" if cell.precision == "bf16" else ""
    what += f", batch of {cell.batch}" if cell.workload == "train" else ""
    what += f", LoRA rank {cell.rank}" if cell.rank else ""
    what += f", {cell.batch} at once" if cell.workload == "serve" else ""
    return what + (f" at depth {cell.depth:,}" if cell.depth else "")


def cell_notes(cell: Cell) -> Iterator[str]:
    if cell.shortened_from:
        cut = f"shortened from {cell.shortened_from:,} tokens to {cell.length:,}"
        yield f"{cut}, to fit --budget or the model's context"
    if cell.setting:
        how = "at its best setting:" if len(cell.settings_tried) > 1 else "with"
        yield f"{cell.backend} {how} {cell.setting}"
    if cell.group:
        yield f"timed in group {cell.group + 1}: not all fit in memory together"


def mark_meanings(results: Results) -> list[str]:
    used = "".join(map(marks, results.cells))
    return [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in used]


def ranking_title(ranking: Ranking) -> str:
    cell = max(ranking.cells, key=lambda cell: cell.length)
    length = "" if cell.workload == "start" else f", {cell.length:,} {counted(cell)}"
    return f"{model_label(cell)}: {workload_label(cell).lower()}{length}"


def machine_line(results: Results) -> str:
    about = results.machine
    parts = [about.get("cpu"), f"{about.get('cores')} cores", about.get("system")]
    kernels = {each.get("kernels") for each in results.contenders.values()}
    parts += [f"{name} kernels" for name in sorted(filter(None, kernels))]
    parts += [str(about.get("date", ""))[:10], about.get("commit") and f"commit {about['commit']}"]
    return ", ".join(filter(None, parts))


def language(results: Results, name: str) -> str:
    return "backend" if name in results.backends else results.about(name).get("language", "")


def verdict(results: Results, name: str) -> str:
    """Say in a few words what checking found. A backend is timed only once it has passed."""
    if name in results.backends:
        timed = any(cell.samples for cell in results.cells if cell.backend == name)
        return "passes" if timed else ""
    parts = results.about(name).get("verdicts", {})
    counts = [f"{part} ({len(each['faults'])})" for part, each in parts.items() if each["faults"]]
    if counts:
        return f"fails {', '.join(counts)}"
    if any(part["not_offered"] for part in parts.values()):
        return "passes what it offers"
    return "passes" if parts else ""


def part_verdict(part: PartVerdict) -> str:
    missing = len(part["not_offered"])
    if not (part["passed"] or part["faults"]):
        return "not offered" if missing else "not checked"
    outcome = f"fails {', '.join(part['faults'])}" if part["faults"] else "passes"
    return f"{outcome}; {missing} not offered" if missing else outcome


def port_verdicts(results: Results) -> tuple[list[list[str]], list[str]]:
    """Return the rows and the headers of the table of the ports' verdicts."""
    ports, rows = results.ports, []
    parts = list({part: None for about in ports.values() for part in about.get("verdicts", {})})
    for name, about in ports.items():
        found = about.get("verdicts", {})
        texts = [part_verdict(found[part]) if part in found else "not checked" for part in parts]
        rows.append([name, about.get("version") or "", *texts])
    return rows, ["port", "commit", *parts]
