"""The words and figures that tables, charts and pages print for results."""

from __future__ import annotations

import re
from collections.abc import Iterator

from harness.bench.results import Cell, Results
from harness.bench.standings import Standing
from harness.text.escapes import for_terminal

MARKS = {
    "~": "noisy: the spread is over 5%",
    "!": "contended: other processes were using the CPU",
    "^": "timed by the program's own clock",
    "?": "its output could not be checked",
}


def plain(text: object, markdown: bool = False) -> str:
    """One line that means nothing to a terminal, or to Markdown."""
    line = for_terminal(" ".join(str(text).split()))
    # An underscore inside a word is already literal.
    return (
        re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line) if markdown else line
    )


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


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
    return f"{count} thread{'s' * (count != 1)}"


def workload_label(cell: Cell) -> str:
    what = f"Batch of {cell.batch}" if cell.workload == "batch" else cell.description.capitalize()
    what += " in bf16" * (cell.precision == "bf16")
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


def standing_title(standing: Standing) -> str:
    cell = max(standing.cells, key=lambda cell: cell.length)
    return f"{model_label(cell)}: {workload_label(cell).lower()}, {cell.length:,} tokens"


def machine_line(results: Results) -> str:
    about = results.machine
    parts = [about.get("cpu"), f"{about.get('cores')} cores", about.get("system")]
    kernels = {each.get("kernels") for each in results.contenders.values()}
    parts += [f"{name} kernels" for name in sorted(filter(None, kernels))]
    parts += [str(about.get("date", ""))[:10], about.get("commit") and f"commit {about['commit']}"]
    return ", ".join(filter(None, parts))
